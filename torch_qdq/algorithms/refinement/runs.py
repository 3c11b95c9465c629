"""Runs a model over the batches, in the ways that the methods need."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_qdq.algorithms.calibration.calibrate import calibrate
from torch_qdq.algorithms.refinement import experts
from torch_qdq.algorithms.refinement.products import Call, Product, finite_rows, watching_calls
from torch_qdq.algorithms.sensitivity import metrics
from torch_qdq.algorithms.sensitivity.measure import run_repeatably
from torch_qdq.graph import WeightedOp
from torch_qdq.nn import FakeQuantize, QuantizedLayer, Quantizer, model_tree
from torch_qdq.readers import Read, listening
from torch_qdq.run import modes
from torch_qdq.run.batches import Forward, cloned, require_batches
from torch_qdq.run.padding import MaskOf, Padding
from torch_qdq.run.progress import progress_bar


@dataclass
class Runs:
    """For use within `modes.inspecting`. Between runs, the quantizers are as the user had them."""

    model: nn.Module
    batches: Iterable[Any]
    forward: Forward
    mask: MaskOf | None
    metric: str | metrics.Metric | None
    is_shown: bool

    def __post_init__(self) -> None:
        self._padding = Padding(self.model, self.mask)
        self._enabled = [each for each in self.quantizers() if each.enabled]
        self._read: set[nn.Module] = set()
        self.layers: list[Any] = [
            layer
            for layer in self.model.modules()
            if isinstance(layer, QuantizedLayer | WeightedOp)
            and layer.weight_quantizer is not None
            and layer.weight_quantizer.enabled
            and all(isinstance(q, FakeQuantize) for q in model_tree.quantizers_of(layer).values())
        ]

    def damage(self) -> float:
        """That of `report`, with every layer quantized."""
        total, count = 0.0, 0
        for batch in self._each("Measuring"):
            with listening(lambda read: self._read.add(read.layer)):
                expected = self._run(batch, quantizers=[])
            self.metric = self.metric or metrics.default_metric(expected)
            actual = self._run(batch, self._enabled)
            terms = metrics.measure(self.metric, expected, actual, self._padding)
            total, count = total + terms[0], count + terms[1]
        return total / max(count, 1)

    def watch(
        self,
        title: str,
        on_call: Callable[[Call], None],
        on_end: Callable[[Any], None] | None = None,
    ) -> None:
        """In float. `on_end` gets each output."""
        # Factors that suit a layer's own product may not suit those that its parent makes.
        layers = [each for each in self.layers if each not in self._read]
        for batch in self._each(title):
            with watching_calls(self.model, layers, on_call):
                output = self._run(batch, quantizers=[])
                if on_end is not None:
                    on_end(output)

    def sample(
        self, title: str, layers: Collection[Any], see: Callable[[Product, Tensor, slice], None]
    ) -> None:
        """Shows the samples of these layers' inputs, without the padding, and their groups."""

        def see_read(read: Read) -> None:
            if read.layer in layers and (product := experts.product_of(read)) is not None:
                input = read.args[read.role.input_place or 0].movedim(read.role.input_dim, -1)
                input = self._padding.blanked(input, read.layer)
                for expert, tokens in experts.tokens_by_expert(read, input):
                    see(product, finite_rows(tokens)[None], slice(expert, expert + 1))

        def see_all_groups(product: Product, samples: Tensor) -> None:
            see(product, samples, slice(None))

        with listening(see_read):
            self.watch(title, functools.partial(self.sample_call, layers, see_all_groups))

    def sample_call(
        self, layers: Collection[Any], see: Callable[[Product, Tensor], None], call: Call
    ) -> None:
        if call.product is not None and call.product.layer in layers:
            for piece in call.product.samples(
                self._padding.blanked(call.input, call.product.layer)
            ):
                if piece.numel():
                    see(call.product, piece)

    def recalibrate(self, quantizers: Collection[FakeQuantize]) -> None:
        """Those whose tensors a method has scaled. The others keep what the user gave them."""
        if all(each.per_call for each in quantizers):
            return
        others = State([each for each in self.quantizers() if each not in quantizers])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "These layers saw")  # The user has been told.
            options: Any = {"forward": self.forward, "mask": self.mask, "progress": self.is_shown}
            calibrate(self.model, map(cloned, self.batches), across_ranks=False, **options)
        others.restore()

    def quantizers(self) -> list[Quantizer]:
        return list(model_tree.modules_of(self.model, Quantizer).values())

    def _each(self, title: str) -> Iterator[Any]:
        count = 0
        with (
            self._padding.attached(),
            progress_bar(self.batches, title, "batch", self.is_shown) as bar,
        ):
            for batch in bar:
                count += 1
                yield batch
        require_batches(count)

    def _run(self, batch: Any, quantizers: list[Quantizer]) -> Any:
        modes.enable_only(self.model, quantizers)
        output = run_repeatably(self.forward, self.model, self._padding, batch)
        modes.enable_only(self.model, self._enabled)
        return output


class State:
    """All that a method may change in some quantizers."""

    def __init__(self, quantizers: Collection[Quantizer]) -> None:
        self._refinements = {q: q.refinement for q in quantizers if isinstance(q, FakeQuantize)}
        self._tensors = [
            (tensor, tensor.clone())
            for each in quantizers
            for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False))
        ]

    def is_current(self) -> bool:
        return all(quantizer.refinement is each for quantizer, each in self._refinements.items())

    def restore(self) -> None:
        for quantizer, refinement in self._refinements.items():
            quantizer.set_refinement(refinement)
        for tensor, value in self._tensors:
            tensor.copy_(value)


def scale_by(quantizer: FakeQuantize, **factors: Tensor) -> None:
    """On top of earlier factors. What was found for the weight's old values no longer holds."""
    for name, each in factors.items():
        earlier = getattr(quantizer.refinement, name, None)
        factors[name] = each if earlier is None else each * earlier
    quantizer.change_refinement(offsets=None, bias_shift=None, **factors)
