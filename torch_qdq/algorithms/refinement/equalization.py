"""Cross-layer equalization (Nagel et al., 2019), for weights that have one scale.

A ReLU lets a positive factor through, so a channel can shrink in one layer and grow in the next
until both layers' channels have the same reach. A layer takes its factors back out of its output,
as code that no run has shown may read that too. A graph has no such code.
"""

import collections
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement import factors
from torch_qdq.algorithms.refinement.factors import Channels
from torch_qdq.algorithms.refinement.method import Change, Method, folds_factors
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.refinement import weight_factors
from torch_qdq.run.dataflow import Flow, TorchCall, hooked
from torch_qdq.run.products import Product, watching_products
from torch_qdq.run.runner import Batch, Runner

_SWEEPS = 20  # A chain of layers settles within these.
_MOST_FACTOR = 256
_HOMOGENEOUS = {"relu", "leaky_relu", "dropout", "contiguous", "clone"}
Pair = tuple[Any, Any]


class BothSides(Channels):
    outputs: Any = 0

    def add(self, product: Product) -> None:
        super().add(product)
        if product.call is not None:
            reach = factors.reach_of(product.call.result, -1 - len(self.geometry.windows))
            self.outputs = reach.clamp(min=self.outputs)


class Equalization(Method):
    title, statistic = "Equalization", BothSides

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self.places = [
            each for each in self.places if each.takes_factors and not folds_factors(each)
        ]
        self._pairs: list[Pair] = []
        if any(map(_has_one_scale, self.places)):
            self._pairs = self._pairs_in(is_training=False)
        if not all(first.is_whole_layer for first, _ in self._pairs):
            in_training = set(self._pairs_in(is_training=True))
            self._pairs = [p for p in self._pairs if p[0].is_whole_layer or p in in_training]
        self.places = list({place: None for pair in self._pairs for place in pair})

    def changes(self, statistics: dict[Any, BothSides]) -> Iterator[Change]:
        known: dict[Pair, dict[Any, Any]] = {}
        for first, second in self._pairs:
            if all(each in statistics and not statistics[each].is_read for each in (first, second)):
                self.suits_a_layer = True
                seen = {first.output_quantizer: statistics[first].outputs}
                seen |= {second.input_quantizer: statistics[second].inputs}
                if (reaches := factors.calibrated_reaches(seen)) is not None:
                    known[first, second] = reaches
        for (first, second), columns in self._factors(list(known), statistics).items():
            yield partial(first.refinement.scale, row_factors=1 / columns)
            yield partial(second.refinement.scale, column_factors=columns)
            yield factors.scaled_ranges(known[first, second], 1 / columns)
            if first.is_whole_layer:
                yield partial(first.refinement.scale, output_factors=columns)
                yield partial(second.refinement.scale, input_factors=1 / columns)

    def _factors(self, pairs: list[Pair], statistics: dict[Any, BothSides]) -> dict[Pair, Tensor]:
        """For each pair, what the first layer's outputs are divided by."""
        reaches = {}  # Of each weight, as [outputs, inputs of a group].
        for place in {each for pair in pairs for each in pair}:
            geometry = statistics[place].geometry
            matrices = self.matrices(place, geometry).abs().flatten(0, 1)
            inputs = len(place.input_factors) // geometry.groups
            reaches[place] = matrices.unflatten(1, (inputs, -1)).amax(2)
        totals = {pair: torch.ones_like(reaches[pair[0]][:, 0]) for pair in pairs}
        for _ in range(_SWEEPS):
            for (first, second), total in totals.items():
                groups = statistics[second].geometry.groups
                columns = reaches[second].unflatten(0, (groups, -1)).amax(1).flatten()
                wanted = (reaches[first].amax(1) / columns).sqrt().nan_to_num(1, 1)
                wanted = total * torch.where(wanted > 0, wanted, 1)
                wanted = wanted.clamp(1 / _MOST_FACTOR, _MOST_FACTOR)
                peaks = statistics[first].outputs.amax(0)
                step = factors.within_float16(wanted, grown=columns / total, shrunk=peaks) / total
                reaches[first] /= step[:, None]
                reaches[second] *= weight_factors(None, step, reaches[second].shape)
                total *= step
        return totals

    def _pairs_in(self, *, is_training: bool) -> list[Pair]:
        """Each place that only one other reads, and that is all which the other reads."""
        runner, able = self.runner, set(self.places)
        flow, sources = Flow(_passed_on), collections.defaultdict(set)
        quantizers = collections.defaultdict(set)

        def see(product: Product) -> None:
            if product.call is not None:
                sources[product.place].add(flow.tag_of(product.call.input))
                flow.see(product.call, product.place)
                if product.place in able:
                    flow.tags[product.call.result] = product.place

        def see_quantizer(quantizer: Any, args: Any, output: Tensor) -> None:
            quantizers[flow.tag_of(output)].add(quantizer)

        watching = watching_products(runner.model, self.example.padding, see, flow.see)
        with runner.unrefined(), watching as alive, hooked(runner.quantizers, see_quantizer):
            alive.append(runner.run(self.example, is_training=is_training))
            flow.end()
        return [
            (first, second)
            for first, readers in flow.readers.items()
            for second in readers & able - {first}
            if (readers, sources[second]) == ({second}, {first})
            and (first.activation_axis, first.is_whole_layer)
            == (second.activation_axis, second.is_whole_layer)
            and (_has_one_scale(first) or _has_one_scale(second))
            and quantizers[first] <= {first.output_quantizer, second.input_quantizer}
        ]


def _has_one_scale(place: Any) -> bool:
    return isinstance(place.weight_quantizer, FakeQuantize) and place.weight_quantizer.axis is None


def _passed_on(call: TorchCall, place: Any) -> Any:
    """`place`, if the call lets a factor for each of its output channels through."""
    spatial = -1 - place.activation_axis
    if call.name == "pad":
        options = call.arguments("input", "pad", "mode", "value")
        return place if len(options["pad"]) <= 2 * spatial and not options.get("value") else None
    pools = f"max_pool{spatial}d", f"avg_pool{spatial}d"
    return place if call.name in (*_HOMOGENEOUS, *pools) else None
