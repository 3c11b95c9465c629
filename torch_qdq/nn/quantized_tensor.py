"""A tensor as the codes that a runtime stores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_qdq._groups import spread
from torch_qdq.nn.transposed import by_channel, by_group
from torch_qdq.ops.affine import dequantize_affine


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Codes, in the shape of the float tensor, and the grid on which they lie.

    Attributes:
        codes: Integers, or for FP8 one of torch's float8 types.
        axis: With `block_size`, as for `dequantize_affine`.
        groups: Over 1 only for the weight of a grouped transposed convolution. `scale` has a
            value for each output channel, of which `axis` spans only those of one group.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None = None
    block_size: int | None = None
    groups: int = 1

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.codes.is_floating_point():
            scale = spread(self.scale, self.codes, self.axis, self.block_size)
            return (self.codes.float() * scale).to(dtype)
        values = dequantize_affine(
            by_channel(self.codes, self.groups),
            self.scale,
            self.zero_point,
            axis=self.axis,
            block_size=self.block_size,
            dtype=dtype,
        )
        return by_group(values, self.groups)
