"""Attention as two products and a softmax, with masks that a grid can hold."""

from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, data_nodes, example, is_volatile, op_of
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule
from torch_qdq.preparation.graph.masks import Masks

_DEPTH = 128.0  # Of a mask. On 16 bits, that leaves the scores steps of about 0.005.


def _attention(ops: Ops, given: dict[str, Any]) -> Node | None:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    sizes, width = [example(each).size(-2) for each in (query, key)], example(query).size(-1)
    if not all(type(each) is int for each in [width, *sizes * given["is_causal"]]):
        return None
    if given["enable_gqa"]:
        shares = example(query).size(-3) // example(key).size(-3)
        key, value = (
            ops.flatten(ops.stack([each] * shares, -3), -4, -3) if shares > 1 else each
            for each in (key, value)
        )
    scale = width**-0.5 if given["scale"] is None else given["scale"]
    scores = ops.matmul(ops.mul(query, scale), ops.transpose(key, -1, -2))
    if given["is_causal"]:
        mask = ops.triu(ops.full(sizes, -_DEPTH), 1)
    if mask is not None and example(mask).dtype == torch.bool:
        mask = _added(ops, ops.logical_not(mask))
    shares = ops.softmax(scores if mask is None else ops.add(scores, mask), -1)
    return ops.matmul(ops.dropout(shares, given["dropout_p"], given["dropout_p"] > 0), value)


def _added(ops: Ops, is_masked: Node) -> Node:
    return ops.mul(ops.to(is_masked, example(ops.node).dtype), -_DEPTH)


def _product_and_sum(ops: Ops, given: dict[str, Any]) -> Node | None:
    if (given["beta"], given["alpha"]) != (1, 1):
        return None
    return ops.add(ops.bmm(given["batch1"], given["batch2"]), given["self"])


def bound_masks(graph: fx.Graph, model: nn.Module) -> None:
    """Those before a softmax that do not depend on the input become sums on 16 bits."""
    masks, data = Masks(graph, model), data_nodes(graph)
    for node in [each for each in graph.nodes if each in masks.before_softmax and each in data]:
        rule = _MASKINGS.get(op_of(node))
        if rule and not is_volatile(node) and masks.begin_at(node):
            Ops(node, data).apply(rule)


def _bound_sum(ops: Ops, given: dict[str, Any]) -> Node | None:
    if all(map(ops.is_data, operands := (given["self"], given["other"]))) or given["alpha"] != 1:
        return None
    scores, mask = operands if ops.is_data(operands[0]) else operands[::-1]
    if op_of(ops.node) == "aten.sub":
        scores, mask = (scores, ops.neg(mask)) if scores is operands[0] else (ops.neg(scores), mask)
    return _masked(ops, scores, ops.clamp_min(mask, -_DEPTH))


def _bound_fill(ops: Ops, given: dict[str, Any]) -> Node | None:
    is_deep = isinstance(given["value"], int | float) and given["value"] <= -_DEPTH
    if ops.is_data(given["mask"]) or not is_deep:
        return None
    return _masked(ops, given["self"], _added(ops, given["mask"]))


def _masked(ops: Ops, scores: Node, mask: Node) -> Node:
    node = ops.add(scores, mask)
    node.meta[WIDE] = True
    return node


_MASKINGS = {"aten.add": _bound_sum, "aten.sub": _bound_sum, "aten.masked_fill": _bound_fill}
RULES: dict[str, Rule] = {
    "aten.scaled_dot_product_attention": _attention,
    "aten.baddbmm": _product_and_sum,
}
