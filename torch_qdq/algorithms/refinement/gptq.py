"""GPTQ (Frantar et al., 2022): rounds a row one weight at a time, and lets the rest make up for it.

The grids stay those of the float weight, so the order of rounding leaves no trace in the layout.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import spread
from torch_qdq.algorithms.refinement.products import Product
from torch_qdq.algorithms.refinement.runs import Runs
from torch_qdq.run.progress import progress_bar

# Shares of each input's own variance and mean square. The paper's share of the mean diagonal would
# drown all other inputs in a few outliers, such as GPT-2 has.
_DAMPING = 0.08
_LEAST_DAMPING = 1e-3
_BLOCK = 128  # Columns whose errors reach the later ones in one matmul.
_STRIP = 256
_MOST_STATISTICS = 1 << 26  # Values held at one time, unless one layer has more.
_MOST_WEIGHTS = 1 << 23  # Rounded at one time.


class _Moments:
    """Of the inputs of one layer, by group."""

    def __init__(self, product: Product, samples: Tensor) -> None:
        groups, inputs = product.groups, samples.size(2)
        self.product = product
        self.counts = samples.new_zeros(groups, 1, dtype=torch.int64)
        self.sums = samples.new_zeros(groups, inputs)
        self.products = samples.new_zeros(groups, inputs, inputs)

    def add(self, samples: Tensor, groups: slice) -> None:
        self.counts[groups] += samples.size(1)
        self.sums[groups] += samples.sum(1)
        # The matrix is symmetric, so this leaves out most of what lies under its diagonal.
        for start in range(0, samples.size(2), _STRIP):
            rest = samples[..., start:]
            self.products[groups, start : start + _STRIP, start:] += rest[..., :_STRIP].mT @ rest

    def into_hessian(self) -> Tensor:
        if self.product.is_linear and self.product.groups > 1:
            # An expert with fewer tokens than inputs would fit them at the cost of all others.
            # With no products, each of its weights is rounded to nearest.
            is_starved = self.counts[:, 0] < self.sums.size(1)
            self.products[is_starved], self.sums[is_starved] = 0, 0
        self.products.nan_to_num_(0, 0, 0).triu_().add_(self.products.triu(1).mT)
        diagonal = self.products.diagonal(dim1=1, dim2=2)
        variances = (diagonal - self.sums.square() / self.counts).nan_to_num_(0).clamp_(min=0)
        diagonal += _DAMPING * variances
        return self.products


def gptq(runs: Runs) -> bool:
    found, pending = False, list(runs.layers)
    while pending:
        gathered, pending = _gather(runs, pending)
        for layer in progress_bar([*gathered], "GPTQ", "layer", runs.is_shown):
            product, found = gathered[layer].product, True
            offsets = product.turned(_offsets(product, gathered.pop(layer).into_hessian()))
            product.quantizer.change_refinement(offsets=offsets.contiguous(), bias_shift=None)
    return found


def _gather(runs: Runs, layers: list[Any]) -> tuple[dict[Any, _Moments], list[Any]]:
    """For the first layers that the model calls. Also returns those that had no room."""
    gathered: dict[Any, _Moments] = {}
    wanted, later = set(layers), []

    def see(product: Product, samples: Tensor, seen: slice) -> None:
        layer, groups, inputs = product.layer, product.groups, samples.size(2)
        if layer in wanted and layer not in gathered:
            held = sum(each.products.numel() for each in gathered.values())
            if gathered and held + groups * inputs**2 > _MOST_STATISTICS:
                wanted.remove(layer)
                later.append(layer)
            else:
                gathered[layer] = _Moments(product, samples)
        if layer in gathered and product.axes == gathered[layer].product.axes:
            gathered[layer].add(samples, seen)
        elif layer in gathered:  # It is read along two axes, and has a grid for each.
            del gathered[layer]
            wanted.remove(layer)

    runs.sample("GPTQ, statistics", wanted, see)
    return gathered, later


def _offsets(product: Product, hessian: Tensor) -> Tensor:
    quantizer, weight = product.quantizer, product.weight
    own, (scale, zero_point) = product.turned(weight), product.grid()
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    steps, zeros = (
        product.turned(spread(each, own, **quantizer.grouping(own)).expand_as(own))
        for each in (scale, zero_point.to(torch.int16 if quantizer.num_bits < 16 else torch.int32))
    )
    # The inputs that matter most go first, while there are most others to make up for them.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    factor = _inverse_factor(
        hessian.take_along_dim(order[:, None], 2).take_along_dim(order[..., None], 1)
    )
    parts = []
    for columns in _in_parts(order, *map(product.rows, (weight, steps, zeros))):
        values, step, zero = columns
        nearest = (values / step).round()
        _round(values, step, quantizer.quant_min - zero, quantizer.quant_max - zero, factor)
        offsets = (values - nearest).nan_to_num_(0).clamp_(-127, 127).to(torch.int8)
        parts.append(offsets.take_along_dim(order.argsort(1)[..., None], 1).mT)
    return torch.cat(parts, 1).reshape(weight.shape)


def _in_parts(order: Tensor, *matrices: Tensor) -> Iterator[list[Tensor]]:
    """Some rows at a time, each as a new tensor of `[groups, inputs in order, outputs]`."""
    count = max(_MOST_WEIGHTS // order.numel(), 1)
    for part in zip(*(each.split(count, 1) for each in matrices), strict=True):
        yield [each.mT.take_along_dim(order[..., None], 1).float().contiguous() for each in part]


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the damped inverse. Row i says who makes up for input i."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    sizes = diagonal.sqrt().where(diagonal > 0, 1)
    hessian.div_(sizes[:, None]).div_(sizes[..., None])  # Or float32 could not factor it.
    damping = _LEAST_DAMPING
    while True:
        diagonal += damping
        # With the inputs reversed, one factorization and one solve do it.
        lower, failures = torch.linalg.cholesky_ex(hessian.flip(1, 2))
        if not failures.any():
            identity = torch.eye(hessian.size(1), dtype=hessian.dtype, device=hessian.device)
            factor = torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
            return factor.div_(sizes[:, None])
        damping *= 10


def _round(values: Tensor, step: Tensor, lowest: Tensor, highest: Tensor, factor: Tensor) -> None:
    """Leaves in `values` the number of steps that each weight gets."""
    for start in range(0, values.size(1), _BLOCK):
        end = min(start + _BLOCK, values.size(1))
        errors = torch.empty_like(values[:, start:end])
        for i in range(start, end):
            done = errors[:, : i - start]
            value = values[:, i] - (factor[:, None, start:i, i] @ done)[:, 0]
            values[:, i] = (value / step[:, i]).round_().clamp_(lowest[:, i], highest[:, i])
            errors[:, i - start] = (value - values[:, i] * step[:, i]) / factor[:, i, i, None]
        values[:, end:] -= factor[:, start:end, end:].mT @ errors
