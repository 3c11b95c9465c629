"""Bias correction (Nagel et al., 2019): has the bias undo a quantized weight's mean error."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement.method import Change, Method
from torch_qdq.run.products import Geometry, Product
from torch_qdq.run.runner import Batch, Runner


class Means:
    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, self.count = geometry, 0
        self.sums = like.new_zeros(geometry.groups, geometry.inputs, dtype=torch.float32)

    @staticmethod
    def size(geometry: Geometry) -> int:
        return 0

    def add(self, product: Product) -> None:
        mean, weight = product.of_mean()
        for _, samples in mean.samples():
            self.sums += weight * samples.sum(1)
            self.count += weight * samples.size(1)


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
            yield partial(place.refinement.change, bias_shift=shift.nan_to_num(0, 0, 0))
