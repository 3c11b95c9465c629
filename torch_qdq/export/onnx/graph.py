"""Takes a traced ONNX graph to the one that is written."""

import collections

import torch
from onnx_ir.passes import common as passes
from onnxscript import ir

from torch_qdq.export.onnx.factors import fold_factors
from torch_qdq.export.onnx.lowering import lower
from torch_qdq.export.onnx.placeholders import Item
from torch_qdq.export.onnx.runtime_guards import guard
from torch_qdq.run.outputs import unused_name


def finish(
    model: ir.Model, items: list[Item], weight_dtype: torch.dtype | None, output_names: list[str]
) -> bool:
    """Returns whether some CPUs saturate with the weights."""
    fold_factors(model)
    may_saturate = lower(model, items, weight_dtype)
    guard(model)
    _name_outputs(model.graph, output_names)
    passes.NameFixPass()(model)
    # The exporter's notes hold stack traces, with the paths of the user's machine.
    passes.ClearMetadataAndDocStringPass()(model)
    return may_saturate


def keep_outputs(model: ir.Model, count: int) -> None:
    while len(model.graph.outputs) > count:
        model.graph.outputs.pop()
    passes.RemoveUnusedNodesPass()(model)


def _name_outputs(graph: ir.Graph, names: list[str]) -> None:
    """An output that is an input, a constant or another output needs a value of its own."""
    taken = {each.name or "" for each in graph.inputs}
    uses = collections.Counter(graph.outputs)
    for index, name in enumerate(names):
        value = graph.outputs[index]
        if value.producer() is None or uses[value] > 1:
            copy = ir.node("Identity", [value])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = value = copy.outputs[0]
        value.name = unused_name(name, taken)
        taken.add(value.name)
