"""Random calls, against ONNX Runtime's QuantizeLinear and DequantizeLinear."""

import numpy as np
import pytest
import torch
from cases import draws, each_seed, leaving_out, torch_dtype

import torch_qdq as qdq
from support import INF

pytestmark = [pytest.mark.peers, each_seed]
SHORT_CODES = ["uint8", "int8", "uint16", "int16"]


def parameters(draw, dtype):
    """The grouping, the scale and the zero point."""
    axis = draw.axis()
    grouping, shape = {} if axis is None else {"axis": axis}, draw.group_shape(axis)
    block_size = draw.one_of(None, 2, 7)
    if axis is not None and block_size and (len(draw.shape) > 1 or draw.shape[0] > block_size):
        grouping["block_size"], shape = block_size, list(draw.shape)
        shape[axis] = -(-shape[axis] // block_size)
    return grouping, draw.positive(shape), np.array(draw.codes(dtype, shape))


def run(runtimes, kinds, x, grouping, scale, zero_point):
    nodes = [(kind, ["x", "s", "z"], grouping) for kind in kinds]
    return runtimes.onnx_runtime(nodes, x, s=scale, z=zero_point)()


@leaving_out("nan_to_integer", "one_block_of_a_vector")
@pytest.mark.parametrize("dtype", SHORT_CODES)
def test_quantize_and_fake_quantize(runtimes, seed, dtype):
    for draw in draws(seed):
        grouping, *grid = parameters(draw, dtype)
        x, limits = draw.floats(grid[0].max(), [INF, -INF, 1e12]), np.iinfo(dtype)
        ours = qdq.quantize_affine(torch.tensor(x), *grid, torch_dtype(dtype), **grouping)
        draw.check(ours, run(runtimes, ["QuantizeLinear"], x, grouping, *grid))
        codes = {"quant_min": limits.min, "quant_max": limits.max}
        ours = qdq.fake_quantize_affine(torch.tensor(x), *grid, **codes, **grouping)
        draw.check(ours, run(runtimes, ["QuantizeLinear", "DequantizeLinear"], x, grouping, *grid))


@leaving_out("int32_difference_overflows", "one_block_of_a_vector")
@pytest.mark.parametrize("dtype", [*SHORT_CODES, "int32"])
def test_dequantize(runtimes, seed, dtype):
    for draw in draws(seed):
        (grouping, scale, zero_point), codes = parameters(draw, dtype), draw.codes(dtype)
        if dtype == "int32":
            codes, zero_point = codes // 2, np.array(zero_point // 2)
        ours = qdq.dequantize_affine(codes, scale, zero_point, **grouping)
        draw.check(ours, run(runtimes, ["DequantizeLinear"], codes, grouping, scale, zero_point))
