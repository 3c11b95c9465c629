"""Unrolls a recurrent layer on 16 bits. All steps share their weights and their grids."""

import itertools
from typing import Any

from torch.fx import Node

from torch_qdq.graph.cells import GATES, Layer, unrolled
from torch_qdq.graph.nodes import NEXT_STATE, STEP_OF, WIDE, example, op_of
from torch_qdq.preparation.graph.integer_only.refusals import before_moves
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule


class _Nodes:
    def __init__(self, ops: Ops, options: dict[str, Any]) -> None:
        self._ops, self._options = ops, options
        self.enter(None)

    def linear(self, x: Node, layer: Layer) -> Node:
        return self._ops.linear(x, *layer)

    def take(self, x: Node, axis: int, start: int, count: int) -> Node:
        return self._ops.slice(x, axis, start, start + count)

    def cat(self, parts: list[Node], axis: int) -> Node:
        return self._ops.cat(parts, axis) if parts[1:] else parts[0]

    def apply(self, op: str, *operands: Any) -> Node:
        if op == "dropout":
            operands += self._options["dropout"], self._options["train"]
        return getattr(self._ops, op)(*operands)

    def enter(self, cell: int | None) -> None:
        counter, layer = itertools.count(), self._ops.node.name
        self._ops.notes = lambda: (
            {WIDE: True} | ({} if cell is None else {STEP_OF: (layer, cell, next(counter))})
        )


def _recurrent(ops: Ops, given: dict[str, Any]) -> list[Node] | None:
    if "batch_sizes" in given or any(map(ops.is_data, given["params"])):
        return None
    op, x, is_batch_first = op_of(ops.node), given["input"], given["batch_first"]
    length, width = (
        example(x).size(int(is_batch_first)),
        len(example(given["params"][0])) // GATES[op],
    )
    if type(length) is not int:
        return None
    x = ops.transpose(x, 0, 1) if is_batch_first else x
    starts = given["hx"] if op == "aten.lstm" else [given["hx"]]
    x, *states = unrolled(_Nodes(ops, given), op, given, x, starts, (length, width))
    _note_states(starts, states)
    return [ops.transpose(x, 0, 1) if is_batch_first else x, *states]


def _note_states(starts: list[Node], ends: list[Node]) -> None:
    """Of a stream, whose state goes out of one call and into the next."""
    for start, end in zip(starts, ends, strict=True):
        if (source := before_moves(start)).op == "placeholder":
            source.meta |= {WIDE: True, NEXT_STATE: end}


def _cell(ops: Ops, given: dict[str, Any]) -> Node | list[Node] | None:
    """As a layer, on a sequence of one."""
    parameters = [given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
    if any(map(ops.is_data, parameters)):
        return None
    op = op_of(ops.node).removesuffix("_cell")
    options = {"params": parameters, "num_layers": 1, "bidirectional": False, "has_biases": True}
    states = given["hx"] if op == "aten.lstm" else [given["hx"]]
    x, *starts = (ops.unsqueeze(each, 0) for each in (given["input"], *states))
    sizes = 1, len(example(parameters[0])) // GATES[op]
    _, *states = unrolled(_Nodes(ops, options), op, options, x, starts, sizes)
    _note_states(starts, states)
    states = [ops.select(each, 0, 0) for each in states]
    return states if op == "aten.lstm" else states[0]


RULES: dict[str, Rule] = dict.fromkeys(GATES, _recurrent) | {f"{op}_cell": _cell for op in GATES}
