"""Cross-layer equalization (Nagel et al., 2019), for weights that have one scale.

A ReLU lets a positive factor through, so a channel can shrink in one layer and grow in the next
until both layers' channels have the same reach.
"""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.algorithms.refinement.products import Call, Product
from torch_qdq.algorithms.refinement.runs import Runs, scale_by
from torch_qdq.run.dataflow import tensors_in

_SWEEPS = 20  # A chain of layers settles within these.
_MOST_FACTOR = 256
_HOMOGENEOUS = {"relu", "leaky_relu", "dropout", "contiguous", "clone"}


def equalize(runs: Runs) -> bool:
    if all(layer.weight_quantizer.axis is not None for layer in runs.layers):
        return False
    flow = _Flow()
    runs.watch("Equalization", flow.note_call, flow.note_output)
    pairs = [pair for pair in flow.pairs() if any(each.quantizer.axis is None for each in pair)]
    changed = set()
    for (first, second), factors in zip(pairs, _factors(pairs), strict=True):
        rows = factors.reciprocal()
        scale_by(
            first.quantizer, weight_factors=_for_weight(first, rows[:, None]), bias_factors=rows
        )
        scale_by(second.quantizer, weight_factors=_for_weight(second, _by_column(second, factors)))
        changed |= {first.layer.output_quantizer, second.layer.input_quantizer}
    runs.recalibrate(changed - {None})
    return bool(pairs)


def _factors(pairs: list[tuple[Product, Product]]) -> list[Tensor]:
    """For each pair, what the first layer's outputs are divided by."""
    reaches = {
        each: each.weight.abs().float().reshape(*each.weight.shape[:2], -1).amax(2)
        for pair in pairs
        for each in pair
    }
    totals = [torch.ones_like(reaches[first][:, 0]) for first, _ in pairs]
    for _ in range(_SWEEPS):
        for (first, second), total in zip(pairs, totals, strict=True):
            columns = second.rows(reaches[second]).amax(1).flatten()
            wanted = (reaches[first].amax(1) / columns).sqrt().nan_to_num(1, 1)
            wanted = total * torch.where(wanted > 0, wanted, 1)
            step = wanted.clamp(1 / _MOST_FACTOR, _MOST_FACTOR) / total
            reaches[first] /= step[:, None]
            reaches[second] *= _by_column(second, step)
            total *= step
    return totals


def _by_column(product: Product, factors: Tensor) -> Tensor:
    by_group = factors.view(product.groups, -1)
    outputs = len(product.weight) // product.groups
    return by_group if product.groups == 1 else by_group.repeat_interleave(outputs, 0)


def _for_weight(product: Product, matrix: Tensor) -> Tensor:
    return product.turned(matrix.view(*matrix.shape, *[1] * (product.weight.dim() - 2)))


class _Flow:
    """Follows each layer's output through the ops that let a factor for each channel through."""

    def __init__(self) -> None:
        self._products: dict[Any, Product] = {}
        self._origins = WeakTensorKeyDictionary()
        self._readers: dict[Any, set[Any]] = collections.defaultdict(set)
        self._sources: dict[Any, set[Any]] = collections.defaultdict(set)

    def pairs(self) -> list[tuple[Product, Product]]:
        """Each layer that only one other reads, and that is all which the other reads."""
        return [
            (first, self._products[reader])
            for layer, first in self._products.items()
            for reader in self._readers[layer] - {None, layer}
            if (self._readers[layer], self._sources[reader]) == ({reader}, {layer})
            and first.weight.dim() == self._products[reader].weight.dim()
        ]

    def note_call(self, call: Call) -> None:
        origin = self._origins.get(call.input) if isinstance(call.input, Tensor) else None
        read = tensors_in(call.args, call.kwargs)
        if call.product is not None:
            layer = call.product.layer
            self._products[layer] = call.product
            self._sources[layer].add(origin)
            self._readers[origin].add(layer)
            self._origins[call.result] = layer
        elif origin is not None and self._lets_factors_through(call, self._products[origin]):
            self._origins[call.result] = origin
        else:
            self._note_reads(read)

    def note_output(self, output: Any) -> None:
        """What is still alive has been returned or kept."""
        self._note_reads(list(self._origins.keys()))
        self._origins.clear()

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._readers[self._origins.get(tensor)].add(None)

    @staticmethod
    def _lets_factors_through(call: Call, origin: Product) -> bool:
        spatial = origin.weight.dim() - 2
        if call.name == "pad":
            options = dict(zip(("input", "pad", "mode", "value"), call.args, strict=False))
            options |= call.kwargs
            return len(options["pad"]) <= 2 * spatial and not options.get("value")
        return call.name in {*_HOMOGENEOUS, f"max_pool{spatial}d", f"avg_pool{spatial}d"}
