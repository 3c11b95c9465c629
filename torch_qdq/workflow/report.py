"""Ranks layers by what quantizing each does to the model's output."""

import contextlib
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from torch_qdq._checks import check_flags
from torch_qdq.workflow import damage, running, survey
from torch_qdq.workflow.dataflow import output_quantizers, signed_outputs
from torch_qdq.workflow.local_error import LayerErrors
from torch_qdq.workflow.overrides import check_patterns, matches
from torch_qdq.workflow.results import LayerReport, Report, SkippedLayer

_NEVER_CALLED = "never called: the batches do not reach it, or its parent reads its weight"


def report(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: running.Forward | None = None,
    metric: str | damage.Metric | None = None,
    layers: str | Iterable[str] | None = None,
    progress: bool = True,
) -> Report:
    """Runs each batch in float, fully quantized, and with each layer alone quantized.

    The model is left as it was.

    Args:
        model: Prepared and calibrated.
        batches: As for `calibrate`.
        forward: As for `calibrate`. It returns the output to compare.
        metric: "kl" over the last axis, "mse", or `metric(float_output, quantized_output)`, where
            more is worse. The default is "kl" for logits, and otherwise "mse".
        layers: Names or patterns, as in `prepare`'s overrides. The default is every layer.
        progress: Shows a progress bar.
    """
    model = survey.unwrapped(model)
    running.check_batches(batches)
    run = partial(_run_repeatably, running.checked_forward(forward), model)
    damage.check_metric(metric)
    check_flags(progress=progress)
    every_layer = survey.quantized_layers(model)
    chosen = _choose(every_layer, layers)
    # The trial named None has every layer quantized.
    trials: dict[str | None, list[nn.Module]] = {None: list(every_layer.values())}
    trials |= {name: [layer] for name, layer in chosen.items()}
    totals = {name: torch.zeros(2, dtype=torch.float64) for name in trials}
    errors: dict[str | None, LayerErrors] = {}

    with running.inspecting(model):
        for number, batch in enumerate(batches, 1):
            running.enable_only(model, [])
            expected = run(batch)
            if number == 1:
                metric = metric or damage.default_metric(expected)
                signed = signed_outputs(model, partial(run, batch))
                rectified = set(output_quantizers(model).values()) - signed
                errors = {name: LayerErrors(layer, rectified) for name, layer in chosen.items()}
            assert metric is not None
            title = f"Report, batch {number}"
            for name in tqdm(trials, title, unit="layer", leave=False, disable=not progress):
                quantizers = (survey.quantizers_of(layer).values() for layer in trials[name])
                running.enable_only(model, (each for some in quantizers for each in some))
                with contextlib.ExitStack() as hooks:
                    for handle in errors[name].attach() if name in errors else []:
                        hooks.enter_context(handle)
                    measured = damage.measure(metric, expected, run(batch))
                totals[name] += torch.tensor(measured, dtype=torch.float64)
    if not errors:
        raise ValueError("batches is empty, or is an iterator that has been used up")

    means = {name: float(total / count) for name, (total, count) in totals.items()}
    called = [name for name in chosen if errors[name].was_called]
    reports = [LayerReport(name, means[name], errors[name].results()) for name in called]
    skipped = [
        *survey.float_layers(model),
        *((n, _NEVER_CALLED) for n in chosen if n not in called),
    ]
    return Report(
        metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__),
        means[None],
        sorted(reports, key=lambda each: -math.inf if math.isnan(each.damage) else -each.damage),
        [SkippedLayer(*each) for each in skipped],
    )


def _choose(
    found: dict[str, nn.Module], layers: str | Iterable[str] | None
) -> dict[str, nn.Module]:
    if not found:
        raise ValueError("model has no quantizers; pass the one that torch_qdq.prepare returned")
    if layers is None:
        return found
    patterns = (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    if not patterns:
        raise ValueError("layers is empty; pass None for every layer")
    check_patterns("layers", patterns, list(found))
    return {
        name: layer
        for name, layer in found.items()
        if any(matches(pattern, name) for pattern in patterns)
    }


def _run_repeatably(forward: running.Forward, model: nn.Module, batch: Any) -> Any:
    """A model that samples in eval mode draws the same numbers each time."""
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with torch.random.fork_rng(devices=gpus):
        return forward(model, running.cloned(batch))
