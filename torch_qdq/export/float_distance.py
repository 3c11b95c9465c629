"""How far an exported model is from the float one. A file can be exact, and yet be ruined."""

import warnings
from collections.abc import Collection

from torch import Tensor

from torch_qdq._temporary import temporarily
from torch_qdq.export.choices import Choice, Choosing, next_like
from torch_qdq.export.simulation import Simulation
from torch_qdq.nn import Quantizer, model_tree

_FAR = 0.4  # A classifier that is this far off has lost points of accuracy, which refine wins back.
_FAR_IF_REFINED = 0.8  # One image can take a good model over half of the way there.
_ADVICE = (
    "If you have not, call torch_qdq.refine(model, batches) with real data. Otherwise give that "
    "layer more bits with overrides; torch_qdq.report ranks the others"
)
_LEAST_TO_CENTRE = 8  # Values of an output.


def distance_from_float(simulation: Simulation) -> float | None:
    """On the example. Warns if it is far. None after QAT, whose float weights are no model."""
    if model_tree.trained_places(simulation.model):
        return None
    runs, places = _Runs(simulation), model_tree.places_of(simulation.model)
    distance = runs.distance_with(runs.quantizers)
    is_refined = any(each.refined_parts() for each in places.values())
    if distance > (_FAR_IF_REFINED if is_refined else _FAR):
        names = list(places)
        while names[1:]:  # By halves, as a run for each layer could take minutes.
            names = max(
                (names[: len(names) // 2], names[len(names) // 2 :]),
                key=lambda half: runs.distance_with(
                    {each for name in half for each in places[name].quantizers().values()}
                ),
            )
        warnings.warn(
            f"The quantized model is far from the float one: on example_args, its error is "
            f"{distance:.0%} of the output's spread. The worst layer is {names[0]!r}. {_ADVICE}",
            stacklevel=3,
        )
    return distance


def described(distance: float | None) -> list[str]:
    return [] if distance is None else [f"Error from float: {distance:.1%} of the output's spread"]


class _Runs:
    """All pick what the float model does, as two near scores that swap places are no damage."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._indices = simulation, list[Tensor]()
        every = model_tree.modules_of(simulation.model, Quantizer).values()
        self.quantizers = [each for each in every if each.enabled]
        self._exact = self._run(())

    def distance_with(self, quantizers: Collection[Quantizer]) -> float:
        pairs = zip(self._run(quantizers), self._exact, strict=False)
        return max((_distance(a, b) for a, b in pairs if a.shape == b.shape), default=0.0)

    def _run(self, quantizers: Collection[Quantizer]) -> list[Tensor]:
        """The floats that it returns, or else those that it picks from, or else its integers."""
        earlier, ranked = iter(self._indices[:]), []

        def repeat(choice: Choice) -> Tensor | None:
            ranked.append(choice.values.clone())
            self._indices += [] if quantizers else [choice.indices]
            return next_like(choice, earlier)

        switches = ((each, "enabled", each in quantizers) for each in self.quantizers)
        with temporarily(switches), Choosing(repeat):
            outputs = self._simulation.run().values()
        floats = [[t for t in each if t.is_floating_point()] for each in (outputs, ranked)]
        return floats[0] or floats[1] or [each.float() for each in outputs]


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Both are root mean squares."""
    is_finite = expected.isfinite()
    actual, expected = actual[is_finite].double(), expected[is_finite].double()
    spread = expected.norm()
    if len(expected) >= _LEAST_TO_CENTRE:  # Logits mean the same with any offset.
        spread = (expected - expected.mean()).norm().maximum(spread / 10)
    return float(((actual - expected).nan_to_num(float("inf")).norm() / spread).nan_to_num(0))
