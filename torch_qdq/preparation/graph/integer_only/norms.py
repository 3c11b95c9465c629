"""Brings each normalization to a LayerNorm or an RMSNorm over the last axis."""

import math
from typing import Any

import torch
from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, arguments_of, example, only_reader, op_of
from torch_qdq.preparation.graph.integer_only.writing import Ops, Rule
from torch_qdq.preparation.graph.precision import is_square
from torch_qdq.targets.families import NORMS, aten


def _affine(ops: Ops, x: Node, weight: Any, bias: Any) -> Node:
    if weight is not None:
        x = ops.mul(x, weight)
        if bias is not None:
            x.meta[WIDE] = True
    return x if bias is None else ops.add(x, bias)


def _norm(ops: Ops, given: dict[str, Any]) -> Node | None:
    """Over several axes, or with a weight that depends on the input."""
    shape, weight, bias = given["normalized_shape"], given["weight"], given.get("bias")
    is_plain = len(shape) == 1 and not (ops.is_data(weight) or ops.is_data(bias))
    if is_plain or not all(type(size) is int for size in shape):
        return None
    rows, size = ops.flatten(given["input"], -len(shape)), [math.prod(shape)]
    if "bias" in given:
        rows = ops.layer_norm(rows, size, None, None, given["eps"])
    else:
        rows = ops.rms_norm(rows, size, None, given["eps"])
    return _affine(ops, ops.unflatten(rows, -1, shape), weight, bias)


def _group_norm(ops: Ops, given: dict[str, Any]) -> Node | None:
    x, shape = given["input"], list(example(given["input"]).shape[1:])
    if not (given.get("use_input_stats", True) and all(type(size) is int for size in shape)):
        return None
    groups = given.get("num_groups", shape[0])
    rows = ops.reshape(x, [-1, groups, size := math.prod(shape) // groups])
    rows = ops.reshape(ops.layer_norm(rows, [size], None, None, given["eps"]), [-1, *shape])
    weight, bias = (
        given[name] and ops.reshape(given[name], [-1, *[1] * len(shape[1:])])
        for name in ("weight", "bias")
    )
    return _affine(ops, rows, weight, bias)


def _written_out(ops: Ops, given: dict[str, Any]) -> Node | None:
    """`x * rsqrt(mean(x * x) + eps)`, or the same with a division. `x` may have been centred."""
    is_product = op_of(ops.node) == "aten.mul"
    pair = given["self"], given["other"]
    for x, root in (pair, pair[::-1]) if is_product else (pair,):
        if _op(root) != ("aten.rsqrt" if is_product else "aten.sqrt"):
            continue
        total, eps = root.args[0], 0.0
        if _op(total) == "aten.add" and isinstance(total.args[1], float) and not total.kwargs:
            total, eps = total.args
        if (norm := _with_variance(ops, x, total, eps)) is not None:
            return norm
        if (axis := _axis_of(total, "aten.mean")) is None:
            continue
        square, size = total.args[0], example(x).size(axis)
        if is_square(square) and _is_same(square.args[0], x) and type(size) is int:
            return _normalized(ops, x, axis, eps)
    return None


def _with_variance(ops: Ops, x: Any, variance: Any, eps: float) -> Node | None:
    """For `x` that is `y - y.mean()`, and the `y.var()` of that."""
    axis = _axis_of(variance, "aten.var")
    if axis is None or not (_is_centred(x, axis) and _is_same(variance.args[0], x.args[0])):
        return None
    options, size = arguments_of(variance), example(x).size(axis)
    lost = options.get("unbiased", options.get("correction"))
    if type(size) is not int or (share := 1 - (1 if lost is None else lost) / size) <= 0:
        return None
    norm = _normalized(ops, x, axis, eps * share)
    return norm if share == 1 else ops.mul(norm, math.sqrt(share))


def _is_centred(x: Any, axis: int) -> bool:
    mean: Any = x.args[1] if _op(x) == "aten.sub" and not x.kwargs else None
    return _axis_of(mean, "aten.mean") == axis and _is_same(mean.args[0], x.args[0])


def _unit_length(ops: Ops, given: dict[str, Any]) -> Node | None:
    """`F.normalize`, or a division by the norm."""
    x, length, eps = given["self"], given["other"], 0.0
    length = length.args[0] if _op(length) == "aten.expand_as" else length
    if _op(length) == "aten.clamp_min" and isinstance(length.args[1], float):
        length, eps = length.args
    axis = _axis_of(length, "aten.linalg_vector_norm")
    if axis is None or length.args[0] is not x or arguments_of(length)["ord"] != 2 or eps > 1e-6:
        return None
    if type(size := example(x).size(axis)) is not int:
        return None
    rows = ops.rms_norm(ops.movedim(x, axis, -1), [size], None, 1e-24)
    return ops.mul(ops.movedim(rows, -1, axis), size**-0.5)


def _normalized(ops: Ops, x: Any, axis: int, eps: float) -> Node:
    is_centred = _is_centred(x, axis)
    size, rows = [example(x).size(axis)], ops.movedim(x.args[0] if is_centred else x, axis, -1)
    if is_centred:
        return ops.movedim(ops.layer_norm(rows, size, None, None, eps), -1, axis)
    return ops.movedim(ops.rms_norm(rows, size, None, eps), -1, axis)


def _with_its_gains(ops: Ops, given: dict[str, Any]) -> Node | None:
    """A product of a bare norm and a weight, which then needs no grid between the two."""
    for x, weight in (given["self"], given["other"]), (given["other"], given["self"]):
        norm = _uncast(x)
        while _op(norm) == "aten.movedim" and norm.args[1:] == (-1, -1):
            norm = norm.args[0]
        if _op(norm) not in NORMS or only_reader(x) is None or ops.is_data(weight):
            continue
        options = arguments_of(norm)
        fits = list(getattr(example(weight), "shape", ())) == list(options["normalized_shape"])
        if fits and options["weight"] is None and options.get("bias") is None:
            rest = [options["eps"]] if op_of(norm) == "aten.rms_norm" else [None, options["eps"]]
            write = getattr(ops, op_of(norm).removeprefix("aten."))
            return write(options["input"], options["normalized_shape"], weight, *rest)
    return None


def _op(value: Any) -> str | None:
    return op_of(value) if isinstance(value, Node) else None


def _axis_of(node: Any, reduction: str) -> int | None:
    """From the end."""
    options = arguments_of(node) if _op(node) == reduction else {}
    if not options.get("keepdim") or len(options["dim"] or ()) != 1:
        return None
    return options["dim"][0] % example(node).dim() - example(node).dim()


def _uncast(value: Any) -> Any:
    while _op(value) in aten("to type_as") and example(value.args[0]).dtype == torch.float32:
        value = value.args[0]
    return value


def _is_same(a: Any, b: Any) -> bool:
    """Code may work out `x - mean` twice."""
    a, b = _uncast(a), _uncast(b)
    return a is b or (_op(a) == _op(b) == "aten.sub" and (a.args, a.kwargs) == (b.args, b.kwargs))


def _quotient(ops: Ops, given: dict[str, Any]) -> Node | None:
    if given.get("rounding_mode"):
        return None
    return _written_out(ops, given) or _unit_length(ops, given)


WRITTEN_OUT: dict[str, Rule] = {"aten.mul": _written_out, "aten.div": _quotient}
RULES: dict[str, Rule] = {
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(aten("group_norm instance_norm"), _group_norm),
    "aten.mul": _with_its_gains,
}
