"""The inputs of llama.cpp's CPU kernels."""

import torch
from torch import Tensor

from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.quantizer import rounded_to
from torch_qdq.ops.affine import dequantize_affine


class GgmlInputQuantizer(FakeQuantize):
    """Q8_0. A block's codes come from its float32 scale, and its values from the float16 one."""

    def __init__(self) -> None:
        options = {"symmetric": True, "narrow_range": True, "per_call": True, "reciprocal": True}
        super().__init__(8, axis=-1, block_size=32, **options)  # type: ignore[arg-type]

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        if not self.enabled:
            return input
        grid, constant = grid or self.grid(input), input.detach()
        stored = rounded_to(grid[0].clamp(max=torch.finfo(torch.float16).max), torch.float16)
        stored = stored.clamp(min=2.0**-100)  # The op takes no zero, and this is as good.
        codes, grouping = self.quantize(constant, grid), self.grouping(input)
        values = dequantize_affine(codes, stored, dtype=input.dtype, **grouping)
        return values + (input - constant)  # For the gradient, and so that NaN stays NaN.
