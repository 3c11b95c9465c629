"""Evens out the channels of a graph's tensors, so that no few of them take up a whole grid.

A channel shrinks in the layers that write it and grows in those that read it. That costs their
weights some precision, and leaves a channel less room for louder data than the batches. So each
tensor gets the strength and the room with the least expected damage.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement import factors
from torch_qdq.algorithms.refinement.channel_statistics import ChannelStatistics, by_sample
from torch_qdq.algorithms.refinement.gradients import GradientMethod
from torch_qdq.algorithms.refinement.method import Change
from torch_qdq.graph.channels import ChannelGroup
from torch_qdq.graph.model import channel_groups
from torch_qdq.nn.refinement import weight_factors
from torch_qdq.run.products import Product, watching_products
from torch_qdq.run.runner import Batch, Runner

_STRENGTHS = 0.25, 0.5, 0.625, 0.75, 0.875, 1
_SKEWS = 0.5, 1, 2, 4, 8  # How much further a grid may go over zero than under it.
_LEVELS = 255  # A file multiplies by a gate's factors as 8-bit codes.
_WIDENINGS = 1, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4
_WORTHWHILE = 0.9  # Of a group's damage.
# Of the model's damage. A gate's factors cost an op, and any may clip a channel that the batches
# hardly woke, as one for a single class.
_LEAST_GAIN = 0.02


@dataclass(frozen=True)
class _Choice:
    """`scales` divide the channels, and `widenings` multiply the ends of each quantizer's range."""

    scales: Tensor
    widenings: dict[Any, Tensor]
    damage: float


class Balancing(GradientMethod):
    title = "Balancing"

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        able = {*self.places, *self.quantizers}
        self._groups = [
            group
            for group in channel_groups(runner.model)
            if able.issuperset([*group.writers, *group.readers, *group.quantizers])
            if not group.gates or all(each.num_bits <= 8 for each in group.quantizers)
        ]
        self._axes = {q: axis for each in self._groups for q, axis in each.quantizers.items()}
        self.quantizers = self.quantizers if self._groups else set()
        self._tensors: dict[Any, ChannelStatistics] = {}
        # For each layer, sums by channel of its output's squared gradients and its squared inputs.
        self._felt: dict[Any, Any] = collections.defaultdict(int)
        self._powers: dict[Any, Any] = collections.defaultdict(int)
        self._counts: collections.Counter[Any] = collections.Counter()

    def see(self, quantizer: Any, values: Tensor, gradient: Tensor) -> None:
        values, gradient = (by_sample(t, self._axes.get(quantizer)) for t in (values, gradient))
        self._tensors.setdefault(quantizer, ChannelStatistics(values)).add(values, gradient)

    def watching(self, batch: Batch) -> contextlib.AbstractContextManager[Any]:
        def see_gradient(place: Any, gradient: Tensor) -> None:
            self._felt[place] += by_sample(gradient, place.activation_axis).square_().sum((0, 2))

        def see(product: Product) -> None:
            place, call = product.place, product.call
            if call and call.result.requires_grad and call.result.numel():
                call.result.register_hook(partial(see_gradient, place))
                inputs = by_sample(product.input.detach(), place.activation_axis)
                self._powers[place] += inputs.square_().sum((0, 2))
                self._counts[place] += inputs.size(0) * inputs.size(2)

        return watching_products(self.runner.model, batch.padding, see)

    def changes(self, statistics: dict[Any, Any]) -> Iterator[Change]:
        damages = {q: float(each.rounding_by(q.grid()[0])) for q, each in self._tensors.items()}
        total = sum(damages.values())
        found = []
        for group in filter(self._has_seen, self._groups):
            self.suits_a_layer = True
            seen = {each: self._tensors[each].reach for each in group.quantizers}
            if (reaches := factors.calibrated_reaches(seen, self.readers)) is not None:
                present, *others = self._choices(group, reaches)
                best = min(others, key=lambda each: each.damage)
                if best.damage < _WORTHWHILE * present.damage:
                    found.append((group, reaches, best, present.damage - best.damage))
                    total += best.damage - sum(damages[q] for q in reaches)
        for group, reaches, best, gain in found:
            if gain > _LEAST_GAIN * total:
                yield partial(self._carry_out, group, reaches, best)

    def _has_seen(self, group: ChannelGroup) -> bool:
        channels = len(group.writers[0].refinement.row_factors)
        tensors = map(self._tensors.get, group.quantizers)
        return all(each and len(each.felt) == channels for each in tensors) and all(
            each in self._felt and len(self._felt[each]) == len(each.refinement.row_factors)
            for each in (*group.writers, *group.readers)
        )

    def _carry_out(self, group: ChannelGroup, reaches: dict[Any, Tensor], choice: _Choice) -> None:
        for place in group.writers:
            place.refinement.scale(row_factors=1 / choice.scales)
        for place in group.readers:
            place.refinement.scale(column_factors=choice.scales)
        for quantizer, reach in reaches.items():
            scaled = reach / choice.scales
            ends = factors.ends_of(scaled, self.readers.get(quantizer))
            factors.set_ends(quantizer, ends * choice.widenings[quantizer], scaled)

    def _choices(self, group: ChannelGroup, reaches: dict[Any, Tensor]) -> Iterator[_Choice]:
        """The first changes no factor."""
        present = 1 / group.writers[0].refinement.row_factors
        needed = {
            q: self.readers[q].needed(reach) if q in self.readers else reach
            for q, reach in reaches.items()
        }
        are_open = {q: self.open_ends(q, reach) for q, reach in reaches.items()}
        peaks = {each: self._peaks(each) for each in {*group.writers, *group.readers}}
        widenings = present.new_tensor(_WIDENINGS)

        def choice(scales: Tensor) -> _Choice:
            total: Any = 0
            best = {}
            for quantizer, reach in needed.items():
                tensor, steps = self._tensors[quantizer], quantizer.quant_max - quantizer.quant_min
                ends = (reach / scales).amax(1, keepdim=True) * widenings
                under, over = tensor.unseen_clipping(ends, scales) * are_open[quantizer][:, None]
                damages = tensor.rounding(ends, steps, scales) + under[:, None] + over
                best[quantizer] = widenings[factors.place_of_least(damages)]
                total += damages.min()
            for place, each in peaks.items():
                rows = 1 / scales if place in group.writers else None
                columns = scales if place in group.readers else None
                total += self._damage_of_weight(place, each, rows, columns)
            return _Choice(scales, best, float(total))

        yield choice(torch.ones_like(present))
        under, over = torch.stack([*needed.values()]).amax(0) * present
        for skew, strength in itertools.product(_SKEWS if under.any() else [1], _STRENGTHS):
            sizes = over.maximum(under * skew)
            wanted = (sizes / sizes.max()).nan_to_num(1) ** strength
            yield choice((wanted * _LEVELS).ceil().clamp(min=1) / _LEVELS / present)

    def _peaks(self, place: Any) -> Tensor:
        """Of its weight, as `[outputs, inputs of a group]`."""
        weight = place.refined(*self.floats(place))[0].float()
        return weight.abs().reshape(*weight.shape[:2], -1).amax(2)

    def _damage_of_weight(
        self, place: Any, peaks: Tensor, rows: Tensor | None, columns: Tensor | None
    ) -> Tensor:
        quantizer, taps = place.weight_quantizer, torch.Size(place.refinement.weight_shape[2:])
        steps = (peaks * weight_factors(rows, columns, peaks.shape)).amax(1) / quantizer.quant_max
        steps = steps.max().expand_as(steps) if quantizer.axis is None else steps
        steps = steps if rows is None else steps / rows
        powers = self._powers[place] / self._counts[place] * taps.numel()
        powers = (powers if columns is None else powers / columns**2).view(-1, peaks.size(1)).sum(1)
        return (self._felt[place] * steps**2).view(len(powers), -1).sum(1) @ powers / 12
