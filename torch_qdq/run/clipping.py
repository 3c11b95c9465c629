"""Finds how much of a layer's output matters, if only a ReLU, a ReLU6 or a clamp reads it."""

import contextlib
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn import Quantizer
from torch_qdq.nn.place import Place
from torch_qdq.run.dataflow import Flow, TorchCall, hooked, watching

Limits = tuple[float, float]  # Values beyond these have the same effect as these.
UNLIMITED = -math.inf, math.inf
Output = tuple[Quantizer, Limits]  # Or what clipping has made of it.

# Each takes the arguments that follow the input, and returns the limits.
_CLIPPERS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "relu": lambda *_, **__: (0, None),
    "relu6": lambda *_, **__: (0, 6),
    "hardtanh": lambda min_val=-1, max_val=1, *_, **__: (min_val, max_val),
    **dict.fromkeys(["clamp", "clip"], lambda min=None, max=None, **_: (min, max)),
    "clamp_min": lambda min, **_: (min, None),
    "clamp_max": lambda max, **_: (None, max),
}


def hull(*limits: Limits) -> Limits:
    return min(low for low, _ in limits), max(high for _, high in limits)


def static_outputs(places: Iterable[Place]) -> dict[Place, Quantizer]:
    """A graph has its clamps before its quantizers."""
    outputs = {place: place.output_quantizer for place in places if place.is_whole_layer}
    return {place: each for place, each in outputs.items() if each and not each.per_call}


def watch_outputs(
    model: nn.Module, outputs: dict[Place, Quantizer], run: Callable[[], Any]
) -> tuple[Any, dict[Quantizer, Limits]]:
    """What `run` returns, and the limits of each of `outputs` that the run reaches."""
    flow = Flow(_clipped)
    found: dict[Quantizer, list[Limits]] = {}

    def note(layer: Any, args: Any, output: Any) -> None:
        found[quantizer := outputs[layer]] = []
        if isinstance(output, Tensor):
            flow.tags[output] = quantizer, UNLIMITED

    watcher = watching(model, flow.see) if outputs else contextlib.nullcontext()
    with hooked(outputs, note, prepend=True), watcher:
        result = run()
        flow.end()
    for quantizer, limits in flow.readers:
        found[quantizer].append(limits)
    return result, {quantizer: hull(*each or [UNLIMITED]) for quantizer, each in found.items()}


def _clipped(call: TorchCall, output: Output) -> Output | None:
    if call.name not in _CLIPPERS:
        return None
    quantizer, (least, most) = output
    given = _CLIPPERS[call.name](*call.args[1:], **call.kwargs)
    low, high = (
        float(g) if isinstance(g, Real) else u for g, u in zip(given, UNLIMITED, strict=True)
    )
    limits = min(max(low, least), most), min(max(high, least), most)
    return (quantizer, limits) if low <= high else None
