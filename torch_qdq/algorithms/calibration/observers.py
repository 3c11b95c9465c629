"""Ranges from streams of tensors, in memory that does not grow, whatever their order."""

import torch
from torch import Tensor

from torch_qdq._groups import finite_range, has_axis
from torch_qdq.nn import FakeQuantizeFloat, FakeQuantizeMicroscaled, Quantizer
from torch_qdq.ops.small_floats import fake_quantize_float
from torch_qdq.run.ranks import Ranks

# A bin is the sign, the exponent and five fraction bits of a float32. Such bins never move, so
# counts from any batches and ranks just add up.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
_FINITE_BINS = 0x7F800000 >> _DROPPED_BITS  # Of either sign.

Range = tuple[Tensor, Tensor]


class MinMax:
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer
        zeros = quantizer.calibrated.new_zeros(quantizer.range_shape, dtype=torch.float32)
        # The last row says whether there was any finite value. All three merge by maximum.
        self.extremes = torch.stack([zeros] * 3)
        # The first two rows again, for each channel. Infinite if a tensor had other channels.
        self.channel_reach, self._channel_axis = zeros.new_empty(2, 0), 0

    def follow_channels(self, axis: int | None, count: int) -> None:
        if axis is not None and self.quantizer.axis is None and not self.channel_reach.numel():
            self.channel_reach, self._channel_axis = self.extremes.new_zeros(2, count), axis

    def observe(self, values: Tensor) -> None:
        if not values.is_floating_point():
            raise TypeError(f"{self.quantizer.label} needs floats, but got {values.dtype}")
        if values.dtype == torch.float64:
            values = values.float()
        axis, count = self._channel_axis, self.channel_reach.size(1)
        if count and has_axis(values.dim(), axis) and values.size(axis) == count:
            low, high = finite_range(values, axis, None)
            self.channel_reach = self.channel_reach.maximum(
                torch.stack([-low, high]).to(self.extremes)
            )
            low, high = low.amin(0, keepdim=True), high.amax(0, keepdim=True)
        else:
            self.channel_reach = self.channel_reach + torch.inf
            low, high = finite_range(values, self.quantizer.axis, None)
        if low.shape != self.quantizer.range_shape:
            raise ValueError(
                f"{self.quantizer.label} has range_shape {list(self.quantizer.range_shape)}, "
                f"but its input has {len(low)} channels along axis {self.quantizer.axis}"
            )
        seen = values.isfinite().any().expand_as(low)
        self.extremes = self.extremes.maximum(torch.stack([-low, high, seen]).to(self.extremes))

    def combine(self, ranks: Ranks) -> None:
        self.extremes, self.channel_reach = ranks.max(self.extremes), ranks.max(self.channel_reach)

    def clip(self, low: float, high: float) -> None:
        """As if every value had been clamped to these limits, widened to take in zero."""
        reaches = self.extremes.new_tensor([max(-low, 0), max(high, 0), 1])
        self.extremes = self.extremes.minimum(reaches[:, None])
        if self.channel_reach.isfinite().all():
            self.channel_reach = self.channel_reach.minimum(reaches[:2, None])

    def reach(self) -> Tensor:
        """Of each channel if those are known, and otherwise of each range."""
        is_known = self.channel_reach.numel() and self.channel_reach.isfinite().all()
        return self.channel_reach if is_known else self.extremes[:2]

    def saw_data(self) -> bool:
        return bool(self.extremes[2].any())

    def range(self) -> Range:
        return -self.extremes[0], self.extremes[1]


class Histogram(MinMax):
    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__(quantizer)
        self.counts = self.extremes.new_zeros(*quantizer.range_shape, _BINS, dtype=torch.int64)

    def observe(self, values: Tensor) -> None:
        super().observe(values)
        bins = (values.float().view(torch.int32) >> _DROPPED_BITS) & (_BINS - 1)
        if self.quantizer.axis is not None:
            channels = torch.arange(len(self.counts), device=bins.device)
            bins = bins.movedim(self.quantizer.axis, -1) + channels * _BINS
        counts = bins.flatten().bincount(minlength=self.counts.numel())
        self.counts = self.counts + counts.view_as(self.counts).to(self.counts.device)

    def combine(self, ranks: Ranks) -> None:
        super().combine(ranks)
        self.counts = ranks.sum(self.counts)

    def range(self) -> Range:
        with torch.device("cpu"):  # Whatever the default is.
            return self._range_from_bins()

    def _range_from_bins(self) -> Range:
        sizes = (torch.arange(_FINITE_BINS + 1).int() << _DROPPED_BITS).view(torch.float32).double()
        edges = torch.cat([-sizes[1:].flip(0), sizes])
        ranges = []
        for counts, low, high in zip(self.counts.cpu(), *super().range(), strict=True):
            positive, negative = counts.view(2, -1)[:, :_FINITE_BINS]
            counts = torch.cat([negative.flip(0), positive]).double()
            bounded = edges.clamp(float(low), float(high))
            filled = counts > 0
            bins = bounded[:-1][filled], bounded[1:][filled], counts[filled]
            ranges.append(self.choose(*bins) if filled.any() else (0.0, 0.0))
        lows, highs = torch.tensor(ranges, dtype=torch.float32).unbind(1)
        return lows.clamp(max=0), highs.clamp(min=0)

    def choose(self, starts: Tensor, ends: Tensor, counts: Tensor) -> tuple[float, float]:
        """One group's range. Values are taken to be spread evenly within their bins."""
        raise NotImplementedError


class Percentile(Histogram):
    def __init__(self, quantizer: Quantizer, percentile: float) -> None:
        super().__init__(quantizer)
        self.percentile = percentile

    def choose(self, starts: Tensor, ends: Tensor, counts: Tensor) -> tuple[float, float]:
        up_to = counts.cumsum(0)
        share = self.percentile / 100
        ranks = up_to[-1] * torch.tensor([1 - share, share], dtype=torch.float64)
        bins = torch.searchsorted(up_to, ranks).clamp(max=len(counts) - 1)
        low, high = ends[bins].lerp(starts[bins], (up_to[bins] - ranks) / counts[bins]).tolist()
        return low, high


class LeastSquares(Histogram):
    def choose(self, starts: Tensor, ends: Tensor, counts: Tensor) -> tuple[float, float]:
        whole = torch.stack([starts[0].clamp(max=0), ends[-1].clamp(min=0)])
        fractions = 2 ** (torch.arange(160, dtype=torch.float64)[:, None] / -16)
        best = whole
        # Both ends together, and then each by itself.
        for moving in [True, True], [True, False], [False, True]:
            candidates = torch.where(torch.tensor(moving), whole * fractions, best)
            best = candidates[(self._mean_errors(candidates, starts, ends) @ counts).argmin()]
        low, high = best.tolist()
        return low, high

    def _mean_errors(self, candidates: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """The mean squared error of each candidate range in each bin."""
        scale, zero_point = self.quantizer.fit_grid(*candidates.split(1, dim=1))
        offset = torch.zeros_like(scale) if zero_point is None else zero_point.double()
        lowest, highest = self.quantizer.quant_min - offset, self.quantizer.quant_max - offset

        def split(values: Tensor) -> tuple[Tensor, Tensor]:
            steps = (values / scale).round().clamp(lowest, highest)
            return steps, values / scale - steps

        # The error's integral from zero is steps / 12 + rest^3 / 3, also where values are clipped.
        (first_steps, first_rest), (last_steps, last_rest) = split(starts), split(ends)
        integral = (last_steps - first_steps) / 12 + (last_rest**3 - first_rest**3) / 3
        mean = torch.where(ends > starts, integral * scale / (ends - starts), first_rest**2)
        return mean * scale**2


class LeastSquaresOfFloats(LeastSquares):
    quantizer: FakeQuantizeFloat

    def _mean_errors(self, candidates: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """A step spans four bins or more, so a few points in each are enough."""
        scale, _ = self.quantizer.fit_grid(*candidates.unbind(1))
        points = starts.lerp(ends, (torch.arange(4, dtype=starts.dtype)[:, None] + 0.5) / 4)
        points = points.expand(len(scale), -1, -1)
        rounded = fake_quantize_float(points, scale, format=self.quantizer.format, axis=0)
        return (rounded - points).square().mean(1)


def least_squares(quantizer: Quantizer) -> MinMax:
    if isinstance(quantizer, FakeQuantizeMicroscaled):
        return MinMax(quantizer)  # Each block has its own scale, so clipping would gain nothing.
    is_float = isinstance(quantizer, FakeQuantizeFloat)
    return LeastSquaresOfFloats(quantizer) if is_float else LeastSquares(quantizer)
