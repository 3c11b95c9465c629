"""What a runtime's arithmetic has to say."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_qdq._groups import divided
from torch_qdq.integer.grid import Grid
from torch_qdq.ops.affine import quantize_affine
from torch_qdq.ops.requantize import requantize

Scale = Tensor | float  # A tensor has a float32 scale for each channel.


class Arithmetic:
    """Each method returns codes that saturate at the limits of the output's dtype.

    `kind` is "convolution", "transposed_convolution", "linear", "matmul", "mul", "add", "mean",
    "average_pool", "softmax", "resize", "sigmoid" or "leaky_relu".

    Attributes:
        chained: The functions that a file makes of integer ops, and not of a table.
    """

    byte_dtype: torch.dtype
    chained: tuple[str, ...] = ()

    def for_dtype(self, dtype: torch.dtype) -> "Arithmetic":
        """That of the kernels which take such codes."""
        return self

    def refusal(
        self, kind: str, inputs: Sequence[Grid], output: Grid | None, ratios: Sequence[float]
    ) -> str | None:
        """Why the runtime has no such kernel. `ratios` take the kernel's sums to output steps."""
        raise NotImplementedError

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        """For sums of products of steps."""
        raise NotImplementedError

    def matmul(self, sums: Tensor, a: Grid, b: Grid, output: Grid) -> Tensor:
        return self.scale("matmul", sums, a, b.scale, output)

    def mul(self, codes: Sequence[Tensor], grids: Sequence[Grid], output: Grid) -> Tensor:
        a, b = map(Grid.steps_of, grids, codes)
        return self.scale("mul", a * b, grids[0], grids[1].scale, output)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        raise NotImplementedError

    def mean(self, sums: Tensor, count: int, grid: Grid, output: Grid) -> Tensor:
        """`sums` are of `count` codes each."""
        raise NotImplementedError

    def average_pool(
        self, pool: Callable[[Tensor], Tensor], codes: Tensor, grid: Grid, output: Grid
    ) -> Tensor:
        raise NotImplementedError

    def softmax(self, codes: Tensor, grid: Grid, dim: int) -> Tensor:
        raise NotImplementedError

    def sigmoid(self, codes: Tensor, grid: Grid, output: Grid) -> Tensor:
        raise NotImplementedError

    def leaky_relu(self, codes: Tensor, grid: Grid, slope: float, output: Grid) -> Tensor:
        raise NotImplementedError

    def resize(self, codes: Tensor, sizes: Sequence[int], align_corners: bool) -> Tensor:
        """Linear, along each of the last axes."""
        raise NotImplementedError


def scaled(
    sums: Tensor, ratio: Scale, output: Grid, rounding: str, axis: int | None = None
) -> Tensor:
    return requantize(sums, ratio, output.zero_point, output.dtype, axis=axis, rounding=rounding)


def to_even(values: Tensor, output: Grid) -> Tensor:
    """For values that have the zero point in them already."""
    return quantize_affine(values, 1.0, 0, output.dtype)


def ratio_of(a: float, b: Scale, output: float, dtype: torch.dtype) -> Tensor:
    """`a * b / output`, rounded to `dtype` at each step."""
    b = b.to(dtype) if isinstance(b, Tensor) else torch.tensor(b, dtype=dtype, device="cpu")
    return divided(b * a, output)
