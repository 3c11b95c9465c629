"""Unrolls a recurrent layer in floats. Its weights stay codes, and all steps share them."""

import functools
from typing import Any

from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.elementwise import broadcast
from torch_qdq.export.litert.moves import joined
from torch_qdq.export.litert.products import Weights, fully_connected
from torch_qdq.graph.cells import GATES, Layer, unrolled
from torch_qdq.targets.families import RECURRENT


def _recurrent(add: Builder, call: OpToWrite) -> Any:
    options = call.options
    if "batch_sizes" in options or any(isinstance(each, Operand) for each in options["params"]):
        return NotImplemented
    x = add.operand(options["input"])
    x = x.permuted([1, 0, 2]) if options["batch_first"] else x
    states = options["hx"] if call.op == "aten.lstm" else [options["hx"]]
    starts = [add.operand(_for_any_batch(each)) for each in states]
    sizes = x.shape[0], len(options["params"][0]) // GATES[call.op]
    x, *last = unrolled(_Operators(add), call.op, options, x, starts, sizes)
    return [x.permuted([1, 0, 2]) if options["batch_first"] else x, *last]


def _for_any_batch(state: Any) -> Any:
    is_shared = isinstance(state, Tensor) and bool((state == state[:, :1]).all())
    return state[:, :1] if is_shared else state


class _Operators:
    def __init__(self, add: Builder) -> None:
        self._add = add
        self._weights = functools.cache(functools.partial(Weights.of_floats, add))

    def linear(self, x: Operand, layer: Layer) -> Operand:
        return fully_connected(self._add, x, self._weights(*layer))

    def take(self, x: Operand, axis: int, start: int, count: int) -> Operand:
        return self._add.take(x, axis, range(start, start + count))

    def cat(self, parts: list[Operand], axis: int) -> Operand:
        return joined(self._add, parts, axis)

    def apply(self, op: str, *operands: Operand) -> Operand:
        if op == "dropout":
            return operands[0]
        code = "LOGISTIC" if op == "sigmoid" else op.upper()
        return (
            broadcast(self._add, code, *operands)
            if operands[1:]
            else self._add.unary(code, *operands)
        )

    def enter(self, cell: int | None) -> None:
        """Floats have no grids to share."""


WRITERS = writers({RECURRENT: _recurrent})
