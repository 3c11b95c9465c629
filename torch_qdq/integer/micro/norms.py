"""LayerNorm and RMSNorm in int16, on grids that follow from the input's and hold every result.

Rows can differ in size a thousandfold, which no grid of squares would hold. So each row is first
divided by about its largest value. That need not be exact, as the second division undoes it.
"""

import math

import torch

from torch_qdq.integer.coded_graph import Codes
from torch_qdq.integer.kernels import KernelStep, Linear
from torch_qdq.integer.micro.circuit import Circuit, end_of, grid_of, wide_grid
from torch_qdq.nn import QuantizedTensor

_SLACK = 1.02  # For the roundings on the way.


def normalized(add: Circuit, x: Codes, size: int, eps: float, *, is_centred: bool) -> Codes:
    """Along the last axis, which has that size."""
    x = add.widened(x)
    if is_centred:
        x = add.arithmetic(
            "sub",
            x,
            weighted_sum(add, x, size, 1 / size, end_of(x.grid)),
            wide_grid(2 * end_of(x.grid)),
        )
    gains = _inverse_peaks(add, x, eps)
    x = add.arithmetic("mul", x, gains, wide_grid(_SLACK))
    squares = add.arithmetic("mul", x, x, wide_grid(_SLACK**2))
    most_eps = math.sqrt(eps) * end_of(gains.grid)
    roots = add.arithmetic("mul", gains, math.sqrt(eps), wide_grid(most_eps))
    scaled_eps = add.arithmetic("mul", roots, roots, wide_grid(most_eps**2))
    grid = wide_grid(_SLACK**2 + most_eps**2)
    means = weighted_sum(add, squares, size, 1 / size, _SLACK**2)
    variances = add.arithmetic("add", means, scaled_eps, grid)
    inverses = add.builtin("rsqrt", variances, wide_grid(grid.scale**-0.5))
    return add.arithmetic("mul", x, inverses, wide_grid(_SLACK * math.sqrt(size)))


def _inverse_peaks(add: Circuit, x: Codes, eps: float) -> Codes:
    """For each row, one over a bound on its values and on twice the root of `eps`."""
    step = end_of(x.grid) / 255  # Micro has a maximum only for int8.
    sizes = add.rescaled(add.builtin("abs", x, x.grid), grid_of(torch.int8, step, -128))
    least = max(step, 2 * math.sqrt(eps))
    peaks = add.arithmetic("add", add.peaks(sizes, -1), least, wide_grid(255 * step + least))
    roots = add.builtin("rsqrt", peaks, wide_grid(least**-0.5))
    return add.arithmetic("mul", roots, roots, wide_grid(1 / least))


def weighted_sum(add: Circuit, x: Codes, size: int, weight: float, end: float) -> Codes:
    """As a linear, which an NPU runs along the last axis much faster than a MEAN."""

    def store_ones(kernel: KernelStep) -> None:
        assert isinstance(kernel, Linear)
        ones = torch.ones(1, size, dtype=torch.int8)
        grid = torch.tensor(weight, dtype=torch.float32), ones.new_zeros(())
        kernel.store(QuantizedTensor(ones, *grid, symmetric=True), None, 1)

    return add.kernel("aten.linear.default", [x], wide_grid(end), {}, store_ones)
