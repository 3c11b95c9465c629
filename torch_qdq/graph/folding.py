"""Folds a scale and a shift for each channel into the layer before them.

A graph does so on each call, so that a BatchNorm's parameters keep their names and go on training.
"""

import torch
from torch import Tensor

from torch_qdq._float64 import back_to, for_float64, in_float64


def norm_as_affine(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The gain and the shift of a BatchNorm in eval mode, in float64."""
    gain = (in_float64(variance) + eps).rsqrt()
    gain = gain if weight is None else gain * for_float64(weight)
    centre = for_float64(mean) * gain
    return gain, -centre if bias is None else for_float64(bias) - centre


def folded(
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | float | None,
    shift: Tensor | float | None,
    transposed_groups: int | None,
) -> tuple[Tensor, Tensor | None]:
    """The parameters that give `output * gain + shift`.

    Not torch's `fuse_conv_bn_weights`, which fails on a transposed convolution with groups.
    """
    channels = weight.size(0) if transposed_groups is None else weight.size(1) * transposed_groups
    zeros = weight.new_zeros(channels, dtype=torch.promote_types(weight.dtype, torch.float32))

    def by_channel(value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            value = back_to(zeros.device, zeros.dtype, value.flatten())
        return zeros + value

    if gain is not None:
        gain = by_channel(gain)
        bias = None if bias is None else bias * gain
        if transposed_groups is not None:
            inputs = weight.size(0) // transposed_groups
            gain = gain.view(transposed_groups, -1).repeat_interleave(inputs, 0)
        weight = (weight * gain.view(*gain.shape, *[1] * (weight.dim() - gain.dim()))).to(
            weight.dtype
        )
    if shift is not None:
        bias = by_channel(shift) if bias is None else bias + by_channel(shift)
    return weight, None if bias is None else bias.to(weight.dtype)
