"""Runs an ONNX file in ONNX Runtime, and holds it against the simulation."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.export.comparison import Differences, compare, distance
from torch_qdq.export.simulation import Simulation
from torch_qdq.nn.model_tree import places_of
from torch_qdq.run.dataflow import hooked

# Shares of a tensor's largest value, as large as the errors of float32 sums.
_NUDGES = 5e-7, -5e-7, 1e-6, -1e-6, 1.5e-6, -1.5e-6, 2e-6, -2e-6
_TIE_MARGIN = 3  # Flips multiply by chance, so two runs' effects are only alike in size.


class DivergenceError(RuntimeError):
    pass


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


def verify_files(
    simulation: Simulation,
    expected: dict[str, Tensor],
    feeds: dict[str, Any],
    file: Path,
    tapped_file: Path,
    tolerance: float,
) -> Verification:
    """`tapped_file` is `file` with each quantized tensor as a further output."""
    runs = []
    for optimized in False, True:
        outputs = _run_file(file, feeds, optimized)
        tapped = _run_file(tapped_file, feeds, optimized)
        runs.append(_compare_files(simulation, expected, outputs, tapped, tolerance))
        for name, difference in runs[-1].tensors.items():
            if not difference <= tolerance:
                raise DivergenceError(
                    f"With graph optimisation {'on' if optimized else 'off'}, ONNX Runtime first "
                    f"diverges from the simulation at {name!r}: by {difference:.1e} of the "
                    f"tensor's largest value, and tolerance is {tolerance:g}. No file was written."
                )
    return Verification(*runs)


def _compare_files(
    simulation: Simulation,
    expected: dict[str, Tensor],
    outputs: list[Tensor],
    tapped: list[Tensor],
    tolerance: float,
) -> Differences:
    twins, taps = tapped[: len(outputs)], tapped[len(outputs) :]
    found = compare(simulation, expected, outputs, iter(taps))
    # A tap can prevent a fusion, so the two files may meet their ties differently.
    gaps = {
        name: _gap(output, twin)
        for name, output, twin in zip(expected, outputs, twins, strict=True)
        if not found.tensors[name] <= tolerance
    }
    if any(gaps.values()) and _ties_explain(simulation, expected, gaps):
        return replace(found, tensors=compare(simulation, expected, twins, iter(taps)).tensors)
    return found


def _ties_explain(
    simulation: Simulation, expected: dict[str, Tensor], gaps: dict[str, float]
) -> bool:
    """Whether the outputs move about as far if the simulation's own ties fall another way."""
    quantizers = {
        quantizer
        for layer in places_of(simulation.model).values()
        for tensor, quantizer in layer.quantizers().items()
        if tensor != "weight"
    }
    for nudge in _NUDGES:
        with hooked(quantizers, partial(_nudged, nudge), before=True):
            moved = simulation.run()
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
