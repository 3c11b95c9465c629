"""Values that a grid would ruin, and that calibration could not tell from harmless ones."""

import math
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import is_float, op_of
from torch_qdq.graph.program import SUBPROGRAM, fetch
from torch_qdq.targets import Target, families
from torch_qdq.targets.families import aten

_SENTINEL = -1e4  # The mildest value that masks use for minus infinity.

_PRODUCTS = (
    aten("linear embedding")
    + families.MATMULS
    + families.CONVOLUTIONS
    + families.TRANSPOSED_CONVOLUTIONS
)
_NORMS = aten("layer_norm rms_norm")
_BOUNDED = _NORMS + aten("softmax log_softmax sigmoid exp scaled_dot_product_attention")
_NO_VALUES = families.CLAMPS + aten("slice nan_to_num")  # Their numbers are limits.

_MASK = "it works on masked values, which no grid can hold"
_VARIANCE = "it is part of a normalization, which needs more than a grid's precision"
_STREAM = "it is a sum that a normalization reads, whose outliers would take up the whole grid"


def is_product(node: Node) -> bool:
    return op_of(node) in _PRODUCTS


def has_sentinel(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_readable = value.is_floating_point() and not value.is_meta
        return is_readable and bool(((value <= _SENTINEL) | value.isinf()).any())
    return isinstance(value, int | float) and (value <= _SENTINEL or value == math.inf)


def needing_floats(graph: fx.Graph, model: nn.Module, target: Target) -> dict[Node, str]:
    """The nodes that must not be quantized, and why. A product quantizes whatever it reads."""
    reasons: dict[Node, str] = {}
    float_norms = [op for op in _NORMS if (op,) not in target.kernels]
    spreading: dict[Node, str] = {}
    activations: set[Node] = set()  # Whatever comes of a product.
    for node in graph.nodes:
        if is_product(node) or not activations.isdisjoint(node.all_input_nodes):
            activations.add(node)
        if is_product(node) or not is_float(node):
            continue
        reason = next((spreading[each] for each in node.all_input_nodes if each in spreading), None)
        if _holds_sentinel(node, model) or _adds_mask(node, activations):
            reason = _MASK
        elif _is_for_variance(node):
            reason = _VARIANCE
        if reason is not None:
            reasons[node] = reason
            if op_of(node) not in _BOUNDED:
                spreading[node] = reason
        elif op_of(node) == "aten.add" and any(
            op_of(each) in float_norms or _is_for_variance(each) for each in _readers(node)
        ):
            reasons[node] = _STREAM
    return reasons


def _readers(node: Node) -> list[Node]:
    return [
        reader
        for user in node.users
        for reader in (_readers(user) if op_of(user) in families.REARRANGEMENTS else [user])
    ]


def _holds_sentinel(node: Node, model: nn.Module) -> bool:
    if node.op == "get_attr" and SUBPROGRAM not in node.meta:
        value = fetch(model, str(node.target))
        return not isinstance(value, nn.Parameter) and has_sentinel(value)
    return op_of(node) not in _NO_VALUES and any(map(has_sentinel, node.args))


def _adds_mask(node: Node, activations: set[Node]) -> bool:
    """The caller's own mask may be all zeros in the example, and even in calibration."""
    return (
        op_of(node) == "aten.add"
        and not activations.issuperset(node.all_input_nodes)
        and any(
            op_of(each) == "aten.softmax" or (op_of(each) == "aten.add" and _adds_mask(each, set()))
            for each in _readers(node)
        )
    )


def _is_for_variance(node: Node) -> bool:
    is_square = (
        op_of(node) == "aten.square"
        or (op_of(node) == "aten.pow" and node.args[1] == 2)
        or (op_of(node) == "aten.mul" and node.args[0] is node.args[1])
    )
    return is_square and any(op_of(each) in ("aten.mean", "aten.sum") for each in node.users)
