"""A bias lies on the int32 grid of its layer's input scale times its weight scale."""

from typing import Any

from torch import Tensor

BIAS_CODES: dict[str, Any] = {"quant_min": -(2**31), "quant_max": 2**31 - 1}
_MOST_STEPS = 2**30  # A bias may take half of an int32 accumulator.


def least_weight_scale(bias: Tensor, input_scale: Tensor) -> Tensor:
    """For each bias. Tiny weights, as folding a BatchNorm can leave, would make it overflow."""
    return bias.float().abs() / (input_scale * _MOST_STEPS)


def bias_scale_of(bias: Tensor | None, scale: Tensor, input_scale: Tensor | None) -> Tensor | None:
    if bias is None or input_scale is None:
        return None
    product = scale * input_scale
    sharing = bias.size(0) // product.size(0)
    return product.repeat(sharing) if sharing > 1 else product
