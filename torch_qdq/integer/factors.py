"""Gives the factors of SmoothQuant their place in a frozen graph."""

from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph import nodes
from torch_qdq.graph.nodes import arguments_of, op_of
from torch_qdq.graph.program import NAME
from torch_qdq.nn import FakeQuantize

_MUL = torch.ops.aten.mul.Tensor


def take_out_input_factors(graph: fx.Graph, model: nn.Module) -> None:
    """Into the op before, if only the quantizer reads that. Powers of two fold exactly."""
    fixed, smoothed = nodes.fixed_nodes(graph), []
    for node in graph.find_nodes(op="call_module"):
        quantizer: Any = model.get_submodule(node.target)
        if not isinstance(quantizer, FakeQuantize) or quantizer.refinement is None:
            continue
        smoothed.append(quantizer)
        quantizer.register_buffer("factors", quantizer.refinement.input_factors)
        (source,) = node.all_input_nodes
        names = _linear_parameters(source, fixed) if nodes.only_reader(source) else []
        with graph.inserting_before(source if names else node):
            factors = graph.get_attr(f"{node.target}.factors")
            for name in names:
                _multiply(source, name, factors)
            if not names:
                product = graph.call_function(_MUL, (source, factors))
                product.meta[NAME] = node.meta[NAME]
                node.args = (product,)
    for quantizer in smoothed:
        quantizer.set_refinement(None)


def _linear_parameters(node: Node, fixed: set[Node]) -> list[str]:
    """The arguments by which the result's last axis can be scaled."""
    if op_of(node) not in ("aten.layer_norm", "aten.rms_norm", "aten.mul"):
        return []
    arguments = arguments_of(node)
    if op_of(node) == "aten.mul":
        return [name for name, each in arguments.items() if each in fixed][:1]
    names = [name for name in ("weight", "bias") if arguments.get(name) is not None]
    return names if "weight" in names else []


def _multiply(node: Node, name: str, factors: Node) -> None:
    product = node.graph.call_function(_MUL, (arguments_of(node)[name], factors))
    nodes.set_argument(node, name, product)
