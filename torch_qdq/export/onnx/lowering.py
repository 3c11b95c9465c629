"""Takes a traced ONNX graph, with its placeholders, to the one that is written."""

import collections
from typing import Any

import torch
from onnx_ir.passes import common as passes
from onnxscript import ir
from torch.fx import Node

from torch_qdq.export.onnx import dynamic, portable
from torch_qdq.export.onnx.activations import Activations
from torch_qdq.export.onnx.builder import Builder, beside_image, constant_of
from torch_qdq.export.onnx.placeholders import DOMAIN, Bias, Item, suits_kernels
from torch_qdq.export.onnx.products import UNROUNDED, Products
from torch_qdq.export.onnx.runtime_guards import guard
from torch_qdq.export.onnx.weights import Weights
from torch_qdq.integer.factors import fold_factors
from torch_qdq.integer.grid import Grid
from torch_qdq.nn import FakeQuantize, QuantizedTensor
from torch_qdq.run.outputs import unused_name

_PLACES = {"self": 0, "other": 1, "weight": 1, "bias": 2}  # In Mul and LayerNormalization.


def fold_as_traced(model: ir.Model, traced: torch.export.ExportedProgram) -> None:
    """Folds the program's factors, and repeats the changes in `model`, its fresh translation.

    The exporter has no hook before it translates, and cannot take every program a second time.
    """
    state, signature = traced.state_dict | traced.constants, traced.graph_signature
    inputs = zip(traced.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    fixed = state.keys() - signature.buffers_to_mutate.values()
    constants = {node: state[spec.target] for node, spec in inputs if spec.target in fixed}
    changes, add = fold_factors(traced.graph, constants), Builder(model, [])
    kinds = "Mul", "LayerNormalization"
    nodes: Any = {each.outputs[0].name: each for each in model.graph if each.op_type in kinds}
    if not all(each.name in nodes for pair in changes for each in pair if isinstance(each, Node)):
        return  # The exporter names values otherwise. The file is right without any folding.
    for traced_node, new in changes:
        node = nodes[traced_node.name]
        if isinstance(new, dict):
            for name, each in new.items():
                node.replace_input_with(_PLACES[name], add.stored(f"{traced_node}_{name}", each))
        else:
            by = node.inputs[_PLACES[new]] if isinstance(new, str) else nodes[new.name].outputs[0]
            ir.convenience.replace_all_uses_with(node.outputs[0], by)


def finish(
    model: ir.Model,
    items: list[Item],
    weight_dtype: torch.dtype | None,
    output_names: list[str],
    is_portable: bool,
) -> bool:
    """Returns whether some CPUs saturate with the weights."""
    add = Builder(model, items)
    weights = Weights(add, weight_dtype)
    if is_portable:
        portable.lower(model, add)
    else:
        _lower_to_kernels(model, add, weights)
    passes.RemoveUnusedNodesPass()(model)
    for node in list(model.graph.all_nodes()):
        add.place, item = node, add.item_of(node.outputs[0])
        if isinstance(item, QuantizedTensor):
            # OpenVINO gives wrong weights if a recurrent layer slices those of DequantizeLinear.
            is_sliced = any(each.op_type == "Slice" for each in node.outputs[0].consumers())
            is_plain = (is_portable and not is_sliced) or item.codes.is_floating_point()
            add.replace(
                node.outputs[0], (weights.dequantized if is_plain else weights.widened)(item)
            )
        elif isinstance(item, Bias):
            add.replace(node.outputs[0], weights.bias(item))
    passes.RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(DOMAIN, None)
    if not is_portable:
        guard(model)
    _name_outputs(model.graph, output_names)
    passes.NameFixPass()(model)
    # The exporter's notes hold stack traces, with the paths of the user's machine.
    passes.ClearMetadataAndDocStringPass()(model)
    return weights.may_saturate


def _lower_to_kernels(model: ir.Model, add: Builder, weights: Weights) -> None:
    activations = Activations(add)
    products = Products(add, weights, activations)
    for node in list(model.graph.all_nodes()):
        add.place, item = node, add.item_of(node.outputs[0])
        if isinstance(item, FakeQuantize):
            if item.block_size is not None or not suits_kernels(item):
                values = dynamic.as_its_op(add, node.inputs[0], item)
                add.replace(node.outputs[0], values)
                if blocks := dynamic.block_codes(node.inputs[0], item):
                    products.dynamic[values] = blocks
            elif item.per_call:
                values, codes = dynamic.quantize(add, node, item)
                products.dynamic[values] = codes
            else:
                activations.quantize(node, Grid.of(item))
        elif node.op_type in ("Conv", "ConvTranspose"):
            products.convolution(node)
        elif node.op_type in ("MatMul", "Gemm"):
            products.linear(node)
        elif node.inputs and node.inputs[0] in activations.codes:
            activations.carry(node)
        elif node.op_type == "Gather":
            products.embedding(node)
        elif node.op_type in ("Add", "Sub", "Mul", "Div") and _has_channels_last(node.inputs[0]):
            _repeat_constant(add, node)


def _repeat_constant(add: Builder, node: Any) -> None:
    if (constant := constant_of(node.inputs[1])) is not None:
        node.replace_input_with(1, add.stored("constant", beside_image(constant, node.inputs[0])))


def _has_channels_last(value: Any) -> bool:
    """In memory, as a camera's image has on its way to the first convolution."""
    node = value.producer()
    while node is not None and node.op_type in ("Add", "Sub", "Mul", "Div", "Cast"):
        node = node.inputs[0].producer()
    is_transposed = node is not None and node.op_type == "Transpose"
    return is_transposed and list(node.attributes.get_ints("perm", ())) == [0, 3, 1, 2]


def remove_taps(model: ir.Model, outputs: int) -> None:
    """Turns the twin that `finish` gives into the file, which has only its first `outputs`."""
    while len(model.graph.outputs) > outputs:
        model.graph.outputs.pop()
    for node in model.graph.all_nodes():
        if UNROUNDED in node.meta:
            node.replace_input_with(0, node.meta[UNROUNDED])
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
