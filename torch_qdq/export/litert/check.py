"""Runs a file in LiteRT's interpreter, and holds it against the integer model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.comparison import distance, largest, share
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Graph
from torch_qdq.export.litert.interpreter import run_file
from torch_qdq.export.litert.signature import TAP, graph_of, is_delegated
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Quantize, Step
from torch_qdq.ops.numeric_verify import numeric_verify
from torch_qdq.run.outputs import named_outputs

_FLOAT_TOLERANCE = 1e-3  # For float ops, as a share of a tensor's range.


@dataclass(frozen=True)
class Agreement:
    """Of the values that a file returns for the example, with those of the integer model."""

    equal: int
    total: int
    max_difference: float

    def __str__(self) -> str:
        if self.equal == self.total:
            return f"All {self.total} output values are equal"
        return (
            f"{self.equal} of {self.total} output values are equal. The others come after a float "
            f"op, and differ by at most {self.max_difference:.1e}"
        )


class Check:
    def __init__(self, model: IntegerModel, arguments: Any) -> None:
        self._model, self._arguments = model, arguments
        self._inputs = model.traced_signature.inputs(*arguments)

    def verify(self, graph: Graph, file: bytes) -> Agreement:
        theirs, ours = self._in_litert(graph, file), self._in_torch()
        distances = torch.cat([distance(theirs[name], ours[name]).flatten() for name in ours])
        if distances.any():
            following = self.follow()
            for name, each in theirs.items():
                # The file without taps may have met its ties as either run did.
                error = min(
                    share(distance(each, run[name]), run[name]) for run in (ours, following)
                )
                if not error <= _FLOAT_TOLERANCE:
                    raise _divergence(name, f"by {error:.1e} of the output's largest value")
        return Agreement(int((distances == 0).sum()), len(distances), largest(distances))

    def follow(self) -> dict[str, Tensor]:
        """Judges each step on the interpreter's own inputs to it, and returns the outputs.

        A tensor within a delegate can be read only if it is an output, so this takes a second file.
        """
        graph = graph_of(self._model, self._inputs, integer_io=False, has_taps=True)
        taps = self._run(serialized(graph), dict(zip(graph.inputs, self._inputs, strict=True)))

        def go_on(name: str, step: Step, operands: Any, ours: Tensor) -> Tensor | None:
            theirs, grid = taps.get(TAP + name), step.output
            if theirs is None or grid is None or theirs.equal(ours):
                return None
            expected, tolerance = grid.values_of(ours), 0.5
            if isinstance(step, Quantize) and not any(operands[0] is x for x in self._inputs):
                # A float op came before it, and may have landed on the other side of a tie.
                expected = torch.where(theirs == ours, expected, operands[0])
                tolerance += _FLOAT_TOLERANCE * (grid.highest - grid.lowest)
            try:
                numeric_verify(theirs, expected, grid.scale, grid.zero_point, tolerance=tolerance)
            except RuntimeError as error:
                raise _divergence(name, str(error)) from None
            return theirs

        with self._model.visiting(go_on):
            return self._in_torch()

    def _in_torch(self) -> dict[str, Tensor]:
        args, kwargs = self._arguments
        return named_outputs(self._model(*args, **kwargs))

    def _in_litert(self, graph: Graph, file: bytes) -> dict[str, Tensor]:
        inputs = {
            name: tensor if value.grid is None else value.grid.codes_of(tensor)
            for (name, value), tensor in zip(graph.inputs.items(), self._inputs, strict=True)
        }
        outputs = self._run(file, inputs)
        return {
            name: outputs[name] if value.grid is None else value.grid.values_of(outputs[name])
            for name, value in graph.outputs.items()
        }

    def _run(self, file: bytes, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return run_file(file, inputs, is_delegated=is_delegated(self._model))


def _divergence(name: str, detail: str) -> RuntimeError:
    return RuntimeError(
        f"LiteRT first differs from the integer model at {name!r}: {detail.rstrip('.')}. "
        "No file was written."
    )
