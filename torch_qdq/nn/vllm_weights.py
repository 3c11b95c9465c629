"""Weights with a tensor scale, which the layers that vLLM fuses must share."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import finite_range
from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.quantizer import Quantizer
from torch_qdq.nn.small_floats import FakeQuantizeFloat, FakeQuantizeMicroscaled
from torch_qdq.ops.small_floats.scales import power_of_two_above

# For training to grow into. It costs nothing, as blocks' scales are as precise over 14 binades.
_NVFP4_HEADROOM = 4


class SharedRange(Quantizer):
    """Takes its tensor scale from `ends`, the least and the greatest weight of the fused layers.

    Those are stored, because the other layers may be offloaded, sharded or under adapters.
    """

    ends: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, per_call=True, **options)
        self.register_buffer("ends", torch.zeros(2, dtype=torch.float32))

    def stand_in(self) -> Tensor:
        """For all the weights. A range of nothing would keep them from ever growing."""
        return self.ends.where(self.ends.any(), 1)


class SharedIntegerWeights(SharedRange, FakeQuantize):
    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        return super().grid(self.stand_in())


class SharedFloatWeights(SharedRange, FakeQuantizeFloat):
    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        return super().forward(input, grid or self.grid())

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        return super().grid(self.stand_in())


class Nvfp4Weights(FakeQuantizeMicroscaled):
    """The file has the reciprocal of the tensor scale, so that is a power of two."""

    def tensor_scale(self, input: Tensor) -> Tensor:
        reach = torch.cat(finite_range(input, None, None)).abs().amax()
        return power_of_two_above(reach.where(reach > 0, 1) * _NVFP4_HEADROOM / self.quant_max)


class SharedNvfp4Weights(SharedRange, Nvfp4Weights):
    def tensor_scale(self, input: Tensor) -> Tensor:
        return super().tensor_scale(self.stand_in())
