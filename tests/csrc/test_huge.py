"""Indices past 2^31. Each test takes about 7 GB."""

import pytest
import torch

import torch_qdq as qdq

pytestmark = pytest.mark.slow

SHAPE = (2**16 + 1, 2**15 + 8)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_dequantize_affine(axis, device):
    codes = torch.ones(SHAPE, dtype=torch.int8, device=device)
    codes[-1] = 3
    scale = torch.full(() if axis is None else (SHAPE[axis],), 0.5)
    result = qdq.dequantize_affine(codes, scale, axis=axis, dtype=torch.bfloat16)
    assert [bound.item() for bound in result[:-1].aminmax()] == [0.5, 0.5]
    assert (result[-1] == 1.5).all()


def test_table(device):
    codes = torch.ones(SHAPE, dtype=torch.uint8, device=device)
    codes[-1] = 3
    result = qdq.table(codes, 255 - torch.arange(256).byte())
    assert [bound.item() for bound in result[:-1].aminmax()] == [254, 254]
    assert (result[-1] == 252).all()
