"""The steps that the ops' ONNX forms share. docs/numerics.md defines them."""

import torch

from torch_qdq._integration.onnx.values import Operand, Value


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def rounded(v: Value, round_mode: str) -> Value:
    if round_mode == "HALF_TO_EVEN":
        return v.node("Round")
    if round_mode == "HALF_UP":
        return (v + 0.5).node("Floor")
    # Adding 0.5 itself would carry the number just under it up to 1.
    under_half = 0.5 - torch.finfo(v.dtype).eps / 4
    return (abs(v) + under_half).node("Floor") * v.node("Sign")


def clamp(v: Value, lo: Operand, hi: Operand) -> Value:
    """Keeps NaN, which Clip, Min and Max need not."""
    v = (v > hi).where(hi, v)
    return (v < lo).where(lo, v)


def saturated(whole_numbers: Value, lowest: int, highest: int, dtype: torch.dtype) -> Value:
    exact = whole_numbers.cast(torch.float64) if dtype == torch.int32 else whole_numbers
    return clamp(exact, lowest, highest).cast(dtype)


def scale_reaching(code: Value, bound: Value) -> Value:
    return (code * bound > 0).where(code / bound, bound.like(torch.finfo(bound.dtype).max))


def spread(
    parameter: Value, input: Value, axis: int | None, block_size: int | None = None
) -> Value:
    """A parameter of each group, in a shape that broadcasts to `input`."""
    if axis is None or parameter.rank == 0:
        return parameter.reshape([1])
    axis %= input.rank
    if block_size is None:
        ones = [1] * (input.rank - 1 - axis)
        return parameter.reshape([-1, *ones], (*parameter.shape, *ones))
    zero, one, size, dim = (input.constant(each, torch.int64) for each in (0, 1, block_size, axis))
    positions = zero.node("Range", input.sizes().take(dim), one, shape=(input.shape[axis],))
    return parameter.take(positions / size, axis)


def observed_range(x: Value, axis: int | None, block_size: int | None) -> tuple[Value, Value]:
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
    longest = width.node("Min", size)
    offsets = zero.node(
        "Range",
        longest,
        x.constant(1, torch.int64),
        shape=(torch.sym_min(block_size, x.shape[axis]),),
    )
    # The last block repeats the last element, which leaves its range as it is.
    positions = (starts + offsets).node("Min", size - 1)
    blocks = x.take(positions, axis)
    return blocks.transpose([*(dim for dim in range(blocks.rank) if dim != axis + 1), axis + 1])
