"""TensorFlow's QuantizeAndDequantizeV2 and V3."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq._integration import (
    Derivative,
    Fusion,
    OnnxForm,
    OpDefinition,
    register,
    register_grid_op,
)
from torch_qdq._integration.definition import Arguments
from torch_qdq._integration.inductor import Buffer, Element
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.arguments import (
    Reals,
    as_optional_reals,
    check_tensor,
)
from torch_qdq.ops.derivatives import Gradients, Tangent, derivative_of_backward, zeros_where_needed
from torch_qdq.ops.onnx_steps import observed_range, rounded, scale_reaching, spread, working_type

_OPS = torch.ops.torch_qdq
_BACKWARD = _OPS._quantize_and_dequantize_backward.default
_RANGE = "input_min", "input_max"


def quantize_and_dequantize(
    input: Tensor,
    input_min: Reals | None = None,
    input_max: Reals | None = None,
    *,
    signed_input: bool = True,
    num_bits: int | Tensor = 8,
    range_given: bool | None = None,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int | None = None,
    block_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rounds `input` to a grid of `num_bits` that has a point at zero and covers a range.

    The gradient passes where `input_min <= input <= input_max`, or everywhere if the range is
    observed. The bounds get a gradient of zero.

    Args:
        input: float16, bfloat16, float32 or float64. The result has the same dtype.
        input_min: With `input_max`, the range to clamp to. If neither is passed, each group
            uses the range of its own finite values.
        input_max: See `input_min`.
        signed_input: Whether the grid has negative codes.
        num_bits: 1 to 61, or 62 if unsigned. May be a 0-d integer tensor.
        range_given: False ignores the bounds. None means "if bounds were passed".
        round_mode: "HALF_TO_EVEN" or "HALF_UP".
        narrow_range: Leaves out the lowest signed code, for a grid of -127..127.
        axis: Gives each index along this axis its own range. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own range.
        out: Where to write the result, which may be `input` itself.
    """
    # isinstance is slow to say no to a Tensor.
    is_tensor = type(num_bits) is not int and isinstance(num_bits, Tensor)
    call = _with_tensor_bits if is_tensor else _with_int_bits
    return call(
        input,
        input_min,
        input_max,
        signed_input,
        num_bits,
        range_given,
        round_mode,
        narrow_range,
        axis,
        block_size,
        out=out,
    )


def _observes_range(arguments: Arguments) -> bool:
    given = arguments.get("range_given")
    return given is False or (given is None and all(arguments.get(each) is None for each in _RANGE))


def _save(
    ctx: Any, output: Tensor, input: Tensor, input_min: Tensor | None, input_max: Tensor | None
) -> Gradients:
    ctx.clamps = input_min is not None and ctx.options["range_given"] is not False
    # A tangent of an ignored bound has to become zeros in the input's shape.
    return None if input_min is None and input_max is None else input, input_min, input_max


def _masked(ctx: Any, grad: Tensor, saved: Any) -> Tensor:
    if not ctx.clamps:
        return grad
    grouping = ctx.options["axis"], ctx.options["block_size"]
    return _call_backward(grad, *saved, *grouping)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    grad_input = _masked(ctx, grad, saved) if ctx.needs_input_grad[0] else None
    return grad_input, *zeros_where_needed(ctx, saved[1:], 1)


def _tangent(ctx: Any, saved: Any, tangent: Tangent, *others: Any) -> Tensor:
    if tangent is None:
        return torch.zeros_like(saved[0])
    return _masked(ctx, tangent, saved) if ctx.clamps else tangent.clone()


def _fused(
    fusion: Fusion, input: Buffer, input_min: Buffer, input_max: Buffer, **options: Any
) -> Buffer:
    if input_min is None or input_max is None or options["range_given"] is False:
        return None
    groups = fusion.count_groups(input, (input_min, input_max), options)
    if groups is None or input.get_dtype() != torch.float32:
        return None
    width = (options[name] for name in ("signed_input", "num_bits", "narrow_range"))
    grid = fusion.kernel(_OPS._range_grid.default)(input_min, input_max, groups, *width)

    def apply(x: Element, lo: Element, hi: Element, scale: Element, step: Element) -> Element:
        return fusion.roundings[options["round_mode"]](fusion.clamp(x, lo, hi) * scale) * step

    return fusion.elementwise(apply, input, grid, options["axis"])


def _in_onnx(
    input: Value,
    input_min: Value | None,
    input_max: Value | None,
    *,
    signed_input: bool,
    num_bits: int | Value,
    range_given: bool | None,
    round_mode: str,
    narrow_range: bool,
    axis: int | None,
    block_size: int | None,
) -> Value:
    x = input.cast(working_type(input.dtype))
    given = (input_min, input_max) if input_min and input_max and range_given is not False else None
    bounds = given or observed_range(x, axis, block_size)
    lo, hi = (spread(each.cast(x.dtype), x, axis, block_size) for each in bounds)
    qmin, qmax = _code_limits(x, num_bits, signed_input, narrow_range)

    low_scale, high_scale = scale_reaching(qmin, lo), scale_reaching(qmax, hi)
    low_rules = low_scale < high_scale
    scale = low_rules.where(low_scale, high_scale)
    step = low_rules.where(lo, hi) / low_rules.where(qmin, qmax)
    has_grid = (scale < torch.finfo(x.dtype).max) & (step >= torch.finfo(x.dtype).tiny)
    scale = has_grid.where(scale, x.like(0))
    step = has_grid.where(step, (step < 0).where(-1, x.like(1)) * 0)

    if given:
        lo, hi = low_rules.select(lo, qmin * step), low_rules.select(qmax * step, hi)
        x = (x > hi).select(hi, x)
        x = (x < lo).select(lo, x)
    y = rounded(x * scale, round_mode) * step
    return abs(x).equals(torch.inf).where(x, y).cast(input.dtype)


def _code_limits(
    x: Value, num_bits: int | Value, signed: bool, narrow: bool
) -> tuple[Value, Value]:
    bits = num_bits if isinstance(num_bits, Value) else x.constant(num_bits, torch.int64)
    shift = (bits.cast(torch.int64) - int(signed)).cast(torch.uint64)
    count = shift.like(1).node("BitShift", shift, direction="LEFT").cast(torch.int64)
    qmin = count * -1 + int(narrow) if signed else count.like(0)
    return qmin.cast(x.dtype), (count - 1).cast(x.dtype)


_DEFINITION = OpDefinition(
    _OPS.quantize_and_dequantize.default,
    converters={"input": check_tensor, **dict.fromkeys(_RANGE, as_optional_reals)},
    parameters=_RANGE,
    observes_range=_observes_range,
    range_parameters=_RANGE,
    derivative=Derivative(_backward, _tangent, _save),
    inductor=_fused,
    onnx=OnnxForm(_in_onnx),
)
_with_int_bits = register(_DEFINITION)
_with_tensor_bits = register(
    replace(_DEFINITION, op=_OPS.quantize_and_dequantize.tensor_bits, inductor=None)
)
_call_backward = register(
    OpDefinition(
        _BACKWARD,
        data=("grad", "input"),
        parameters=_RANGE,
        fake=lambda grad, input, *args: torch.empty_like(input),
        derivative=derivative_of_backward(_BACKWARD),
    )
)
register_grid_op(_OPS._range_grid.default, fields=4)
