"""SmoothQuant (Xiao et al., 2022): moves an input's outliers into the weights that read it.

The factors are powers of two, so they change no result in float, wherever they are applied.
"""

import collections
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.algorithms.refinement import factors
from torch_qdq.algorithms.refinement.factors import Channels
from torch_qdq.algorithms.refinement.method import Change, Method
from torch_qdq.run.products import Product, watching_products
from torch_qdq.run.runner import Batch, Runner

_STRENGTHS = 0.5, 0.4, 0.6, 0.3, 0.7, 0.8  # The paper's alpha.
# With float inputs, outliers only magnify the weights' errors, most of which GPTQ then removes.
_STRENGTH_FOR_WEIGHTS = 0.25
_MOST_BITS_FOR_WEIGHTS = 4
_MOST_EXPONENT = 8
_WORTHWHILE = 0.8  # Of the error that there was, as a multiplication may have to stay.


class Smoothing(Method):
    title, statistic = "SmoothQuant", Channels

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self.places = [each for each in self.places if self._can_scale_input(each)]
        # In a graph, a quantizer may serve several ops. All must take the factors.
        users, able = collections.defaultdict(list), set(self.places)
        for place in runner.places.values():
            for role, quantizer in place.quantizers().items():
                users[quantizer].append(place if role == "input" and place in able else None)
        sharing = {each: users.get(each.input_quantizer) or [each] for each in self.places}
        self.places = [each for each in self.places if None not in sharing[each]]
        self._groups = self._readers_of_each_tensor({each: sharing[each] for each in self.places})

    def changes(self, statistics: dict[Any, Channels]) -> Iterator[Change]:
        for group in self._groups:
            found = {place: statistics[place] for place in group if place in statistics}
            sizes = {len(place.input_factors) for place in group}
            if len(sizes) > 1 or not found or any(each.is_read for each in found.values()):
                continue
            self.suits_a_layer = True
            seen = torch.stack([each.inputs for each in found.values()]).amax(0)
            reaches = factors.calibrated_reaches({each.input_quantizer: seen for each in group})
            if reaches is None:
                continue
            best = self._best_factors(found, torch.stack([seen, *reaches.values()]).amax(0))
            if best is not None:
                scales = {"input_factors": 1 / best, "column_factors": best}
                yield from (partial(each.refinement.scale, **scales) for each in group)
                yield factors.scaled_ranges(reaches, 1 / best)

    def _can_scale_input(self, place: Any) -> bool:
        if not (place.takes_factors and place.activation_axis == -1):
            return False
        if place.input_quantizer is not None:
            return place.input_quantizer in self.runner.as_given
        return place.is_whole_layer and place.weight_quantizer.num_bits <= _MOST_BITS_FOR_WEIGHTS

    def _readers_of_each_tensor(self, groups: dict[Any, list[Any]]) -> list[list[Any]]:
        """They get the same factors, so that an export can fold those."""
        groups = {place: groups[members[0]] for place, members in groups.items()}
        first_readers = WeakTensorKeyDictionary()

        def see(product: Product) -> None:
            if product.place in groups and product.call is not None:
                ours = groups[first_readers.setdefault(product.call.input, product.place)]
                if ours is not (theirs := groups[product.place]):
                    ours += theirs
                    groups.update(dict.fromkeys(theirs, ours))

        runner, example = self.runner, self.example
        if len(groups) > 1:
            with runner.unrefined(), watching_products(runner.model, example.padding, see):
                runner.run(example)
        return list({id(each): each for each in groups.values()}.values())

    def _best_factors(self, found: dict[Any, Channels], reach: Tensor) -> Tensor | None:
        """Those of the strength with the least expected error. They multiply the weights."""
        weights = {place: self.matrices(place, each.geometry)[0] for place, each in found.items()}
        columns = torch.stack([_peaks(each, 0) for each in weights.values()]).amax(0)
        peaks = reach.amax(0)
        count = max(sum(each.count for each in found.values()), 1)
        squares = torch.stack([each.squares for each in found.values()]).sum(0) / count

        def powers_of_two(exponents: Tensor) -> Tensor:
            """With a median of 1, which an unused channel gets too."""
            exponents = exponents.where(exponents.isfinite(), torch.nan)
            exponents = (exponents - exponents.nanmedian()).nan_to_num(0)
            powers = exponents.round().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2()
            return factors.within_float16(powers, grown=columns, shrunk=peaks)

        def expected_error(scales: Tensor) -> float:
            """Of the outputs, if rounding is noise whose size is one step."""
            width, power, error = (reach / scales).amax(1).sum(), (squares / scales**2).sum(), 0.0
            for place, weight in weights.items():
                inputs, grid = place.input_quantizer, place.weight_quantizer
                weight = weight * scales
                steps = _peaks(weight, 1) / grid.quant_max
                steps = steps.max().expand_as(steps) if grid.axis is None else steps
                step = 0 if inputs is None else width / (inputs.quant_max - inputs.quant_min)
                error += float((step * weight.norm()) ** 2 + power * steps.square().sum())
            return error

        if all(place.input_quantizer is None for place in found):
            mild = powers_of_two(_STRENGTH_FOR_WEIGHTS * squares.sqrt().log2())
            return mild if mild.max() > 1 else None
        exponents = (s * peaks.log2() - (1 - s) * columns.log2() for s in _STRENGTHS)
        candidates = list(map(powers_of_two, exponents))
        errors = list(map(expected_error, candidates))
        is_worthwhile = min(errors) < _WORTHWHILE * expected_error(torch.ones_like(peaks))
        return candidates[errors.index(min(errors))] if is_worthwhile else None


def _peaks(weight: Tensor, dim: int) -> Tensor:
    """Without a copy, as a language model's head is large."""
    return weight.amax(dim).maximum(-weight.amin(dim))
