"""Floats to affine codes: ONNX's QuantizeLinear and LiteRT's QUANTIZE."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._integration import (
    OnnxForm,
    OpDefinition,
    register,
)
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.shared import (
    CONVERTERS,
    PARAMETERS,
    is_exact_as_operator,
    linear_operator,
    valid_zero_point,
)
from torch_qdq.ops.arguments import (
    Integers,
    Reals,
    as_dtype,
    check_tensor,
)
from torch_qdq.ops.onnx_options import HANDLES_NAN
from torch_qdq.ops.onnx_steps import rounded, saturated, spread, working_type


def quantize_affine(
    input: Tensor,
    scale: Reals,
    zero_point: Integers | None = None,
    dtype: torch.dtype = torch.int8,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    round_mode: str = "HALF_TO_EVEN",
    reciprocal: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `clamp(round(input / scale) + zero_point, quant_min, quant_max)` as `dtype`.

    The defaults give ONNX Runtime's QuantizeLinear.

    Args:
        input: float16, bfloat16, float32 or float64. NaN gives the zero point.
        scale: Positive and finite.
        zero_point: An integer in `quant_min..quant_max`. None is 0.
        dtype: The codes' type: uint8, int8, uint16, int16 or int32.
        axis: Gives each index along this axis its own parameters. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own parameters.
        quant_min: The lowest code. None is that of `dtype`.
        quant_max: The highest code. None is that of `dtype`.
        round_mode: "HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO" or "HALF_UP".
        reciprocal: Multiplies by `1 / scale` instead of dividing, as XNNPACK and torch do.
        out: Where to write the codes.
    """
    return _call(
        input,
        scale,
        zero_point,
        dtype,
        axis,
        block_size,
        quant_min,
        quant_max,
        round_mode,
        reciprocal,
        out=out,
    )


def fake_codes(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    dtype: torch.dtype = torch.int8,
    **kwargs: Any,
) -> Tensor:
    return torch.empty_like(input, dtype=dtype)


def quantize_in_onnx(
    input: Value, scale: Value, zero_point: Value | None, dtype: torch.dtype, **options: Any
) -> Value:
    """QuantizeLinear where that gives the same bits, and otherwise plain arithmetic."""
    limits, grouping = torch.iinfo(dtype), (options["axis"], options["block_size"])
    lowest = limits.min if options["quant_min"] is None else options["quant_min"]
    highest = limits.max if options["quant_max"] is None else options["quant_max"]
    x = input.cast(working_type(input.dtype))
    scale, zero_point = scale.cast(x.dtype), zero_point or input.constant(0, dtype)

    if is_exact_as_operator(input, dtype, **options):
        x = x.is_nan().where(0, x) if HANDLES_NAN.get() else x
        parameters = [scale, zero_point.cast(dtype)]
        codes = linear_operator("QuantizeLinear", x, parameters, dtype, *grouping)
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


_call = register(
    OpDefinition(
        torch.ops.torch_qdq.quantize_affine.default,
        converters={"input": check_tensor, "dtype": as_dtype, **CONVERTERS},
        parameters=PARAMETERS,
        fake=fake_codes,
        onnx=OnnxForm(quantize_in_onnx, valid_parameters=valid_zero_point),
    )
)
