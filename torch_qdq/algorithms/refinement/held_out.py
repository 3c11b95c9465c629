"""Sets some of the data aside."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.graph import QuantizedGraph, structure
from torch_qdq.run.batches import require_batches
from torch_qdq.run.runner import Batch, Runner

_EVERY = 4


def split(runner: Runner, given: list[Any]) -> list[list[Batch]]:
    """The batches to fit on, and those to judge on. `given` is from `Runner.data`."""
    require_batches(len(given))
    if len(given) == 1:
        return _halves(runner, *given[0])
    batches = [runner.batch(*each) for each in given]
    return [[each for at, each in enumerate(batches) if at % _EVERY != 1], batches[1::_EVERY]]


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
