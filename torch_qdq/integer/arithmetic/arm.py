"""What the aarch64 builds of the runtimes round in another way.

Their compilers fuse a product with the sum after it, and some kernels have fixed point for floats.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_qdq.integer.arithmetic.base import Scale, ratio_of, scaled, to_even
from torch_qdq.integer.arithmetic.floats import fused, ratios_of
from torch_qdq.integer.arithmetic.onnxruntime import OnnxRuntime
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack, exponentials, multipliers_of, weighted
from torch_qdq.integer.grid import Grid
from torch_qdq.ops.requantize import requantize


class ArmXnnpack(Xnnpack):
    multiply_add = staticmethod(fused)

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        if kind != "mul":
            return super().scale(kind, sums, a, b, output, axis)
        return scaled(sums, ratio_of(a.scale, b, output.scale, torch.float32), output, "SINGLE")

    def softmax(self, codes: Tensor, grid: Grid, dim: int) -> Tensor:
        """The exponentials have 16 bits, and each row has a multiplier of its own."""
        rows = torch.atleast_1d(codes).movedim(dim, -1)
        powers = ((exponentials(rows, grid, -1) * 65535).double() + 0.5).int()
        ratios = (powers.sum(-1).float() / 256).reciprocal().flatten()
        shares = requantize(powers.reshape(-1, rows.size(-1)), ratios, -128, torch.int8, axis=0)
        return shares.view(rows.shape).movedim(-1, dim).reshape(codes.shape)


class ArmOnnxRuntime(OnnxRuntime):
    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        if kind != "mul":
            return super().scale(kind, sums, a, b, output, axis)
        ratio = ratio_of(a.scale, b, output.scale, torch.float32)
        return to_even(fused(sums, ratio, output.zero_point), output)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        """In fixed point, unless the scales are far apart."""
        ratios = ratios_of(grids, output)
        multipliers, shift = multipliers_of(ratios, 22)
        if min(ratios) >= 2**-14 and max(multipliers) < 2**22 and 14 <= shift < 32:
            return scaled(weighted(codes, grids, multipliers, sign), 2.0**-shift, output, "FLOAT64")
        (a, b), (first, second) = codes, grids
        values = fused(first.steps_of(a), first.scale, second.values_of(b) * sign)
        return self.rounded(values, output)
