"""Runs a file in LiteRT's interpreter, and holds it against the integer model."""

import collections
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.choices import Choice, Choosing, next_like
from torch_qdq.export.comparison import distance, error_of, largest, share, ties_explain
from torch_qdq.export.float_distance import described
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Graph
from torch_qdq.export.litert.interpreter import run_file, undelegated
from torch_qdq.export.litert.micro_interpreter import arena_bytes, run_in_micro
from torch_qdq.export.litert.signature import CHOICE, TAP, graph_of, is_delegated, is_for_micro
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Quantize, Step
from torch_qdq.ops.numeric_verify import numeric_verify
from torch_qdq.run.outputs import named_outputs

_FLOAT_TOLERANCE = 1e-3  # For float ops, as a share of a tensor's range.


@dataclass(frozen=True)
class Agreement:
    """Of the values that a file returns for the example, with those of the integer model.

    Attributes:
        outside_delegate: For "litert", the layer and the builtin of each op that XNNPACK leaves to
            LiteRT's slower kernels. None if this release of LiteRT does not tell.
        from_float: The model's error on the example, as a share of the float output's spread.
        operators: The builtins in the file, which firmware must register.
        arena_bytes: For "litert-micro", the arena's size, as Micro measures it on this machine.
    """

    equal: int
    total: int
    max_difference: float
    outside_delegate: tuple[tuple[str, str], ...] | None = ()
    from_float: float | None = None
    operators: tuple[str, ...] = ()
    arena_bytes: int | None = None

    def __str__(self) -> str:
        lines = [f"All {self.total} output values are equal"]
        if self.equal != self.total:
            lines = [
                f"{self.equal} of {self.total} output values are equal. The others come after a "
                f"float op, and differ by at most {self.max_difference:.1e}"
            ]
        if self.outside_delegate is None:
            lines.append("Outside the delegate: unknown")
        elif counts := collections.Counter(code for _, code in self.outside_delegate):
            listed = ", ".join(f"{count} {code}" for code, count in counts.most_common())
            lines.append(f"Outside the delegate: {listed}")
        if self.arena_bytes is not None:
            lines += [f"Operators: {', '.join(self.operators)}", f"Arena: {self.arena_bytes} bytes"]
        return "\n".join(lines + described(self.from_float))


class Check:
    def __init__(self, model: IntegerModel, arguments: Any) -> None:
        self._model, self._arguments = model, arguments
        self._inputs = model.traced_signature.inputs(*arguments)

    def verify(self, graph: Graph, file: bytes) -> Agreement:
        theirs, ours = self._in_litert(graph, file), self._in_torch()
        distances = torch.cat([distance(theirs[name], ours[name]).flatten() for name in ours])
        if distances.any():
            following, twin = self.follow()
            # The file without taps may have met its ties as either run did, or in a third way.
            failed = {k: v for k, v in theirs.items() if _errors(v, ours[k], following[k])}
            steps = [each for each in self._model.modules() if isinstance(each, Quantize)]
            if ties_explain(self._in_torch, self._after_floats(steps), failed, twin):
                theirs = twin
            for name in failed:
                if error := _errors(theirs[name], ours[name], following[name]):
                    raise _divergence(name, f"by {error:.1e} of the output's largest value")
        indices = undelegated(file) if is_delegated(self._model) else []
        names = [(each.output.name, each.code) for each in graph.operators]
        outside = None if indices is None else tuple(names[at] for at in indices)
        return Agreement(
            int((distances == 0).sum()),
            len(distances),
            largest(distances),
            outside,
            operators=tuple(sorted({code for _, code in names})),
            arena_bytes=arena_bytes(graph, file) if is_for_micro(self._model) else None,
        )

    def _after_floats(self, steps: list[Quantize]) -> list[Quantize]:
        """Not those of the model's inputs, whose ties fall alike in any file."""
        calls = self._model.trace.program.graph().find_nodes(op="call_module")
        first = [n.target for n in calls if any(a.op == "placeholder" for a in n.all_input_nodes)]
        return list(set(steps) - set(map(self._model.get_submodule, first)))

    def follow(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Judges each step on the interpreter's own inputs to it. Returns our outputs and its.

        A tensor within a delegate can be read only if it is an output, so this takes a twin file.
        """
        graph = graph_of(self._model, self._inputs, integer_io=False, has_taps=True)
        taps = self._run(
            graph, serialized(graph), dict(zip(graph.inputs, self._inputs, strict=True))
        )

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

        choices = (taps[name] for name in graph.outputs if name.startswith(CHOICE))

        def choose(choice: Choice) -> Tensor | None:
            theirs = next_like(choice, choices)
            if theirs is not None and not error_of(choice, theirs) <= _FLOAT_TOLERANCE:
                raise _divergence(choice.name, "it has picked other values")
            return theirs

        with self._model.visiting(go_on), Choosing(choose):
            return self._in_torch(), taps

    def _in_torch(self) -> dict[str, Tensor]:
        args, kwargs = self._arguments
        return named_outputs(self._model(*args, **kwargs))

    def _in_litert(self, graph: Graph, file: bytes) -> dict[str, Tensor]:
        inputs = {
            name: tensor if value.grid is None else value.grid.codes_of(tensor)
            for (name, value), tensor in zip(graph.inputs.items(), self._inputs, strict=True)
        }
        outputs = self._run(graph, file, inputs)
        return {
            name: outputs[name] if value.grid is None else value.grid.values_of(outputs[name])
            for name, value in graph.outputs.items()
        }

    def _run(self, graph: Graph, file: bytes, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if is_for_micro(self._model):
            return run_in_micro(graph, file, inputs)
        return run_file(file, inputs, is_delegated=is_delegated(self._model))


def _errors(theirs: Tensor, *runs: Tensor) -> float:
    """From the nearest of the runs, or 0 if that is within the tolerance."""
    error = min(share(distance(theirs, each), each) for each in runs)
    return 0 if error <= _FLOAT_TOLERANCE else error


def _divergence(name: str, detail: str) -> RuntimeError:
    return RuntimeError(
        f"LiteRT first differs from the integer model at {name!r}: {detail.rstrip('.')}. "
        "No file was written."
    )
