"""TensorFlow's QuantizeV2 and Dequantize, which describe a grid by its range."""

import torch
from torch import Tensor

from torch_qdq.ops.arguments import Reals, as_reals, check_is_dtype, check_tensor
from torch_qdq.ops.caller import caller_of
from torch_qdq.ops.library import ops

_quantize = caller_of(ops.quantize.default)
_dequantize = caller_of(ops.dequantize.default)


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
    """
    check_tensor("input", input)
    check_is_dtype(dtype)
    return _quantize(
        input,
        as_reals("min_range", min_range),
        as_reals("max_range", max_range),
        dtype,
        mode=mode,
        round_mode=round_mode,
        narrow_range=narrow_range,
        axis=axis,
        ensure_minimum_range=ensure_minimum_range,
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
    """
    check_tensor("input", input)
    check_is_dtype(dtype)
    return _dequantize(
        input,
        as_reals("min_range", min_range),
        as_reals("max_range", max_range),
        mode=mode,
        narrow_range=narrow_range,
        axis=axis,
        dtype=dtype,
    )
