"""TensorFlow's quantize and dequantize, as plain arithmetic."""

import torch

from torch_qdq.ops.onnx.arithmetic import clamp, rounded, saturated, scale_reaching, spread
from torch_qdq.ops.onnx.values import Value

_AWAY = "HALF_AWAY_FROM_ZERO"
_FLOAT32 = torch.finfo(torch.float32)
_TOP_INT32_IN_FLOAT32 = 2147483520


def _larger(a: Value, b: Value) -> Value:
    return (a < b).select(b, a)


def _bounds(input: Value, axis: int | None, *bounds: Value) -> list[Value]:
    return [spread(each.cast(torch.float32), input, axis) for each in bounds]


def dequantize(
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


def quantize(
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
