"""GPTQ (Frantar et al., 2022): rounds a row one weight at a time, and lets the rest make up for it.

The grids stay those of the float weight, so the order of rounding leaves no trace in the layout.
It takes the form of LDLQ (Chee et al., 2023), which gives the same codes and needs no inverse.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq.algorithms.refinement.method import Change, Method
from torch_qdq.nn.parameters import grids
from torch_qdq.run.products import Geometry, Product

# Shares of each input's own variance and mean square. The paper's share of the mean diagonal would
# drown all other inputs in a few outliers, such as GPT-2 has.
_DAMPING = 0.08
_LEAST_DAMPING = 1e-3
_BLOCK = 128  # Columns whose errors reach the later ones in one matmul.
_STRIP = 256
_MOST_WEIGHTS = 1 << 20  # Rounded at one time.
# A layer's statistics may have the larger of these sizes. Past that, its inputs are cut into
# chunks, and a weight makes up only for those of its own chunk.
_MOST_VALUES = 1 << 24
_MOST_VALUES_PER_WEIGHT = 16


class Moments:
    """Of the inputs of one place, for each chunk of each group."""

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, (self.chunks, self.width) = geometry, _chunks_of(geometry)
        shape = geometry.groups, self.chunks, self.width
        self.counts = like.new_zeros(geometry.groups, dtype=torch.int64)
        self.sums = like.new_zeros(shape, dtype=torch.float32)
        self.products = like.new_zeros(*shape, self.width, dtype=torch.float32)

    @staticmethod
    def size(geometry: Geometry) -> int:
        chunks, width = _chunks_of(geometry)
        return geometry.groups * chunks * width**2

    def add(self, product: Product) -> None:
        for groups, samples in product.samples():
            samples = self.in_chunks(samples)
            self.counts[groups] += samples.size(2)
            self.sums[groups] += samples.sum(2)
            # The matrix is symmetric, so this leaves out most of what lies under its diagonal.
            for start in range(0, self.width, _STRIP):
                rest = samples[..., start:]
                strip = self.products[groups, :, start : start + _STRIP, start:]
                strip += rest[..., :_STRIP].mT @ rest

    def in_chunks(self, rows: Tensor, fill: int = 0) -> Tensor:
        """From `[groups, count, inputs]` to `[groups, chunks, count, width]`."""
        if short_by := self.chunks * self.width - rows.size(2):
            rows = functional.pad(rows, (0, short_by), value=fill)
        return rows.unflatten(2, (self.chunks, self.width)).transpose(1, 2)

    def feedback(self) -> tuple[Tensor, Tensor]:
        """The inputs from the least important, and in row i what later errors add to input i."""
        products = self.products.flatten(0, 1).nan_to_num_(0, 0, 0)
        for end in range(_STRIP, self.width, _STRIP):
            products[:, end:, end - _STRIP : end] = products[:, end - _STRIP : end, end:].mT
        counts = self.counts.repeat_interleave(self.chunks)[:, None]
        squares = products.diagonal(dim1=1, dim2=2)
        variances = (
            (squares - self.sums.flatten(0, 1).square() / counts).nan_to_num_(0).clamp_(min=0)
        )
        diagonal = squares + _DAMPING * variances
        # The inputs that matter most go first, while there are most others to make up for them.
        order = diagonal.argsort(dim=1, descending=True, stable=True).flip(1)
        sizes = diagonal.gather(1, order).sqrt()
        sizes = sizes.where(sizes > 0, 1)
        factor, damping = torch.empty_like(products), _LEAST_DAMPING
        failures = counts.new_ones(len(factor), dtype=torch.int32)
        while failures.any():
            step = max(_MOST_WEIGHTS // order.numel(), 1)
            for some, part in zip(order.split(step, 1), factor.split(step, 1), strict=True):
                rows = products.gather(1, some[..., None].expand_as(part))
                part.copy_(rows.gather(2, order[:, None].expand_as(part)))
            factor.div_(sizes[:, None]).div_(sizes[..., None])  # Or float32 could not factor it.
            if self.geometry.axes is not None and self.geometry.groups > 1:
                # An expert with fewer tokens than inputs would fit them at the cost of all others.
                factor[counts[:, 0] < self.width] = 0
            factor.diagonal(dim1=1, dim2=2).fill_(1 + damping)
            torch.linalg.cholesky_ex(factor.mT, out=(factor.mT, failures))  # In place.
            damping *= 10
        factor.mul_(sizes[:, None])
        return order, factor.div_(factor.diagonal(dim1=1, dim2=2).clone()[..., None])


class Gptq(Method):
    title, statistic = "GPTQ", Moments

    def changes(self, statistics: dict[Any, Moments]) -> Iterator[Change]:
        for place, moments in statistics.items():
            self.suits_a_layer = True
            weight, bias, _ = place.refined(*self.floats(place, moments.geometry))
            offsets = _offsets(place, weight, bias, moments)
            yield partial(place.refinement.change, offsets=offsets, bias_shift=None)


def _chunks_of(geometry: Geometry) -> tuple[int, int]:
    """How many there are, and how many inputs each has."""
    weights = geometry.groups * geometry.outputs * geometry.inputs
    most = max(_MOST_VALUES, _MOST_VALUES_PER_WEIGHT * weights)
    chunks = max(math.ceil(geometry.groups * geometry.inputs**2 / most), 1)
    return chunks, math.ceil(geometry.inputs / chunks)


def _offsets(place: Any, weight: Tensor, bias: Tensor | None, moments: Moments) -> Tensor:
    quantizer, geometry = place.weight_quantizer, moments.geometry
    (scale, zero_point), _ = grids(weight, bias, quantizer, place.input_quantizer)
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    # Each with a value for each block of each row.
    grid = [scale, zero_point]
    if quantizer.block_size is None:
        grid = [each.expand(geometry.groups * geometry.outputs) for each in grid]
    matrices = [geometry.as_matrices(each) for each in (weight, *grid)]
    blocks = torch.arange(geometry.inputs, device=weight.device) // (
        quantizer.block_size or geometry.inputs
    )
    order, feedback = moments.feedback()
    parts, count = [], max(_MOST_WEIGHTS // order.numel(), 1)
    for own, *by_block in zip(*(each.split(count, 1) for each in matrices), strict=True):
        rows = own, *(each.index_select(2, blocks) for each in by_block)
        # Each as `[chunks, inputs in order, outputs]`.
        chunks = (
            moments.in_chunks(*each).flatten(0, 1).mT for each in zip(rows, (0, 1, 0), strict=True)
        )
        values, step, zero = (c.gather(1, order[..., None].expand_as(c)).float() for c in chunks)
        # A weight that is zero may have been pruned, and stays zero.
        lowest, highest = (
            (end - zero) * (values != 0) for end in (quantizer.quant_min, quantizer.quant_max)
        )
        steps = _rounded(values, step, lowest, highest, feedback)
        offsets = (
            steps.sub_((values / step).round_()).nan_to_num_(0).clamp_(-127, 127).to(torch.int8)
        )
        offsets = offsets.gather(1, order.argsort(1)[..., None].expand_as(offsets))
        parts.append(offsets.view(geometry.groups, -1, offsets.size(2))[:, : geometry.inputs].mT)
    return geometry.as_weight(torch.cat(parts, 1), weight.shape)


def _rounded(
    values: Tensor, step: Tensor, lowest: Tensor, highest: Tensor, feedback: Tensor
) -> Tensor:
    """The number of steps that each weight gets, from the last input to the first."""
    steps, errors = torch.empty_like(values), torch.empty_like(values)
    for end in range(values.size(1), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = values[:, start:end].baddbmm(feedback[:, start:end, end:], errors[:, end:])
        for i in reversed(range(start, end)):
            value = (
                wanted[:, i - start]
                + (feedback[:, None, i, i + 1 : end] @ errors[:, i + 1 : end])[:, 0]
            )
            steps[:, i] = value = (
                value.div_(step[:, i]).round_().clamp_(lowest[:, i], highest[:, i])
            )
            errors[:, i] = values[:, i] - value * step[:, i]
    return steps
