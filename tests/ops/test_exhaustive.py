"""Every float32 through each rounding: the vector loops against the plain formula, or a peer."""

import pytest
import torch

import reference
import torch_qdq as qdq
from support import assert_same_bits, rounded_by_ml_dtypes

pytestmark = pytest.mark.exhaustive
CHUNK = 2**20


def every_float32(device):
    low_bits = torch.arange(CHUNK, dtype=torch.int32, device=device)
    for start in range(-(2**31), 2**31, CHUNK):
        yield (low_bits + start).view(torch.float32)


@pytest.mark.parametrize("round_mode", reference.ROUND)
def test_rounding(round_mode, device):
    # Past 2^23 a float32 is whole, and up to there these codes stay in float32 lanes.
    limits = {"quant_min": -(2**23), "quant_max": 2**23}
    for x in every_float32(device):
        rounded = reference.ROUND[round_mode](x).clamp_(*limits.values()).add_(0.0)
        actual = qdq.fake_quantize_affine(x, 1.0, round_mode=round_mode, **limits)
        if not actual.view(torch.int32).equal(rounded.view(torch.int32)):
            assert_same_bits(actual, rounded)  # Which lets the payloads of NaN differ.
        codes = qdq.quantize_affine(x, 1.0, round_mode=round_mode)
        assert codes.equal(rounded.nan_to_num_(0).clamp_(-128, 127).char())


@pytest.mark.parametrize("format", reference.SMALL_FLOATS)
def test_small_float(format, device):
    for x in every_float32(device):
        actual = qdq.fake_quantize_float(x, 1.0, format=format)
        rounded = rounded_by_ml_dtypes(x, format)
        if not actual.view(torch.int32).equal(rounded.view(torch.int32)):
            assert_same_bits(actual, rounded)
