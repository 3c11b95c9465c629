"""Values that a grid would ruin, and that calibration could not tell from harmless ones."""

from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, is_float, is_volatile, op_of
from torch_qdq.preparation.graph.masks import Masks, is_product
from torch_qdq.targets import Target, families
from torch_qdq.targets.families import NORMS, aten

_BOUNDED = NORMS + aten("softmax log_softmax sigmoid exp scaled_dot_product_attention")

_MASK = "it works on masked values, or on a fill other than zero, which a grid may not hold"
_VARIANCE = "it is part of a normalization, which needs more than a grid's precision"
_STREAM = "it is a sum that a normalization reads, whose outliers would take up the whole grid"


def needing_floats(graph: fx.Graph, model: nn.Module, target: Target) -> dict[Node, str]:
    """The nodes that must not be quantized, and why. A product quantizes whatever it reads."""
    reasons: dict[Node, str] = {}
    float_norms = [op for op in NORMS if (op,) not in target.kernels]
    floats = (node for node in graph.nodes if is_float(node) and WIDE not in node.meta)
    masked = set(filter(Masks(graph, model).begin_at, floats))
    for node in reversed(graph.nodes):
        if node in masked and is_volatile(node):  # It wrote into the tensor that it is a view of.
            masked.update(filter(is_volatile, node.all_input_nodes[:1]))
    spreading = dict.fromkeys(masked, _MASK)
    for node in graph.nodes:
        if is_product(node) or not is_float(node) or WIDE in node.meta:
            continue
        reason = next((spreading[each] for each in node.all_input_nodes if each in spreading), None)
        if node in masked:
            reason = _MASK
        elif _is_for_variance(node):
            reason = _VARIANCE
        if reason is not None:
            reasons[node] = reason
            if op_of(node) not in _BOUNDED:
                spreading[node] = reason
        elif op_of(node) == "aten.add" and any(
            op_of(each) in float_norms or _is_for_variance(each) for each in readers_of(node)
        ):
            reasons[node] = _STREAM
    return reasons


def readers_of(node: Node) -> list[Node]:
    return [
        reader
        for user in node.users
        for reader in (readers_of(user) if op_of(user) in families.REARRANGEMENTS else [user])
    ]


def is_square(node: Node) -> bool:
    return bool(
        op_of(node) == "aten.square"
        or (op_of(node) == "aten.pow" and node.args[1] == 2)
        or (op_of(node) == "aten.mul" and node.args[0] is node.args[1])
    )


def _is_for_variance(node: Node) -> bool:
    return is_square(node) and any(op_of(each) in ("aten.mean", "aten.sum") for each in node.users)
