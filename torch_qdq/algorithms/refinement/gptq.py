"""GPTQ (Frantar et al., 2022): rounds a row one weight at a time, and lets the rest make up for it.

The grids stay those of the float weight, so the order of rounding leaves no trace in the layout.
It takes the form of LDLQ (Chee et al., 2023), which gives the same codes and needs no inverse.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq._float64 import for_float64
from torch_qdq.algorithms.refinement.method import MOST_COARSE_BITS, Change, Method, Statistic
from torch_qdq.algorithms.refinement.scale_search import may_clip
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.nn.parameters import grids
from torch_qdq.run.products import Geometry, Product

# Shares of each input's own variance and mean square. The paper's share of the mean diagonal would
# drown all other inputs in a few outliers, such as GPT-2 has.
_DAMPING = 0.08
_LEAST_DAMPING = 1e-3
# For coarse weights, some rows are rounded with each of these, and the held-out data chooses. They
# are more like the fitted data than the users' will be, so a greater one wins if it is close.
_DAMPINGS = _DAMPING, 0.3, 1.0
_CLOSE = 1.03
_TRIED_ROWS = 64
_BLOCK = 128  # Columns whose errors reach the later ones in one matmul.
_STRIP = 256
_MOST_WEIGHTS = 1 << 20  # Rounded at one time.
# A layer's statistics may have the larger of these sizes. Past that, its inputs are cut into
# chunks, and a weight makes up only for those of its own chunk.
_MOST_VALUES = 1 << 24
_MOST_VALUES_PER_WEIGHT = 16


class Moments(Statistic):
    """Of the inputs of one place, for each chunk of each group."""

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        self.geometry, (self.chunks, self.width) = geometry, _chunks_of(geometry)
        shape = geometry.groups, self.chunks, self.width
        self.counts = like.new_zeros(geometry.groups, dtype=torch.int64)
        self.sums = like.new_zeros(shape, dtype=torch.float32)
        self.products = like.new_zeros(*shape, self.width, dtype=torch.float32)
        self.keeps_gains: bool | None = None
        # For each damping, the errors of the tried rows, and their damage on the fitted data.
        self.trials: dict[float, tuple[Tensor, float]] = {}

    @staticmethod
    def size(geometry: Geometry) -> int:
        chunks, width = _chunks_of(geometry)
        return geometry.groups * chunks * width**2

    def add(self, product: Product) -> None:
        for groups, samples in product.samples():
            samples = self.in_chunks(samples)
            self.counts[groups] += samples.size(2)
            self.sums[groups] += samples.sum(2)
            # The matrix is symmetric, so this leaves out most of what lies under its diagonal.
            for start in range(0, self.width, _STRIP):
                rest = samples[..., start:]
                strip = self.products[groups, :, start : start + _STRIP, start:]
                strip += rest[..., :_STRIP].mT @ rest

    def in_chunks(self, rows: Tensor, fill: int = 0) -> Tensor:
        """From `[groups, count, inputs]` to `[groups, chunks, count, width]`."""
        if short_by := self.chunks * self.width - rows.size(2):
            rows = functional.pad(rows, (0, short_by), value=fill)
        return rows.unflatten(2, (self.chunks, self.width)).transpose(1, 2)

    def completed(self) -> Tensor:
        """The whole of the symmetric products, for each chunk."""
        products = self.products.flatten(0, 1).nan_to_num_(0, 0, 0)
        for end in range(_STRIP, self.width, _STRIP):
            products[:, end:, end - _STRIP : end] = products[:, end - _STRIP : end, end:].mT
        return products

    def damage(self, errors: Tensor) -> float:
        """The outputs' squared error, for those of some rows as `[chunks, inputs, outputs]`."""
        return float(for_float64(self.completed() @ errors * errors).sum(dtype=torch.float64))

    def feedback(self, share: float) -> tuple[Tensor, Tensor]:
        """The inputs from the least important, and in row i what later errors add to input i."""
        products = self.completed()
        counts = self.counts.repeat_interleave(self.chunks)[:, None]
        squares = products.diagonal(dim1=1, dim2=2)
        variances = (
            (squares - self.sums.flatten(0, 1).square() / counts).nan_to_num_(0).clamp_(min=0)
        )
        diagonal = squares + share * variances
        # The inputs that matter most go first, while there are most others to make up for them.
        order = diagonal.argsort(dim=1, descending=True, stable=True).flip(1)
        sizes = diagonal.gather(1, order).sqrt()
        sizes = sizes.where(sizes > 0, 1)
        factor, damping = torch.empty_like(products), _LEAST_DAMPING
        failures = counts.new_ones(len(factor), dtype=torch.int32)
        while failures.any():
            step = max(_MOST_WEIGHTS // order.numel(), 1)
            for some, part in zip(order.split(step, 1), factor.split(step, 1), strict=True):
                rows = products.gather(1, some[..., None].expand_as(part))
                part.copy_(rows.gather(2, order[:, None].expand_as(part)))
            factor.div_(sizes[:, None]).div_(sizes[..., None])  # Or float32 could not factor it.
            if self.geometry.axes is not None and self.geometry.groups > 1:
                # An expert with fewer tokens than inputs would fit them at the cost of all others.
                factor[counts[:, 0] < self.width] = 0
            factor.diagonal(dim1=1, dim2=2).fill_(1 + damping)
            # In place, and on the CPU for the devices that lack float64, whose LAPACK is thin too.
            work, failures = for_float64(factor), for_float64(failures)
            torch.linalg.cholesky_ex(work.mT, out=(work.mT, failures))
            factor = work.to(products.device)
            damping *= 10
        factor.mul_(sizes[:, None])
        return order, factor.div_(factor.diagonal(dim1=1, dim2=2).clone()[..., None])


class Gptq(Method):
    title, statistic = "GPTQ", Moments

    def changes(self, statistics: dict[Any, Moments]) -> Iterator[Change]:
        for place, moments in statistics.items():
            self.suits_a_layer = True
            weight, bias, (_, gains) = place.refined(*self.floats(place, moments.geometry))
            rows = _Rows(place, weight, bias, gains, moments)
            if gains is not None and may_clip(place.weight_quantizer, weight):
                # Alike inputs let it make up for rounding far better than for clipping.
                unclipped = _Rows(place, weight, bias, None, moments)
                if moments.keeps_gains is None:
                    errors = (each.errors_of_some(_DAMPING) for each in (rows, unclipped))
                    moments.keeps_gains = operator.le(*map(moments.damage, errors))
                rows, gains = (rows, gains) if moments.keeps_gains else (unclipped, None)
            offsets = self.kept(place, rows.offsets(_damping_for(rows, moments)))
            yield partial(place.refinement.change, offsets=offsets, gains=gains, bias_shift=None)


def _damping_for(rows: "_Rows", moments: Moments) -> float:
    """The first call has the fitted data, and the second the held-out data too."""
    if rows.quantizer.num_bits > MOST_COARSE_BITS:
        return _DAMPING
    if not moments.trials:
        for share in _DAMPINGS:
            errors = rows.errors_of_some(share)
            moments.trials[share] = errors, moments.damage(errors)
        return _DAMPING
    held_out = {
        share: moments.damage(errors) - fitted for share, (errors, fitted) in moments.trials.items()
    }
    limit = _CLOSE * max(min(held_out.values()), 0)
    return max((share for share, damage in held_out.items() if damage <= limit), default=_DAMPING)


def _chunks_of(geometry: Geometry) -> tuple[int, int]:
    """How many there are, and how many inputs each has."""
    weights = geometry.groups * geometry.outputs * geometry.inputs
    most = max(_MOST_VALUES, _MOST_VALUES_PER_WEIGHT * weights)
    chunks = max(math.ceil(geometry.groups * geometry.inputs**2 / most), 1)
    return chunks, math.ceil(geometry.inputs / chunks)


class _Rows:
    """Rounds those of one weight."""

    def __init__(
        self,
        place: Any,
        weight: Tensor,
        bias: Tensor | None,
        gains: Tensor | None,
        moments: Moments,
    ) -> None:
        self.quantizer, self._moments, self._shape = place.weight_quantizer, moments, weight.shape
        geometry, block_size = moments.geometry, self.quantizer.grouping(weight)["block_size"]
        (scale, zero), _ = grids(weight, bias, self.quantizer, place.input_quantizer, gains)
        # Each with a value for each block of each row.
        grid = [scale, torch.zeros_like(scale) if zero is None else zero]
        if block_size is None:
            grid = [each.expand(geometry.groups * geometry.outputs) for each in grid]
        self._matrices = [geometry.as_matrices(each) for each in (weight, *grid)]
        # A convolution has blocks of channels for each tap of its kernel.
        taps = math.prod(weight.shape[2:]) if block_size else 1
        inputs = torch.arange(geometry.inputs, device=weight.device)
        self._blocks = inputs // (taps * (block_size or geometry.inputs)) * taps + inputs % taps

    def offsets(self, damping: float) -> Tensor:
        geometry, (order, feedback) = self._moments.geometry, self._moments.feedback(damping)
        parts, count = [], max(_MOST_WEIGHTS // order.numel(), 1)
        for some in zip(*(each.split(count, 1) for each in self._matrices), strict=True):
            offsets = self._rounded(some, order, feedback)[0].nan_to_num_(0).clamp_(-127, 127)
            offsets = _by_input(offsets.to(torch.int8), order.argsort(1))
            parts.append(
                offsets.view(geometry.groups, -1, offsets.size(2))[:, : geometry.inputs].mT
            )
        return geometry.as_weight(torch.cat(parts, 1), self._shape)

    def errors_of_some(self, damping: float) -> Tensor:
        order, feedback = self._moments.feedback(damping)
        step = math.ceil(self._moments.geometry.outputs / _TRIED_ROWS)
        _, errors = self._rounded([each[:, ::step] for each in self._matrices], order, feedback)
        return _by_input(errors.nan_to_num_(0, 0, 0), order.argsort(1))

    def _rounded(self, rows: Any, order: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets and the errors, as `[chunks, inputs in order, outputs]`."""
        spread = rows[0], *(each.index_select(2, self._blocks) for each in rows[1:])
        values, step, zero = (
            _by_input(self._moments.in_chunks(each, fill).flatten(0, 1).mT, order).float()
            for each, fill in zip(spread, (0, 1, 0), strict=True)
        )
        step = step.where(step != 0, torch.finfo(torch.float32).tiny)
        ratios, offsets = values / step, torch.empty_like(values)
        # A weight that is zero may have been pruned, and gets no offset.
        is_free, quantizer, unit = values != 0, self.quantizer, self.quantizer.offset_step

        if isinstance(quantizer, NonUniformQuantizer):
            reach = 127 * is_free.float()

            def choose(i: int, wanted: Tensor) -> Tensor:
                moves = wanted.sub_(ratios[:, i]).div_(unit).round_()
                offsets[:, i] = moves = moves.clamp_(-reach[:, i], reach[:, i])
                return quantizer.nearest(ratios[:, i].add(moves, alpha=unit))

            return offsets, _errors(values, step, feedback, choose)

        lowest, highest = ((e - zero) * is_free for e in (quantizer.quant_min, quantizer.quant_max))

        def choose_code(i: int, wanted: Tensor) -> Tensor:
            offsets[:, i] = codes = wanted.round_().clamp_(lowest[:, i], highest[:, i])
            return codes

        errors = _errors(values, step, feedback, choose_code)
        return offsets.sub_(ratios.round_()), errors


def _by_input(chunks: Tensor, order: Tensor) -> Tensor:
    return chunks.gather(1, order[..., None].expand_as(chunks))


def _errors(
    values: Tensor, step: Tensor, feedback: Tensor, choose: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """From the last input to the first. `choose` rounds what is wanted of one, in steps."""
    errors = torch.empty_like(values)
    for end in range(values.size(1), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = values[:, start:end].baddbmm(feedback[:, start:end, end:], errors[:, end:])
        for i in reversed(range(start, end)):
            value = (
                wanted[:, i - start]
                + (feedback[:, None, i, i + 1 : end] @ errors[:, i + 1 : end])[:, 0]
            )
            errors[:, i] = values[:, i] - choose(i, value.div_(step[:, i])) * step[:, i]
    return errors
