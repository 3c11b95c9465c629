"""Ranks layers by what quantizing each does to the model's output."""

import contextlib
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from torch_qdq.algorithms.sensitivity.report import LayerReport, Report, SkippedLayer
from torch_qdq.algorithms.sensitivity.tensor_errors import PlaceErrors
from torch_qdq.algorithms.sensitivity.weights import coverage
from torch_qdq.nn import model_tree
from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import Use, listening
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.patterns import NameIndex
from torch_qdq.run.batches import Forward
from torch_qdq.run.clipping import static_outputs, watch_outputs
from torch_qdq.run.masks import MaskOf
from torch_qdq.run.metrics import Damage, Metric
from torch_qdq.run.runner import Batch, Runner, Trial

_NEVER_CALLED = "never called: the batches do not reach it, or its parent reads its weight"
_NO_PRODUCT = "it entered no product: the batches do not reach it, or its module changes it first"


def report(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    metric: str | Metric | None = None,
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
            more is worse. The default is "kl" for an output named `logits`, and otherwise "mse".
        layers: Names or patterns, as in `prepare`'s overrides. The default is every layer.
        progress: As for `calibrate`.
        mask: As for `calibrate`.
    """
    options: Any = {"forward": forward, "mask": mask, "metric": metric, "progress": progress}
    runner = Runner(model, batches, looks_at="quantizers", **options)
    chosen = _choose(runner.places, layers)
    errors = [PlaceErrors(each) for each in chosen.values()]
    # Each layer alone, and then all together.
    trials: list[Trial] = [dict.fromkeys(each.quantizers().values()) for each in chosen.values()]
    trials.append({q: None for each in runner.places.values() for q in each.quantizers().values()})
    totals: list[list[Damage]] = [[] for _ in trials]
    used: dict[Place, tuple[int, ...] | None] = {}
    outputs = static_outputs(runner.places.values())

    def note(use: Use) -> None:
        is_own = use.read is not None and not use.place.is_whole_layer
        used[use.place] = used.get(use.place) or (use.read.axes if is_own else None)

    def measure(batch: Batch, title: str) -> None:
        with listening(note):
            expected, limits = watch_outputs(runner.model, outputs, partial(runner.expected, batch))

        def around(index: int) -> contextlib.AbstractContextManager[None]:
            is_alone = index < len(errors)
            return (
                errors[index].attached(batch.padding, limits)
                if is_alone
                else contextlib.nullcontext()
            )

        damages = runner.damages(batch, expected, trials, title, around=around)
        for damage, total in zip(damages, totals, strict=True):
            total[:] = [Damage.of([*total, damage]).summed()]

    with runner:
        for count, batch in enumerate(runner.batches("Report"), 1):
            measure(batch, f"Batch {count}")

    reports, skipped = [], list(eligibility.float_layers(runner.model))
    for name, each, (total,) in zip(chosen, errors, totals, strict=False):
        if each.was_called:
            reports.append(LayerReport(name, total.mean, each.results()))
        else:
            skipped.append((name, _NO_PRODUCT if each.place.alias else _NEVER_CALLED))
    metric = runner.metric
    return Report(
        metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__),
        totals[-1][0].mean,
        sorted(reports, key=lambda each: -math.inf if math.isnan(each.damage) else -each.damage),
        [SkippedLayer(*each) for each in skipped],
        *coverage(runner.model, used),
    )


def _choose(found: dict[str, Place], layers: str | Iterable[str] | None) -> dict[str, Place]:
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
