"""Shows how much the outputs feel an error in each tensor, by one backward pass for all of them.

The pass starts from random signs. An error `e` in a tensor that gets the gradient `g` then adds
`(g * e).sum() ** 2` to the outputs' squared error, on average and to first order.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement.method import Method
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.functions import sampled
from torch_qdq.graph.ops import JoinedGrid
from torch_qdq.graph.sole_readers import sole_readers
from torch_qdq.nn import FakeQuantize, model_tree
from torch_qdq.run import metrics
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.progress import progress_bar
from torch_qdq.run.runner import Batch, Runner


class GradientMethod(Method):
    """It keeps its own statistics, of those of `quantizers` that it is shown."""

    def __init__(self, runner: Runner, example: Batch) -> None:
        super().__init__(runner, example)
        self.readers = sole_readers(runner.model)
        self.quantizers: set[Any] = {
            quantizer
            for graph in model_tree.modules_of(runner.model, QuantizedGraph).values()
            for quantizer in graph.modules()
            if type(quantizer) in (FakeQuantize, JoinedGrid) and not quantizer.per_call
            if quantizer in runner.as_given
        }

    def see(self, quantizer: Any, values: Tensor, gradient: Tensor) -> None:
        raise NotImplementedError

    def watching(self, batch: Batch) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def open_ends(self, quantizer: Any, reach: Tensor) -> Tensor:
        """Not where a function that reads it levels off, which hides what clipping does."""
        if (reader := self.readers.get(quantizer)) is None:
            return torch.ones(2, dtype=torch.bool, device=reach.device)
        points, values = sampled(reader, reach, reader.axis)
        slopes = (values.diff(dim=0) / points.diff(dim=0)).nan_to_num(0).abs()
        furthest = reach.argmax(1)
        return slopes[[0, -1], furthest] > slopes.max() / 2

    def gather(self, parts: list[list[Batch]]) -> Iterator[tuple[int, dict[Any, Any]]]:
        generator = torch.Generator().manual_seed(0)
        for part, batches in enumerate(parts if self.quantizers else []):
            for batch in progress_bar(batches, self.title, "batch", self.runner.is_shown):
                if not self._pass(batch, generator):
                    return
            yield part, {}

    def _pass(self, batch: Batch, generator: torch.Generator) -> bool:
        """False if the model has no gradients."""
        anchor = torch.zeros((), requires_grad=True, device="cpu")

        def tap(quantizer: Any, args: Any, values: Tensor) -> Tensor:
            tapped = values + anchor
            if values.numel():
                tapped.register_hook(partial(self.see, quantizer, values.detach()))
            return tapped

        with torch.enable_grad(), hooked(self.quantizers, tap), self.watching(batch):
            output = self.runner.run(batch)
        try:
            outputs = {k: v for k, v in metrics.compared(output).items() if v.requires_grad}
            signs = [_signs(batch, name, each, generator) for name, each in outputs.items()]
            torch.autograd.grad([*outputs.values()], anchor, signs)
        except (TypeError, RuntimeError):
            return False
        return True


def _signs(batch: Batch, name: str, output: Tensor, generator: torch.Generator) -> Tensor:
    signs = (torch.randint(2, output.shape, generator=generator, device="cpu") * 2 - 1).to(output)
    padded = metrics.padding_of(batch.padding, name, output)
    return signs if padded is None else signs.masked_fill(padded, 0)
