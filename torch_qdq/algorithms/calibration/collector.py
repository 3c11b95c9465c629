"""What calibration learns from running a model, before it changes anything."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_qdq.algorithms.calibration.observers import MinMax, Range
from torch_qdq.graph import QuantizedOp
from torch_qdq.nn import Quantizer
from torch_qdq.nn.model_tree import modules_of, prepared_layers, quantizers_of
from torch_qdq.run.clipping import ClippedOutputs, Limits, hull
from torch_qdq.run.modes import noting_calls
from torch_qdq.run.padding import Padding

_NOT_REACHED = math.inf, -math.inf  # Its hull with any limits is those.


class RangeCollector:
    def __init__(
        self, model: nn.Module, new_observer: Callable[[Quantizer], MinMax], padding: Padding
    ) -> None:
        self.layers = prepared_layers(model)
        quantizers = modules_of(model, Quantizer).values()
        self.observers = {each: new_observer(each) for each in quantizers if not each.per_call}
        self.called: set[nn.Module] = set()
        self._padding = padding
        owners = (*self.layers.values(), *modules_of(model, QuantizedOp).values())
        self._layer_of = {each: layer for layer in owners for each in quantizers_of(layer).values()}
        self._outputs = ClippedOutputs(model)
        self._limits: dict[Quantizer, Limits] = dict.fromkeys(
            self._outputs.quantizers.values(), _NOT_REACHED
        )

    def observe(self, run: Callable[[Any], Any], batch: Any) -> None:
        """The model's quantizers must be off."""
        self._padding.start(batch)
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(noting_calls(self.layers.values(), self.called))
            for quantizer in self.observers:
                hooks.enter_context(quantizer.register_forward_hook(self._see))
            _, limits = self._outputs.watch(partial(run, batch))
        for quantizer, each in limits.items():
            self._limits[quantizer] = hull(self._limits[quantizer], each)

    def combine(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        """Takes in what the other ranks saw."""
        # All of these merge by maximum.
        facts = [(layer in self.called, 0) for layer in self.layers.values()]
        reaches = [(-low, high) for low, high in self._limits.values()]
        merged = torch.tensor([*facts, *reaches], dtype=torch.float64, device=device)
        if len(merged):
            dist.all_reduce(merged, dist.ReduceOp.MAX, group)
        rows = iter(merged.tolist())
        self.called = {layer for layer in self.layers.values() if next(rows)[0]}
        self._limits = {each: (-a, b) for each, (a, b) in zip(self._limits, rows, strict=True)}
        for observer in self.observers.values():
            observer.combine(group)

    def ranges(self) -> dict[Quantizer, Range]:
        """For each quantizer that saw data."""
        for quantizer, limits in self._limits.items():
            if limits != _NOT_REACHED:
                self.observers[quantizer].clip(*limits)
        observers = self.observers.items()
        return {each: observer.range() for each, observer in observers if observer.saw_data()}

    def _see(self, quantizer: Any, args: Any, values: Tensor) -> None:
        values = self._padding.blanked(values, self._layer_of.get(quantizer))
        self.observers[quantizer].observe(values)
