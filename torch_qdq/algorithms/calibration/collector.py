"""What calibration learns from running a model, before it changes anything."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.algorithms.calibration.observers import MinMax
from torch_qdq.algorithms.calibration.unlike_channels import input_samples
from torch_qdq.algorithms.calibration.unlike_parts import PartWidths
from torch_qdq.graph.model import channel_groups
from torch_qdq.nn import Quantizer
from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import listening
from torch_qdq.run.clipping import hull, static_outputs, watch_outputs
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.ranks import Ranks
from torch_qdq.run.reads import layers_without_readers, noting_reads
from torch_qdq.run.runner import Runner

_NOT_REACHED = math.inf, -math.inf  # Its hull with any limits is those.


class RangeCollector:
    """For one mode of the model. `used` has the places whose weights it has used."""

    def __init__(
        self, runner: Runner, new_observer: Callable[[Quantizer], MinMax], is_training: bool
    ) -> None:
        self.observers = {
            each: new_observer(each) for each in runner.quantizers if not each.per_call
        }
        self.used: set[Place] = set()
        self.read_in_float: set[Any] = set()
        # FSDP reads every weight to gather it.
        self.watched: set[Any] = (
            set() if runner.is_sharded else set(layers_without_readers(runner.model))
        )
        self.parts = PartWidths(runner.model)
        self.inputs = [] if is_training or runner.is_sharded else input_samples(runner)
        self._runner, self._is_training = runner, is_training
        self._outputs = static_outputs(runner.places.values())
        self._limits = dict.fromkeys(self._outputs.values(), _NOT_REACHED)
        for group in channel_groups(runner.model):
            for quantizer, axis in group.quantizers.items():
                count = len(group.writers[0].refinement.row_factors)
                self.observers[quantizer].follow_channels(axis, count)
        for place in runner.places.values():
            for role, name in ("input", "column_factors"), ("output", "row_factors"):
                observer = self.observers.get(getattr(place, f"{role}_quantizer"))
                if observer and (vector := getattr(place.refinement, name, None)) is not None:
                    observer.follow_channels(place.activation_axis, len(vector))

    def observe(self, data: Any, mask: Tensor | None) -> None:
        runner, is_training = self._runner, self._is_training
        batch = runner.batch(data, mask, is_training=is_training)

        def see(quantizer: Any, args: Any, values: Tensor) -> None:
            self.observers[quantizer].observe(batch.padding.nan_at_padding(quantizer, values))

        run = partial(runner.run, batch, is_training=is_training)
        parts = contextlib.nullcontext() if is_training else self.parts.watching()
        # Watching is slow, so it ends once each layer has been called or read.
        is_open = self.watched - self.used - self.read_in_float
        with (
            hooked(self.observers, see),
            listening(lambda use: self.used.add(use.place)),
            parts,
            noting_reads(runner.model, self.read_in_float) if is_open else contextlib.nullcontext(),
            contextlib.ExitStack() as stack,
        ):
            for each in self.inputs:
                stack.enter_context(each.watching(batch))
            _, limits = watch_outputs(runner.model, self._outputs, run)
        for quantizer, ends in limits.items():
            self._limits[quantizer] = hull(self._limits[quantizer], ends)

    def finish(self, ranks: Ranks) -> dict[Quantizer, MinMax]:
        """Takes in what the other ranks saw. Returns the observers that have seen data."""
        places = self._runner.places.values()
        # All of these merge by maximum.
        facts = [(each in self.used, each in self.read_in_float) for each in places]
        reaches = [(-low, high) for low, high in self._limits.values()]
        rows = iter(
            ranks.max(torch.tensor([*facts, *reaches], dtype=torch.float64, device="cpu")).tolist()
        )
        seen = {each: next(rows) for each in places}
        self.used, self.read_in_float = ({k for k, v in seen.items() if v[i]} for i in (0, 1))
        for observer in self.observers.values():
            observer.combine(ranks)
        for quantizer, (under, over) in zip(self._limits, rows, strict=True):
            if (-under, over) != _NOT_REACHED:
                self.observers[quantizer].clip(-under, over)
        return {each: observer for each, observer in self.observers.items() if observer.saw_data()}
