import numpy as np
import pytest
import torch

import torch_qdq as qdq
from torch_qdq.testing import assert_dequantized_close, table_tolerance

CODES = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)


def test_default_is_half_of_each_channels_step():
    assert_dequantized_close(CODES, [[0.5, 1.5], [25, 30]], [1, 10], 1, axis=0)
    with pytest.raises(AssertionError, match=r"1 of 4 .* index \[0, 1\]: code 2 dequantizes to 1,"):
        assert_dequantized_close(CODES, [[0, 1.51], [25, 30]], [1, 10], 1, axis=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_correctly_rounded_ties_pass(dtype, device):
    top = torch.iinfo(dtype).max
    ties = (torch.arange(-top, top, device=device) + 0.5) * 0.1
    assert_dequantized_close(qdq.quantize_affine(ties, 0.1, dtype=dtype), ties, 0.1)
    with pytest.raises(AssertionError):
        assert_dequantized_close(qdq.quantize_affine(ties, 0.1, dtype=dtype), ties + 0.01, 0.1)


def test_atol_replaces_the_default():
    assert_dequantized_close(CODES, CODES + 2.0, 1.0, atol=2)
    assert_dequantized_close(CODES, CODES * 0.1, 0.1, atol=0)
    with pytest.raises(AssertionError, match="Mismatch in 4 of 4"):
        assert_dequantized_close(CODES, CODES + 0.25, 1.0, atol=0.2)


def test_infinite_error_fails():
    with pytest.raises(AssertionError, match="dequantizes to inf"):
        assert_dequantized_close(CODES * 30, torch.zeros(2, 2), 1e38)


def test_nan_and_another_shape_fail():
    with pytest.raises(AssertionError, match="expected is nan"):
        assert_dequantized_close(CODES[0, 0], float("nan"), 1.0)
    with pytest.raises(AssertionError, match=r"shape \[2, 2\], but expected has \[2\]"):
        assert_dequantized_close(CODES, [1, 2], 1.0)


@pytest.mark.parametrize(
    ("dtype", "over"), [(torch.uint8, 256), (torch.int8, 256), (torch.int16, 512)]
)
def test_table_tolerance(dtype, over):
    assert table_tolerance(-1, 3, 0, 2, dtype) == 6 / over


def test_numpy_codes():
    codes = np.array([1, -2], np.int8)
    assert_dequantized_close(codes, [0.5, -1.2], 0.5)
    with pytest.raises(AssertionError, match="code -2 dequantizes to -1"):
        assert_dequantized_close(codes, [0.5, -1.3], 0.5)
