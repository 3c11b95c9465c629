"""A weight of any shape, stored as a packed matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import buffers_of
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.nn.place import Place
from torch_qdq.nn.quantizer import keeping_dtype
from torch_qdq.nn.transposed import by_channel, by_group
from torch_qdq.ops.packed import pack_codes
from torch_qdq.packed.matrix import PackedMatrix
from torch_qdq.readers.parts import as_rows, from_rows

TENSORS = "codes", "scale", "zero_point", "codebook"


@dataclass(frozen=True)
class RowLayout:
    """How a weight becomes a matrix, in which no two rows share a group unless all do.

    Attributes:
        axes: Those of the weight that a row runs along.
        groups: Over 1 for a grouped transposed convolution, whose channels come together first.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    groups: int
    num_bits: int
    block_size: int | None

    @property
    def arranged_shape(self) -> tuple[int, ...]:
        if self.groups == 1:
            return self.shape
        return self.shape[0] // self.groups, self.shape[1] * self.groups, *self.shape[2:]

    @property
    def length(self) -> int:
        return math.prod([self.arranged_shape[axis] for axis in self.axes])

    @property
    def row_count(self) -> int:
        return math.prod(
            [size for axis, size in enumerate(self.arranged_shape) if axis not in self.axes]
        )

    def as_rows(self, weight: Tensor) -> Tensor:
        return as_rows(by_channel(weight, self.groups), self.axes)

    def from_rows(self, rows: Tensor) -> Tensor:
        like = rows.new_empty(()).expand(self.arranged_shape)
        return by_group(from_rows(rows, like, self.axes), self.groups)


def layout_of(place: Any, weight: Tensor, summed_axes: tuple[int, ...] | None) -> RowLayout:
    """`summed_axes` are for a module's own weight, whose quantizer is given a matrix."""
    quantizer, rank = place.weight_quantizer, weight.dim()
    axis, block_size = quantizer.grouping(weight).values()
    if summed_axes is not None:
        axes = summed_axes
    elif block_size is not None:
        axes = (axis % rank,)
    else:
        channels = (place.layer_type.channel_axis if axis is None else axis) % rank
        axes = tuple(each for each in range(rank) if each != channels)
    groups = getattr(quantizer, "groups", 1)
    return RowLayout(tuple(weight.shape), axes, groups, quantizer.num_bits, block_size)


class PackedWeight(nn.Module):
    """Its buffers are the arguments of `packed_linear`. Tied layers share one."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    codebook: Tensor | None
    anchor: Tensor  # Has the dtype that the float weight would have by now.

    def __init__(self, layout: RowLayout, dtype: torch.dtype, **tensors: Tensor | None) -> None:
        super().__init__()
        self.layout, self.length = layout, layout.length
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        self.register_buffer("anchor", self.codes.new_empty(0, dtype=dtype), persistent=False)

    def matrix(self) -> PackedMatrix:
        own, layout = buffers_of(self), self.layout
        tensors = own["codes"], own["scale"], own["zero_point"], own["codebook"]
        return PackedMatrix(*tensors, self.length, layout.num_bits, layout.block_size)

    def dequantize(self) -> Tensor:
        """The weight that the simulation computed with, bit for bit."""
        return self.layout.from_rows(self.matrix().dequantize(self.anchor.dtype))

    def check(self) -> None:
        """Raises unless its tensors fit the layout and each other."""
        matrix, rows = self.matrix(), self.layout.row_count
        expected = [rows, (self.length + 1) // 2 if matrix.num_bits <= 4 else self.length]
        if list(self.codes.shape) != expected:
            raise ValueError(f"codes must have the shape {expected}, not {list(self.codes.shape)}")
        if matrix.num_bits <= 8:
            matrix.linear(self.anchor.new_empty(0, self.length), None)
        if not self.scale.isfinite().all():
            raise ValueError("scale is not finite")

    def has_state(self, state: dict[str, Tensor]) -> bool:
        own = self.state_dict()
        return own.keys() == state.keys() and all(
            each.dtype == state[name].dtype and each.equal(state[name].to(each.device))
            for name, each in own.items()
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        anchor = fn(self.anchor)
        super()._apply(keeping_dtype(fn), recurse)
        self.anchor = anchor
        return self

    def extra_repr(self) -> str:
        blocks = f", block_size={self.layout.block_size}" * (self.layout.block_size is not None)
        return f"shape={list(self.layout.shape)}, num_bits={self.layout.num_bits}{blocks}"


def pack(place: Place, layout: RowLayout, weight: Tensor, bias: Tensor | None) -> PackedWeight:
    """The codes and grids that the place's simulation gives those floats."""
    quantizer, given = place.weight_quantizer, layout.as_rows(weight) if place.alias else weight

    def rows_of(tensor: Tensor) -> Tensor:
        return tensor if place.alias else layout.as_rows(tensor)

    def by_row(parameter: Tensor) -> Tensor:
        if layout.block_size is not None:
            return rows_of(parameter).contiguous()
        return parameter.reshape(() if parameter.numel() == 1 else -1)

    stored, _ = place.integers(given, bias)
    assert stored is not None
    codes, codebook = rows_of(stored.codes), None
    if isinstance(quantizer, NonUniformQuantizer):
        codes, entries = codes.view(torch.uint8), stored.scale.new_tensor(quantizer.entries)
        size = 16 if layout.num_bits <= 4 else 256
        codebook = nn.functional.pad(entries, (0, size - len(entries)))
    codes = pack_codes(codes, layout.num_bits) if layout.num_bits <= 8 else codes.contiguous()
    zero_point = None if stored.symmetric else by_row(stored.zero_point)
    grid = {"scale": by_row(stored.scale.detach()), "zero_point": zero_point, "codebook": codebook}
    return PackedWeight(layout, weight.dtype, codes=codes, **grid)
