"""A layer's input as compressed-tensors rounds it: step by step, in the input's own dtype."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import divided, spread
from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.gradients import is_recording, with_gradient_of
from torch_qdq.nn.small_floats import FakeQuantizeFloat, FakeQuantizeMicroscaled
from torch_qdq.ops.small_floats import fake_quantize_float
from torch_qdq.ops.small_floats.scales import power_of_two_above, power_of_two_below

_NVFP4_SCALE_FOR_ZERO = 0.125


class _InSteps:
    def forward(self: Any, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        if not (self.enabled and input.numel()):
            return input
        grid = grid or self.grid(input)
        # Only NVFP4's tensor scale takes the arithmetic to float32.
        dtype = torch.float32 if getattr(self, "format", None) == "nvfp4" else input.dtype
        scale, zero_point = (
            0 if each is None else spread(each.detach().to(dtype), input, **self.grouping(input))
            for each in grid
        )
        codes = self.nearest(input.detach() / scale + zero_point)
        values = ((codes - zero_point) * scale).to(input.dtype)
        if self.per_call or not is_recording():
            return with_gradient_of(input, values)
        # A stored range clips, and may be learned.
        return with_gradient_of(super().forward(input, grid), values)  # type: ignore[misc]


class VllmIntegerInputs(_InSteps, FakeQuantize):
    def nearest(self, ratios: Tensor) -> Tensor:
        return ratios.clamp(self.quant_min, self.quant_max).round()

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        if input is None or not self.per_call:
            return super().grid(input)
        steps = self.quant_max - self.quant_min
        if self.symmetric:
            return _never_zero(divided(_reach(input), steps / 2)), None
        low, high = input.detach().aminmax(dim=-1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = divided(high - low, steps)
        return _never_zero(scale), self.nearest(self.quant_min - low / scale).nan_to_num(0).int()


class VllmFloatInputs(_InSteps, FakeQuantizeFloat):
    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        if input is None or not self.per_call:
            return super().grid(input)
        return _never_zero(divided(_reach(input), self.quant_max)), None


class VllmMicroscaledInputs(_InSteps, FakeQuantizeMicroscaled):
    """MXFP4 or NVFP4. The file has the tensor scale's reciprocal, so it is a power of two."""

    def tensor_scale(self, input: Tensor) -> Tensor | None:
        scale = super().tensor_scale(input)
        # Any will do for a tensor of zeros, as long as float32 holds its reciprocal.
        return scale if scale is None else power_of_two_above(scale.clamp(min=2.0**-60))

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        if input is None:
            return super().grid(input)
        blocks = input.unflatten(-1, (-1, self.grouping(input)["block_size"]))
        reach, tensor_scale = _reach(blocks).squeeze(-1), self.tensor_scale(input)
        if tensor_scale is None:
            power = power_of_two_below(reach.float())
            power = power.where(reach < 1.75 * power, 2 * power)
            scale = (power / 4).clamp(min=2.0**-127).to(input.dtype)
            return scale.where(scale != 0, 1).float(), None
        scale = fake_quantize_float(divided(reach, 6).float() / tensor_scale, 1.0, format="e4m3")
        return scale.where(scale != 0, _NVFP4_SCALE_FOR_ZERO) * tensor_scale, None


def _reach(input: Tensor) -> Tensor:
    return input.detach().abs().amax(-1, keepdim=True)


def _never_zero(scale: Tensor) -> Tensor:
    return scale.where(scale != 0, torch.finfo(scale.dtype).eps).float()
