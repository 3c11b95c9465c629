"""The error that one quantizer makes on the tensors that pass through it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.algorithms.sensitivity.report import TensorError
from torch_qdq.nn import Quantizer, Table
from torch_qdq.nn.model_tree import quantizers_of
from torch_qdq.run.clipping import Limits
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
        for piece in zip(*pieces, strict=True):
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


class LayerErrors:
    """Gathers the errors of a layer's quantizers, while it is attached."""

    def __init__(self, layer: nn.Module, padding: Padding) -> None:
        self.layer = layer
        self.padding = padding
        self.limits: dict[Quantizer, Limits] = {}
        self.tensors = {quantizer: name for name, quantizer in quantizers_of(layer).items()}
        self.sums = {name: ErrorSums() for name in self.tensors.values()}
        self.was_called = False

    @contextlib.contextmanager
    def attached(self, limits: dict[Quantizer, Limits]) -> Iterator[None]:
        """What a ReLU or a clamp removes beyond `limits` is no error."""
        self.limits, layer = limits, self.layer
        with contextlib.ExitStack() as hooks:
            if isinstance(layer, Table):
                hooks.enter_context(
                    layer.register_forward_pre_hook(self._see_table, with_kwargs=True)
                )
            else:
                for each in self.tensors:
                    hooks.enter_context(each.register_forward_hook(self._see, with_kwargs=True))
            yield

    def results(self) -> dict[str, TensorError]:
        return {name: sums.result() for name, sums in self.sums.items() if sums.sums[0] > 0}

    def _see(self, quantizer: Any, args: Any, kwargs: Any, output: Any) -> None:
        self.was_called = True
        name = self.tensors[quantizer]
        if name == "weight" and self.sums[name].sums[0] > 0:
            return  # It is the same for each batch.
        input, *grid = args + tuple(kwargs.values())
        exact = input.float()
        if limits := self.limits.get(quantizer):
            exact = exact.clamp(min(limits[0], 0), max(limits[1], 0))
        # Again in float32, or half floats would show their own rounding.
        quantized, steps = quantizer.forward(exact, *grid), quantizer.step_sizes(exact, *grid)
        counted = exact if name == "weight" else self.padding.blanked(exact, self.layer)
        self.sums[name].add(counted, quantized, steps)

    def _see_table(self, table: Table, args: Any, kwargs: Any) -> None:
        (input,) = args + tuple(kwargs.values())
        self._see(table.input_quantizer, (input,), {}, None)
        exact, outputs = table.fn(input.float().clone()), table.output_quantizer
        steps = outputs.step_sizes(exact)
        clipped = (outputs.forward(exact) - exact).abs() > _CLIPPED * steps
        counted = self.padding.blanked(exact, table)
        self.sums["output"].add(counted, table.forward(input.float().clone()), steps, clipped)
