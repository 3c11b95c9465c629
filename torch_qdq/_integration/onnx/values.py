"""Tensors in an ONNX graph, with operators that add nodes to it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

Shape: TypeAlias = tuple[Any, ...]  # Of ints and SymInts.
Operand: TypeAlias = "Value | float"


class Graph(Protocol):
    opset_version: int

    def constant(self, values: Any, dtype: torch.dtype) -> Any: ...

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        dtype: torch.dtype,
        shape: Shape,
    ) -> Any: ...


ONNX_DTYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint64: 13,
    torch.bfloat16: 16,
    torch.float8_e4m3fn: 17,
    torch.float8_e5m2: 19,
}


def _operator(op_type: str, dtype: torch.dtype | None = None) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        return self.node(op_type, other, dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    handle: Any
    dtype: torch.dtype
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def node(
        self,
        op_type: str,
        *others: Operand,
        dtype: torch.dtype | None = None,
        shape: Shape | None = None,
        **attributes: Any,
    ) -> "Value":
        """A node with this as its first input. By default it is elementwise."""
        inputs = [self, *map(self.like, others)]
        dtype = dtype or self.dtype
        shape = _broadcast([each.shape for each in inputs]) if shape is None else shape
        handles = [each.handle for each in inputs]
        return Value(
            self.graph, self.graph.node(op_type, handles, attributes, dtype, shape), dtype, shape
        )

    def constant(self, values: Any, dtype: torch.dtype) -> "Value":
        shape = (len(values),) if isinstance(values, list) else ()
        return Value(self.graph, self.graph.constant(values, dtype), dtype, shape)

    def like(self, operand: Operand) -> "Value":
        # Not 0-d: onnxscript's optimizer drops a 0-d factor or term that is merely close to 1 or 0.
        return operand if isinstance(operand, Value) else self.constant([operand], self.dtype)

    def cast(self, dtype: torch.dtype) -> "Value":
        return (
            self if dtype == self.dtype else self.node("Cast", dtype=dtype, to=ONNX_DTYPES[dtype])
        )

    def reshape(self, sizes: list[int], shape: Shape | None = None) -> "Value":
        """`shape` is the result's, if `sizes` has a 0 or -1."""
        shape = tuple(sizes) if shape is None else shape
        return self.node("Reshape", self.constant(sizes, torch.int64), shape=shape)

    def sizes(self) -> "Value":
        return self.node("Shape", dtype=torch.int64, shape=(self.rank,))

    def transpose(self, order: list[int]) -> "Value":
        return self.node("Transpose", shape=tuple(self.shape[dim] for dim in order), perm=order)

    def take(self, indices: "Value", axis: int = 0) -> "Value":
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.node("Gather", indices, shape=shape, axis=axis)

    def where(self, if_true: Operand, if_false: "Value") -> "Value":
        """ONNX Runtime loses the sign of a zero that comes from `if_true`."""
        return self.node("Where", if_false.like(if_true), if_false, dtype=if_false.dtype)

    def select(self, if_true: Operand, if_false: "Value") -> "Value":
        """`where` that keeps the sign of every zero."""
        return self.where(1, if_false) * self.node("Xor", True).where(1, if_false.like(if_true))

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __mod__ = _operator("Mod")
    __and__ = _operator("And")
    __lt__ = _operator("Less", torch.bool)
    __le__ = _operator("LessOrEqual", torch.bool)
    __gt__ = _operator("Greater", torch.bool)
    __ge__ = _operator("GreaterOrEqual", torch.bool)
    equals = _operator("Equal", torch.bool)

    def __abs__(self) -> "Value":
        return self.node("Abs")

    def is_nan(self) -> "Value":
        return self.node("IsNaN", dtype=torch.bool)

    def is_finite(self) -> "Value":
        return abs(self) <= torch.finfo(self.dtype).max


def _broadcast(shapes: list[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(
        next((size for size in sizes if type(size) is not int or size != 1), 1) for sizes in columns
    )[::-1]
