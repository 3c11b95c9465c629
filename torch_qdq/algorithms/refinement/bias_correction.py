"""Bias correction (Nagel et al., 2019): has the bias undo a quantized weight's mean error.

In a graph it undoes that of the input too. Behind a hardswish or a gate, many values are nearly
equal, and all round the same way.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement.method import Change, Method, Statistic
from torch_qdq.nn import FakeQuantize
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.run.products import Geometry, Product
from torch_qdq.run.runner import Batch, Runner


class Means(Statistic):
    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, self.count = geometry, 0
        self.sums = like.new_zeros(geometry.groups, geometry.inputs, dtype=torch.float32)
        self.errors = torch.zeros_like(self.sums)  # Those of rounding the input.

    def add(self, product: Product) -> None:
        sums, count = _sums_of(product)
        self.sums += sums
        self.count += count
        place, quantizer = product.place, product.place.input_quantizer
        if (
            not place.is_whole_layer
            and isinstance(quantizer, FakeQuantize)
            and not quantizer.per_call
        ):
            codes = quantizer.quantize(product.input)
            errors = dequantize_affine(codes, *quantizer.grid()) - product.input
            self.errors += _sums_of(replace(product, input=errors))[0]


def _sums_of(product: Product) -> tuple[Any, int]:
    mean, weight = product.of_mean()
    samples = [(each.sum(1), each.size(1)) for _, each in mean.samples()]
    return weight * sum(each for each, _ in samples), weight * sum(count for _, count in samples)


class BiasCorrection(Method):
    title, statistic = "Bias correction", Means

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self.places = [each for each in self.places if each.refinement.bias_shift is not None]

    def changes(self, statistics: dict[Any, Means]) -> Iterator[Change]:
        for place, means in statistics.items():
            self.suits_a_layer, geometry = True, means.geometry
            quantized = geometry.as_matrices(place.simulated(*self.floats(place))[0])
            errors = self.matrices(place, geometry) - quantized.float()
            shift = errors @ (means.sums / max(means.count, 1))[..., None]
            if place.input_quantizer in self.runner.as_given:
                shift -= quantized.float() @ (means.errors / max(means.count, 1))[..., None]
            yield partial(place.refinement.change, bias_shift=shift.nan_to_num(0, 0, 0))
