"""Gives each tensor of a graph the range with the least expected damage, on data yet unseen.

A narrower range has finer steps, and clips. Rounding errors are taken to be independent. Those of
clipping all have one sign, so they are summed over each sample before they are squared. A wider
range pays where its steps hardly matter, as other samples will go further than these.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.algorithms.refinement import factors
from torch_qdq.algorithms.refinement.channel_statistics import ChannelStatistics, by_sample
from torch_qdq.algorithms.refinement.gradients import GradientMethod
from torch_qdq.algorithms.refinement.method import Change
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.model import channel_groups
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn import model_tree
from torch_qdq.run.runner import Batch, Runner
from torch_qdq.targets.families import CONVOLUTIONS

_BINS = 64  # From zero to an end of the calibrated range.
_MOST_WIDENING = 4
_COUNT = _BINS * _MOST_WIDENING
_WORTHWHILE = 0.9  # Of a tensor's damage.


class Tails:
    """For one grid. `ends` has how far its calibrated range goes under and over zero.

    Attributes:
        clipping: For each side, the damage if the range ends at the start of each bin.
        tensors: By their number of channels, as a grid may serve several.
    """

    def __init__(self, ends: Tensor) -> None:
        self.ends, self.clipping = ends, ends.new_zeros(2, _COUNT)
        self.tensors: dict[int, ChannelStatistics] = {}

    def add(self, values: Tensor, gradient: Tensor) -> None:
        """Both are from `by_sample`."""
        self.tensors.setdefault(values.size(1), ChannelStatistics(values)).add(values, gradient)
        under, over = (_BINS / self.ends).nan_to_num(1, 1, 1).tolist()
        places = nn.functional.leaky_relu(values.flatten(1), under / over).mul_(over)
        bins = places.clamp_(-_COUNT, _COUNT - 0.5).add_(_COUNT).long()
        sums = gradient.new_zeros(len(bins), 2 * _COUNT).scatter_add_(1, bins, gradient.flatten(1))
        from_outside = torch.stack([sums[:, :_COUNT], sums[:, _COUNT:].flip(1)]).cumsum(2)
        errors = from_outside.cumsum(2) - from_outside / 2  # Each value is in its bin's middle.
        self.clipping += errors.square().sum(1).flip(1) * (self.ends[:, None] / _BINS) ** 2

    def is_quieter_than(self, reach: Tensor) -> bool:
        """In most channels. Such batches cannot show what clipping would do to louder ones."""
        seen = self.tensors.get(reach.size(1))
        return seen is not None and bool((reach.amax(0) / seen.reach.amax(0)).nanmedian() > 2)

    def best_ends(self, quantizer: Any, are_open: Tensor, may_narrow: bool) -> Tensor | None:
        """None if the quantizer's own are nearly as good."""
        shares = torch.arange(_COUNT, device=self.ends.device) / _BINS
        candidates, tensors = self.ends[:, None] * shares, self.tensors.values()
        seen = torch.stack([each.reach.amax(1) for each in tensors]).amax(0)
        clipping = self.clipping.flip(1).cummax(1).values.flip(1)  # A dip can only be chance.
        clipping *= candidates < seen[:, None]
        clipping += sum(each.unseen_clipping(candidates) for each in tensors)
        under, over = clipping * are_open[:, None]
        steps = quantizer.quant_max - quantizer.quant_min
        damages = sum(each.rounding(candidates, steps) for each in tensors) + under[:, None] + over

        scale, zero_point = quantizer.grid()
        codes = scale.new_tensor([-quantizer.quant_min, quantizer.quant_max])
        own = scale * (
            codes + (0 if zero_point is None else zero_point * codes.new_tensor([1, -1]))
        )
        present = damages[tuple((own[:, None] - candidates).abs().argmin(1))].clone()
        under, over = (shares < 1) & ~(are_open[:, None] & may_narrow) | (shares == 0)
        damages[under[:, None] | over] = torch.inf
        if not damages.min() < _WORTHWHILE * present:
            return None
        best = self.ends * shares[factors.place_of_least(damages)]
        # Where calibration saw more than these batches have, as much of that is kept.
        louder = (self.ends / seen).nan_to_num(1, 1).clamp(min=1)
        return (best * louder).minimum(best.maximum(self.ends))


class RangeSearch(GradientMethod):
    title = "Range search"

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self._reaches = {
            each: each.channel_reach.to(each.scale.device)
            for each in self.quantizers
            if each.channel_reach is not None and each.channel_reach.numel()
        }
        self.quantizers = set(self._reaches)
        self._axes = runner.axes | {
            each: axis
            for group in channel_groups(runner.model)
            for each, axis in group.quantizers.items()
        }
        self._tails = {
            each: Tails(factors.ends_of(reach, self.readers.get(each)))
            for each, reach in self._reaches.items()
        }

    def see(self, quantizer: Any, values: Tensor, gradient: Tensor) -> None:
        axis = self._axes.get(quantizer)
        self._tails[quantizer].add(by_sample(values, axis), by_sample(gradient, axis))

    def changes(self, statistics: dict[Any, Any]) -> Iterator[Change]:
        returned = _returned(self.runner.model)
        for quantizer, tails in self._tails.items():
            if tails.tensors:
                self.suits_a_layer, reach = True, self._reaches[quantizer]
                are_open = self.open_ends(quantizer, reach)
                may_narrow = quantizer not in returned and not tails.is_quieter_than(reach)
                ends = tails.best_ends(quantizer, are_open, may_narrow)
                if ends is not None:
                    yield partial(factors.set_ends, quantizer, ends, reach)


def _returned(model: nn.Module) -> set[Any]:
    """The modules after the last layers. Their few large values may be all that matters."""
    found = set()
    for host in model_tree.modules_of(model, QuantizedGraph).values():
        graph = host.eval_trace.program.graph()
        reached = {graph.output_node()}
        for node in filter(reached.__contains__, reversed(graph.nodes)):
            if op_of(node) not in ("aten.linear", *CONVOLUTIONS):
                reached.update(node.all_input_nodes)
        found |= {fetch(host, str(each.target)) for each in reached if each.op == "call_module"}
    return found
