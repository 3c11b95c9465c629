"""Attention as two products and a softmax, with masks that a grid can hold."""

import math
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import MARGIN, WIDE, data_nodes, example, only_reader, op_of
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule
from torch_qdq.preparation.graph.masks import Masks
from torch_qdq.targets.families import aten

_MARGIN = 16.0  # A softmax gives no step to what lies that far under its row's greatest.
_DEEP = 1000.0  # What a mask lowers by as much, it is meant to shut out.
_ABSORBING = 2.0**25  # A float32 of that size keeps next to nothing of a score that is added to it.
_RESHAPES = aten("view reshape flatten unflatten")
_KEEPING_ROWS = _RESHAPES + aten("contiguous to type_as add masked_fill")
_PARTS = "parts"  # In the meta of masked scores: those without the mask, and the mask.
_CHANGING = {"alpha", "rounding_mode"}


def _attention(ops: Ops, given: dict[str, Any]) -> Node | None:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    sizes, width = [example(each).size(-2) for each in (query, key)], example(query).size(-1)
    has_free_mask = given["is_causal"] and any(type(each) is not int for each in sizes)
    if has_free_mask or type(width) is not int:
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
        mask = ops.triu(ops.full(sizes, -math.inf), 1)
    if mask is not None and example(mask).dtype == torch.bool:
        mask = _added(ops, ops.logical_not(mask))
    shares = ops.softmax(scores if mask is None else ops.add(scores, mask), -1)
    result = ops.matmul(ops.dropout(shares, given["dropout_p"], given["dropout_p"] > 0), value)
    if mask is None or ops.is_data(mask):
        return result
    return _without_rows(ops, result, mask, -math.inf)  # As torch does, where a softmax has NaN.


def _without_rows(ops: Ops, x: Node, mask: Node, level: float) -> Node:
    """With zeros in the rows where all of `mask` is at most `level`."""
    if (known := ops.known(mask)) is not None and (known.amax(-1) > level).all():
        return x
    is_kept = ops.gt(ops.amax(mask, [-1], True), level)
    return ops.mul(x, ops.to(is_kept, example(ops.node).dtype))


def _added(ops: Ops, is_masked: Node, level: float = -math.inf) -> Node:
    zeros = ops.mul(ops.to(is_masked, example(ops.node).dtype), 0)
    return ops.masked_fill(zeros, is_masked, level)


def _product_and_sum(ops: Ops, given: dict[str, Any]) -> Node | None:
    if (given["beta"], given["alpha"]) != (1, 1):
        return None
    return ops.add(ops.bmm(given["batch1"], given["batch2"]), given["self"])


def bound_masks(graph: fx.Graph, model: nn.Module) -> None:
    """Those before a softmax that do not depend on the input become sums with a `MaskedGrid`."""
    masks, data = Masks(graph, model), data_nodes(graph)
    for node in [each for each in graph.nodes if each in masks.before_softmax and each in data]:
        if op_of(node) not in aten("add sub masked_fill") or not masks.begin_at(node):
            continue
        if (way := _way_to_softmax(node)) is not None:
            rule = _bound_fill if op_of(node) == "aten.masked_fill" else _bound_sum
            Ops(node, data, model).apply(partial(rule, way.pop(node)))
            for later, gain in way.items():
                later.meta[MARGIN] = _MARGIN / gain
        elif not masks.begin_at(node, is_foldable=True):  # A bias, and no mask.
            node.meta[WIDE] = True


def _way_to_softmax(node: Node) -> dict[Node, float] | None:
    """If its rows go only there: each node on the way, and what that is yet multiplied by."""
    gains, length = {node: 1.0}, example(node).shape[-1:]
    while (reader := only_reader(node)) is not None and not reader.kwargs.keys() & _CHANGING:
        op, number = op_of(reader), next(iter(reader.args[1:]), None)
        if op == "aten.softmax":
            return gains if number in (-1, example(reader).dim() - 1) else None
        if op in aten("mul div") and isinstance(number, int | float) and number > 0:
            factor = number if op == "aten.mul" else 1 / number
            gains = {each: gain * factor for each, gain in gains.items()}
        elif op not in _KEEPING_ROWS or example(reader).shape[-1:] != length:
            break
        gains[node := reader] = 1.0
    return None


def _bound_sum(gain: float, ops: Ops, given: dict[str, Any]) -> Node | None:
    if all(map(ops.is_data, operands := (given["self"], given["other"]))) or given["alpha"] != 1:
        return None
    scores, mask = operands if ops.is_data(operands[0]) else operands[::-1]
    if op_of(ops.node) == "aten.sub":
        scores, mask = (scores, ops.neg(mask)) if scores is operands[0] else (ops.neg(scores), mask)
    if earlier := _parts_of(ops, scores):  # Only both masks show which rows are all masked.
        scores, mask = earlier[0], ops.add(earlier[1], mask)
    return _masked(gain, ops, scores, mask)


def _bound_fill(gain: float, ops: Ops, given: dict[str, Any]) -> Node | None:
    is_deep = isinstance(given["value"], int | float) and given["value"] * gain <= -_DEEP
    if ops.is_data(given["mask"]) or not is_deep:
        return None
    # A fill drops the scores, as a sum does only from that size on.
    scores, mask = given["self"], _added(ops, given["mask"], min(given["value"], -_ABSORBING))
    if earlier := _parts_of(ops, scores):
        scores, mask = earlier[0], ops.where(given["mask"], mask, earlier[1])
    return _masked(gain, ops, scores, mask)


def _masked(gain: float, ops: Ops, scores: Node, mask: Node) -> Node:
    parts = scores, mask
    # Such a row has lost its scores, and so gets equal shares.
    if MARGIN not in scores.meta:  # Or they have infinities already.
        scores = _without_rows(ops, scores, mask, -_ABSORBING)
    # A softmax ignores what a whole row has in common. So no row is left all masked.
    mask = ops.clamp_min(mask, torch.finfo(example(ops.node).dtype).min / 2)
    mask = ops.sub(mask, ops.amax(mask, [-1], True))
    mask = ops.threshold(mask, -_DEEP / gain, -math.inf)
    ops.notes = lambda: {WIDE: True, MARGIN: _MARGIN / gain, _PARTS: parts}
    return ops.add(scores, mask)


def _parts_of(ops: Ops, scores: Node) -> tuple[Node, Node] | None:
    """Masked scores without their mask, and that mask, each through the ops that came after it."""
    steps = []
    while _PARTS not in scores.meta:
        if MARGIN not in scores.meta or op_of(scores) == "aten.masked_fill":
            return None
        steps.append(scores)
        scores = next(each for each in scores.all_input_nodes if MARGIN in each.meta)
    bare, mask = scores.meta[_PARTS]
    if steps and (known := ops.known(mask)) is not None and known.min() > -_DEEP:
        return None  # A bias, which takes less flash by itself.
    for step in reversed(steps):
        before, bare = bare, ops.again(step, scores, bare)
        if op_of(step) in _RESHAPES:
            mask = ops.reshape(ops.expand(mask, _sizes(ops, before)), _sizes(ops, bare))
        elif op_of(step) in aten("mul div"):
            mask = ops.again(step, scores, mask)
        scores = step
    return bare, mask


def _sizes(ops: Ops, x: Node) -> list[Any]:
    return [n if type(n) is int else ops.sym_size(x, at) for at, n in enumerate(example(x).shape)]


RULES: dict[str, Rule] = {
    "aten.scaled_dot_product_attention": _attention,
    "aten.baddbmm": _product_and_sum,
}
