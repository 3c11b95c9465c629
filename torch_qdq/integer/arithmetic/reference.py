"""LiteRT's reference kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_qdq.integer.arithmetic import softmax
from torch_qdq.integer.arithmetic.base import Arithmetic, Scale, ratio_of, scaled
from torch_qdq.integer.arithmetic.fixed_point import shifted_away, split
from torch_qdq.integer.grid import Grid
from torch_qdq.ops.requantize import requantize

_MOST_RATIO = 128


class Reference(Arithmetic):
    byte_dtype = torch.int8
    position_bits = 10

    def refusal(
        self, kind: str, inputs: Sequence[Grid], output: Grid | None, ratios: Sequence[float]
    ) -> str | None:
        if output is None or any(each.dtype != output.dtype for each in inputs):
            return "LiteRT's kernel needs codes of one type on all sides"
        if output.dtype == torch.int16 and any(each.zero_point for each in (*inputs, output)):
            return "LiteRT's int16 kernels need a zero point of 0"
        if kind in ("softmax", "sigmoid"):
            if (output.dtype, output.scale, output.zero_point) != (torch.int8, 1 / 256, -128):
                return "its integer arithmetic is known only for asymmetric 8-bit codes"
            is_in_range = kind == "sigmoid" or inputs[0].scale > softmax.LEAST_SCALE
        else:
            is_in_range = all(self.least_ratio(kind) <= each < _MOST_RATIO for each in ratios)
        return None if is_in_range else "its scales are too far apart for LiteRT's kernel"

    def least_ratio(self, kind: str) -> float:
        return 0

    def scale(
        self, kind: str, sums: Tensor, a: Grid, b: Scale, output: Grid, axis: int | None = None
    ) -> Tensor:
        is_short = output.dtype == torch.int16 and kind != "mul"
        rounding = "FLOAT64" if kind == "linear" else "SHORT" if is_short else "DOUBLE"
        ratio = ratio_of(a.scale, b, output.scale, torch.float64)
        return scaled(sums, ratio, output, rounding, axis)

    def add(
        self, codes: Sequence[Tensor], grids: Sequence[Grid], sign: int, output: Grid
    ) -> Tensor:
        shift = 15 if output.dtype == torch.int16 else 20
        common = 2 * max(grid.scale for grid in grids)
        a, b = (
            requantize(grid.steps_of(each) << shift, grid.scale / common, dtype=torch.int32)
            for each, grid in zip(codes, grids, strict=True)
        )
        return scaled(a.add(b, alpha=sign), common / (2**shift * output.scale), output, "DOUBLE")

    def mean(self, sums: Tensor, count: int, grid: Grid, output: Grid) -> Tensor:
        multiplier, exponent = split(grid.scale / output.scale)
        room = min(count.bit_length() - 1, 32, 31 + exponent)
        multiplier, exponent = (multiplier << room) // count, exponent - room
        # The two roundings of "DOUBLE" one by one, as this multiplier may have under 31 bits.
        ratio = multiplier * 2.0 ** (max(exponent, 0) - 31)
        steps = sums - count * grid.zero_point
        product = requantize(steps, ratio, dtype=torch.int32, rounding="SINGLE")
        return scaled(product, 2.0 ** min(exponent, 0), output, "FLOAT64")

    def average_pool(
        self, pool: Callable[[Tensor], Tensor], codes: Tensor, grid: Grid, output: Grid
    ) -> Tensor:
        mean = pool(grid.steps_of(codes, torch.float64)) + grid.zero_point
        # Ties go away from code 0, even if torch's division has left one a little short.
        return (mean * (1 + 2.0**-40)).round_().to(codes.dtype)

    def softmax(self, codes: Tensor, grid: Grid, dim: int) -> Tensor:
        return softmax.softmax(codes, grid.scale, dim)

    def resize(self, codes: Tensor, sizes: Sequence[int], align_corners: bool) -> Tensor:
        sums, bits = codes.long(), self.position_bits
        for axis, size in enumerate(sizes, -len(sizes)):
            last = codes.size(axis) - 1
            positions = self.positions(last + 1, size, align_corners).to(codes.device)
            positions = positions.clamp(0, last << bits)
            before = sums.index_select(axis, positions >> bits)
            after = sums.index_select(axis, ((positions >> bits) + 1).clamp(max=last))
            share = (positions % 2**bits).view(-1, *[1] * (-1 - axis))
            sums = (before << bits) + (after - before) * share
        return self.round_resized(sums, bits * len(sizes)).to(codes.dtype)

    def positions(self, size: int, new_size: int, align_corners: bool) -> Tensor:
        """Of each output in the input, with `position_bits` fraction bits."""
        ends, one = int(align_corners and new_size > 1), 2**self.position_bits
        step = ((size - ends) * one + (new_size - ends) // 2) // (new_size - ends)
        first = 0 if align_corners else step // 2 - one // 2
        return torch.arange(new_size, device="cpu") * step + first

    def round_resized(self, sums: Tensor, bits: int) -> Tensor:
        return shifted_away(sums, bits)
