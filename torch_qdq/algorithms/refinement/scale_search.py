"""Gives each group of a weight the scale with the least error, weighted by the inputs' power.

It tries some multiples of the usual scale. For the codes of each, the best scale is that of least
squares.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq.algorithms.refinement.method import MOST_COARSE_BITS, Change, Method, Statistic
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.run.products import Geometry, Product
from torch_qdq.run.runner import Batch, Runner

_NEAR = 1, 0.88, 0.92, 0.96, 1.04, 1.08, 1.13, 1.18
_CLIPPING = 0.35, 0.5, 0.6, 0.7, 0.79  # These pay in wide groups, and at few bits.
_OF_SMALL_FLOATS = 1.33, 1.5  # The greatest value then lands where the entries are closer.
_LEAST_POWER = 0.05  # Of the median. Other data may wake a channel that these leave quiet.
_MOST_WEIGHTS = 1 << 17  # Searched at one time, so that they stay in the cache.


class Powers(Statistic):
    """The sum of the squares of each input of each group."""

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry = geometry
        self.sums = like.new_zeros(geometry.groups, geometry.inputs, dtype=torch.float32)

    def add(self, product: Product) -> None:
        for groups, samples in product.samples():
            self.sums[groups] += samples.square().sum(1)

    def importance(self) -> Tensor:
        """Equal for an expert that saw no token."""
        relative = self.sums / self.sums.amax(1, keepdim=True)
        relative = relative.nan_to_num(1, 1)
        return relative + _LEAST_POWER * relative.median(1, keepdim=True).values + 1e-12


class ScaleSearch(Method):
    title, statistic = "Scale search", Powers

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self.places = [p for p in self.places if p.weight_quantizer.num_bits <= MOST_COARSE_BITS]

    def changes(self, statistics: dict[Any, Powers]) -> Iterator[Change]:
        for place, powers in statistics.items():
            self.suits_a_layer = True
            weight = place.refined(*self.floats(place, powers.geometry))[0]
            gains = self.kept(place, _gains(place.weight_quantizer, weight, powers))
            yield partial(place.refinement.change, gains=gains, offsets=None, bias_shift=None)


def _gains(quantizer: Any, weight: Tensor, powers: Powers) -> Tensor:
    geometry, (scale, zero_point) = powers.geometry, quantizer.grid(weight)
    grouping, tensor_scale = quantizer.grouping(weight), quantizer.tensor_scale(weight)
    # A convolution has blocks of channels for each tap of its kernel.
    taps = math.prod(weight.shape[2:]) if grouping["block_size"] else 1
    size = grouping["block_size"] or geometry.inputs

    def in_blocks(matrices: Tensor) -> Tensor:
        """As `[groups, outputs, blocks, values of a block, taps]`."""
        short_by = -matrices.size(2) % (size * taps)
        return functional.pad(matrices.float(), (0, short_by)).unflatten(2, (-1, size, taps))

    def by_block(grid: Tensor) -> Tensor:
        if grouping["axis"] is None:
            return grid.float().view(1, 1, 1, 1, 1)
        return geometry.as_matrices(grid.float()).unflatten(2, (-1, 1, taps))

    importance, multiples = in_blocks(powers.importance()[:, None]), _multiples(quantizer, weight)
    count = max(_MOST_WEIGHTS // importance.numel(), 1)
    count = geometry.outputs if grouping["axis"] is None else count
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    tensors = geometry.as_matrices(weight), by_block(scale), by_block(zero_point)
    best = [
        _best_scales(quantizer, in_blocks(rows), importance, scales, zeros, multiples, tensor_scale)
        for rows, scales, zeros in zip(*(each.split(count, 1) for each in tensors), strict=True)
    ]
    gains = (torch.cat(best, 1) / tensors[1]).nan_to_num(1, 1, 1).flatten(2)
    gains = gains.where(gains != 0, 1)
    return geometry.as_weight(gains, scale.shape) if scale.dim() > 1 else gains.flatten()


def may_clip(quantizer: Any, weight: Tensor) -> bool:
    """Whether the search tries scales that cut off a group's greatest values."""
    return quantizer.num_bits < 4 or (quantizer.grouping(weight)["block_size"] or math.inf) > 32


def _multiples(quantizer: Any, weight: Tensor) -> list[float]:
    multiples = [*_NEAR, *(_CLIPPING if may_clip(quantizer, weight) else ())]
    if quantizer.has_signed_scales:
        return [*multiples, *(-each for each in multiples)]
    return [*multiples, *(_OF_SMALL_FLOATS if isinstance(quantizer, NonUniformQuantizer) else ())]


def _best_scales(
    quantizer: Any,
    values: Tensor,
    importance: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    multiples: list[float],
    tensor_scale: Tensor | None,
) -> Tensor:
    values = values.nan_to_num(0, 0, 0)
    weighted, best, least = values * importance, scale, torch.full_like(scale, math.inf)
    for multiple in multiples:
        ratios = values / quantizer.storable(scale * multiple, tensor_scale)
        if isinstance(quantizer, NonUniformQuantizer):
            entries = quantizer.nearest(ratios)
        else:
            ends = quantizer.quant_min - zero_point, quantizer.quant_max - zero_point
            entries = ratios.round_().clamp_(*ends)
        cross = (weighted * entries).sum_to_size(scale.shape)
        power = entries.square_().mul_(importance).sum_to_size(scale.shape)
        fitted = quantizer.storable((cross / power).nan_to_num(0), tensor_scale)
        # Less the weighted squares of the values, which are the same for each. NaN is never less.
        error = fitted * (fitted * power - 2 * cross)
        is_better = (error < least) & (cross != 0)
        best, least = fitted.where(is_better, best), error.where(is_better, least)
    return best
