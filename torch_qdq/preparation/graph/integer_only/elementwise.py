"""Ops that are a few kernels in a row."""

import math
from typing import Any

from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, example, is_float, op_of
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule
from torch_qdq.targets.families import aten

_MOST_FILL = 128  # It has to lie on the grid of the other values.


def _division(ops: Ops, given: dict[str, Any]) -> Node | None:
    x, divisor = given["self"], given["other"]
    if not ops.is_data(x) or ops.is_data(divisor) or given.get("rounding_mode"):
        return None
    if not is_float(x):  # A camera's bytes, or a microphone's samples.
        return ops.div(ops.to(x, example(ops.node).dtype), divisor)
    is_alike = getattr(example(divisor), "dtype", None) == example(ops.node).dtype
    return ops.mul(x, ops.reciprocal(divisor)) if is_alike else None


def _square(ops: Ops, given: dict[str, Any]) -> Node | None:
    x = given["self"]
    return ops.mul(x, x) if given.get("exponent", 2) == 2 else None


def _sum(ops: Ops, given: dict[str, Any]) -> Node | None:
    x = given["self"]
    axes = given.get("dim") or [*range(example(x).dim())]
    count = math.prod(example(x).size(axis) for axis in axes)
    if type(count) is not int or given["dtype"] is not None:
        return None
    return ops.mul(ops.mean(x, axes, given.get("keepdim", False)), count)


def _gated_halves(ops: Ops, given: dict[str, Any]) -> Node | None:
    x, axis = given["self"], given["dim"]
    if type(size := example(x).size(axis)) is not int:
        return None
    return ops.mul(ops.slice(x, axis, 0, size // 2), ops.sigmoid(ops.slice(x, axis, size // 2)))


def _extreme(ops: Ops, given: dict[str, Any]) -> list[Node] | None:
    """The values of `x.max(dim)`, if nothing reads its indices."""
    if "dim" not in given or any(each.args[1] and each.users for each in ops.node.users):
        return None
    reduce = ops.amax if op_of(ops.node) == "aten.max" else ops.amin
    return [reduce(given["self"], [given["dim"]], given["keepdim"])] * 2


def _blank(ops: Ops, given: dict[str, Any]) -> Node:
    """It takes only its shape from the input."""
    like = given["self"]
    shape = given.get("size") or [
        size if type(size) is int else ops.sym_size(like, axis)
        for axis, size in enumerate(example(ops.node).shape)
    ]
    return ops.full(shape, 0)


def _prelu(ops: Ops, given: dict[str, Any]) -> Node:
    x = given["self"]
    slopes = ops.reshape(given["weight"], [-1, *[1] * (example(x).dim() - 2)])
    return ops.add(ops.relu(x), ops.mul(ops.clamp_max(x, 0.0), slopes))


def _padding(ops: Ops, given: dict[str, Any]) -> Node | None:
    """With a value other than zero."""
    value = given["value"]
    if not (isinstance(value, int | float) and 0 < abs(value) <= _MOST_FILL):
        return None
    ops.notes = lambda: {WIDE: True}
    lowered = ops.sub(given["self"], value)
    return ops.add(ops.constant_pad_nd(lowered, given["pad"]), value)


BLANKS: dict[str, Rule] = dict.fromkeys(aten("new_zeros zeros_like"), _blank)
RULES: dict[str, Rule] = {
    "aten.glu": _gated_halves,
    "aten.max": _extreme,
    "aten.min": _extreme,
    "aten.div": _division,
    "aten.square": _square,
    "aten.pow": _square,
    "aten.sum": _sum,
    "aten.prelu": _prelu,
    "aten.pad": _padding,
    "aten.constant_pad_nd": _padding,
}
