"""fake_quantize_dynamic, beyond what the op table covers."""

import pytest
import torch

import reference
import torch_qdq as qdq
from layout_table import LARGE, SMALL, samples_in
from op_table import OPS
from support import INF, NAN, assert_same_bits, assert_values

(OP,) = (op for op in OPS if op.name == "fake_quantize_dynamic")


def test_grid_covers_zero_and_the_finite_values(device):
    x = torch.tensor([[-1, 0.4, 2, INF], [3, NAN, 1.4, 0.5]], device=device)
    output, scale, zero_point = qdq.fake_quantize_dynamic(x, quant_min=0, quant_max=3, axis=0)
    assert_values(output, [[-1, 0, 2, 2], [3, NAN, 1, 0]])
    assert (scale.tolist(), zero_point.tolist()) == ([1, 1], [1, 0])


def test_gain_and_then_least_scale(device):
    x, options = torch.full((2, 1), 7.0, device=device), {"quant_min": -7, "quant_max": 7}
    _, scale, _ = qdq.fake_quantize_dynamic(x, 0.5, [0.25, 2], axis=0, symmetric=True, **options)
    assert scale.tolist() == [0.5, 2]


@pytest.mark.parametrize("layout", [*SMALL, *list(LARGE)[::4]])
def test_layouts(layout, device):
    """For the CUDA shim, in which the op table's layouts take too long for CI."""
    *_, sample = samples_in(layout, OP, torch.float32)
    assert_same_bits(sample.to(device)(OP.function), sample(OP.reference), sample)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("values", "gain", "min_scale"),
    [
        ([-1e300, 1e300], None, None),
        ([-3e38, 3e38], 1e9, None),
        ([1e-44], 1e-30, None),
        ([1.0], None, INF),
        ([1.0], None, NAN),
    ],
)
def test_scale_is_always_a_normal_float32(values, gain, min_scale, symmetric, device):
    x = torch.tensor(values, dtype=torch.float64)
    results = qdq.fake_quantize_dynamic(x.to(device), gain, min_scale, symmetric=symmetric)
    assert torch.finfo().tiny <= results[1] <= torch.finfo().max
    assert_same_bits(
        results, reference.fake_quantize_dynamic(x, gain, min_scale, symmetric=symmetric)
    )


def test_scale_is_a_true_quotient(device):
    """A product with the reciprocal differs for many of these."""
    weights = torch.randn(4000, 1).bfloat16().float()
    _, scale, _ = qdq.fake_quantize_dynamic(
        weights.to(device), quant_min=-7, quant_max=7, axis=0, symmetric=True
    )
    assert_same_bits(scale, (weights.abs().double() / 7).float().flatten())
    assert not scale.cpu().equal(weights.abs().flatten() * (1 / 7))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gain": 0.0}, "gain must be positive and finite"),
        ({"gain": [1.0, 2.0]}, "gain must be a single value"),
        ({"quant_min": 3, "quant_max": 3}, "quant_min and quant_max must differ"),
        ({"quant_max": 2**16}, "within -32768..65535"),
        ({"quant_min": 1, "symmetric": True}, "must take in 0 if symmetric"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        qdq.fake_quantize_dynamic(torch.ones(3), **options)
