"""Lets Inductor fuse the elementwise ops with their neighbours, where the bits stay the same.

A small op still checks the parameters and derives each group's grid, so only the `apply` step of a
formula is restated here. Any other call keeps our kernel. That includes half types, whose roundings
Inductor skips between fused ops, and CUDA, where Triton fuses multiplies and adds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config, lowering
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as ir

from torch_qdq.ops.library import keyword_defaults, ops

Buffer = Any  # A tensor in Inductor's graph.
Value = Any  # One element of it.

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "HALF_TO_EVEN": lambda v: ir.round(v),
    "HALF_UP": lambda v: ir.floor(v + _constant(0.5)),
}
_SHORT_CODES = (torch.uint8, torch.int8, torch.int16)


def _constant(value: float) -> Value:
    return ir.constant(value, torch.float32)


def _clamp(v: Value, lo: Value, hi: Value) -> Value:
    v = ir.where(ir.lt(hi, v), hi, v)
    return ir.where(ir.lt(v, lo), lo, v)


def _has_elementwise_neighbour() -> bool:
    node: Any = V.graph.current_node
    return any(
        torch.Tag.pointwise in getattr(neighbour.target, "tags", ())
        for neighbour in (node.args[0], *node.users)
    )


def _groups_to_fuse(input: Buffer, parameters: Sequence[Buffer], options: dict[str, Any]) -> Any:
    """How many groups there are, or None if the call is one for our kernel."""
    given = [each for each in parameters if each is not None]
    axis, shape = options["axis"], input.get_size()
    if not (
        all(each.get_device().type == "cpu" for each in (input, *given))
        and config.cpu_backend == "cpp"
        and config.cpp.enable_floating_point_contract_flag == "off"
        and not config.cpp.enable_unsafe_math_opt_flag
        and options["block_size"] is None
        and options.get("round_mode", "HALF_TO_EVEN") in _ROUNDINGS
        and (axis is None or -len(shape) <= axis < len(shape))
        and input.get_numel() != 0
        and _has_elementwise_neighbour()
    ):
        return None
    groups = 1 if axis is None else shape[axis]
    is_groups = V.graph.sizevars.statically_known_list_equals
    fits = all(not each.get_size() or is_groups(each.get_size(), [groups]) for each in given)
    return groups if fits else None


def _fallback(op: torch._ops.OpOverload) -> Callable[..., Any]:
    return lowering.fallback_handler(op, add_to_fallback_set=False)


def _elementwise(
    apply: Callable[..., Value],
    input: Buffer,
    grid: Sequence[Buffer],
    axis: int | None,
    dtype: torch.dtype = torch.float32,
) -> Buffer:
    shape = [1] * len(input.get_size())
    if axis is not None:
        shape[axis] = input.get_size()[axis]
    fields = (lowering.expand(lowering.view(field, shape), input.get_size()) for field in grid)
    return lowering.make_pointwise(apply, override_return_dtype=dtype)(input, *fields)


def _fuses(op: torch._ops.OpOverload) -> Callable[[Callable[..., Buffer]], None]:
    """Registers a function that gets all the options, and returns None to keep our kernel."""

    def register(fuse: Callable[..., Buffer]) -> None:
        def lower(*args: Any, **options: Any) -> Buffer:
            options = keyword_defaults(op) | options
            fused = fuse(options, *args)
            return _fallback(op)(*args, **options) if fused is None else fused

        lowering.lowerings[op] = lower

    return register


@_fuses(ops.quantize_and_dequantize.default)
def _quantize_and_dequantize(
    options: dict[str, Any], input: Buffer, input_min: Buffer = None, input_max: Buffer = None
) -> Buffer:
    if input_min is None or input_max is None or options["range_given"] is False:
        return None
    groups = _groups_to_fuse(input, (input_min, input_max), options)
    if groups is None or input.get_dtype() != torch.float32:
        return None
    width = (options[name] for name in ("signed_input", "num_bits", "narrow_range"))
    grid = _fallback(ops._range_grid.default)(input_min, input_max, groups, *width)

    def apply(x: Value, lo: Value, hi: Value, scale: Value, step: Value) -> Value:
        return _ROUNDINGS[options["round_mode"]](_clamp(x, lo, hi) * scale) * step

    return _elementwise(apply, input, grid, options["axis"])


def _affine_grid(
    options: dict[str, Any], input: Buffer, parameters: Sequence[Buffer], codes: tuple[int, int]
) -> Sequence[Buffer] | None:
    groups = _groups_to_fuse(input, parameters, options)
    if groups is None or not all(type(code) is int and abs(code) <= 2**23 for code in codes):
        return None
    return _fallback(ops._affine_grid.default)(*parameters, groups, *codes)


def _clamped_steps(options: dict[str, Any], x: Value, grid: Sequence[Value]) -> Value:
    scale, inverse, _, lowest, highest = grid
    ratio = x * inverse if options["reciprocal"] else ir.truediv(x, scale)
    steps = _ROUNDINGS[options["round_mode"]](ratio)
    return _clamp(ir.where(ir.eq(steps, steps), steps, _constant(0)), lowest, highest)


@_fuses(ops.fake_quantize_affine.default)
def _fake_quantize_affine(
    options: dict[str, Any], input: Buffer, scale: Buffer, zero_point: Buffer = None
) -> Buffer:
    if input.get_dtype() != torch.float32:
        return None

    def apply(x: Value, *grid: Value) -> Value:
        y = (_clamped_steps(options, x, grid) + _constant(0)) * grid[0]
        return ir.where(ir.eq(x, x), y, x)

    codes = options["quant_min"], options["quant_max"]
    grid = _affine_grid(options, input, (scale, zero_point), codes)
    return grid and _elementwise(apply, input, grid, options["axis"])


@_fuses(ops.dequantize_affine.default)
def _dequantize_affine(
    options: dict[str, Any], input: Buffer, scale: Buffer, zero_point: Buffer = None
) -> Buffer:
    if input.get_dtype() not in _SHORT_CODES or options["dtype"] != torch.float32:
        return None

    def apply(
        code: Value, scale: Value, inverse: Value, zero_point: Value, *limits: Value
    ) -> Value:
        return (ir.to_dtype(code, torch.float32, src_dtype=input.get_dtype()) - zero_point) * scale

    codes = torch.iinfo(input.get_dtype())
    grid = _affine_grid(options, input, (scale, zero_point), (codes.min, codes.max))
    return grid and _elementwise(apply, input, grid, options["axis"])


# These two only spell out `dtype`. AOTInductor would write the default as an int, and not load it.


@_fuses(ops.dequantize.default)
def _dequantize(options: dict[str, Any], *args: Buffer) -> None:
    return None


@_fuses(ops.quantize_affine.default)
def _quantize_affine(
    options: dict[str, Any],
    input: Buffer,
    scale: Buffer,
    zero_point: Buffer = None,
    dtype: torch.dtype = torch.int8,
) -> Buffer:
    return _fallback(ops.quantize_affine.default)(input, scale, zero_point, dtype, **options)
