"""Integer sums to codes: the last step of a runtime's integer kernels."""

import torch
from torch import Tensor

from torch_qdq._integration import OpDefinition, register
from torch_qdq.ops.affine.quantize import fake_codes
from torch_qdq.ops.affine.shared import CONVERTERS, PARAMETERS
from torch_qdq.ops.arguments import Integers, Reals, as_dtype, check_tensor


def requantize(
    input: Tensor,
    scale: Reals,
    zero_point: Integers | None = None,
    dtype: torch.dtype = torch.int8,
    *,
    axis: int | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    rounding: str = "DOUBLE",
    out: Tensor | None = None,
) -> Tensor:
    """Returns `clamp(round(input * scale) + zero_point, quant_min, quant_max)` as `dtype`.

    Nothing overflows on the way: a result that is too large saturates. The codes are integers, so
    the op is not differentiable, in `scale` or in anything else.

    Args:
        input: The sums, int32 or int64.
        scale: The real ratio, such as `input_scale * weight_scale / output_scale`. It is finite
            and not negative. Numbers and lists count as float64.
        zero_point: An integer in `quant_min..quant_max`. None is 0.
        dtype: The codes' type: uint8, int8, uint16, int16 or int32.
        axis: Gives each index along this axis its own parameters. None is per tensor.
        quant_min: The lowest code. None is that of `dtype`.
        quant_max: The highest code. None is that of `dtype`.
        rounding: "DOUBLE" multiplies by a 31-bit integer and rounds both the product and the
            shift after it, as LiteRT's reference kernels do. "SINGLE" rounds only once, and
            "SHORT" does so with a 15-bit integer. "FLOAT64" multiplies in float64, with ties away
            from zero. "FLOAT32" multiplies in float32, with ties to even, as XNNPACK and ONNX
            Runtime do. "FLOAT32_OFFSET" adds the zero point before that rounding.
        out: Where to write the codes.
    """
    return _call(input, scale, zero_point, dtype, axis, quant_min, quant_max, rounding, out=out)


_call = register(
    OpDefinition(
        torch.ops.torch_qdq.requantize.default,
        converters={"input": check_tensor, "dtype": as_dtype, **CONVERTERS},
        parameters=PARAMETERS,
        fake=fake_codes,
    )
)
