"""Cuts a model into the blocks that it calls one after another."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import fx, nn

from torch_qdq._temporary import temporarily
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.program import Program, fetch
from torch_qdq.nn.place import Place
from torch_qdq.targets.families import CONVOLUTIONS


@contextlib.contextmanager
def in_blocks(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Any cut is right, as a replay checks what it assumes. A good one saves more time."""
    graphs: Any = [each for each in model.modules() if isinstance(each, QuantizedGraph)]
    cut: Any = {graph: _Segmented(graph, graph.eval_trace.program) for graph in graphs}
    with temporarily((g, "eval_trace", replace(g.eval_trace, program=cut[g])) for g in graphs):
        yield list(dict.fromkeys(_blocks_of(model, _count_places(model))))


def _blocks_of(module: Any, total: int) -> Iterator[nn.Module]:
    if isinstance(module, QuantizedGraph):
        yield from module.eval_trace.program.segments  # type: ignore[attr-defined]
    elif not isinstance(module, Place):
        for child in module.children():
            is_list = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            if not isinstance(child, Place) and (is_list or 2 * _count_places(child) > total):
                yield from _blocks_of(child, total)
            else:
                yield child


def _count_places(module: nn.Module) -> int:
    return sum(isinstance(each, Place) for each in module.modules())


class _Segmented:
    """A program that calls a module for each stretch of its graph that ends in a product."""

    def __init__(self, model: nn.Module, program: Program) -> None:
        self.graph, self._model = program.graph, model
        self._compiled = program.compiled(takes_model=True)
        self._root, *self._inputs = self._compiled.graph.find_nodes(op="placeholder")
        stretches: list[list[Any]] = [[]]
        for node in self._compiled.graph.nodes:
            # The model's own state is fetched anew wherever it is read.
            if node.op == "call_function" and node.target is not fetch:
                stretches[-1].append(node)
                if op_of(node) in ("aten.linear", *CONVOLUTIONS):
                    stretches.append([])
        computed = {*self._inputs, *(node for each in stretches for node in each)}
        self.segments = [_Segment(self, each, computed) for each in stretches]
        self._output = self._compiled.graph.output_node()
        self._last_readers: dict[fx.Node, Any] = {
            node: each for each in self.segments for node in each.reads
        }
        self._last_readers |= dict.fromkeys(self._output.all_input_nodes)

    def run(self, model: nn.Module, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for each in self.segments:
            values.update(zip(each.writes, each(*map(values.get, each.reads)), strict=True))
            values = {
                k: v for k, v in values.items() if self._last_readers.get(k, each) is not each
            }
        return self.arguments_of(self._output, values)[0][0]

    def arguments_of(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        def value_of(each: Any) -> Any:
            if each.op == "get_attr":
                return getattr(self._compiled, each.target)
            if each.target is fetch:
                return fetch(self._model, each.args[1])
            return self._model if each is self._root else values[each]

        return fx.map_arg((node.args, node.kwargs), value_of)


class _Segment(nn.Module):
    def __init__(self, program: _Segmented, nodes: list[Any], computed: set[fx.Node]) -> None:
        super().__init__()
        self.program, self.nodes, own = program, nodes, set(nodes)
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
        self.reads = [each for each in read if each in computed and each not in own]
        self.writes = [node for node in nodes if not own.issuperset(node.users)]

    def forward(self, *operands: Any) -> list[Any]:
        values = dict(zip(self.reads, operands, strict=True))
        for node in self.nodes:
            args, kwargs = self.program.arguments_of(node, values)
            values[node] = node.target(*args, **kwargs)
        return [values[node] for node in self.writes]
