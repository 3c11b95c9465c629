"""Edits of an exported ONNX graph."""

import collections

import numpy as np
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer

from torch_qdq.workflow.outputs import unused_name

_STORED = "weight_codes", "weight_scale", "weight_zero_point"
# What ONNX Runtime removes or moves quantizers across, so that two pairs of them meet.
_TRANSPARENT = {
    "Clip",
    "Identity",
    "MaxPool",
    "Relu",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def finish(model: ir.Model, output_names: list[str]) -> None:
    optimizer.optimize_ir(model, should_fold=lambda node: False if _widens_weight(node) else None)
    for node in list(model.graph):
        if node.op_type == "QuantizeLinear" and _requantizes(node):
            _keep_apart(model.graph, node)
    _name_outputs(model.graph, output_names)
    passes.NameFixPass()(model)
    # The exporter's notes hold stack traces, with the paths of the user's machine.
    passes.ClearMetadataAndDocStringPass()(model)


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


def _widens_weight(node: ir.Node) -> bool:
    names = [each.name or "" for each in node.inputs if each is not None]
    return node.op_type == "Cast" and names[0].endswith(_STORED)


def _source(node: ir.Node) -> ir.Node | None:
    value = node.inputs[0]
    return None if value is None else value.producer()


def _grid(node: ir.Node) -> list[object]:
    constants = (ir.convenience.get_const_tensor(each) for each in node.inputs[1:] if each)
    return [None if each is None else each.tobytes() for each in constants]


def _requantizes(quantize: ir.Node) -> bool:
    source = _source(quantize)
    while source is not None and source.op_type in _TRANSPARENT:
        source = _source(source)
    return (
        source is not None
        and source.op_type == "DequantizeLinear"
        and _grid(source) != _grid(quantize)
    )


def _keep_apart(graph: ir.Graph, quantize: ir.Node) -> None:
    """ONNX Runtime would replace the two roundings by one, to a grid of its own."""
    value = quantize.inputs[0]
    lowest = ir.node("Constant", [], {"value": ir.tensor(np.array(-np.inf, np.float32))})
    barrier = ir.node("Max", [value, lowest.outputs[0]])
    graph.insert_before(quantize, [lowest, barrier])
    quantize.replace_input_with(0, barrier.outputs[0])
