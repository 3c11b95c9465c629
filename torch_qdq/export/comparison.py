"""Holds a runtime's results against the simulation.

Sums in another order put some values on the other side of a tie, and the difference then grows
from layer to layer. So the simulation goes on from the runtime's value of each quantized tensor,
and each layer is judged on the same input.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.export.choices import Choice, Choosing, next_like
from torch_qdq.export.simulation import Simulation
from torch_qdq.export.taps import tapping
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.outputs import unused_name

# Shares of a tensor's largest value, as large as the errors of float32 sums.
_NUDGES = 5e-7, -5e-7, 1e-6, -1e-6, 1.5e-6, -1.5e-6, 2e-6, -2e-6
_TIE_MARGIN = 3  # Flips multiply by chance, so two runs' effects are only alike in size.


@dataclass(frozen=True)
class Twin:
    """What a file with further outputs has shown: its quantized tensors, and what it has picked.

    Attributes:
        slack: For each function that the file has as a chain, how far off its results may be.
    """

    tensors: list[Tensor]
    choices: list[Tensor]
    slack: dict[nn.Module, float]


@dataclass(frozen=True)
class Differences:
    """Between one run in a runtime and the simulation.

    Attributes:
        outputs: The largest absolute difference in each output, end to end.
        tensors: For each quantized tensor and then each output, the difference that arises there
            and that no tie explains, as a share of the tensor's largest value.
    """

    outputs: dict[str, float]
    tensors: dict[str, float]


def compare(
    simulation: Simulation, free: dict[str, Tensor], outputs: list[Tensor], twin: Twin
) -> Differences:
    """`free` is what the simulation gives by itself."""
    tensors, taps, choices = {}, iter(twin.tensors), iter(twin.choices)
    slack = WeakTensorKeyDictionary()

    def note_slack(place: nn.Module, args: Any, output: Tensor) -> None:
        slack[output] = twin.slack[place]

    def follow_runtime(name: str, exact: Tensor, ours: Tensor) -> Tensor:
        theirs = next(taps)
        differs = theirs != ours  # In few places, unless something is wrong.
        errors = _past_ties(*(each[differs] for each in (exact, ours, theirs)))
        beyond_slack = (distance(theirs[differs], ours[differs]) - slack.get(exact, 0)).clamp(min=0)
        tensors[name] = share(errors.minimum(beyond_slack), ours)
        return theirs

    def follow_choice(choice: Choice) -> Tensor | None:
        theirs = next_like(choice, choices)
        if error := 0 if theirs is None else error_of(choice, theirs):
            tensors[unused_name(choice.name, tensors)] = error
        return theirs if math.isfinite(error) else None

    with (
        tapping(simulation.model, follow_runtime),
        hooked(twin.slack, note_slack),
        Choosing(follow_choice),
    ):
        following = simulation.run()
    end_to_end = {}
    for (name, ours), theirs in zip(free.items(), outputs, strict=True):
        end_to_end[name] = largest(distance(theirs, ours))
        # The file without taps may have met its ties as either simulation did.
        tensors[name] = min(share(distance(theirs, each), each) for each in (ours, following[name]))
    return Differences(end_to_end, tensors)


def error_of(choice: Choice, indices: Tensor) -> float:
    """How far the values that a runtime has picked are from ours, as a share of the largest."""
    if not choice.is_possible(indices):
        return math.inf
    return share(distance(choice.ranked(indices), choice.ranked(choice.indices)), choice.values)


def ties_explain(
    run: Callable[[], dict[str, Tensor]],
    quantizers: Collection[nn.Module],
    file: dict[str, Tensor],
    twin: dict[str, Tensor],
) -> bool:
    """Whether some outputs move about as far from `file` to `twin` as our own ties move them.

    A tap can prevent a fusion of float ops, so the two files may meet their ties differently.
    """
    gaps = {name: _gap(each, twin[name]) for name, each in file.items()}
    if not any(gaps.values()):
        return False
    expected = run()
    for nudge in _NUDGES:
        with hooked(quantizers, partial(_nudged, nudge), before=True):
            moved = run()
        gaps = {
            name: gap
            for name, gap in gaps.items()
            if not gap <= _TIE_MARGIN * _gap(moved[name], expected[name]) < math.inf
        }
        if not gaps:
            return True
    return False


def _nudged(nudge: float, quantizer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not args or not args[0].numel():
        return args
    return args[0] + nudge * args[0].nan_to_num(0, 0, 0).abs().max(), *args[1:]


def _gap(a: Tensor, b: Tensor) -> float:
    return float(distance(a, b).norm())


def _past_ties(exact: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
    """How far the runtime's input must have been from ours, to round the way that it did."""
    past_tie = (distance(theirs, exact) - distance(ours, exact)).abs().nan_to_num(0) / 2
    return torch.where(exact.isfinite() & theirs.isfinite(), past_tie, distance(theirs, ours))


def distance(a: Tensor, b: Tensor) -> Tensor:
    """0 where both are NaN or the same infinity, and infinite where only one is."""
    a, b = a.double(), b.double()
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0


def share(differences: Tensor, values: Tensor) -> float:
    most = largest(differences)
    return most and most / (largest(values.float().nan_to_num(0, 0, 0).abs_()) or 1)
