"""TensorFlow's QuantizeV2 and Dequantize, which describe a grid by its range."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq import _groups
from torch_qdq._compat import is_func_transform_active
from torch_qdq._integration import (
    Derivative,
    OnnxForm,
    OpDefinition,
    Per,
    register,
)
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.dequantize import fake_floats
from torch_qdq.ops.arguments import (
    Reals,
    as_dtype,
    as_reals,
    check_tensor,
)
from torch_qdq.ops.derivatives import Gradients, Tangent
from torch_qdq.ops.onnx_steps import clamp, rounded, saturated, scale_reaching, spread

_AWAY = "HALF_AWAY_FROM_ZERO"
_FLOAT32 = torch.finfo(torch.float32)
_TOP_INT32_IN_FLOAT32 = 2147483520
_NO_RANGE_GRADIENT = (
    "quantize and dequantize are not differentiable in min_range and max_range. Detach "
    "them, or learn a scale through fake_quantize_affine or dequantize_affine."
)


def quantize(
    input: Tensor,
    min_range: Reals,
    max_range: Reals,
    dtype: torch.dtype,
    *,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool | None = None,
    axis: int | None = None,
    ensure_minimum_range: float = 0.01,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(codes, output_min, output_max)`.

    The range is adjusted before use, so give `dequantize` the bounds that come back and not the
    ones passed in. The arithmetic is float32, and nothing is differentiable.

    Args:
        input: float16, bfloat16, float32 or float64. NaN counts as 0.
        min_range: The low end of the range.
        max_range: The high end of the range.
        dtype: The codes' type: uint8, int8, uint16, int16 or int32.
        mode: "MIN_COMBINED", "MIN_FIRST" or "SCALED".
        round_mode: "HALF_AWAY_FROM_ZERO", or for SCALED also "HALF_TO_EVEN".
        narrow_range: For SCALED only. None is the op's original symmetric rule, a step of
            `max(|min|, |max|) / qmax`. False is TensorFlow 2's default and True its narrow form.
        axis: Gives each index along this axis its own range. None is per tensor.
        ensure_minimum_range: The least width of the range, relative to `max(1, |min|, |max|)`.
        out: Where to write the three results.
    """
    return _quantize(
        input,
        min_range,
        max_range,
        dtype,
        mode,
        round_mode,
        narrow_range,
        axis,
        ensure_minimum_range,
        out=out,
    )


def dequantize(
    input: Tensor,
    min_range: Reals,
    max_range: Reals,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool | None = None,
    axis: int | None = None,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the real values of codes, computed in float32 and cast to `dtype`.

    It is not differentiable in the range, and a backward pass that needs that raises.
    `dequantize_affine` has a gradient for its scale.

    Args:
        input: uint8, int8, uint16, int16 or int32.
        min_range: The low end of the range, as `quantize` returned it.
        max_range: The high end of the range, as `quantize` returned it.
        mode: "MIN_COMBINED", "MIN_FIRST" or "SCALED".
        narrow_range: For SCALED only. None is the op's original symmetric rule, a step of
            `max(|min|, |max|) / qmax`. False is TensorFlow 2's default and True its narrow form.
        axis: Gives each index along this axis its own range. None is per tensor.
        dtype: float16, bfloat16, float32 or float64.
        out: Where to write the result.
    """
    return _dequantize(input, min_range, max_range, mode, narrow_range, axis, dtype, out=out)


def _fake_of_quantize(
    input: Tensor,
    min_range: Tensor,
    max_range: Tensor,
    dtype: torch.dtype,
    *,
    axis: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    is_per_axis = axis is not None and _groups.has_axis(input.dim(), axis)
    output_min = input.new_empty(input.shape[axis or 0] if is_per_axis else (), dtype=torch.float32)
    return torch.empty_like(input, dtype=dtype), output_min, torch.empty_like(output_min)


def _save_range(
    ctx: Any, outputs: Any, input: Tensor, lo: Tensor, hi: Tensor, *args: Any
) -> Gradients:
    # quantize's bounds do not depend on its input.
    if input.is_floating_point() and not any(ctx.needs_input_grad[1:3]):
        ctx.mark_non_differentiable(*outputs)
    return lo, hi


def _range_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    floats = [grad for grad in grads if grad is not None and grad.is_floating_point()]
    if is_func_transform_active() and any(ctx.needs_input_grad[1:3]):
        raise NotImplementedError(_NO_RANGE_GRADIENT)  # torch.func cannot run the op below.
    bounds = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
    return None, *(
        _refuse_range_gradient(floats, bound) if needed else None for bound, needed in bounds
    )


def _range_tangent(ctx: Any, saved: Any, of_input: Tangent, *of_bounds: Tangent) -> Gradients:
    if any(each is not None for each in of_bounds):
        raise NotImplementedError(_NO_RANGE_GRADIENT)
    return None, None, None


# An op, so that it raises when a gradient arrives. torch.compile traces the backward of
# `quantize(w, w.min(), w.max())` whether or not it is used, and feeds unused outputs zeros.
@torch.library.custom_op(
    "torch_qdq::_refuse_range_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _refuse_range_gradient(grads: list[Tensor], bound: Tensor) -> Tensor:
    if any(grad.any() for grad in grads):
        raise NotImplementedError(_NO_RANGE_GRADIENT)
    return torch.zeros_like(bound)


_refuse_range_gradient.register_fake(lambda grads, bound: torch.empty_like(bound))


def _larger(a: Value, b: Value) -> Value:
    return (a < b).select(b, a)


def _bounds(input: Value, axis: int | None, *bounds: Value) -> list[Value]:
    return [spread(each.cast(torch.float32), input, axis) for each in bounds]


def _dequantize_in_onnx(
    input: Value,
    min_range: Value,
    max_range: Value,
    *,
    mode: str,
    narrow_range: bool | None,
    axis: int | None,
    dtype: torch.dtype,
) -> Value:
    codes, q = torch.iinfo(input.dtype), input.cast(torch.float32)
    lo, hi = _bounds(input, axis, min_range, max_range)
    if mode == "MIN_COMBINED":
        step = (hi - lo) / (lo.like(codes.max) - codes.min)
        return ((q + -codes.min) * step + lo).cast(dtype)
    if mode == "MIN_FIRST":
        step = ((hi - lo).cast(torch.float64) / (codes.max - codes.min)).cast(torch.float32)
        start = step.equals(0).select(lo, rounded(lo / step, _AWAY) * step)
        return ((start - step * codes.min) + q * step).cast(dtype)
    if narrow_range is None:
        step = _larger(abs(lo), abs(hi)) / codes.max
    elif codes.min == 0:
        step = hi / codes.max
    else:
        step = _larger(lo / (codes.min + narrow_range), hi / codes.max)
    return (q * step).cast(dtype)


def _quantize_in_onnx(
    input: Value,
    min_range: Value,
    max_range: Value,
    dtype: torch.dtype,
    *,
    mode: str,
    round_mode: str,
    narrow_range: bool | None,
    axis: int | None,
    ensure_minimum_range: float,
) -> tuple[Value, Value, Value]:
    codes, x = torch.iinfo(dtype), input.cast(torch.float32)
    x, highest = x.is_nan().where(0, x), codes.max
    lo, hi = _bounds(input, axis, min_range, max_range)
    reach = _larger(abs(lo), abs(hi))
    if mode == "SCALED" and narrow_range is None:
        narrow_range = codes.min < 0
        lo, hi = reach * -narrow_range, reach
    lo = (lo >= 0).where(0, lo)
    hi = _larger(hi, lo + _larger(reach, reach.like(1)) * ensure_minimum_range)
    hi = (hi <= 0).where(0, hi)

    if mode == "SCALED":
        least, most = lo.like(codes.min + bool(narrow_range)), lo.like(codes.max)
        scale = scale_reaching(least, lo).node("Min", scale_reaching(most, hi), _FLOAT32.max)
        lo, hi = least / scale, most / scale
        lo = (abs(lo) < _FLOAT32.tiny).where(0, lo)
        q = rounded(clamp(x, lo, hi) * scale, round_mode)
        q = q.is_nan().where(codes.min, q)
    else:
        width = (hi - lo).cast(torch.float64)
        scale = (width.like(codes.max - codes.min) / width).cast(torch.float32)
        if mode == "MIN_FIRST":
            q = rounded(x * scale, _AWAY) - (rounded(lo * scale, _AWAY) - codes.min)
            highest = min(highest, _TOP_INT32_IN_FLOAT32)
        else:
            v = (clamp(x, lo, hi) - lo) * scale
            q = rounded(v + codes.min, _AWAY) if codes.min < 0 else rounded(v, "HALF_UP")
        q = ((scale > 0) & scale.is_finite()).where(q, q.like(codes.min))
    return saturated(q, codes.min, highest, dtype), _reported(lo, x, axis), _reported(hi, x, axis)


def _reported(bound: Value, input: Value, axis: int | None) -> Value:
    if axis is None:
        return bound.reshape([])
    channels = input.sizes().take(input.constant([axis], torch.int64))
    flat = bound.reshape([-1], bound.shape[:1])
    return flat.node("Expand", channels, shape=(input.shape[axis],))


_RANGE = "min_range", "max_range"
_CONVERTERS: dict[str, Any] = {
    "input": check_tensor,
    "dtype": as_dtype,
    "min_range": as_reals,
    "max_range": as_reals,
}
_NOT_IN_THE_RANGE = Derivative(_range_backward, _range_tangent, _save_range)

_quantize = register(
    OpDefinition(
        torch.ops.torch_qdq.quantize.default,
        converters=_CONVERTERS,
        parameters=_RANGE,
        outputs=(Per.ELEMENT, Per.GROUP, Per.GROUP),
        fake=_fake_of_quantize,
        derivative=_NOT_IN_THE_RANGE,
        onnx=OnnxForm(_quantize_in_onnx),
    )
)
_dequantize = register(
    OpDefinition(
        torch.ops.torch_qdq.dequantize.default,
        converters=_CONVERTERS,
        parameters=_RANGE,
        fake=fake_floats,
        derivative=_NOT_IN_THE_RANGE,
        onnx=OnnxForm(_dequantize_in_onnx),
    )
)
