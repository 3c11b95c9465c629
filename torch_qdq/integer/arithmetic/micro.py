"""LiteRT Micro: the reference kernels, but for the linear, and with more of them for int16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_qdq.integer.arithmetic import micro_functions
from torch_qdq.integer.arithmetic.base import Scale
from torch_qdq.integer.arithmetic.reference import Reference
from torch_qdq.integer.grid import Grid


class Micro(Reference):
    def refusal(
        self, kind: str, inputs: Sequence[Grid], output: Grid | None, ratios: Sequence[float]
    ) -> str | None:
        if kind == "softmax" and output is not None and output.dtype == torch.int16:
            return micro_functions.refusal(kind, inputs[0], output)
        return super().refusal(kind, inputs, output, ratios)

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        return super().scale("convolution" if kind == "linear" else kind, sums, a, b, output, axis)

    def softmax(self, codes: Tensor, grid: Grid, dim: int) -> Tensor:
        if grid.dtype == torch.int16:
            return micro_functions.softmax(codes, grid.scale, dim)
        return super().softmax(codes, grid, dim)
