"""What the methods that scale channels share: statistics, limits, and the ranges that follow."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import finite_range
from torch_qdq.algorithms.refinement.method import Change
from torch_qdq.run.products import Geometry, Product

_MOST_IN_FLOAT16 = 65504 / 8  # Other data may have larger values.


class Channels:
    """How far each channel of a place's input and output goes under and over zero.

    Attributes:
        squares: The sum of those of each input channel, over `count` tokens, for a linear.
        is_read: Whether a module multiplies by the weight itself, which factors may not suit.
    """

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, self.count, self.is_read = geometry, 0, False
        self.inputs = self.outputs = self.squares = like.new_zeros((), dtype=torch.float32)

    @staticmethod
    def size(geometry: Geometry) -> int:
        return 0

    def add(self, product: Product) -> None:
        if product.call is None:
            self.is_read = True
            return
        axis = -1 - len(self.geometry.windows)
        self.inputs = self.inputs.maximum(_reach_of(product.input, axis))
        if product.place.weight_quantizer.axis is None or product.place.output_quantizer:  # type: ignore[union-attr]
            self.outputs = self.outputs.maximum(_reach_of(product.call.result, axis))
        for _, samples in product.samples() if axis == -1 else ():
            self.squares = self.squares + samples[0].square().sum(0)
            self.count += samples.size(1)


def _reach_of(tensor: Tensor, axis: int) -> Tensor:
    low, high = finite_range(tensor, axis, None)
    return torch.stack([-low, high])


def within_float16(factors: Tensor, *, grown: Tensor, shrunk: Tensor) -> Tensor:
    """`grown` has the peaks of what they multiply, and `shrunk` those of what they divide."""
    most, least = (
        (_MOST_IN_FLOAT16 / each).clamp(min=1).log2().floor().exp2() for each in (grown, shrunk)
    )
    return factors.clamp(least.reciprocal(), most)


def calibrated_reach(quantizer: Any, seen: Tensor) -> Tensor | None:
    """That of the data which gave the range. None if the range is not ours to replace.

    `seen` is that of the batches of `refine`, which may be quieter than those of `calibrate`.
    """
    if quantizer is None or quantizer.per_call:
        return seen
    if (known := quantizer.channel_reach) is not None:
        return known.to(seen.device) if known.shape == seen.shape else None
    for reach in seen, seen * seen.new_tensor([[0], [1]]):  # A ReLU may follow.
        if quantizer.fit_grid(-reach[0].amax(), reach[1].amax())[0].allclose(
            quantizer.scale, 1e-4, 0
        ):
            return reach
    return None


def scaled_range(quantizer: Any, reach: Tensor, factors: Tensor) -> Iterator[Change]:
    """The one that `calibrate` would find with the factors, by minmax."""

    def store(reach: Tensor) -> None:
        quantizer.set_range(-reach[0].amax(), reach[1].amax())
        quantizer.channel_reach = reach

    if quantizer is not None and not quantizer.per_call:
        yield partial(store, reach * factors)


def warn_of_loaded_ranges(quantizers: list[Any]) -> None:
    """Those that were set by hand are meant to stay."""
    if any(each.channel_reach is None for each in quantizers):
        warnings.warn(
            "Some ranges were loaded, and these batches do not give them, so refine cannot scale "
            "their tensors. Call calibrate first to let it",
            stacklevel=2,
        )
