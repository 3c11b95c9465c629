"""Follows a weight through the slices, transposes and casts on its way to a product."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Span = tuple[int, int]  # The least and the greatest distance between a dimension's elements.

# These keep the order of the last dimensions, but may change their strides.
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
_GATHERS = {"__getitem__", "index_select"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
VIEWS = {
    *("T", "numpy_T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim"),
    *("select", "narrow", "split", "split_with_sizes", "chunk", "tensor_split", "unbind", "expand"),
}
MOVES = CASTS | _GATHERS | RESHAPES | VIEWS


@dataclass(frozen=True, eq=False)
class Move:
    """`index` picks one of several results."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None

    def applied_to(self, tensor: Tensor) -> Tensor:
        result = self.function(tensor, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor that `moves` have made of the weight of `layer`.

    Attributes:
        axes: For each of its dimensions, the weight's axes that it runs along.
    """

    layer: Any
    weight: Tensor
    tensor: Tensor
    axes: list[tuple[int, ...]]
    moves: list[Move]

    def moved(self, move: Move, result: Tensor) -> "Part":
        source, shared = self.tensor, min(self.tensor.dim(), result.dim())
        is_gather = move.name in _GATHERS and result.shape[-2:] == source.shape[-2:]
        if move.name in CASTS or move.name == "index_select" or is_gather:
            axes = [()] * (result.dim() - shared) + self.axes[source.dim() - shared :]
        else:
            is_reshape = move.name in RESHAPES  # It may copy, but keeps the elements' order.
            old, new = _spans(source, is_reshape), _spans(result, is_reshape)
            axes = [self._axes_within(old, *each) for each in new]
        return Part(self.layer, self.weight, result, axes, [*self.moves, move])

    def of(self, like_weight: Tensor, *, casts: bool = True) -> Tensor:
        """The same part of another tensor."""
        moves = [move for move in self.moves if casts or move.name not in CASTS]
        return moved_like(like_weight, moves)

    def summed_axes(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        """The weight's. A dimension of one element has none, and may stand for any that is so."""
        axes = [axis for dim in dims for axis in self.axes[dim]]
        singles = [axis for axis, size in enumerate(self.weight.shape) if size == 1]
        return tuple(sorted(set(axes))) or tuple(singles[-1:]) or (self.weight.dim() - 1,)

    def _axes_within(self, spans: list[Span], least: int, most: int) -> tuple[int, ...]:
        """A dimension of a view runs along each of its source's whose span overlaps its own."""
        shared = [max(least, span[0]) <= min(most, span[1]) and most > 0 for span in spans]
        return tuple(axis for dim, each in enumerate(shared) if each for axis in self.axes[dim])


def moved_like(tensor: Tensor, moves: Iterable[Move]) -> Tensor:
    for move in moves:
        is_reshape = move.name in ("view", "reshape")
        tensor = move.applied_to(tensor.contiguous() if is_reshape else tensor)
    return tensor


def as_rows(weight: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With a row for each output channel of each expert. The product sums over `axes`."""
    inputs = math.prod([weight.size(axis) for axis in axes])
    return weight.permute(_summed_last(weight, axes)).reshape(-1, inputs)


def from_rows(rows: Tensor, like: Tensor, axes: tuple[int, ...]) -> Tensor:
    if like.dim() == 2 and len(axes) == 1:
        return rows if axes == (1,) else rows.T
    order = _summed_last(like, axes)
    rows = rows.reshape([like.size(axis) for axis in order])
    return rows.permute([order.index(axis) for axis in range(like.dim())])


def _summed_last(weight: Tensor, axes: tuple[int, ...]) -> list[int]:
    return [*(axis for axis in range(weight.dim()) if axis not in axes), *axes]


def _spans(tensor: Tensor, as_if_contiguous: bool) -> list[Span]:
    sizes = list(tensor.shape)
    dense = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    strides = dense if as_if_contiguous else tensor.stride()
    return [(stride, stride * (size - 1)) for size, stride in zip(sizes, strides, strict=True)]
