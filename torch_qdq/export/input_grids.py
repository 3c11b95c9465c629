"""For `integer_io`: puts a grid on each float input that is moved or normalized before its own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_qdq.export.simulation import Simulation
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import fixed_nodes, op_of, value_readers
from torch_qdq.graph.ops import like_quantizer
from torch_qdq.graph.program import NAME, ROLE, Program, fetch
from torch_qdq.integer.grid import Grid
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.place import Place
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.outputs import unused_name
from torch_qdq.targets.families import aten

_MOST_WIDENING = 2  # Channels that differ by more would lose too much on one grid.


def add_input_grids(simulation: Simulation) -> None:
    """An input that can have none stays as it is, for the format to refuse."""
    model = simulation.model
    if not isinstance(model, QuantizedGraph):
        return
    inputs = model.traced_signature.inputs(*simulation.arguments)
    graph = model.eval_trace.program.graph()
    placeholders, fixed = graph.find_nodes(op="placeholder"), fixed_nodes(graph)
    for index, node in enumerate(placeholders):
        call = _first_module(node, fixed)
        if call is None or call in node.users or not inputs[index].is_floating_point():
            continue
        if (path := _grid_for(model, str(call.target), inputs, index)) is not None:
            with graph.inserting_after(placeholders[-1]):
                quantized = graph.call_module(path)
            node.replace_all_uses_with(quantized)
            quantized.args, quantized.meta[NAME] = (node,), call.meta[NAME]
    model.eval_trace = replace(model.eval_trace, program=Program(graph))


def _first_module(node: Node, fixed: set[Node]) -> Node | None:
    """If nothing lies on the way there but moves, and arithmetic with constants."""
    readers = value_readers(node)
    if len(readers) != 1 or (reader := readers[0]).args[0] is not node:
        return None
    if reader.op == "call_module":
        return reader
    is_affine = op_of(reader) in aten("add sub mul div") and not reader.kwargs
    is_affine = is_affine and fixed.issuperset(reader.all_input_nodes[1:])
    return _first_module(reader, fixed) if is_affine or reader.meta.get(ROLE) == "move" else None


def _grid_for(model: QuantizedGraph, path: str, inputs: list[Tensor], index: int) -> str | None:
    """The path of a quantizer that covers what the one at `path` does, before the arithmetic."""
    quantizer, seen = fetch(model, path), list[Tensor]()
    if type(quantizer) is not FakeQuantize or quantizer.per_call:
        return None
    for fill in 0, 1:
        calls: list[Any] = []
        filled = [torch.full_like(t, fill) if at == index else t for at, t in enumerate(inputs)]
        with hooked([quantizer], lambda _, args, into=calls: into.append(args[0]), before=True):
            model.eval_trace.program.run(model, *filled)
        seen.append(calls[0].flatten())
    is_read = seen[0] != seen[1]  # Padding is not.
    shifts, gains = seen[0][is_read], (seen[1] - seen[0])[is_read]
    if not shifts.any() and (gains == 1).all():
        return path
    grid = Grid.of(quantizer)
    limits = grid.values_of(torch.tensor([[grid.lowest], [grid.highest]], dtype=grid.dtype))
    lows, highs = ((limits - shifts) / gains).aminmax(dim=0)
    low, high = lows.min().clamp(max=0), highs.max().clamp(min=0)
    if not high - low <= _MOST_WIDENING * (highs - lows).min():
        return None
    name, place = unused_name("input", dir(model)), Place()
    place.add_quantizer("output", FakeQuantize(**like_quantizer(quantizer)).set_range(low, high))
    model.add_module(name, place)
    return f"{name}.output_quantizer"
