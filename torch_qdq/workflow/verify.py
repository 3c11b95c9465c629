"""Holds an ONNX file, as ONNX Runtime runs it, against the simulation.

Sums in another order put some values on the other side of a tie, and the difference then grows
from layer to layer. So the simulation goes on from the runtime's value of each quantized tensor,
and each layer is judged on the same input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.workflow.outputs import named_outputs
from torch_qdq.workflow.taps import tapping


@dataclass(frozen=True)
class Differences:
    """Between one run in ONNX Runtime and the simulation.

    Attributes:
        outputs: The largest absolute difference in each output, end to end.
        tensors: For each quantized tensor and then each output, the difference that arises there
            and that no tie explains, as a share of the tensor's largest value.
    """

    outputs: dict[str, float]
    tensors: dict[str, float]


@dataclass(frozen=True, repr=False)
class Verification:
    """With ONNX Runtime's graph optimisation off, and with its default options."""

    unoptimized: Differences
    optimized: Differences

    @property
    def max_difference(self) -> float:
        return max([*self.unoptimized.outputs.values(), *self.optimized.outputs.values()])

    def __repr__(self) -> str:
        return "\n".join(
            f"{name}: outputs differ by at most {max(run.outputs.values()):.1e}, and no tensor by "
            f"more than {max(run.tensors.values()):.1e} of its range"
            for name, run in {"Unoptimized": self.unoptimized, "Optimized": self.optimized}.items()
        )


@torch.no_grad()
def verify_files(
    simulation: nn.Module,
    run: Callable[[], Any],
    feeds: dict[str, Any],
    *,
    file: Path,
    tapped_file: Path,
    tolerance: float,
) -> Verification:
    """`tapped_file` is `file` with each quantized tensor as a further output."""
    free = named_outputs(run())
    runs = []
    for optimized in False, True:
        outputs = _run_file(file, feeds, optimized)
        taps = iter(_run_file(tapped_file, feeds, optimized)[len(outputs) :])
        runs.append(_compare(simulation, run, free, outputs, taps))
        for name, difference in runs[-1].tensors.items():
            if not difference <= tolerance:
                raise RuntimeError(
                    f"With graph optimisation {'on' if optimized else 'off'}, ONNX Runtime first "
                    f"diverges from the simulation at {name!r}: by {difference:.1e} of the "
                    f"tensor's largest value, and tolerance is {tolerance:g}. No file was written."
                )
    return Verification(*runs)


def _run_file(file: Path, feeds: dict[str, Any], optimized: bool) -> list[Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    arrays = {
        each.name: torch.as_tensor(feeds[each.name]).numpy(force=True)
        for each in session.get_inputs()
    }
    return [torch.from_numpy(each) for each in session.run(None, arrays)]


def _compare(
    simulation: nn.Module,
    run: Callable[[], Any],
    free: dict[str, Tensor],
    outputs: list[Tensor],
    taps: Any,
) -> Differences:
    tensors = {}

    def follow_runtime(name: str, exact: Tensor, ours: Tensor) -> Tensor:
        theirs = next(taps)
        # How far the runtime's input must have been from ours, to round the way that it did.
        past_tie = (_distance(theirs, exact) - _distance(ours, exact)).abs().nan_to_num(0) / 2
        is_comparable = exact.isfinite() & theirs.isfinite()
        tensors[name] = _share(torch.where(is_comparable, past_tie, _distance(theirs, ours)), ours)
        return theirs

    with tapping(simulation, follow_runtime):
        following = named_outputs(run())
    end_to_end = {}
    for (name, ours), theirs in zip(free.items(), outputs, strict=True):
        end_to_end[name] = _largest(_distance(theirs, ours))
        # The file without taps may have met its ties as either simulation did.
        tensors[name] = min(
            _share(_distance(theirs, each), each) for each in (ours, following[name])
        )
    return Differences(end_to_end, tensors)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """0 where both are NaN or the same infinity, and infinite where only one is."""
    a, b = a.double(), b.double()
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0


def _share(differences: Tensor, values: Tensor) -> float:
    return _largest(differences) / (_largest(values.double().nan_to_num(0, 0, 0).abs()) or 1)
