"""ONNX Runtime's CPU kernels on x86, for the ops as `export_onnx` writes them."""

from collections.abc import Callable, Sequence

import torch
from numpy import float32
from torch import Tensor

from torch_qdq._groups import divided
from torch_qdq.integer.arithmetic.base import Arithmetic, Scale, ratio_of, scaled, to_even
from torch_qdq.integer.arithmetic.floats import fused, ratios_of
from torch_qdq.integer.grid import Grid

_IN_FLOAT = "transposed_convolution", "softmax", "resize"
# Its sigmoid is 1/2 plus x times a ratio of these polynomials in x * x, highest power first.
_NUMERATOR = (
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_DENOMINATOR = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    1.16817656904453e-01,
    9.93151921023180e-01,
)


class OnnxRuntime(Arithmetic):
    byte_dtype = torch.uint8
    chained = "silu", "hardswish", "hardsigmoid", "sigmoid", "scaling", "affine"

    def refusal(
        self, kind: str, inputs: Sequence[Grid], output: Grid | None, ratios: Sequence[float]
    ) -> str | None:
        if any(each.dtype != torch.uint8 for each in filter(None, [*inputs, output])):
            return "ONNX Runtime has no integer kernels past 8 bits"
        if kind in _IN_FLOAT or (output is None and kind not in ("linear", "matmul")):
            return "ONNX Runtime computes it in float"
        return None

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        ratio = ratio_of(a.scale, b, output.scale, torch.float32)
        return scaled(sums, ratio, output, "FLOAT32_OFFSET" if kind == "mul" else "FLOAT32", axis)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        (a, b), (zero_a, zero_b) = codes, (grid.zero_point for grid in grids)
        if sign < 0:  # The file mirrors the grid, as there is no integer subtraction.
            b, zero_b = ~b, 255 - zero_b
        ratio_a, ratio_b = ratios_of(grids, output)
        zeros = float32(ratio_a * zero_a + float(float32(ratio_b * zero_b)))  # Fused too.
        offset = float(float32(output.zero_point) - zeros)
        return to_even(fused(a, ratio_a, fused(b, ratio_b, offset)), output)

    def mean(self, sums: Tensor, count: int, grid: Grid, output: Grid) -> Tensor:
        ratio = float32(grid.scale) / (float32(output.scale) * float32(count))
        return scaled(sums - count * grid.zero_point, float(ratio), output, "FLOAT32")

    def sigmoid(self, codes: Tensor, grid: Grid, output: Grid) -> Tensor:
        x = grid.values_of(codes).clamp(-18, 18)
        ratio = _polynomial(_NUMERATOR, x * x) * x / _polynomial(_DENOMINATOR, x * x)
        return output.codes_of((ratio + 0.5).clamp(0, 1))

    def average_pool(
        self, pool: Callable[[Tensor], Tensor], codes: Tensor, grid: Grid, output: Grid
    ) -> Tensor:
        return self.rounded(pool(grid.values_of(codes).contiguous()), output)

    def rounded(self, values: Tensor, output: Grid) -> Tensor:
        """Within a kernel that computes in float, which adds the zero point first."""
        return to_even(divided(values, output.scale) + output.zero_point, output)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = torch.zeros_like(x)
    for each in coefficients:
        value = fused(value, x, float(float32(each)))
    return value
