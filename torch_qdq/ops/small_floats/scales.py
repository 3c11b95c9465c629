"""The scales that the kernels derive, with the same bits, for code that has to know them.

A group's *reach* is its greatest finite magnitude.
"""

import math

import torch
from torch import Tensor

from torch_qdq._checks import check_choice
from torch_qdq._groups import divided
from torch_qdq.ops.small_floats.formats import FLOAT_FORMATS, MICROSCALED_FORMATS, FloatFormat

SCALE_ROUNDINGS = "FLOOR", "RCEIL"
LEAST_SCALE = torch.finfo(torch.float32).tiny
_EXPONENT_MASK = 0x7F800000
_MANTISSA_MASK = 0x007FFFFF


def observed_scale(reach: Tensor, format: str) -> Tensor:
    """The float32 scale that `fake_quantize_float` gives a group when none is passed."""
    check_choice("format", format, FLOAT_FORMATS)
    return divided(reach.float(), FLOAT_FORMATS[format].top).clamp(min=LEAST_SCALE)


def block_scale(
    reach: Tensor, format: str, tensor_scale: Tensor | None = None, scale_rounding: str = "FLOOR"
) -> Tensor:
    """The float32 scale that `fake_quantize_microscaled` gives a block, the tensor's included."""
    check_choice("format", format, MICROSCALED_FORMATS)
    check_choice("scale_rounding", scale_rounding, SCALE_ROUNDINGS)
    blocks, reach = MICROSCALED_FORMATS[format], reach.float()
    top = FLOAT_FORMATS[blocks.elements].top
    if blocks.scales is not None:
        scales = FLOAT_FORMATS[blocks.scales]
        if tensor_scale is None:
            return _nearest_normal(divided(reach, top), scales)
        factor = tensor_scale.to(reach).reshape(())
        return factor * _nearest_normal(divided(reach, top) / factor, scales)
    if tensor_scale is not None:
        raise ValueError(f"tensor_scale must be None for format {format!r}")
    if scale_rounding == "FLOOR":
        power = power_of_two_below(reach) * 2.0 ** -math.floor(math.log2(top))
    else:
        power = power_of_two_above(divided(reach, top))
    return power.clamp(min=LEAST_SCALE)


def nearest_block_scale(scale: Tensor, format: str, tensor_scale: Tensor | None = None) -> Tensor:
    """The nearest that a block of the format can have, the tensor's included."""
    if (scales := MICROSCALED_FORMATS[format].scales) is None:
        return power_of_two_below(scale * math.sqrt(2)).clamp(LEAST_SCALE, 2.0**127)
    factor = scale.new_ones(()) if tensor_scale is None else tensor_scale.to(scale).reshape(())
    return factor * _nearest_normal(scale / factor, FLOAT_FORMATS[scales])


def power_of_two_below(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


def power_of_two_above(values: Tensor) -> Tensor:
    return ((values.view(torch.int32) + _MANTISSA_MASK) & _EXPONENT_MASK).view(torch.float32)


def _nearest_normal(values: Tensor, format: FloatFormat) -> Tensor:
    values = values.clamp(2.0**format.min_exponent, format.top)
    step = power_of_two_below(values) * 2.0**-format.mantissa_bits
    return (values / step).round() * step
