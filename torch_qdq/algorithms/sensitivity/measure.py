"""Ranks layers by what quantizing each does to the model's output."""

import contextlib
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from torch_qdq.algorithms.sensitivity import metrics
from torch_qdq.algorithms.sensitivity.coverage import coverage
from torch_qdq.algorithms.sensitivity.report import LayerReport, Report, SkippedLayer
from torch_qdq.algorithms.sensitivity.tensor_errors import LayerErrors
from torch_qdq.nn import model_tree
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.patterns import NameIndex
from torch_qdq.readers import QuantizedWeight, listening
from torch_qdq.run import modes
from torch_qdq.run.batches import (
    Forward,
    check_batches,
    checked_forward,
    cloned,
    require_batches,
)
from torch_qdq.run.clipping import ClippedOutputs
from torch_qdq.run.padding import MaskOf, Padding
from torch_qdq.run.progress import progress_bar, shows_progress

_NEVER_CALLED = "never called: the batches do not reach it, or its parent reads its weight"
_NO_PRODUCT = "it entered no product: the batches do not reach it, or its module changes it first"


def report(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    metric: str | metrics.Metric | None = None,
    layers: str | Iterable[str] | None = None,
    progress: bool | None = None,
    mask: MaskOf | None = None,
) -> Report:
    """Runs each batch in float, fully quantized, and with each layer alone quantized.

    Padding does not count. The model is left as it was.

    Args:
        model: Prepared and calibrated.
        batches: As for `calibrate`.
        forward: As for `calibrate`. It returns the output to compare.
        metric: "kl" over the last axis, "mse", or `metric(float_output, quantized_output)`, where
            more is worse. The default is "kl" for logits, and otherwise "mse".
        layers: Names or patterns, as in `prepare`'s overrides. The default is every layer.
        progress: As for `calibrate`.
        mask: As for `calibrate`.
    """
    model = model_tree.unwrapped(model)
    check_batches(batches)
    padding = Padding(model, mask)
    run = partial(run_repeatably, checked_forward(forward), model, padding)
    metrics.check_metric(metric)
    is_shown, every_layer = shows_progress(progress), model_tree.quantized_layers(model)
    chosen = _choose(every_layer, layers)
    # The trial named None has every layer quantized.
    trials: dict[str | None, list[nn.Module]] = {None: list(every_layer.values())}
    trials |= {name: [layer] for name, layer in chosen.items()}
    totals, terms = dict.fromkeys(trials, 0.0), dict.fromkeys(trials, 0)
    errors = {name: LayerErrors(layer, padding) for name, layer in chosen.items()}
    outputs, count = ClippedOutputs(model), 0
    reached: set[nn.Module] = set()
    axes: dict[Any, tuple[int, ...]] = {}

    with modes.inspecting(model), padding.attached():
        for count, batch in enumerate(batches, 1):
            modes.enable_only(model, [])
            with (
                modes.noting_calls(every_layer.values(), reached),
                listening(lambda read: axes.setdefault(read.layer, read.axes)),
            ):
                expected, limits = outputs.watch(partial(run, batch))
            metric = metric or metrics.default_metric(expected)
            for name in progress_bar(trials, f"Report, batch {count}", "layer", is_shown):
                quantizers = (model_tree.quantizers_of(layer).values() for layer in trials[name])
                modes.enable_only(model, (each for some in quantizers for each in some))
                with contextlib.nullcontext() if name is None else errors[name].attached(limits):
                    total, size = metrics.measure(metric, expected, run(batch), padding)
                totals[name] += total
                terms[name] += size
    require_batches(count)

    means = {name: totals[name] / terms[name] if terms[name] else math.nan for name in trials}
    called = [name for name in chosen if errors[name].was_called]
    reports = [LayerReport(name, means[name], errors[name].results()) for name in called]
    skipped = [
        *eligibility.float_layers(model),
        *(
            (name, _NO_PRODUCT if isinstance(layer, QuantizedWeight) else _NEVER_CALLED)
            for name, layer in chosen.items()
            if name not in called
        ),
    ]
    return Report(
        metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__),
        means[None],
        sorted(reports, key=lambda each: -math.inf if math.isnan(each.damage) else -each.damage),
        [SkippedLayer(*each) for each in skipped],
        *coverage(model, reached, axes),
    )


def _choose(
    found: dict[str, nn.Module], layers: str | Iterable[str] | None
) -> dict[str, nn.Module]:
    model_tree.require_quantizers(found)
    if layers is None:
        return found
    patterns = (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    if not patterns:
        raise ValueError("layers is empty; pass None for every layer")
    index = NameIndex(found)
    names = {name for pattern in patterns for name in index.checked("layers", pattern)}
    return {name: layer for name, layer in found.items() if name in names}


def run_repeatably(forward: Forward, model: nn.Module, padding: Padding, batch: Any) -> Any:
    """A model that samples in eval mode draws the same numbers each time."""
    padding.start(batch)
    with modes.keeping_random_state(model):
        return forward(model, cloned(batch))
