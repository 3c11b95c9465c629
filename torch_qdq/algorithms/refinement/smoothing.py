"""SmoothQuant (Xiao et al., 2022): moves an input's outliers into the weights that read it.

The factors are powers of two, so they change no result in float, wherever they are applied. Only
those that a file folds into float32 may have any value, which gains more.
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
from torch_qdq.algorithms.refinement.method import Change, Method, folds_factors
from torch_qdq.nn import FakeQuantize
from torch_qdq.run.folds import Fold, folds_in
from torch_qdq.run.products import Product, watching_products
from torch_qdq.run.runner import Batch, Runner

_STRENGTHS = 0.5, 0.4, 0.6, 0.3, 0.7, 0.8  # The paper's alpha.
# For each variant: that alpha, or None for the one with the least expected error, and the power of
# an input's RMS that is taken if only the weights are coarse. Outliers then merely magnify the
# weights' errors, most of which GPTQ removes.
_VARIANTS = (None, 0.25), (0.5, 0.15), (0.7, 0.35), (0.8, 0.5)
_MOST_BITS_FOR_WEIGHTS = 4
_MOST_EXPONENT = 8
_WORTHWHILE = 0.8  # Of the error that there was, as a multiplication may have to stay.


class Smoothing(Method):
    title, statistic = "SmoothQuant", Channels

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self._folds: dict[Any, Fold] = {}  # By their first readers.
        if any(map(folds_factors, self.places)):
            self._groups = self._readers_of_each_fold()
            self.places = [place for group in self._groups for place in group]
            return
        self.places = [each for each in self.places if self._can_scale_input(each)]
        # In a graph, a quantizer may serve several ops. All must take the factors.
        users, able = collections.defaultdict(list), set(self.places)
        for place in runner.places.values():
            for role, quantizer in place.quantizers().items():
                users[quantizer].append(place if role == "input" and place in able else None)
        sharing = {each: users.get(each.input_quantizer) or [each] for each in self.places}
        self.places = [each for each in self.places if None not in sharing[each]]
        self._groups = self._readers_of_each_tensor({each: sharing[each] for each in self.places})

    def proposals(self, statistics: dict[Any, Channels]) -> Iterator[tuple[int, Change]]:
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
            reach, fold = torch.stack([seen, *reaches.values()]).amax(0), self._folds.get(group[0])
            for variant, best in enumerate(self._factors_by_variant(found, reach, fold)):
                if best is not None:
                    yield from ((variant, each) for each in _changes(group, fold, reaches, best))

    def _can_scale_input(self, place: Any) -> bool:
        if place.reads_fixed_codes or not (place.takes_factors and place.activation_axis == -1):
            return False
        if place.input_quantizer is not None:
            return place.input_quantizer in self.runner.as_given
        return place.is_whole_layer and _has_coarse_weight(place)

    def _readers_of_each_fold(self) -> list[list[Any]]:
        able = set(self.places)
        if any(map(self._can_scale_input, able)):
            for fold in folds_in(self.runner, self.example):
                # One plus a norm's weight cannot be scaled without rounding.
                is_exact = fold.offset != 1 or not _needs_powers_of_two(fold.readers[0], fold)
                has_writer = fold.writer in able if fold.offset is None else is_exact
                is_wanted = able.issuperset(fold.readers) and any(
                    map(self._can_scale_input, fold.readers)
                )
                if has_writer and is_wanted:
                    self._folds[fold.readers[0]] = fold
        return [each.readers for each in self._folds.values()]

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

    def _factors_by_variant(
        self, found: dict[Any, Channels], reach: Tensor, fold: Fold | None
    ) -> list[Tensor | None]:
        """They multiply the weights."""
        weights = {place: self.matrices(place, each.geometry)[0] for place, each in found.items()}
        columns = torch.stack([_peaks(each, 0) for each in weights.values()]).amax(0)
        peaks = reach.amax(0)
        count = max(sum(each.count for each in found.values()), 1)
        squares = torch.stack([each.squares for each in found.values()]).sum(0) / count

        def factors_of(exponents: Tensor) -> Tensor:
            """With a median of 1, which an unused channel gets too."""
            exponents = exponents.where(exponents.isfinite(), torch.nan)
            exponents = (exponents - exponents.nanmedian()).nan_to_num(0)
            exponents = _shared(exponents, fold, "mean").clamp(-_MOST_EXPONENT, _MOST_EXPONENT)
            if _needs_powers_of_two(next(iter(found)), fold):
                exponents = exponents.round()
            grown, shrunk = (_shared(each, fold, "amax") for each in (columns, peaks))
            return factors.within_float16(exponents.exp2(), grown=grown, shrunk=shrunk)

        def expected_error(scales: Tensor) -> float:
            """Of the outputs, if rounding is noise whose size is one step."""
            width, power, error = (reach / scales).amax(1).sum(), (squares / scales**2).sum(), 0.0
            for place, weight in weights.items():
                inputs, grid = place.input_quantizer, place.weight_quantizer
                weight = weight * scales
                steps = _peaks(weight, 1) / (2 ** (grid.num_bits - 1) - 1)
                is_one = grid.grouping(weight)["axis"] is None
                steps = steps.max().expand_as(steps) if is_one else steps
                step = 0 if inputs is None else width / (2**inputs.num_bits - 1)
                error += float((step * weight.norm()) ** 2 + power * steps.square().sum())
            return error

        if all(map(_has_fine_input, found)) and any(map(_has_coarse_weight, found)):
            mild = (factors_of(power * squares.sqrt().log2()) for _, power in _VARIANTS)
            return [each if each.max() > 1 else None for each in mild]
        candidates = {
            alpha: factors_of(alpha * peaks.log2() - (1 - alpha) * columns.log2())
            for alpha in _STRENGTHS
        }
        errors = {alpha: expected_error(each) for alpha, each in candidates.items()}
        best = min(errors, key=errors.__getitem__)
        if not errors[best] < _WORTHWHILE * expected_error(torch.ones_like(peaks)):
            return []
        return [candidates[alpha or best] for alpha, _ in _VARIANTS]


def _changes(
    readers: list[Any], fold: Fold | None, reaches: dict[Any, Tensor], columns: Tensor
) -> Iterator[Change]:
    """Each layer still computes what it did, and an export cancels the factors between them."""
    for each in readers:
        yield partial(each.refinement.scale, input_factors=1 / columns, column_factors=columns)
    yield factors.scaled_ranges(reaches, 1 / columns)
    if fold is not None and fold.offset is None:
        rows = fold.of_writer(columns)
        yield partial(fold.writer.refinement.scale, row_factors=1 / rows, output_factors=rows)


def _shared(values: Tensor, fold: Fold | None, reduce: str) -> Tensor:
    """Equal for the inputs that come from one channel, as those of heads that share a KV head."""
    if fold is None:
        return values
    channels = fold.channels.to(values.device)
    reduced = fold.of_writer(values).scatter_reduce(0, channels, values, reduce, include_self=False)
    return reduced[channels]


def _needs_powers_of_two(place: Any, fold: Fold | None) -> bool:
    return fold is None or place.prepared_with.target.factors != "folded"


def _has_coarse_weight(place: Any) -> bool:
    return place.weight_quantizer.num_bits <= _MOST_BITS_FOR_WEIGHTS


def _has_fine_input(place: Any) -> bool:
    """Whether an outlier costs the other channels little: in float, in FP8 or in small blocks."""
    inputs = place.input_quantizer
    if inputs is None:
        return True
    return inputs.num_bits >= 8 and bool(inputs.block_size or not isinstance(inputs, FakeQuantize))


def _peaks(weight: Tensor, dim: int) -> Tensor:
    """Without a copy, as a language model's head is large."""
    return weight.amax(dim).maximum(-weight.amin(dim))
