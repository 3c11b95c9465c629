"""Helpers for tests of quantized code."""

import torch

from torch_qdq._float64 import for_float64, in_float64
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.ops.arguments import Data, Integers, Reals, as_data, as_reals
from torch_qdq.ops.table import check_table_dtype

__all__ = ["assert_dequantized_close", "table_tolerance"]


def assert_dequantized_close(
    codes: Data,
    expected: Reals,
    scale: Reals,
    zero_point: Integers = 0,
    *,
    axis: int | None = None,
    atol: float | None = None,
) -> None:
    """Raises AssertionError unless every code dequantizes to within `atol` of `expected`.

    By default `atol` is half a step of each element's own scale, with room for the float32
    rounding in the quantizer, so that correctly rounded codes always pass.
    """
    if atol is not None and not atol >= 0:
        raise ValueError(f"atol must be 0 or more, but got {atol}")
    codes, wanted = as_data("codes", codes), as_reals("expected", expected).detach()
    dtype = torch.promote_types(wanted.dtype, torch.float32)
    actual = in_float64(
        dequantize_affine(codes, scale, zero_point, axis=axis, dtype=dtype).detach()
    )
    wanted = wanted.to(actual.device).double()
    if wanted.shape != actual.shape:
        raise AssertionError(
            f"codes have shape {list(actual.shape)}, but expected has {list(wanted.shape)}"
        )

    if atol is None:
        ones = torch.ones_like(actual, dtype=torch.int8)
        scales = for_float64(as_reals("scale", scale))
        step = dequantize_affine(ones, scales, axis=axis, dtype=torch.float64).detach()
        limit = step / 2 + (actual.abs() + step) * 2 * torch.finfo(torch.float32).eps
    else:
        limit = torch.full_like(actual, atol)
    error = (actual - wanted).abs()
    too_far = ~(error.isfinite() & (error <= limit))
    if too_far.any():
        worst = torch.where(too_far, error - limit, -1).argmax()
        index = tuple(int(i) for i in torch.unravel_index(worst, error.shape))
        raise AssertionError(
            f"Mismatch in {int(too_far.sum())} of {error.numel()} elements; the worst is at "
            f"index {list(index)}: code {codes[index].item()} dequantizes to {actual[index]:.9g}, "
            f"expected is {wanted[index]:.9g}, and the limit on their difference is "
            f"{limit[index]:.6g}"
        )


def table_tolerance(
    input_min: float, input_max: float, output_min: float, output_max: float, dtype: torch.dtype
) -> float:
    """The error to allow a table over these real ranges: an input plus an output interval."""
    check_table_dtype(dtype)
    for name, lo, hi in ("input", input_min, input_max), ("output", output_min, output_max):
        if not 0 <= hi - lo < float("inf"):
            raise ValueError(
                f"Invalid range: {name}_min and {name}_max must be finite and in order, "
                f"but got {lo} and {hi}"
            )
    intervals = 512 if dtype == torch.int16 else 256
    return ((input_max - input_min) + (output_max - output_min)) / intervals
