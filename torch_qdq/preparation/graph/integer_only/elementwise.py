"""Ops that are a few kernels in a row."""

import math
from typing import Any

from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, example
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule

_MOST_FILL = 128  # It has to lie on the grid of the other values.


def _division(ops: Ops, given: dict[str, Any]) -> Node | None:
    divisor = given["other"]
    if not isinstance(divisor, Node) or ops.is_data(divisor) or given.get("rounding_mode"):
        return None
    is_alike = getattr(example(divisor), "dtype", None) == example(ops.node).dtype
    return ops.mul(given["self"], ops.reciprocal(divisor)) if is_alike else None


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


RULES: dict[str, Rule] = {
    "aten.div": _division,
    "aten.square": _square,
    "aten.pow": _square,
    "aten.sum": _sum,
    "aten.prelu": _prelu,
    "aten.pad": _padding,
    "aten.constant_pad_nd": _padding,
}
