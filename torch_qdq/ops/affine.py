"""`real = (code - zero_point) * scale`, as in ONNX, LiteRT and PyTorch."""

import torch
from torch import Tensor

from torch_qdq.ops.arguments import (
    Data,
    Integers,
    Reals,
    as_data,
    as_integers,
    as_reals,
    check_is_dtype,
    check_tensor,
)
from torch_qdq.ops.caller import caller_of
from torch_qdq.ops.library import ops

_quantize_affine = caller_of(ops.quantize_affine.default)
_dequantize_affine = caller_of(ops.dequantize_affine.default)
_fake_quantize_affine = caller_of(ops.fake_quantize_affine.default)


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
    """
    check_tensor("input", input)
    check_is_dtype(dtype)
    return _quantize_affine(
        input,
        as_reals("scale", scale),
        as_integers("zero_point", zero_point),
        dtype,
        axis=axis,
        block_size=block_size,
        quant_min=quant_min,
        quant_max=quant_max,
        round_mode=round_mode,
        reciprocal=reciprocal,
    )


def dequantize_affine(
    input: Data,
    scale: Reals,
    zero_point: Integers | None = None,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns `(input - zero_point) * scale` as `dtype`. Differentiable in `scale`.

    Args:
        input: uint8, int8, uint16, int16 or int32. float16 is also taken, as in LiteRT, and is
            only converted: `scale` and `zero_point` are then ignored. May be a NumPy array.
        scale: Positive and finite.
        zero_point: An integer that fits the input's dtype. None is 0.
        axis: Gives each index along this axis its own parameters. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own parameters.
        dtype: float16, bfloat16, float32 or float64.
    """
    check_is_dtype(dtype)
    return _dequantize_affine(
        as_data("input", input),
        as_reals("scale", scale),
        as_integers("zero_point", zero_point),
        axis=axis,
        block_size=block_size,
        dtype=dtype,
    )


def fake_quantize_affine(
    input: Tensor,
    scale: Reals,
    zero_point: Integers | None = None,
    *,
    quant_min: int = -128,
    quant_max: int = 127,
    axis: int | None = None,
    block_size: int | None = None,
    round_mode: str = "HALF_TO_EVEN",
    reciprocal: bool = False,
) -> Tensor:
    """`quantize_affine` and then `dequantize_affine` in one pass, except that NaN stays NaN.

    The arguments are those of `quantize_affine`, and the codes may span up to int32. The
    gradient of `input` passes where the code needs no clamping. That of `scale` is the one of
    learned step size quantization, with no gradient scaling.
    """
    check_tensor("input", input)
    return _fake_quantize_affine(
        input,
        as_reals("scale", scale),
        as_integers("zero_point", zero_point),
        quant_min=quant_min,
        quant_max=quant_max,
        axis=axis,
        block_size=block_size,
        round_mode=round_mode,
        reciprocal=reciprocal,
    )
