"""Adds operators to a graph, and keeps track of the order of each tensor's axes.

A tensor stays in the order in which its op left it. A permutation only changes that record, and so
does a reshape where it can. The file thus has a TRANSPOSE only where an op needs another order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.litert.graph import DTYPES, Graph, Operator, Unsupported, Value
from torch_qdq.export.litert.limits import check_rank, working_dtype
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Parameters

Axes = tuple[int, ...]

_MOST_SLICED_AXES = 5


@dataclass(frozen=True)
class Operand:
    """A tensor of the model. `value` has its elements as `permute(order)` would list them."""

    value: Value
    shape: Axes
    order: Axes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Axes:
        return tuple(self.shape[axis] for axis in self.order)

    def place_of(self, axis: int) -> int:
        return self.order.index(axis % self.rank)

    def ending_in(self, *axes: int) -> Axes:
        """The order that is most like its own."""
        last = [axis % self.rank for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)

    def resized(self, axis: int, size: int) -> "Operand":
        shape = list(self.shape)
        shape[axis] = size
        return replace(self, shape=tuple(shape))

    def permuted(self, axes: Sequence[int]) -> "Operand":
        shape = tuple(self.shape[axis] for axis in axes)
        return Operand(self.value, shape, tuple(map(list(axes).index, self.order)))


def in_order(value: Value) -> Operand:
    return Operand(value, value.shape, tuple(range(len(value.shape))))


class Builder:
    """`name` is that of the op being written, and `is_delegated` whether XNNPACK is to run it."""

    def __init__(self, *, is_delegated: bool) -> None:
        self.graph, self.name, self.is_delegated = Graph(), "", is_delegated
        self.dequantized: dict[Tensor, Parameters] = {}  # Where a float weight comes from.
        self.parameters: dict[object, tuple[Value, Value]] = {}  # Those that steps may share.
        self.as_int32: dict[Value, Value] = {}  # For int64 indices that were found as such.
        self._before_reshape: dict[Value, Value] = {}
        self._rearranged: dict[tuple[Value, str, Axes], Value] = {}

    def constant(self, data: Tensor, grid: Grid | None = None) -> Operand:
        return in_order(Value(tuple(data.shape), _checked(data.dtype), self.name, data, grid))

    def operand(self, given: Any, dtype: torch.dtype | None = None) -> Operand:
        """For an operand, a constant tensor or a number."""
        if not isinstance(given, Operand):
            return self.constant(torch.as_tensor(given, dtype=dtype).clone())  # It may yet change.
        if dtype in (None, given.value.dtype) or given.value.grid is not None:
            return given
        # The delegate has no CAST. In a file, bytes are codes with a scale of 1.
        are_bytes = (given.value.dtype, dtype) == (torch.uint8, torch.float32)
        return self.unary("DEQUANTIZE" if are_bytes else "CAST", given, dtype=dtype)

    def op(
        self,
        code: str,
        inputs: Sequence[Value | Tensor | Sequence[Any]],
        like: Operand,
        *,
        dtype: torch.dtype | None = None,
        grid: Grid | None = None,
        **options: Any,
    ) -> Operand:
        """The result has the shape and order of `like`, and by default its type and grid."""
        if grid is None and dtype is None:
            dtype, grid = like.value.dtype, like.value.grid
        dtype = _checked(dtype if grid is None else grid.dtype)
        values = [*map(self._value, inputs)]
        output = Value(like.stored_shape, dtype, self.name, grid=grid)
        check_rank(code, [*values, output])
        given = values[0].dtype
        if (wider := working_dtype(code, values[0])) != given:
            values = [
                self.operand(in_order(each), wider).value if each.dtype == given else each
                for each in values
            ]
            result = self.op(
                code, values, like, dtype=wider if dtype == given else dtype, **options
            )
            return self.operand(result, dtype)
        self.graph.operators.append(Operator(code, values, output, options))
        return replace(like, value=output)

    def unary(self, code: str, x: Operand, **options: Any) -> Operand:
        """Needs no particular order or shape."""
        return replace(x, value=self.op(code, [x.value], in_order(x.value), **options).value)

    def stored(self, x: Operand, order: Sequence[int] | None = None) -> Value:
        """With its axes in `order`, which by default is its own."""
        order = x.order if order is None else tuple(order)
        wanted = replace(x, order=order).stored_shape
        if [a for a in order if x.shape[a] != 1] == [a for a in x.order if x.shape[a] != 1]:
            return self._reshaped(x.value, wanted)
        value, axes = self._reshaped(x.value, x.stored_shape), tuple(map(x.place_of, order))
        if value.data is not None:
            return replace(value, shape=wanted, data=value.data.permute(axes))
        return self._once("TRANSPOSE", value, axes, wanted)

    def as_in_torch(self, x: Operand) -> Value:
        return self.stored(x, range(x.rank))

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        if x.shape == tuple(shape):
            return x
        try:
            view = torch.empty_permuted(x.shape, x.order, device="meta").view(list(shape))
        except RuntimeError:
            return Operand(self.as_in_torch(x), tuple(shape), tuple(range(len(shape))))
        order = sorted(range(len(shape)), key=lambda axis: -view.stride()[axis])
        return Operand(x.value, tuple(shape), tuple(order))

    def take(self, x: Operand, axis: int, indices: Sequence[int]) -> Operand:
        indices = list(indices)
        if indices == list(range(x.shape[axis])):
            return x
        like, place = x.resized(axis, len(indices)), x.place_of(axis)
        step = max(indices[1] - indices[0], 1) if indices[1:] else 1
        is_slice = indices and indices == list(range(indices[0], indices[-1] + 1, step))
        if not is_slice or x.rank > _MOST_SLICED_AXES:
            return self.op("GATHER", [self.stored(x), indices], like, axis=place)
        limits = [[0, 0, 1]] * x.rank
        limits[place] = [indices[0], indices[-1] + 1, step]
        others = 2**x.rank - 1 - 2**place
        inputs: Any = self.stored(x), *zip(*limits, strict=True)
        return self.op("STRIDED_SLICE", inputs, like, beginMask=others, endMask=others)

    def _reshaped(self, value: Value, shape: Axes) -> Value:
        value = value if value.shape == shape else self._before_reshape.get(value, value)
        if value.shape == shape:
            return value
        if value.data is not None:
            return replace(value, shape=shape, data=value.data.reshape(shape))
        reshaped = self._once("RESHAPE", value, shape, shape)
        self._before_reshape[reshaped] = value
        return reshaped

    def _once(self, code: str, value: Value, argument: Axes, shape: Axes) -> Value:
        key = value, code, argument
        if key not in self._rearranged:
            like = in_order(replace(value, shape=shape))
            self._rearranged[key] = self.op(code, [value, argument], like).value
        return self._rearranged[key]

    def _value(self, given: Value | Tensor | Sequence[Any]) -> Value:
        if isinstance(given, Value):
            return given
        data = given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.int32)
        return self.constant(data).value


def _checked(dtype: Any) -> torch.dtype:
    if dtype not in DTYPES:
        raise Unsupported(f"in {dtype}")
    return dtype
