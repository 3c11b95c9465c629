"""The fixed grid of one activation, as plain numbers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.nn import FakeQuantize
from torch_qdq.ops.affine import dequantize_affine, quantize_affine


@dataclass(frozen=True)
class Grid:
    """`scale` is a float32 value, and the codes run from `lowest` to `highest`."""

    scale: float
    zero_point: int
    lowest: int
    highest: int
    dtype: torch.dtype
    round_mode: str = "HALF_TO_EVEN"
    reciprocal: bool = False

    @staticmethod
    def of(quantizer: FakeQuantize) -> "Grid":
        scale, zero_point = quantizer.grid()
        return Grid(
            float(scale),
            0 if zero_point is None else int(zero_point),
            quantizer.quant_min,
            quantizer.quant_max,
            quantizer.code_dtype,
            quantizer.round_mode,
            quantizer.reciprocal,
        )

    @property
    def fills_its_dtype(self) -> bool:
        return self == self.whole

    @property
    def most_steps(self) -> int:
        """From its zero point."""
        return max(self.highest - self.zero_point, self.zero_point - self.lowest)

    @property
    def whole(self) -> "Grid":
        """With every code of its dtype."""
        every = torch.iinfo(self.dtype)
        return replace(self, lowest=every.min, highest=every.max)

    def stored_as(self, dtype: torch.dtype) -> "Grid":
        """The same values, in the codes of a type of the same width."""
        shift = torch.iinfo(dtype).min - torch.iinfo(self.dtype).min
        codes: Any = {
            name: getattr(self, name) + shift for name in ("zero_point", "lowest", "highest")
        }
        return replace(self, dtype=dtype, **codes)

    def within(self, limits: Tensor) -> "Grid":
        """What a clamp to a pair of values leaves of it, which may be without the zero point."""
        lowest, highest = self.codes_of(limits).tolist()
        return replace(self, lowest=lowest, highest=highest)

    def every_code(self) -> Tensor:
        """Of its dtype, in the order of their bits, as in a table of LiteRT."""
        return torch.arange(2 ** torch.iinfo(self.dtype).bits).to(self.dtype)

    def codes_of(self, values: Tensor) -> Tensor:
        return quantize_affine(
            values,
            self.scale,
            self.zero_point,
            self.dtype,
            quant_min=self.lowest,
            quant_max=self.highest,
            round_mode=self.round_mode,
            reciprocal=self.reciprocal,
        )

    def values_of(self, codes: Tensor) -> Tensor:
        return dequantize_affine(codes, self.scale, self.zero_point)

    def steps_of(self, codes: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
        """The codes less the zero point."""
        return codes.to(dtype, copy=True).sub_(self.zero_point)
