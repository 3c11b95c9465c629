"""Runs an ONNX file in ONNX Runtime, and holds it against the simulation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import tree_leaves
from torch_qdq.export.comparison import Differences, Twin, compare, ties_explain
from torch_qdq.export.float_distance import described
from torch_qdq.export.onnx.ends import grids_in
from torch_qdq.export.simulation import Simulation
from torch_qdq.nn.model_tree import places_of


class DivergenceError(RuntimeError):
    pass


@dataclass(frozen=True, repr=False)
class Verification:
    """With ONNX Runtime's graph optimisation off, and with its default options.

    Attributes:
        optimized: None for a portable file, which has no guards against those.
        from_float: The model's error on the example, as a share of the float output's spread.
    """

    unoptimized: Differences
    optimized: Differences | None = None
    from_float: float | None = None

    @property
    def max_difference(self) -> float:
        return max(each for run in self._runs().values() for each in run.outputs.values())

    def _runs(self) -> dict[str, Differences]:
        runs = {"Unoptimized": self.unoptimized, "Optimized": self.optimized}
        return {name: each for name, each in runs.items() if each is not None}

    def __repr__(self) -> str:
        lines = [
            f"{name}: outputs differ by at most {max(run.outputs.values()):.1e}, and no tensor by "
            f"more than {max(run.tensors.values()):.1e} of its range"
            for name, run in self._runs().items()
        ]
        return "\n".join(lines + described(self.from_float))


@dataclass(frozen=True)
class Check:
    """A file's twin returns its outputs, each quantized tensor, and then `choices` indices.

    Attributes:
        names: The file's, for each leaf of the arguments.
        others: Further calls that have to pass, by what an error calls them.
    """

    simulation: Simulation
    expected: dict[str, Tensor]
    names: list[Any]
    others: dict[str, Simulation]
    choices: int
    slack: dict[nn.Module, float]
    tolerance: float
    is_portable: bool

    def verify(self, file: Path, twin_file: Path) -> Verification:
        result = self._verify_call(file, twin_file, "")
        for what, other in self.others.items():
            check = replace(self, simulation=other, expected=other.run())
            check._verify_call(file, twin_file, f" on {what}")
        return result

    def _verify_call(self, file: Path, twin_file: Path, where: str) -> Verification:
        feeds = dict(zip(self.names, tree_leaves(self.simulation.arguments), strict=True))
        runs = []
        for optimized in [False] if self.is_portable else [False, True]:
            outputs, tapped = (_run_file(f, feeds, optimized) for f in (file, twin_file))
            runs.append(self._compare(outputs, tapped))
            for name, difference in runs[-1].tensors.items():
                if not difference <= self.tolerance:
                    raise DivergenceError(
                        f"With graph optimisation {'on' if optimized else 'off'}, ONNX Runtime "
                        f"first diverges from the simulation at {name!r}{where}: by "
                        f"{difference:.1e} of the tensor's largest value, and tolerance is "
                        f"{self.tolerance:g}. No file was written."
                    )
        return Verification(*runs)  # type: ignore[arg-type]

    def _compare(self, outputs: list[Tensor], tapped: list[Tensor]) -> Differences:
        simulation, expected, end = self.simulation, self.expected, len(tapped) - self.choices
        twins, twin = (
            tapped[: len(outputs)],
            Twin(tapped[len(outputs) : end], tapped[end:], self.slack),
        )
        found = compare(simulation, expected, outputs, twin)
        failed = {
            name: output
            for name, output in zip(expected, outputs, strict=True)
            if not found.tensors[name] <= self.tolerance
        }
        quantizers = {
            quantizer
            for layer in places_of(simulation.model).values()
            for tensor, quantizer in layer.quantizers().items()
            if tensor != "weight"
        }
        if ties_explain(
            simulation.run, quantizers, failed, dict(zip(expected, twins, strict=True))
        ):
            return replace(found, tensors=compare(simulation, expected, twins, twin).tensors)
        return found


def _run_file(file: Path, feeds: dict[str, Any], optimized: bool) -> list[Tensor]:
    """From floats to floats, also if it takes and returns codes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    grids = grids_in(session.get_modelmeta().custom_metadata_map)
    inputs = {each.name: torch.as_tensor(feeds[each.name]) for each in session.get_inputs()}
    arrays = {
        name: (grids[name].codes_of(each) if name in grids else each).numpy(force=True)
        for name, each in inputs.items()
    }
    outputs = zip(
        session.get_outputs(), map(torch.from_numpy, session.run(None, arrays)), strict=True
    )
    return [
        grids[info.name].values_of(each) if info.name in grids else each for info, each in outputs
    ]
