"""What the methods that scale channels share: statistics, limits, and the ranges that follow."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import finite_range
from torch_qdq.algorithms.refinement.method import Change, Statistic
from torch_qdq.graph.sole_readers import SoleReader
from torch_qdq.run.products import Geometry, Product

_MOST_IN_FLOAT16 = 65504 / 8  # Other data may have larger values.

Readers = dict[Any, SoleReader]


class Channels(Statistic):
    """How far each channel of a place's input goes under and over zero.

    Attributes:
        squares: The sum of those of each input channel, over `count` tokens, for a linear.
        is_read: Whether a module multiplies by the weight itself, which factors may not suit.
    """

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, self.count, self.is_read = geometry, 0, False
        self.inputs = self.squares = like.new_zeros((), dtype=torch.float32)

    def add(self, product: Product) -> None:
        if product.call is None:
            self.is_read = True
            return
        axis = -1 - len(self.geometry.windows)
        self.inputs = self.inputs.maximum(reach_of(product.input, axis))
        if axis == -1:
            for _, samples in product.samples():
                self.squares = self.squares + samples[0].square().sum(0)
                self.count += samples.size(1)


def reach_of(tensor: Tensor, axis: int) -> Tensor:
    low, high = finite_range(tensor, axis, None)
    return torch.stack([-low, high])


def within_float16(factors: Tensor, *, grown: Tensor, shrunk: Tensor) -> Tensor:
    """`grown` has the peaks of what they multiply, and `shrunk` those of what they divide."""
    most, least = (
        (_MOST_IN_FLOAT16 / torch.stack([grown, shrunk])).clamp(min=1).log2().floor().exp2()
    )
    return factors.clamp(least.reciprocal(), most)


def calibrated_reaches(
    seen: dict[Any, Tensor], readers: Readers | None = None
) -> dict[Any, Tensor] | None:
    """Those of the data that gave the static ranges. None if one is not ours to replace.

    `seen` has those of the batches of `refine`, which may be quieter than those of `calibrate`.
    """
    found = {}
    for quantizer, reach in seen.items():
        if quantizer is not None and not quantizer.per_call:
            known = quantizer.channel_reach
            if known is None:
                known = _if_it_gives_the_range(quantizer, reach, (readers or {}).get(quantizer))
            if known is None or known.shape != reach.shape:
                return None
            found[quantizer] = known.to(reach.device)
    return found


def _if_it_gives_the_range(quantizer: Any, seen: Tensor, reader: SoleReader | None) -> Any:
    for reach in seen, seen * seen.new_tensor([[0], [1]]):  # A ReLU may follow.
        under, over = ends_of(reach, reader)
        if quantizer.fit_grid(-under, over)[0].allclose(quantizer.scale, 1e-4, 0):
            return reach
    warnings.warn(
        "Some ranges were loaded, and these batches do not give them, so refine cannot scale "
        "their tensors. Call calibrate first to let it",
        stacklevel=2,
    )
    return None


def scaled_ranges(reaches: dict[Any, Tensor], factors: Tensor) -> Change:
    """To those that `calibrate` would find with the factors, by minmax."""

    def change() -> None:
        for quantizer, reach in reaches.items():
            scaled = reach * factors
            set_ends(quantizer, ends_of(scaled, None), scaled)

    return change


def ends_of(reach: Tensor, reader: SoleReader | None) -> Tensor:
    """How far the range of `calibrate` goes under and over zero."""
    return (reach if reader is None else reader.needed(reach)).amax(1)


def place_of_least(damages: Tensor) -> Tensor:
    """Its row and its column."""
    return torch.stack(torch.unravel_index(damages.argmin(), damages.shape))


def set_ends(quantizer: Any, ends: Tensor, reach: Tensor) -> None:
    quantizer.set_range(-ends[0], ends[1]).channel_reach = reach.cpu()
