"""Holds a runtime's results against the simulation.

Sums in another order put some values on the other side of a tie, and the difference then grows
from layer to layer. So the simulation goes on from the runtime's value of each quantized tensor,
and each layer is judged on the same input.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_qdq.export.simulation import Simulation
from torch_qdq.export.taps import tapping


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
    simulation: Simulation, free: dict[str, Tensor], outputs: list[Tensor], taps: Iterator[Tensor]
) -> Differences:
    """`free` is what the simulation gives by itself, and `taps` the runtime's quantized tensors."""
    tensors = {}

    def follow_runtime(name: str, exact: Tensor, ours: Tensor) -> Tensor:
        theirs = next(taps)
        differs = theirs != ours  # In few places, unless something is wrong.
        errors = _past_ties(*(each[differs] for each in (exact, ours, theirs)))
        tensors[name] = share(errors, ours)
        return theirs

    with tapping(simulation.model, follow_runtime):
        following = simulation.run()
    end_to_end = {}
    for (name, ours), theirs in zip(free.items(), outputs, strict=True):
        end_to_end[name] = largest(distance(theirs, ours))
        # The file without taps may have met its ties as either simulation did.
        tensors[name] = min(share(distance(theirs, each), each) for each in (ours, following[name]))
    return Differences(end_to_end, tensors)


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
