"""The groups of the ops, for the little that is done with them in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_axis(rank: int, axis: int) -> bool:
    return -rank <= axis < rank


def check_grouping(rank: int, axis: int | None, block_size: int | None) -> None:
    if axis is not None and not has_axis(rank, axis):
        raise ValueError(f"axis {axis} is out of range for an input of {rank} dimensions")
    if block_size is not None and (block_size < 1 or axis is None):
        raise ValueError(f"block_size must be positive and have an axis, but got {block_size}")


def group_shape(shape: Sequence[int], axis: int | None, block_size: int | None) -> tuple[int, ...]:
    """That of a parameter with a value for each group of a tensor of `shape`."""
    if axis is None:
        return ()
    if block_size is None:
        return (shape[axis],)
    blocks = list(shape)
    blocks[axis] = (shape[axis] + block_size - 1) // block_size
    return tuple(blocks)


def finite_range(input: Tensor, axis: int | None, block_size: int | None) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest finite value, in float32 and widened to take in zero."""
    values, dims = _finite_values(input, axis, block_size)
    return values.amin(dims).float().clamp(max=0), values.amax(dims).float().clamp(min=0)


def _finite_values(
    input: Tensor, axis: int | None, block_size: int | None
) -> tuple[Tensor, list[int]]:
    """A copy with zeros for the other values, and the dimensions that a group runs along."""
    values = input.detach().nan_to_num(0, 0, 0)
    check_grouping(input.dim(), axis, block_size)
    if axis is None:
        values, dims = values.reshape(1, values.numel()), [1]
    elif block_size is None:
        if input.dim() == 1:  # To reduce over no dimension would reduce over all.
            values = values.unsqueeze(-1)
        dims = [dim for dim in range(values.dim()) if dim != axis % input.dim()]
    else:
        axis, block_size = axis % input.dim(), min(block_size, max(input.size(axis), 1))
        if short_by := -input.size(axis) % block_size:
            after_axis = (0, 0) * (input.dim() - 1 - axis)
            values = torch.nn.functional.pad(values, (*after_axis, 0, short_by))
        values = values.unflatten(axis, (values.size(axis) // block_size, block_size))
        dims = [axis + 1]
    return values.sum(dims, keepdim=True) if values.numel() == 0 else values, dims


def spread(parameter: Tensor, input: Tensor, axis: int | None, block_size: int | None) -> Tensor:
    """A value for each group, in a shape that broadcasts to `input`."""
    if axis is None or parameter.numel() == 1:
        return parameter.reshape(())
    if block_size is None:
        return parameter.reshape(-1, *[1] * (input.dim() - 1 - axis % input.dim()))
    if type(length := input.size(axis)) is int and length == parameter.size(axis) * block_size:
        return parameter.repeat_interleave(block_size, axis)  # Several times as fast.
    blocks = torch.arange(input.size(axis), device=parameter.device) // block_size
    return parameter.index_select(axis, blocks)


def per_element(
    parameter: Tensor, input: Tensor, axis: int | None, block_size: int | None
) -> Tensor:
    """A value for each element of the flattened `input`, on its device."""
    return spread(parameter.to(input.device), input, axis, block_size).expand_as(input).flatten()


def divided(values: Tensor, number: float) -> Tensor:
    """On CUDA, torch would multiply by the reciprocal of a plain number."""
    return values / values.new_full((), float(number))
