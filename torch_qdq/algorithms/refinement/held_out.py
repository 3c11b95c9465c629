"""Sets some of the data aside, and judges on that whether a change has helped."""

import contextlib
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.graph import QuantizedGraph, structure
from torch_qdq.run.batches import require_batches
from torch_qdq.run.metrics import Damage
from torch_qdq.run.runner import Batch, Runner

_EVERY = 4
_STANDARD_ERRORS = 1.5
_HARMLESS = 1.01
_SURE_FROM_ONE = 0.5  # Of the damage, for a lone sample, whose spread is unknown.


def split(runner: Runner) -> list[list[Batch]]:
    """The batches to fit on, and those to judge on."""
    given = list(runner.data("Reading"))
    require_batches(len(given))
    if len(given) == 1:
        return _halves(runner, *given[0])
    batches = [runner.batch(*each) for each in given]
    return [[each for at, each in enumerate(batches) if at % _EVERY != 1], batches[1::_EVERY]]


def damage_on(runner: Runner, batches: list[Batch]) -> Damage:
    trials = [runner.as_given]
    found = (
        runner.damages(each, runner.expected(each, keeps=True), trials, "") for each in batches
    )
    return Damage.of([damage for each in found for damage in each])


def may_be_higher(new: Damage, old: Damage) -> bool:
    """On other data, by more than is harmless. The tokens of a sample may all be alike."""
    if new.rows.shape != old.rows.shape or math.isinf(old.mean):
        return False
    if len(new.rows) < 2:  # The user's own metric, with its one term, may have any scale.
        return new.count > 1 and new.mean > _SURE_FROM_ONE * old.mean
    pair = _HARMLESS * old.rows, new.rows
    # Also by their roots, as one sample with a large gain would otherwise look like chance.
    tests = pair, [each.abs().sqrt().copysign(each) for each in pair]
    gains = [before - after for before, after in tests]
    doubts = [_STANDARD_ERRORS * each.std() / len(each) ** 0.5 for each in gains]
    return not any(a.mean() > b for a, b in zip(gains, doubts, strict=True))


def _halves(runner: Runner, data: Any, mask: Tensor | None) -> list[list[Batch]]:
    """Of a lone batch, cut in the first way that the model takes."""
    tensors = [each for each in structure.leaves(data).values() if isinstance(each, Tensor)]
    shape = max((each.shape for each in tensors), key=torch.Size.numel, default=())
    cuts = [partial(_part, dim=0)] if shape[:1] > (1,) else []
    cuts += [partial(_part, dim=dim, size=size) for dim, size in enumerate(shape) if size > 1]
    if isinstance(runner.model, QuantizedGraph) and shape[:1] > (1,):  # Its batch may be fixed.
        cuts.insert(1, partial(_part, dim=0, repeats=True))
    for cut in cuts:
        with contextlib.suppress(Exception):
            halves = []
            for half in 0, 1:
                part = structure.filled(
                    structure.template_of(data), (cut(t, half) for t in tensors)
                )
                halves.append([runner.batch(part, mask if mask is None else cut(mask, half))])
                runner.run(halves[-1][0])
            return halves
    runner.run(runner.batch(data, mask))  # Its own error, if it has one, says more.
    raise ValueError(
        "batches has one batch, which cannot be cut in two. refine judges each method on data "
        "that it was not fitted on, so pass two batches or more"
    )


def _part(
    tensor: Tensor, half: int, *, dim: int, size: int | None = None, repeats: bool = False
) -> Tensor:
    """With `size`, it is cut along whichever dimension has that, and `dim` is only preferred."""
    dims = [dim, *range(tensor.dim())] if size else [dim]
    for each in (d for d in dims if d < tensor.dim() and tensor.size(d) > 1):
        if size in (None, count := tensor.size(each)):
            indices = torch.arange(count, device=tensor.device)
            part = indices.tensor_split([count - max(count // _EVERY, 1)])[half]
            return tensor.index_select(each, part[indices % len(part)] if repeats else part)
    return tensor
