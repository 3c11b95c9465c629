"""XNNPACK, LiteRT's default delegate. What it does not take runs as in the reference kernels."""

from collections.abc import Sequence

import torch
from numpy import float32
from torch import Tensor

from torch_qdq.integer.arithmetic.base import Arithmetic, Scale, ratio_of, scaled, to_even
from torch_qdq.integer.arithmetic.fixed_point import shifted, split
from torch_qdq.integer.arithmetic.reference import Reference
from torch_qdq.integer.grid import Grid

# Below these, an op would fall to LiteRT's optimized kernels, which have a third arithmetic.
_LEAST_RATIOS = {"add": 2.0**-10, "mul": 2.0**-16}


class Xnnpack(Reference):
    position_bits = 11

    def for_dtype(self, dtype: torch.dtype) -> Arithmetic:
        return self if dtype == torch.int8 else Reference()

    def least_ratio(self, kind: str) -> float:
        return _LEAST_RATIOS.get(kind, 0) * 1.001  # The delegate compares in float32.

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        if kind == "matmul":
            return super().scale(kind, sums, a, b, output)
        ratio = ratio_of(a.scale, b, output.scale, torch.float32)
        return scaled(sums, ratio, output, "FLOAT32", axis)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        ratios = [float(float32(grid.scale) / float32(output.scale)) for grid in grids]
        shift = 21 - split(max(ratios))[1]
        a, b = (
            grid.steps_of(each).mul_(round(ratio * 2**shift))
            for each, grid, ratio in zip(codes, grids, ratios, strict=True)
        )
        return scaled(a.add(b, alpha=sign), 2.0**-shift, output, "SINGLE")

    def mean(self, sums: Tensor, count: int, grid: Grid, output: Grid) -> Tensor:
        ratio = float32(grid.scale) / float32(output.scale) * (float32(1) / float32(count))
        offset = float32(output.zero_point) - float32(count * grid.zero_point) * ratio
        return to_even(sums.float().mul_(float(ratio)).add_(float(offset)), output)

    def positions(self, size: int, new_size: int, align_corners: bool) -> Tensor:
        ends = int(align_corners and new_size > 1)
        step = float32(size - ends) / float32(new_size - ends)
        first = 0 if align_corners else step * float32(0.5) - float32(0.5)
        indices = torch.arange(new_size, dtype=torch.float32, device="cpu")
        return ((indices * float(step) + float(first)) * 2**self.position_bits).round().long()

    def round_resized(self, sums: Tensor, bits: int) -> Tensor:
        return shifted(sums, bits)
