"""Steps in float32 that several runtimes take."""

from collections.abc import Sequence

from numpy import float32
from torch import Tensor

from torch_qdq.integer.grid import Grid


def fused(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c` with one rounding, as a product of float32 values is exact in float64."""
    return (a.float().double().mul_(b) + c).float()


def unfused(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    return a.float() * b + c


def ratios_of(grids: Sequence[Grid], output: Grid) -> list[float]:
    return [float(float32(grid.scale) / float32(output.scale)) for grid in grids]
