"""Replaces the placeholders of a traced graph."""

import torch
from onnx_ir.passes import common as passes
from onnxscript import ir

from torch_qdq.export.onnx import dynamic
from torch_qdq.export.onnx.activations import Activations
from torch_qdq.export.onnx.builder import Builder
from torch_qdq.export.onnx.placeholders import DOMAIN, Bias, Dynamic, Item
from torch_qdq.export.onnx.products import Products
from torch_qdq.export.onnx.weights import Weights
from torch_qdq.integer.grid import Grid
from torch_qdq.nn import QuantizedTensor


def lower(model: ir.Model, items: list[Item], weight_dtype: torch.dtype | None) -> bool:
    """Returns whether a weight was stored in a type that some CPUs saturate with."""
    add = Builder(model, items)
    weights, activations = Weights(add, weight_dtype), Activations(add)
    products = Products(add, weights, activations)
    for node in list(model.graph.all_nodes()):
        add.place, item = node, add.item_of(node.outputs[0])
        if isinstance(item, Grid):
            activations.quantize(node, item)
        elif isinstance(item, Dynamic):
            values, codes = dynamic.quantize(add, node, item)
            products.dynamic[values] = codes
        elif node.op_type in ("Conv", "ConvTranspose"):
            products.convolution(node)
        elif node.op_type in ("MatMul", "Gemm"):
            products.linear(node)
        elif node.inputs and node.inputs[0] in activations.codes:
            activations.carry(node)
        elif node.op_type == "Gather":
            products.embedding(node)

    passes.RemoveUnusedNodesPass()(model)
    for node in list(model.graph.all_nodes()):
        add.place, item = node, add.item_of(node.outputs[0])
        if isinstance(item, QuantizedTensor):
            write = weights.float8 if item.codes.is_floating_point() else weights.widened
            add.replace(node.outputs[0], write(item))
        elif isinstance(item, Bias):
            add.replace(node.outputs[0], weights.bias(item))
    passes.RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(DOMAIN, None)
    return weights.may_saturate
