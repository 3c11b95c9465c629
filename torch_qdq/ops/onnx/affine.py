"""The affine ops: QuantizeLinear and DequantizeLinear where those give the same bits."""

from contextvars import ContextVar
from typing import Any

import torch

from torch_qdq.ops.onnx.arithmetic import rounded, saturated, spread, working_type
from torch_qdq.ops.onnx.values import Value

# QuantizeLinear leaves the code of NaN open, but a test beside it prevents integer kernels.
HANDLES_NAN = ContextVar("HANDLES_NAN", default=True)

_CODE_DTYPES = torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32
_BLOCKS_AND_16_BITS_SINCE = 21


def _has_operator(input: Value, codes: torch.dtype, block_size: int | None) -> bool:
    if block_size is not None and input.rank == 1:
        return False  # ONNX Runtime takes the scale of a single block for that of a tensor.
    is_old = block_size is None and codes.itemsize != 2
    return is_old or input.graph.opset_version >= _BLOCKS_AND_16_BITS_SINCE


def _is_exact_as_operator(
    input: Value, codes: torch.dtype, *, round_mode: str, reciprocal: bool, **options: Any
) -> bool:
    return (
        (round_mode, reciprocal) == ("HALF_TO_EVEN", False)
        and input.dtype != torch.float64
        and codes != torch.int32
        and _has_operator(input, codes, options["block_size"])
    )


def _linear_operator(
    op_type: str,
    input: Value,
    parameters: list[Value],
    dtype: torch.dtype,
    axis: int | None,
    block_size: int | None,
) -> Value:
    """Unlike ours, these operators need the scale and the zero point in the same shape."""
    per_group = next((each for each in parameters if each.rank > 0), None)
    attributes = {}
    if axis is None or per_group is None:
        parameters = [each.reshape([]) if each.rank else each for each in parameters]
    else:
        parameters = [
            each if each.rank else each.node("Expand", per_group.sizes(), shape=per_group.shape)
            for each in parameters
        ]
        attributes = {"axis": axis % input.rank} | (
            {"block_size": block_size} if block_size else {}
        )
    return input.node(op_type, *parameters, dtype=dtype, shape=input.shape, **attributes)


def quantize_affine(
    input: Value, scale: Value, zero_point: Value | None, dtype: torch.dtype, **options: Any
) -> Value:
    limits, grouping = torch.iinfo(dtype), (options["axis"], options["block_size"])
    lowest = limits.min if options["quant_min"] is None else options["quant_min"]
    highest = limits.max if options["quant_max"] is None else options["quant_max"]
    x = input.cast(working_type(input.dtype))
    scale, zero_point = scale.cast(x.dtype), zero_point or input.constant(0, dtype)

    if _is_exact_as_operator(input, dtype, **options):
        x = x.is_nan().where(0, x) if HANDLES_NAN.get() else x
        parameters = [scale, zero_point.cast(dtype)]
        codes = _linear_operator("QuantizeLinear", x, parameters, dtype, *grouping)
        if (lowest, highest) == (limits.min, limits.max):
            return codes
        codes = codes.cast(torch.int32) if dtype.itemsize == 2 else codes  # For ONNX Runtime.
        bounds = (codes.constant(each, codes.dtype) for each in (lowest, highest))
        return codes.node("Clip", *bounds).cast(dtype)

    scale = spread(scale, x, *grouping)
    # ONNX Runtime would turn x * (1 / scale) into a division.
    ratio = x * (scale / scale / scale) if options["reciprocal"] else x / scale
    steps = rounded(ratio.is_nan().where(0, ratio), options["round_mode"])
    carrier = torch.float64 if dtype == torch.int32 else x.dtype
    offset = spread(zero_point.cast(carrier), x, *grouping)
    return saturated(steps.cast(carrier) + offset, lowest, highest, dtype)


def dequantize_affine(
    input: Value,
    scale: Value,
    zero_point: Value | None,
    *,
    axis: int | None,
    block_size: int | None,
    dtype: torch.dtype,
) -> Value:
    if input.dtype == torch.float16:
        return input.cast(dtype)
    scale = scale.cast(working_type(dtype))
    may_wrap = input.dtype == torch.int32 and zero_point is not None
    if dtype != torch.float64 and not may_wrap and _has_operator(input, input.dtype, block_size):
        parameters = [scale, zero_point.cast(input.dtype)] if zero_point else [scale]
        real = _linear_operator(
            "DequantizeLinear", input, parameters, scale.dtype, axis, block_size
        )
        return real.cast(dtype)
    steps = input.cast(torch.int64)
    if zero_point is not None:
        steps -= spread(zero_point.cast(torch.int64), input, axis, block_size)
    return (steps.cast(scale.dtype) * spread(scale, input, axis, block_size)).cast(dtype)


def fake_quantize_affine(
    input: Value, scale: Value, zero_point: Value | None, **options: Any
) -> Value:
    dtype = next(
        each
        for each in _CODE_DTYPES
        if torch.iinfo(each).min <= options["quant_min"]
        and options["quant_max"] <= torch.iinfo(each).max
    )
    # Runtimes match a pair of operators by their having the same parameters.
    zero_point = (zero_point or input.constant(0, dtype)).cast(dtype)
    codes = quantize_affine(input, scale, zero_point, dtype, **options)
    x = input.cast(working_type(input.dtype))
    grouping = {name: options[name] for name in ("axis", "block_size")}
    real = dequantize_affine(codes, scale, zero_point, dtype=x.dtype, **grouping)
    if HANDLES_NAN.get() or not _is_exact_as_operator(input, dtype, **options):
        real = x.is_nan().where(x, real)
    return real.cast(input.dtype)


def numeric_verify(
    input: Value,
    reference: Value,
    scale: Value | None,
    zero_point: Value | None,
    *,
    tolerance: float,
    debug_mode: bool,
    axis: int | None,
) -> Value:
    scale = scale or input.constant(1, torch.float32)
    real = dequantize_affine(
        input, scale, zero_point, axis=axis, block_size=None, dtype=torch.float32
    )
    return real - reference.cast(torch.float32)
