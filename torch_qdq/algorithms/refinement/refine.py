"""Tries each method in turn, and keeps those that help."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.algorithms.refinement import held_out
from torch_qdq.algorithms.refinement.balancing import Balancing
from torch_qdq.algorithms.refinement.bias_correction import BiasCorrection
from torch_qdq.algorithms.refinement.equalization import Equalization
from torch_qdq.algorithms.refinement.gathering import gather
from torch_qdq.algorithms.refinement.gptq import Gptq
from torch_qdq.algorithms.refinement.gradients import GradientMethod
from torch_qdq.algorithms.refinement.judging import Judge, Outcome
from torch_qdq.algorithms.refinement.method import Change, Method, refinable_places
from torch_qdq.algorithms.refinement.range_search import RangeSearch
from torch_qdq.algorithms.refinement.scale_search import ScaleSearch
from torch_qdq.algorithms.refinement.smoothing import Smoothing
from torch_qdq.integrations import adapters, fused_layers
from torch_qdq.nn import model_tree
from torch_qdq.nn.refinement import PARTS
from torch_qdq.run.batches import Forward
from torch_qdq.run.masks import MaskOf
from torch_qdq.run.metrics import Metric
from torch_qdq.run.ranks import Ranks
from torch_qdq.run.runner import Runner

M = TypeVar("M", bound=nn.Module)

# Those that scale tensors come before those that choose ranges and round weights.
_METHODS: dict[str, type[Method]] = {
    "equalization": Equalization,
    "smoothquant": Smoothing,
    "balancing": Balancing,
    "range_search": RangeSearch,
    "scale_search": ScaleSearch,
    "gptq": Gptq,
    "bias_correction": BiasCorrection,
}


def refine(
    model: M,
    batches: Iterable[Any],
    *,
    methods: str | Iterable[str] | None = None,
    forward: Forward | None = None,
    metric: str | Metric | None = None,
    mask: MaskOf | None = None,
    progress: bool | None = None,
    reference: nn.Module | None = None,
    across_ranks: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> M:
    """Brings a calibrated model closer to the float one, without training. Returns it.

    Each method is fitted on three quarters of the data. Only if it lowers the damage on the rest
    is it kept, and then fitted on all. What it finds is stored in buffers of the layers, and the
    parameters do not change. If the call fails, nothing has changed.

    Args:
        model: From `prepare` or `prepare_graph`, and calibrated.
        batches: As for `calibrate`. They are read once, and kept for the length of the call.
        methods: Any of "equalization", "smoothquant", "balancing", "range_search", "scale_search",
            "gptq" and "bias_correction", which run in that order. None tries each on the layers
            that it suits.
        forward: As for `report`.
        metric: As for `report`.
        mask: As for `calibrate`.
        progress: As for `calibrate`.
        reference: The float model to come closer to. A model that has been trained since
            `prepare` needs one, as its own float weights are good only once they are rounded.
        across_ranks: If torch.distributed is initialised, every rank must call this. Each works on
            the batches of all, and ends with the same model. False keeps to this process.
        group: As for `calibrate`.
    """
    names = _checked_methods(methods)
    check_flags(across_ranks=across_ranks)
    if not isinstance(reference, nn.Module | None):
        raise TypeError(
            f"reference must be an nn.Module or None, but got {type(reference).__name__}"
        )
    teacher = None if reference is None else Runner(reference, [], forward=forward)
    options: Any = {"forward": forward, "mask": mask, "metric": metric, "progress": progress}
    runner = Runner(model, batches, looks_at="products", reference=teacher, **options)
    ranks = Ranks(runner.model, group, across_ranks)
    with ranks.failing_together("refine"):
        _check_model(runner, teacher)
        given = list(runner.data("Reading"))
    given = ranks.pooled(given, "refine")

    device = next((p.device.type for p in runner.model.parameters() if not p.is_meta), "cpu")
    # A caller's inference mode would give a model that cannot be trained.
    with torch.inference_mode(False), torch.autocast(device, enabled=False), runner:
        undo = _undoing(runner)
        try:
            with ranks.failing_together("refine"):
                unsuited = _try_methods(runner, names, given)
            if ranks.has_others:
                _follow_first(runner, ranks)
        except BaseException:
            undo()
            raise
    if unsuited and methods is not None:
        warnings.warn(f"These methods suit no layer: {', '.join(unsuited)}", stacklevel=2)
    return model


def _check_model(runner: Runner, teacher: Runner | None) -> None:
    if runner.is_sharded:
        raise ValueError("model is sharded by FSDP, which frees the weights; refine it before that")
    model_tree.require_quantizers(runner.quantizers)
    if not refinable_places(runner):
        raise ValueError("model has no quantized weight to refine")
    if teacher is not None:
        if not set(teacher.quantizers).isdisjoint(runner.quantizers):
            raise ValueError("reference must be a float model, and no part of model")
        return
    trained = model_tree.trained_places(runner.model)
    if name := next(map(repr, [*trained, *adapters.trained_adapters(runner.model)]), None):
        raise ValueError(
            f"model has been changed since prepare, as in {name}. If that was QAT, its float "
            "weights are no model to come closer to; pass reference=, the float model to match"
        )


def _try_methods(runner: Runner, names: list[str], given: list[Any]) -> list[str]:
    """Returns those that suit no layer."""
    parts, unsuited = held_out.split(runner, given), []
    judge = Judge(runner, parts[1])
    best = judge.outcome()
    if math.isnan(best.damage.mean):
        raise ValueError("batches give a damage of NaN, so no method could be judged")
    for name in names:
        method = _METHODS[name](runner, parts[0][0])
        proposals: list[dict[int, list[Change]]] = [collections.defaultdict(list) for _ in parts]
        found = (
            method.gather(parts) if isinstance(method, GradientMethod) else gather(method, parts)
        )
        for part, statistics in found:
            runner.enable(runner.as_given)
            for variant, change in method.proposals(statistics):
                proposals[part][variant].append(change)
            del statistics
        unsuited += [] if method.suits_a_layer else [name]
        if not proposals[0]:
            continue
        undo, leader, chosen = _undoing(runner), best, None
        for variant, fitted in sorted(proposals[0].items()):
            outcome = _outcome_with(fitted, runner, judge)
            undo()
            if outcome.beats(leader) and (chosen is None or outcome.is_lower_than(leader)):
                leader, chosen = outcome, variant
        if chosen is not None:
            # These have seen the batches, which can therefore show only that they have gone wrong.
            outcome = _outcome_with(proposals[1][chosen], runner, judge)
            if outcome.is_lower_than(best) or outcome.beats(best):
                best = outcome
            else:
                undo()
    return unsuited


def _outcome_with(changes: list[Change], runner: Runner, judge: Judge) -> Outcome:
    """Uses them up, as they hold a byte for each weight."""
    while changes:
        changes.pop(0)()
    fused_layers.fit_shared_ranges(runner.model)  # Factors change the weights.
    return judge.outcome()


def _follow_first(runner: Runner, ranks: Ranks) -> None:
    """Two machines need not sum in the same order, and so may have chosen otherwise."""
    for refinement in (each.refinement for each in refinable_places(runner)):
        ours = {name: getattr(refinement, name) for name in PARTS}
        theirs = ranks.of_first(ours) or {}
        refinement.change(**{k: v for k, v in theirs.items() if not _are_equal(v, ours[k])})
    for quantizer in runner.quantizers:
        if first := ranks.of_first((quantizer.state_dict(), quantizer.channel_reach)):
            quantizer.load_state_dict(first[0])
            quantizer.channel_reach = first[1]


def _are_equal(first: Any, second: Any) -> bool:
    return first is second if first is None or second is None else first.equal(second)


def _undoing(runner: Runner) -> Callable[[], None]:
    """A function that brings back all that a method may change, as it is now."""
    refinements = [each.refinement for each in refinable_places(runner)]
    parts = {each: {name: getattr(each, name) for name in PARTS} for each in refinements}
    reaches = {each: each.channel_reach for each in runner.quantizers}
    tensors = [(t, t.clone()) for each in runner.quantizers for t in each.state_dict().values()]

    def undo() -> None:
        for refinement, each in parts.items():
            refinement.change(**each)
        for quantizer, reach in reaches.items():
            quantizer.channel_reach = reach
        for tensor, value in tensors:
            tensor.copy_(value)

    return undo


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
