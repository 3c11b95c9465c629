"""Follows a weight through the slices, transposes and casts on its way to a product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# These keep the order of the last dimensions, but may change their strides.
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
_GATHERS = {"__getitem__", "index_select"}
_VIEWS = {
    *("T", "numpy_T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim"),
    *("select", "narrow", "split", "split_with_sizes", "chunk", "tensor_split", "unbind"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
}
MOVES = CASTS | _GATHERS | _VIEWS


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
        axes: For each of its dimensions, the weight's axis that it runs along, if any.
    """

    layer: Any
    weight: Tensor
    tensor: Tensor
    axes: list[int | None]
    moves: list[Move]

    def moved(self, move: Move, result: Tensor) -> "Part":
        source, shared = self.tensor, min(self.tensor.dim(), result.dim())
        is_gather = move.name in _GATHERS and result.shape[-2:] == source.shape[-2:]
        if move.name in CASTS or move.name == "index_select" or is_gather:
            axes = [None] * (result.dim() - shared) + self.axes[source.dim() - shared :]
        else:
            axes = [self._axis_like(result, dim) for dim in range(result.dim())]
        return Part(self.layer, self.weight, result, axes, [*self.moves, move])

    def of(self, like_weight: Tensor, *, casts: bool = True) -> Tensor:
        """The same part of another tensor."""
        for move in self.moves:
            if move.name in ("view", "reshape"):
                like_weight = like_weight.contiguous()
            if casts or move.name not in CASTS:
                like_weight = move.applied_to(like_weight)
        return like_weight

    def summed_axes(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        """The weight's. A dimension of one element has none, and may stand for any that is so."""
        axes = [axis for axis in [self.axes[dim] for dim in dims] if axis is not None]
        singles = [axis for axis, size in enumerate(self.weight.shape) if size == 1]
        return tuple(sorted(set(axes))) or tuple(singles[-1:]) or (self.weight.dim() - 1,)

    def _axis_like(self, view: Tensor, dim: int) -> int | None:
        """A view keeps the stride of each dimension that it keeps."""
        for source, axis in enumerate(self.axes):
            is_kept = view.size(dim) > 1 and self.tensor.size(source) > 1
            if is_kept and view.stride(dim) == self.tensor.stride(source):
                return axis
        return None
