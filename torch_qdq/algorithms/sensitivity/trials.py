"""Measures a model's damage with its weights at other widths, and leaves it as it was."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from torch_qdq.algorithms.sensitivity import metrics
from torch_qdq.algorithms.sensitivity.measure import run_repeatably
from torch_qdq.algorithms.sensitivity.weights import Weight
from torch_qdq.nn import FakeQuantize, Quantizer, model_tree
from torch_qdq.nn.quantizer import code_range
from torch_qdq.run import modes
from torch_qdq.run.batches import Forward
from torch_qdq.run.padding import Padding
from torch_qdq.run.progress import progress_bar


class Trials:
    """For use within `modes.inspecting`, with `padding` attached.

    `calibrate` runs in float, so the activations' ranges hold for any widths of the weights.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: list[Any],
        forward: Forward,
        metric: str | metrics.Metric | None,
        padding: Padding,
        is_shown: bool,
    ) -> None:
        self._model, self._batches, self._metric = model, batches, metric
        self._padding, self._is_shown = padding, is_shown
        self._run = partial(run_repeatably, forward, model, padding)
        self._quantizers = list(model_tree.modules_of(model, Quantizer).values())

    def reached(self, layers: Collection[nn.Module]) -> set[nn.Module]:
        called: set[nn.Module] = set()
        modes.enable_only(self._model, [])
        with modes.noting_calls(layers, called):
            for batch in self._batches:
                self._run(batch)
        return called

    def damages(self, trials: Sequence[Mapping[Weight, int]], *, alone: bool) -> list[float]:
        """With `alone`, all but a trial's weights is in float. What is no number is infinite."""
        totals, terms = [0.0] * len(trials), [0] * len(trials)
        # Batch by batch, because the float outputs of all of them may not fit in memory.
        for count, batch in enumerate(self._batches, 1):
            modes.enable_only(self._model, [])
            expected = self._run(batch)
            self._metric = self._metric or metrics.default_metric(expected)
            title = f"{'Sensitivities' if alone else 'Confirming'}, batch {count}"
            with progress_bar(trials, title, "run", self._is_shown) as shown:
                for index, trial in enumerate(shown):
                    actual = self._output(batch, trial, alone)
                    total, size = metrics.measure(self._metric, expected, actual, self._padding)
                    totals[index] += total
                    terms[index] += size
        means = (
            total / size if size else math.nan for total, size in zip(totals, terms, strict=True)
        )
        return [each if math.isfinite(each) else math.inf for each in means]

    def _output(self, batch: Any, trial: Mapping[Weight, int], alone: bool) -> Any:
        widths = {each: trial[weight] for weight in trial for each in weight.quantizers.values()}
        modes.enable_only(self._model, widths if alone else self._quantizers)
        with contextlib.ExitStack() as stack:
            for quantizer, width in widths.items():
                stack.enter_context(_as_if_prepared_at(quantizer, width))
            return self._run(batch)


@contextlib.contextmanager
def _as_if_prepared_at(quantizer: FakeQuantize, width: int) -> Iterator[None]:
    """A newly prepared weight has learned no gain."""
    is_signed, is_narrow = quantizer.quant_min < 0, quantizer.quant_min == -quantizer.quant_max
    low, high = code_range(width, is_signed, is_narrow)
    changes = {"num_bits": width, "quant_min": low, "quant_max": high, "log_gain": None}
    with contextlib.ExitStack() as undo:
        for name, value in changes.items():
            undo.callback(setattr, quantizer, name, getattr(quantizer, name))
            setattr(quantizer, name, value)
        yield
