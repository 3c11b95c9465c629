"""TensorFlow's QuantizeAndDequantize, as plain arithmetic."""

import torch

from torch_qdq.ops.onnx.arithmetic import rounded, scale_reaching, spread, working_type
from torch_qdq.ops.onnx.values import Value


def quantize_and_dequantize(
    input: Value,
    input_min: Value | None,
    input_max: Value | None,
    *,
    signed_input: bool,
    num_bits: int | Value,
    range_given: bool | None,
    round_mode: str,
    narrow_range: bool,
    axis: int | None,
    block_size: int | None,
) -> Value:
    x = input.cast(working_type(input.dtype))
    given = (input_min, input_max) if input_min and input_max and range_given is not False else None
    bounds = given or _observed_range(x, axis, block_size)
    lo, hi = (spread(each.cast(x.dtype), x, axis, block_size) for each in bounds)
    qmin, qmax = _code_limits(x, num_bits, signed_input, narrow_range)

    low_scale, high_scale = scale_reaching(qmin, lo), scale_reaching(qmax, hi)
    low_rules = low_scale < high_scale
    scale = low_rules.where(low_scale, high_scale)
    step = low_rules.where(lo, hi) / low_rules.where(qmin, qmax)
    has_grid = (scale < torch.finfo(x.dtype).max) & (step >= torch.finfo(x.dtype).tiny)
    scale = has_grid.where(scale, x.like(0))
    step = has_grid.where(step, (step < 0).where(-1, x.like(1)) * 0)

    if given:
        lo, hi = low_rules.select(lo, qmin * step), low_rules.select(qmax * step, hi)
        x = (x > hi).select(hi, x)
        x = (x < lo).select(lo, x)
    y = rounded(x * scale, round_mode) * step
    return abs(x).equals(torch.inf).where(x, y).cast(input.dtype)


def _code_limits(
    x: Value, num_bits: int | Value, signed: bool, narrow: bool
) -> tuple[Value, Value]:
    bits = num_bits if isinstance(num_bits, Value) else x.constant(num_bits, torch.int64)
    shift = (bits.cast(torch.int64) - int(signed)).cast(torch.uint64)
    count = shift.like(1).node("BitShift", shift, direction="LEFT").cast(torch.int64)
    qmin = count * -1 + int(narrow) if signed else count.like(0)
    return qmin.cast(x.dtype), (count - 1).cast(x.dtype)


def _observed_range(x: Value, axis: int | None, block_size: int | None) -> tuple[Value, Value]:
    values = x.is_finite().where(x, x.like(0))
    kept = [] if axis is None else [axis % x.rank]
    if block_size is not None:
        (axis,) = kept
        values = _in_blocks(values, axis, block_size)
        kept = list(range(x.rank))
    reduced = x.constant([dim for dim in range(values.rank) if dim not in kept], torch.int64)
    shape = tuple(values.shape[dim] for dim in kept)
    lo, hi = (
        values.node(op_type, reduced, shape=shape, keepdims=0) if reduced.shape[0] else values
        for op_type in ("ReduceMin", "ReduceMax")
    )
    zero = x.constant(0, x.dtype)
    return (lo >= zero).where(zero, lo), (hi <= zero).where(zero, hi)


def _in_blocks(x: Value, axis: int, block_size: int) -> Value:
    """With a block at each index of `axis`, and its elements along a new last axis."""
    zero, width, dim = (x.constant(each, torch.int64) for each in (0, block_size, axis))
    size, count = x.sizes().take(dim), (x.shape[axis] + block_size - 1) // block_size
    starts = zero.node("Range", size, width, shape=(count,)).reshape([-1, 1], (count, 1))
    # The last block repeats the last element, which leaves its range as it is.
    positions = (starts + x.constant(list(range(block_size)), torch.int64)).node("Min", size - 1)
    blocks = x.take(positions, axis)
    return blocks.transpose([*(dim for dim in range(blocks.rank) if dim != axis + 1), axis + 1])
