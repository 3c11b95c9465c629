"""LiteRT's NumericVerify."""

from torch import Tensor

from torch_qdq.ops.arguments import Data, Integers, Reals, as_data, as_integers, as_reals
from torch_qdq.ops.caller import caller_of
from torch_qdq.ops.library import ops

_numeric_verify = caller_of(ops.numeric_verify.default)


def numeric_verify(
    input: Data,
    reference: Data,
    scale: Reals = 1.0,
    zero_point: Integers | None = 0,
    *,
    tolerance: float = 5.0,
    debug_mode: bool = False,
    axis: int | None = None,
) -> Tensor:
    """Returns `dequantize_affine(input) - reference` in float32, and raises if it is too large.

    The check runs even if the result is unused, also in a compiled graph.

    Args:
        input: uint8, int8, uint16, int16 or int32 codes, or float16 values.
        reference: Floats of the same shape. Either may be a NumPy array.
        scale: The codes' scale. For float16 input it sets only the limit.
        zero_point: The codes' zero point.
        tolerance: The largest difference allowed, in steps of `scale`.
        debug_mode: Returns the differences without checking them.
        axis: Gives each index along this axis its own parameters. None is per tensor.

    Raises:
        RuntimeError: "Mismatch ...", if a difference is past the limit or is NaN.
    """
    return _numeric_verify(
        as_data("input", input),
        as_data("reference", reference),
        as_reals("scale", scale),
        as_integers("zero_point", zero_point),
        tolerance=tolerance,
        debug_mode=debug_mode,
        axis=axis,
    )
