"""Writes the ops that work element by element, on floats or on codes."""

import functools
from dataclasses import replace
from typing import Any

import torch

from torch_qdq.export.broadcasts import for_a_row
from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.integer.grid import Grid
from torch_qdq.targets.families import aten

_SAME_NAMES = "abs ceil cos exp floor log neg relu round rsqrt sign sin sqrt tanh"
_UNARY = {f"aten.{name}": name.upper() for name in _SAME_NAMES.split()} | {
    "aten.sigmoid": "LOGISTIC",
    "aten.hardswish": "HARD_SWISH",
    "aten.gelu": "GELU",
    "aten.leaky_relu": "LEAKY_RELU",
}
_ARITHMETIC = {
    f"aten.{name}": name.upper()
    for name in ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "atan2"]
} | {"aten.floor_divide": "FLOOR_DIV", "aten.remainder": "FLOOR_MOD"}
_COMPARISONS = {
    "aten.eq": "EQUAL",
    "aten.ne": "NOT_EQUAL",
    "aten.lt": "LESS",
    "aten.le": "LESS_EQUAL",
    "aten.gt": "GREATER",
    "aten.ge": "GREATER_EQUAL",
}
_LOGIC = {
    **dict.fromkeys(aten("logical_and bitwise_and mul minimum"), "LOGICAL_AND"),
    **dict.fromkeys(aten("logical_or bitwise_or add maximum"), "LOGICAL_OR"),
    **dict.fromkeys(aten("logical_not bitwise_not"), "LOGICAL_NOT"),
}
_FUSING = "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "ADD", "SUB", "MUL"


def builtin_for(op: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """That of a function of one element, with its options."""
    if op == "aten.gelu":
        return "GELU", {"approximate": options["approximate"] == "tanh"}
    if op == "aten.leaky_relu":
        return "LEAKY_RELU", {"alpha": options["negative_slope"]}
    return (_UNARY[op], {}) if op in _UNARY and not options.get("decimals") else None


def broadcast(add: Builder, code: str, *operands: Operand, **options: Any) -> Operand:
    shape = tuple(torch.broadcast_shapes(*(each.shape for each in operands)))
    ranked = [add.reshape(x, (1,) * (len(shape) - x.rank) + x.shape) for x in operands]
    leader = max(ranked, key=lambda x: (x.value.data is None, sum(size > 1 for size in x.shape)))
    inputs = [add.stored(x, leader.order) for x in ranked]
    inputs = [_without_repeats(each, leader.stored_shape) for each in inputs]
    inputs = [_beside_image(each, leader) if add.is_delegated else each for each in inputs]
    return add.op(code, inputs, Operand(inputs[-1], shape, leader.order), **options)


def _without_repeats(value: Any, other_shape: tuple[int, ...]) -> Any:
    """A constant that was expanded is then as small as it was, and suits any batch."""
    data = value.data
    for axis, size in enumerate(other_shape if data is not None else ()):
        if size > 1 and bool((data == data.narrow(axis, 0, 1)).all()):
            data = data.narrow(axis, 0, 1)
    return value if data is None else replace(value, shape=tuple(data.shape), data=data)


def _beside_image(value: Any, image: Operand) -> Any:
    if value.data is None or image.order != (0, 2, 3, 1) or value.shape[3] != image.stored_shape[3]:
        return value
    data = for_a_row(value.data, 3, 2, image.stored_shape[2])
    return value if data is value.data else replace(value, shape=tuple(data.shape), data=data)


def clamped(add: Builder, x: Operand, grid: Grid, *, may_fuse: bool = False) -> Operand:
    """To the codes of `grid`. `may_fuse` if nothing else reads `x`."""
    every = torch.iinfo(grid.dtype)
    lowest, highest = grid.lowest, grid.highest
    is_rectified = lowest >= grid.zero_point
    if lowest == grid.zero_point and not grid.fills_its_dtype:
        # The kernels round 6 in different ways, which agree unless it is near a tie.
        is_six = abs(6 / grid.scale - (highest - lowest)) < 0.49
        activation = "RELU6" if is_six else "RELU"
        producer = next(
            (each for each in add.graph.operators[::-1] if each.output is x.value), None
        )
        if may_fuse and producer is not None and producer.code in _FUSING:
            producer.options["fusedActivationFunction"] = activation
        elif (is_six or lowest != every.min) and add.is_delegated and grid.dtype == torch.int8:
            zero = add.constant(torch.tensor(grid.zero_point, dtype=grid.dtype), x.value.grid)
            x = broadcast(
                add, "ADD", x, zero, fusedActivationFunction=activation
            )  # It has no RELU.
        elif is_six or lowest != every.min:
            x = add.unary(activation, x)
        lowest, highest = every.min, every.max if is_six else highest
    for code, limit, end in ("MAXIMUM", lowest, every.min), ("MINIMUM", highest, every.max):
        if limit != end:
            x = broadcast(add, code, x, add.constant(torch.tensor(limit, dtype=grid.dtype), grid))
    x.value.is_rectified = is_rectified
    return x


def _unary(add: Builder, call: OpToWrite) -> Any:
    builtin = builtin_for(call.op, call.options)
    if builtin is None:
        return NotImplemented
    (code, options), x = builtin, add.operand(call.args[0], call.result.dtype)
    if code == "RSQRT":  # XNNPACK's gives NaN for 0.
        return broadcast(add, "DIV", add.operand(1.0, x.value.dtype), add.unary("SQRT", x))
    if call.result.is_floating_point() or code == "NEG":
        return add.unary(code, x, **options)
    return _on_integers(add, code, x)


def _on_integers(add: Builder, code: str, x: Operand) -> Operand:
    """For the builtins that take only floats."""
    typed = functools.partial(add.operand, dtype=x.value.dtype)
    is_signed = x.value.dtype.is_signed
    if code == "ABS" and is_signed:
        return broadcast(add, "MAXIMUM", x, add.unary("NEG", x))
    if code in ("RELU", "SIGN") and is_signed:
        x = broadcast(add, "MAXIMUM", x, typed(-1 if code == "SIGN" else 0))
    return broadcast(add, "MINIMUM", x, typed(1)) if code == "SIGN" else x


def _binary(add: Builder, call: OpToWrite) -> Any:
    dtype = call.result.dtype
    if dtype == torch.bool and call.op in _LOGIC:
        code, operands = _LOGIC[call.op], [add.operand(each, dtype) for each in call.args[:2]]
        return broadcast(add, code, *operands) if operands[1:] else add.unary(code, *operands)
    if call.op not in _ARITHMETIC or call.options.get("rounding_mode") == "trunc":
        return NotImplemented
    a, b = (add.operand(each, dtype) for each in call.args[:2])
    if call.options.get("alpha", 1) != 1:
        b = broadcast(add, "MUL", b, add.operand(call.options["alpha"], dtype))
    code = "FLOOR_DIV" if call.options.get("rounding_mode") else _ARITHMETIC[call.op]
    if code == "FLOOR_DIV" and a.value in add.as_int32 and _is_small_count(call.args[1]):
        narrow = replace(a, value=add.as_int32[a.value])  # LiteRT divides no int64.
        return add.operand(
            broadcast(add, code, narrow, add.operand(call.args[1], torch.int32)), dtype
        )
    if code == "POW" and isinstance(call.args[1], int | float) and call.args[1] == 2:
        code, b = "MUL", a
    options = {"potScaleInt16": False} if code in ("ADD", "SUB") else {}
    return broadcast(add, code, a, b, grid=call.grid, **options)


def _is_small_count(number: Any) -> bool:
    return isinstance(number, int) and 0 < number < 2**31


def _comparison(add: Builder, call: OpToWrite) -> Operand:
    examples: Any = [
        torch.empty([1] * each.rank, dtype=each.value.dtype) if isinstance(each, Operand) else each
        for each in call.args
    ]
    dtype = torch.promote_types(torch.result_type(*examples), torch.int32)
    operands = (add.operand(each, dtype) for each in call.args)
    return broadcast(add, _COMPARISONS[call.op], *operands, dtype=torch.bool)


def _where(add: Builder, call: OpToWrite) -> Any:
    if not call.args[1:]:
        return NotImplemented
    choices = (add.operand(each, call.result.dtype) for each in call.args[1:])
    return broadcast(add, "SELECT_V2", add.operand(call.args[0]), *choices)


def _clamp(add: Builder, call: OpToWrite) -> Operand:
    typed = functools.partial(add.operand, dtype=call.result.dtype)
    x = typed(call.args[0])
    for code, name in ("MAXIMUM", "min"), ("MINIMUM", "max"):
        limit = call.options.get(name, call.options.get(f"{name}_val"))
        x = x if limit is None else broadcast(add, code, x, typed(limit))
    return x


def _cast(add: Builder, call: OpToWrite) -> Any:
    """Codes stay as they are: they become floats only for ops that torch lacks for integers."""
    is_random = call.options.get("train")
    return NotImplemented if is_random else add.operand(call.args[0], call.result.dtype)


WRITERS = writers(
    {
        tuple(_UNARY): _unary,
        (*_ARITHMETIC, *_LOGIC): _binary,
        tuple(_COMPARISONS): _comparison,
        aten("where"): _where,
        aten("clamp clamp_min clamp_max hardtanh"): _clamp,
        aten("to _to_copy type_as clone detach alias contiguous dropout"): _cast,
    }
)
