"""The error that one quantizer makes on the tensors that pass through it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_qdq._float64 import for_float64
from torch_qdq.algorithms.sensitivity.report import TensorError
from torch_qdq.nn import Quantizer, Table
from torch_qdq.nn.parameters import grids, shifted
from torch_qdq.nn.place import Place
from torch_qdq.nn.refinement import NEAREST
from torch_qdq.nn.uses import Use, listening
from torch_qdq.run.clipping import Limits
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.padding import Padding

# In steps. Rounding alone gives 0.5, and a little more with float32's error on 16-bit codes.
_CLIPPED = 0.51
_CHUNK = 1 << 20


class ErrorSums:
    def __init__(self) -> None:
        self.sums = torch.zeros(6, dtype=torch.float64, device="cpu")
        self.largest = 0.0

    def add(
        self, exact: Tensor, quantized: Tensor, steps: Tensor, clipped: Tensor | None = None
    ) -> None:
        error = quantized - exact  # What numeric_verify returns.
        in_steps = error / steps
        clipped = in_steps.abs() > _CLIPPED if clipped is None else clipped
        # In pieces, so that a large weight is not copied to float64 several times.
        pieces = (each.flatten().split(_CHUNK) for each in (exact, error, in_steps, clipped))
        for parts in zip(*pieces, strict=True):
            piece = [for_float64(each) for each in parts]
            finite = piece[0].isfinite()
            x, e, s, c = (torch.where(finite, each, 0).double() for each in piece)
            self.sums += torch.stack([finite.sum(), e.sum(), e @ e, s @ s, x @ x, c.sum()]).cpu()
            self.largest = max(self.largest, float(e.abs().max()) if len(e) else 0)

    def result(self) -> TensorError:
        count, total, noise, in_steps, signal, clipped = self.sums.tolist()
        mean = total / count
        return TensorError(
            mean_error=mean,
            std_error=math.sqrt(max(noise / count - mean**2, 0)),
            max_error=self.largest,
            rmse_over_scale=math.sqrt(in_steps / count),
            sqnr=10 * math.log10(signal / noise) if noise else math.inf,
            clipped=clipped / count,
        )


class PlaceErrors:
    """Gathers the errors of a place's quantizers, while it is attached."""

    def __init__(self, place: Place) -> None:
        self.place, self.was_called = place, False
        self._roles = {quantizer: role for role, quantizer in place.quantizers().items()}
        self._sums = {role: ErrorSums() for role in self._roles.values()}

    @contextlib.contextmanager
    def attached(self, padding: Padding, limits: dict[Quantizer, Limits]) -> Iterator[None]:
        """What a ReLU or a clamp removes beyond `limits` is no error."""
        self._padding, self._limits, place = padding, limits, self.place
        if isinstance(place, Table):
            modules: Any = [place]
            see: Any = self._see_table
        else:
            modules, see = self._roles.keys() - {place.weight_quantizer}, self._see
        with listening(self._see_weight), hooked(modules, see, before=True, with_kwargs=True):
            yield

    def results(self) -> dict[str, TensorError]:
        return {role: sums.result() for role, sums in self._sums.items() if sums.sums[0] > 0}

    def _see(self, quantizer: Any, args: Any, kwargs: Any) -> None:
        self.was_called = True
        input, *grid = args + tuple(kwargs.values())
        exact = input.float()
        if limits := self._limits.get(quantizer):
            exact = exact.clamp(min(limits[0], 0), max(limits[1], 0))
        # Again in float32, or half floats would show their own rounding.
        quantized, steps = quantizer.forward(exact, *grid), quantizer.step_sizes(exact, *grid)
        counted = self._padding.nan_at_padding(quantizer, exact)
        self._sums[self._roles[quantizer]].add(counted, quantized, steps)

    def _see_weight(self, use: Use) -> None:
        """Once, as it is the same for each batch."""
        place, quantizer = use.place, use.place.weight_quantizer
        if place is not self.place or not quantizer or use.read or self._sums["weight"].sums[0]:
            return
        weight = use.weight.float()
        offsets, gains = place.refinement.rounding(weight) if place.refinement else NEAREST
        self.was_called = True
        grid, _ = grids(weight, use.bias, quantizer, place.input_quantizer, gains)
        rounded = quantizer.forward(shifted(weight, offsets, quantizer, grid), grid)
        self._sums["weight"].add(weight, rounded, quantizer.step_sizes(weight, grid))

    def _see_table(self, table: Table, args: Any, kwargs: Any) -> None:
        (input,) = args + tuple(kwargs.values())
        self._see(table.input_quantizer, (input,), {})
        exact, outputs = table.fn(input.float().clone()), table.output_quantizer
        steps = outputs.step_sizes(exact)
        clipped = (outputs.forward(exact) - exact).abs() > _CLIPPED * steps
        counted = self._padding.nan_at_padding(outputs, exact)
        self._sums["output"].add(counted, table.forward(input.float().clone()), steps, clipped)
