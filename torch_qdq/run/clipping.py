"""Finds how much of a layer's output matters, if only a ReLU, a ReLU6 or a clamp reads it."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.nn import QuantizedLayer, Quantizer
from torch_qdq.nn.model_tree import modules_of
from torch_qdq.run.dataflow import tensors_in, watching

Limits = tuple[float, float]  # Values beyond these have the same effect as these.
UNLIMITED = -math.inf, math.inf


def _forms_of(*names: str) -> list[Any]:
    forms = (
        (owner, name + end)
        for owner in (torch, Tensor, functional)
        for name in names
        for end in ("", "_")
    )
    return [getattr(*form) for form in forms if hasattr(*form)]


# Each takes the arguments that follow the input, and returns the limits.
_CLIPPERS: dict[Any, Callable[..., tuple[Any, Any]]] = {
    **dict.fromkeys(_forms_of("relu"), lambda *_, **__: (0, None)),
    **dict.fromkeys(_forms_of("relu6"), lambda *_, **__: (0, 6)),
    **dict.fromkeys(
        _forms_of("hardtanh"), lambda min_val=-1, max_val=1, *_, **__: (min_val, max_val)
    ),
    **dict.fromkeys(_forms_of("clamp", "clip"), lambda min=None, max=None, **_: (min, max)),
    **dict.fromkeys(_forms_of("clamp_min"), lambda min, **_: (min, None)),
    **dict.fromkeys(_forms_of("clamp_max"), lambda max, **_: (None, max)),
}


def hull(a: Limits, b: Limits) -> Limits:
    return min(a[0], b[0]), max(a[1], b[1])


class ClippedOutputs:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.quantizers: dict[nn.Module, Quantizer] = {
            layer: layer.output_quantizer
            for layer in modules_of(model, QuantizedLayer).values()
            if layer.output_quantizer is not None and not layer.output_quantizer.per_call
        }

    def watch(self, run: Callable[[], Any]) -> tuple[Any, dict[Quantizer, Limits]]:
        """Returns what `run` does, and the limits of each output quantizer that it reached."""
        if not self.quantizers:
            return run(), {}
        flow = _Flow()
        with contextlib.ExitStack() as hooks:
            for layer, quantizer in self.quantizers.items():
                hook = partial(flow.note_output, quantizer)
                hooks.enter_context(layer.register_forward_hook(hook, prepend=True))
            with watching(self.model, flow.note_call):
                result = run()
                flow.note_reads(list(flow.origins.keys()))
        return result, {each: limits or UNLIMITED for each, limits in flow.limits.items()}


class _Flow:
    def __init__(self) -> None:
        # For an output, or what clipping has made of it: its quantizer, and the limits so far.
        self.origins = WeakTensorKeyDictionary()
        self.limits: dict[Quantizer, Limits | None] = {}

    def note_output(self, quantizer: Quantizer, layer: nn.Module, args: Any, output: Any) -> None:
        self.limits.setdefault(quantizer, None)
        if isinstance(output, Tensor):
            self.origins[output] = quantizer, UNLIMITED

    def note_call(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tensors = tensors_in(args, kwargs)
        if func in _CLIPPERS and len(tensors) == 1 and tensors[0] in self.origins:
            quantizer, (least, most) = self.origins[tensors[0]]
            given = _CLIPPERS[func](*args[1:], **kwargs)
            low, high = (
                float(g) if isinstance(g, Real) else u
                for g, u in zip(given, UNLIMITED, strict=True)
            )
            if low <= high:  # If it worked in place, later readers see only this.
                limits = min(max(low, least), most), min(max(high, least), most)
                self.origins[result] = quantizer, limits
                return
        self.note_reads(tensors)

    def note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.origins:
                quantizer, limits = self.origins[tensor]
                self.limits[quantizer] = hull(self.limits[quantizer] or limits, limits)
