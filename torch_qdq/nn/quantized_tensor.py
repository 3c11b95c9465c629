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
        codes: Integers, indices into `codebook`, or for FP8 one of torch's float8 types.
        axis: With `block_size`, as for `dequantize_affine`.
        groups: Over 1 only for the weight of a grouped transposed convolution. `scale` has a
            value for each output channel, of which `axis` spans only those of one group.
        num_bits: The width that the codes fit. By default, that of their dtype.
        symmetric: Whether the grid is of a kind whose zero points are always 0.
        name: What a file calls the tensor. Only an export sets it.
        codebook: The value of each code, for a scale of 1. The codes of a small float are its
            bit patterns.
        tensor_scale: NVFP4's. `scale` is its product with each block's own.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None = None
    block_size: int | None = None
    groups: int = 1
    num_bits: int = 0
    symmetric: bool = False
    name: str = ""
    codebook: Tensor | None = None
    tensor_scale: Tensor | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_bits", self.num_bits or 8 * self.codes.itemsize)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.codes.is_floating_point() or self.codebook is not None:
            entries = self.codes if self.codebook is None else self.codebook[self.codes.int()]
            scale = spread(self.scale, self.codes, self.axis, self.block_size)
            return (entries.float() * scale).to(dtype)
        values = dequantize_affine(
            by_channel(self.codes, self.groups),
            self.scale,
            self.zero_point,
            axis=self.axis,
            block_size=self.block_size,
            dtype=dtype,
        )
        return by_group(values, self.groups)
