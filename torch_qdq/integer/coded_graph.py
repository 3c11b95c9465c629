"""A graph in which floats are being replaced by codes."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from torch_qdq.graph.nodes import arguments_of, is_volatile, op_of
from torch_qdq.graph.program import NAME
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Clamp, Dequantize, Lookup, Pad, Step
from torch_qdq.nn.model_tree import joined
from torch_qdq.targets import families
from torch_qdq.targets.families import aten

STEP = "step"  # In the meta of a node that calls one.

_IDLE = families.DROPOUTS + aten("to type_as detach alias")
# torch has these only for floats, which hold any code exactly.
_ON_FLOATS = families.MAX_POOLS + aten(
    "", "adaptive_max_pool", "upsample_nearest", "_upsample_nearest_exact"
)
_FILLING = None, "constant"  # The modes of padding.
_CAST = torch.ops.aten.to.dtype


@dataclass(frozen=True)
class Codes:
    """Two share a grid only if it is the same object, whatever numbers a state dict brings."""

    node: Node
    grid: Grid


class CodedGraph:
    """`codes` has those behind each float that lies on a grid. New nodes go before `place`."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.codes: dict[Any, Codes] = {}
        self.replaced: list[Node] = []

    def add(self, place: Node, step: Step, *args: Any, name: str | None = None, **kw: Any) -> Node:
        with self.graph.inserting_before(place):
            node = self.graph.call_module(STEP, args, kw)
        node.meta = {STEP: step, NAME: place.meta[NAME] if name is None else name}
        return node

    def call(self, place: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(place):
            node = self.graph.call_function(function, args, kwargs)
        node.meta[NAME] = place.meta[NAME]
        return node

    def replace(self, old: Node, new: Node | Codes) -> None:
        if isinstance(new, Codes):
            codes, name = new, joined(new.node.meta[NAME], "floats")
            new = self.add(old, Dequantize([codes.grid], None), codes.node, name=name)
            self.replaced.append(new)
            if not is_volatile(old):
                self.codes[new] = codes
        old.replace_all_uses_with(new)
        self.replaced.append(old)

    def carry(self, move: Node) -> None:
        """For a move of floats that have codes."""
        codes = self.moved(move, self.codes[move.args[0]])
        if _has_several_results(move):
            self.codes[move] = codes
            self.replaced += [move, codes.node]
        else:
            self.replace(move, codes)

    def moved(self, move: Node, codes: Codes) -> Codes:
        op, grid = op_of(move), codes.grid
        if op in _IDLE:
            return codes
        if op == "aten.relu":
            return self.clamped(move, codes, grid.within(torch.tensor([0, torch.inf])))
        if op in aten("pad constant_pad_nd") and arguments_of(move).get("mode") in _FILLING:
            return Codes(self.add(move, Pad([grid], grid), codes.node, move.args[1]), grid)
        first = (
            self.call(move, _CAST, codes.node, torch.float32) if op in _ON_FLOATS else codes.node
        )
        # Any other float, such as that of `view_as`, is there for its shape.
        others = fx.map_arg(move.args[1:], lambda n: self.codes[n].node if n in self.codes else n)
        node = self.call(move, move.target, first, *others, **move.kwargs)
        source: Any = move.args[0] if move.target is operator.getitem else move
        if op_of(source) in _ON_FLOATS and not _has_several_results(move):
            node = self.call(move, _CAST, node, grid.dtype)
        return Codes(node, grid)

    def clamped(self, place: Node, codes: Codes, narrowed: Grid) -> Codes:
        return Codes(self.add(place, Clamp([codes.grid], narrowed), codes.node), codes.grid)

    def on_grid(self, place: Node, codes: Codes, grid: Grid, name: str | None = None) -> Codes:
        if codes.grid is grid:
            return codes
        lookup = Lookup(codes.grid, grid, torch.clone, ("aten.clone", {}))
        return Codes(self.add(place, lookup, codes.node, name=name), grid)


def _has_several_results(node: Node) -> bool:
    return any(user.target is operator.getitem for user in node.users)
