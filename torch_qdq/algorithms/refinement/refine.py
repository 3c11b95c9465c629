"""Tries each method in turn, and keeps those that help."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_choice
from torch_qdq.algorithms.refinement.bias_correction import correct_biases
from torch_qdq.algorithms.refinement.equalization import equalize
from torch_qdq.algorithms.refinement.gptq import gptq
from torch_qdq.algorithms.refinement.runs import Runs, State
from torch_qdq.algorithms.refinement.smoothing import smooth
from torch_qdq.algorithms.sensitivity import metrics
from torch_qdq.nn import model_tree
from torch_qdq.run import modes
from torch_qdq.run.batches import Forward, check_batches, checked_forward
from torch_qdq.run.padding import MaskOf
from torch_qdq.run.progress import shows_progress

M = TypeVar("M", bound=nn.Module)

# Those that scale the weights come before those that round them. Each says if it suits any layer.
_METHODS: dict[str, Callable[[Runs], bool]] = {
    "equalization": equalize,
    "smoothquant": smooth,
    "gptq": gptq,
    "bias_correction": correct_biases,
}


def refine(
    model: M,
    batches: Iterable[Any],
    *,
    methods: str | Iterable[str] | None = None,
    forward: Forward | None = None,
    metric: str | metrics.Metric | None = None,
    mask: MaskOf | None = None,
    progress: bool | None = None,
) -> M:
    """Brings a calibrated model closer to the float one, without training. Returns it.

    A method is kept only if it lowers the damage on the batches. What it finds is stored in the
    quantizers, and the parameters do not change. If the call fails, nothing has changed.

    Args:
        model: From `prepare` or `prepare_graph`, and calibrated.
        batches: As for `calibrate`, but read several times, so an iterator is kept as a list.
        methods: Any of "equalization", "smoothquant", "gptq" and "bias_correction", which run in
            that order. None tries each on the layers that it suits.
        forward: As for `report`.
        metric: As for `report`.
        mask: As for `calibrate`.
        progress: As for `calibrate`.
    """
    inner, names = model_tree.unwrapped(model), _checked_methods(methods)
    if any(map(modes.is_sharded, inner.modules())):
        raise ValueError("model is sharded by FSDP, which frees the weights; refine it before that")
    check_batches(batches)
    metrics.check_metric(metric)
    options = checked_forward(forward), mask, metric, shows_progress(progress)
    runs = Runs(inner, list(batches) if isinstance(batches, Iterator) else batches, *options)
    model_tree.require_quantizers(runs.quantizers())
    if not runs.layers:
        raise ValueError(
            "model has no quantized weight to refine; small floats are left as they are"
        )
    device = next((p.device.type for p in inner.parameters() if not p.is_meta), "cpu")
    # A caller's inference mode would give a model that cannot be trained.
    with (
        torch.inference_mode(False),
        torch.autocast(device, enabled=False),
        modes.inspecting(inner),
    ):
        original = State(runs.quantizers())
        try:
            unsuited = _try_methods(runs, names)
        except BaseException:
            original.restore()
            raise
    if unsuited and methods is not None:
        warnings.warn(f"These methods suit no layer: {', '.join(unsuited)}", stacklevel=2)
    return model


def _try_methods(runs: Runs, names: list[str]) -> list[str]:
    """Returns those that suit no layer."""
    least, unsuited = runs.damage(), []
    if math.isnan(least):
        raise ValueError("batches give a damage of NaN, so no method could be judged")
    for name in names:
        before = State(runs.quantizers())
        if not _METHODS[name](runs):
            unsuited.append(name)
        elif not before.is_current() and (damage := runs.damage()) < least:
            least = damage
        else:
            before.restore()
    return unsuited


def _checked_methods(methods: Any) -> list[str]:
    if methods is None:
        return list(_METHODS)
    is_one = isinstance(methods, str) or not isinstance(methods, Iterable)
    names = [methods] if is_one else list(methods)
    if not names:
        raise ValueError("methods is empty; pass None for all that suit the model")
    for name in names:
        check_choice("methods", name, _METHODS)
    return [name for name in _METHODS if name in names]
