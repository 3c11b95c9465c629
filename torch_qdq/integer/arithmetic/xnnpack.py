"""LiteRT as it runs by default: its XNNPACK delegate, and its own kernels for the rest."""

import functools
from collections.abc import Sequence

import torch
from numpy import float32
from torch import Tensor

from torch_qdq.integer.arithmetic.base import Arithmetic, Scale, ratio_of, scaled, to_even
from torch_qdq.integer.arithmetic.fixed_point import shifted, split
from torch_qdq.integer.arithmetic.floats import ratios_of, unfused
from torch_qdq.integer.arithmetic.reference import Reference
from torch_qdq.integer.grid import Grid
from torch_qdq.ops.affine import quantize_affine

# Below these, an op would fall to LiteRT's optimized kernels, which have a third arithmetic.
_LEAST_RATIOS = {"add": 2.0**-10, "mul": 2.0**-16, "leaky_relu": 2.0**-8}


class _Undelegated(Reference):
    """For int16, where LiteRT's optimized kernels run."""

    def refusal(
        self, kind: str, inputs: Sequence[Grid], output: Grid | None, ratios: Sequence[float]
    ) -> str | None:
        if kind == "add":
            return "the optimized int16 kernel rounds in a way that depends on the CPU"
        return super().refusal(kind, inputs, output, ratios)


class Xnnpack(Reference):
    position_bits = 11
    chained = "silu", "hardswish", "hardsigmoid", "sigmoid", "leaky_relu", "scaling", "affine"
    multiply_add = staticmethod(unfused)

    def for_dtype(self, dtype: torch.dtype) -> Arithmetic:
        return self if dtype == torch.int8 else _Undelegated()

    def least_ratio(self, kind: str) -> float:
        return _LEAST_RATIOS.get(kind, 0) * 1.001  # The delegate compares in float32.

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        ratio = ratio_of(a.scale, b, output.scale, torch.float32)
        return scaled(sums, ratio, output, "FLOAT32", axis)

    def matmul(self, sums: Tensor, a: Grid, b: Grid, output: Grid) -> Tensor:
        runner = Reference() if b.zero_point else self
        return runner.scale("matmul", sums, a, b.scale, output)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        multipliers, shift = multipliers_of(ratios_of(grids, output), 21)
        return scaled(weighted(codes, grids, multipliers, sign), 2.0**-shift, output, "SINGLE")

    def mean(self, sums: Tensor, count: int, grid: Grid, output: Grid) -> Tensor:
        ratio = float(float32(grid.scale) / float32(output.scale) * (float32(1) / float32(count)))
        zeros = sums.new_full((), count * grid.zero_point)
        offset = self.multiply_add(zeros, -ratio, output.zero_point)
        return to_even(self.multiply_add(sums, ratio, offset), output)

    def softmax(self, codes: Tensor, grid: Grid, dim: int) -> Tensor:
        """Not delegated, and LiteRT's optimized kernel works in float32."""
        powers = exponentials(codes, grid, dim)
        terms = powers.split(1, dim) if codes.dim() else [powers]
        total = functools.reduce(torch.add, terms)  # In the kernel's order.
        steps = powers * (total / 256).reciprocal()
        return quantize_affine(steps, 1.0, -128, torch.int8, round_mode="HALF_AWAY_FROM_ZERO")

    def sigmoid(self, codes: Tensor, grid: Grid, output: Grid) -> Tensor:
        shares = grid.values_of(codes).double().sigmoid().float()
        return to_even(shares / output.scale + output.zero_point, output)

    def leaky_relu(self, codes: Tensor, grid: Grid, slope: float, output: Grid) -> Tensor:
        ratio, steps = float32(grid.scale) / float32(output.scale), grid.steps_of(codes)
        under, over = (round(float(256 * each)) for each in (ratio * float32(slope), ratio))
        return scaled(torch.where(steps < 0, steps * under, steps * over), 2**-8, output, "SINGLE")

    def positions(self, size: int, new_size: int, align_corners: bool) -> Tensor:
        ends = int(align_corners and new_size > 1)
        step = float32(size - ends) / float32(new_size - ends)
        first = 0 if align_corners else step * float32(0.5) - float32(0.5)
        indices = torch.arange(new_size, dtype=torch.float32, device="cpu")
        return ((indices * float(step) + float(first)) * 2**self.position_bits).round().long()

    def round_resized(self, sums: Tensor, bits: int) -> Tensor:
        return shifted(sums, bits)


def multipliers_of(ratios: Sequence[float], bits: int) -> tuple[list[int], int]:
    """And their shift, which gives the greatest that many bits."""
    shift = bits - split(max(ratios))[1]
    return [round(each * 2**shift) for each in ratios], shift


def weighted(
    codes: Sequence[Tensor], grids: Sequence[Grid], multipliers: Sequence[int], sign: int
) -> Tensor:
    """The sum or the difference of two operands' steps, each times its multiplier."""
    a, b = map(Grid.steps_of, grids, codes)
    return a.mul_(multipliers[0]).add(b, alpha=sign * multipliers[1])


def exponentials(codes: Tensor, grid: Grid, dim: int) -> Tensor:
    """Of each value less the greatest along `dim`."""
    exponents = torch.arange(256, dtype=torch.float32, device=codes.device) * -grid.scale
    return exponents.double().exp().float()[codes.amax(dim, keepdim=True).int() - codes]
