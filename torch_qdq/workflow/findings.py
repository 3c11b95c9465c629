"""What calibration learns from running a model, before it changes anything."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_qdq.nn import QuantizedLayer, Quantizer
from torch_qdq.workflow import running
from torch_qdq.workflow.dataflow import output_quantizers, signed_outputs
from torch_qdq.workflow.observers import MinMax, Range
from torch_qdq.workflow.survey import modules_of


class Findings:
    def __init__(self, model: nn.Module, new_observer: Callable[[Quantizer], MinMax]) -> None:
        self.model = model
        self.layers = modules_of(model, QuantizedLayer)
        quantizers = modules_of(model, Quantizer).values()
        self.observers = {each: new_observer(each) for each in quantizers if not each.per_call}
        # An output needs no negative codes if only a ReLU reads it, which any batch may disprove.
        self.rectified = {each: new_observer(each) for each in output_quantizers(model).values()}
        self.signed: set[nn.Module] = set()
        self.called: set[nn.Module] = set()
        self.batch_count = 0
        self.failed = True

    def gather(self, batches: Iterable[Any], run: Callable[[Any], Any]) -> None:
        with running.inspecting(self.model) as hooks:
            running.enable_only(self.model, [])
            hooks.enter_context(running.noting_calls(self.layers.values(), self.called))
            for quantizer in self.observers:
                hooks.enter_context(quantizer.register_forward_hook(self._observe))
            for batch in batches:
                self.signed |= signed_outputs(self.model, partial(run, batch))
                self.batch_count += 1
        self.failed = False

    def combine(self, group: "dist.ProcessGroup | None") -> None:
        """Takes in the findings of the other ranks."""
        facts: list[tuple[set[nn.Module], nn.Module]] = [
            *((self.called, layer) for layer in self.layers.values()),
            *((self.signed, quantizer) for quantizer in self.rectified),
        ]
        tally = torch.tensor([self.failed, self.batch_count, *(m in found for found, m in facts)])
        tally = tally.to(
            next(iter([*self.model.parameters(), *self.model.buffers(), tally])).device
        )
        dist.all_reduce(tally, group=group)
        failures, self.batch_count, *votes = tally.tolist()
        self.failed = failures > 0
        for (found, module), vote in zip(facts, votes, strict=True):
            if vote:
                found.add(module)
        if not self.failed:
            for observer in *self.observers.values(), *self.rectified.values():
                observer.combine(group)

    def ranges(self) -> dict[Quantizer, Range]:
        """For each quantizer that saw data."""
        unsigned = {
            each: self.rectified[each] for each in self.rectified if each not in self.signed
        }
        observers = (self.observers | unsigned).items()
        return {each: observer.range() for each, observer in observers if observer.saw_data()}

    def _observe(self, quantizer: Any, args: Any, values: Tensor) -> None:
        self.observers[quantizer].observe(values)
        if quantizer in self.rectified and quantizer not in self.signed:
            self.rectified[quantizer].observe(values.relu())
