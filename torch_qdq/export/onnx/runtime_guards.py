"""Keeps ONNX Runtime's default options from changing a graph's arithmetic."""

from typing import Any

import torch
from onnxscript import ir

from torch_qdq.export.onnx.builder import FLOAT8, Builder, constant_of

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
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def guard(model: ir.Model) -> None:
    """A `Max` with -inf hides from the runtime where a node's first input comes from."""
    add = Builder(model, [])
    nodes = list(model.graph.all_nodes())
    risks = [_requantizes, _is_softmax_off_its_grid]
    # Otherwise FP8 stays next to its products, which is where FP8 runtimes look for it.
    if any(_is(node, "QuantizeLinear") and not _has_float8(node) for node in nodes):
        risks += [_has_float_parameters, _multiplies_float8]
    for node in nodes:
        if any(is_at_risk(node) for is_at_risk in risks):
            add.place, lowest = node, torch.tensor(-torch.inf, dtype=torch.float32)
            node.replace_input_with(0, add.op("Max", node.inputs[0], lowest))


def _source(value: Any) -> Any:
    node = value.producer()
    while node is not None and node.op_type in _TRANSPARENT:
        node = node.inputs[0].producer()
    return node


def _is(node: Any, op_type: str) -> bool:
    return node is not None and node.op_type == op_type


def _grid(node: Any) -> list[object]:
    constants = (constant_of(each) for each in node.inputs[1:] if each)
    return [None if each is None else each.tolist() for each in constants]


def _requantizes(node: Any) -> bool:
    """The runtime would replace the two roundings by one, to a grid of its own."""
    source = _source(node.inputs[0]) if _is(node, "QuantizeLinear") else None
    return _is(source, "DequantizeLinear") and _grid(source) != _grid(node)


def _has_float_parameters(node: Any) -> bool:
    """The runtime would quantize them, if the layer lies between two grids."""
    return (
        node.op_type in _PRODUCTS
        and _is(_source(node.inputs[0]), "DequantizeLinear")
        and not all(_is(each.producer(), "DequantizeLinear") for each in node.inputs[1:] if each)
    )


def _is_softmax_off_its_grid(node: Any) -> bool:
    """The integer kernel rounds the inverse of its output's scale down to a whole number."""
    if not (_is(node, "QuantizeLinear") and _is(_source(node.inputs[0]), "Softmax")):
        return False
    scale = constant_of(node.inputs[1])
    return scale is None or bool((1 / scale).frac().any())


def _has_float8(node: Any) -> bool:
    return any(each is not None and each.dtype in FLOAT8 for each in (*node.inputs, *node.outputs))


def _multiplies_float8(node: Any) -> bool:
    sources = map(_source, node.inputs[:2] if node.op_type in _PRODUCTS else ())
    return any(_is(each, "DequantizeLinear") and _has_float8(each) for each in sources)
