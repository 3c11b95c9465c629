"""Runs an ONNX file in ONNX Runtime, and holds it against the simulation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.comparison import Differences, compare
from torch_qdq.export.simulation import Simulation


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
    *,
    file: Path,
    tapped_file: Path,
    tolerance: float,
) -> Verification:
    """`tapped_file` is `file` with each quantized tensor as a further output."""
    runs = []
    for optimized in False, True:
        outputs = _run_file(file, feeds, optimized)
        taps = iter(_run_file(tapped_file, feeds, optimized)[len(outputs) :])
        runs.append(compare(simulation, expected, outputs, taps))
        for name, difference in runs[-1].tensors.items():
            if not difference <= tolerance:
                raise DivergenceError(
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
