"""Runs a model on batches, for `calibrate`, `refine`, `report` and `choose_precision` alike."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torch_qdq._compat import has_hooks
from torch_qdq._temporary import temporarily
from torch_qdq.graph import QuantizedGraph
from torch_qdq.integrations import transformers
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.quantizer import code_range
from torch_qdq.nn.refinement import Refinement
from torch_qdq.packed.layers import refuse_packed
from torch_qdq.run import metrics, models, modes
from torch_qdq.run.batches import Forward, check_batches, checked_forward, require_batches
from torch_qdq.run.blocks import in_blocks
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.masks import GivenMasks, MaskOf, NoPadding, checked_mask
from torch_qdq.run.metrics import Damage
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.padding import Padding, Probe
from torch_qdq.run.products import watching_products
from torch_qdq.run.progress import progress_bar, shows_progress
from torch_qdq.run.replay import Recording, ReplayError, Values, checksum_of, is_close
from torch_qdq.run.state import Snapshot, copied

# The quantizers that are on. A weight's may have another width, and then no learned gain.
Trial = Mapping[Quantizer, int | None]
_MOST_KEPT_OUTPUTS = 1 << 24  # Values.
_LEAST_TRIALS_TO_SKIP = 8  # To record a batch and to check that takes two runs.


@dataclass(eq=False)
class Batch:
    """`mask` is the user's own. A model that samples draws the same `random` numbers each time."""

    data: Any
    mask: Tensor | None
    padding: Padding = field(default_factory=Padding)
    random: list[Tensor] | None = None
    expected: Any = None


class Runner:
    """Within `with`, the model is in eval mode. Each run leaves it and the batch as they were.

    Args:
        looks_at: What the caller will ask `Batch.padding` about, besides the outputs.
        reference: The runner of a model to compare with, in place of this one in float.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        forward: Forward | None,
        mask: MaskOf | None = None,
        metric: str | metrics.Metric | None = None,
        progress: bool | None = False,
        looks_at: Literal["quantizers", "products", None] = None,
        reference: "Runner | None" = None,
    ) -> None:
        self.model = models.unwrapped(model)
        refuse_packed(self.model)
        check_batches(batches)
        metrics.check_metric(metric)
        if mask is not None and not callable(mask):
            raise TypeError(f"mask must be callable as mask(batch), but got {type(mask).__name__}")
        self.metric, self.is_shown = metric, shows_progress(progress)
        self._batches, self._forward, self._mask_of = batches, checked_forward(forward), mask
        # Whether nothing of the user's reads the output.
        self._is_plain = not (
            forward or reference or callable(metric) or has_hooks(model, "forward")
        )
        self._looks_at, self._reference = looks_at, reference
        self.places = model_tree.places_of(self.model)
        self.quantizers = list(model_tree.modules_of(self.model, Quantizer).values())
        self.as_given: Trial = dict.fromkeys(each for each in self.quantizers if each.enabled)
        self.is_sharded = any(map(modes.is_sharded, self.model.modules()))
        self.axes: dict[Quantizer, int | None] = {}
        for place in self.places.values():
            for quantizer in place.quantizers().values():
                self.axes.setdefault(quantizer, place.activation_axis)
        self._refinements = list(model_tree.modules_of(self.model, Refinement).values())
        self._stateless: weakref.WeakSet[Batch] = weakref.WeakSet()
        self._room, self._is_repeatable = _MOST_KEPT_OUTPUTS, False

    def __enter__(self) -> "Runner":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._reference or contextlib.nullcontext())
            stack.enter_context(modes.inspecting(self.model))
            if self._is_plain and isinstance(self.model, QuantizedGraph):
                stack.enter_context(self.model.returning_floats())
            self.blocks = stack.enter_context(in_blocks(self.model))
            self._state = Snapshot(self.model)
            stack.callback(self._state.restore)
            self._masks = GivenMasks(self.model, can_stop=not self.is_sharded)
            self._devices = modes.accelerators_of(self.model.parameters())
            self._unused_random = modes.random_state(self._devices)
            self._trial: Trial = self.as_given
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def data(self, title: str) -> Iterator[tuple[Any, Tensor | None]]:
        """The user's batches and masks, read once."""
        with progress_bar(self._batches, title, "batch", self.is_shown) as shown:
            for data in shown:
                yield data, checked_mask(self._mask_of and self._mask_of(data))

    def batches(self, title: str) -> Iterator[Batch]:
        count = 0
        for each in self.data(title):
            count += 1
            yield self.batch(*each)
        require_batches(count)

    def batch(self, data: Any, mask: Tensor | None, *, is_training: bool = False) -> Batch:
        """Finds its padding. Under FSDP, all ranks must run equally often."""
        batch, runs = Batch(data, mask), [Probe(), Probe()]
        may_be_padded = self._masks.may_be_given if self._mask_of is None else mask is not None
        if may_be_padded and (mask is None or mask.any() or self.is_sharded):
            with contextlib.suppress(NoPadding):
                self._probe(batch, runs[0], is_training, changes_padding=False)
                if self._masks.found or self.is_sharded:
                    self._probe(batch, runs[1], is_training, changes_padding=True)
                if self._masks.found:
                    batch.padding = runs[0].compared_with(runs[1], self._masks.found)
        return batch

    def enable(self, trial: Trial) -> None:
        if trial is not self._trial:
            for quantizer in self._trial.keys() ^ trial.keys():
                quantizer.enabled = quantizer in trial
            self._trial = trial

    def run(self, batch: Batch, trial: Trial | None = None, *, is_training: bool = False) -> Any:
        """In float by default, but with the factors that `refine` has found."""
        self.enable(trial or {})
        batch.padding.counts.clear()
        is_first, batch.random = batch.random is None, batch.random or self._unused_random
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes.drawing_from(batch.random, self._devices))
            stack.enter_context(_at_widths(self._trial))
            if is_training:
                stack.callback(self.model.eval)
                self.model.train()
            output = self._forward(self.model, copied(batch.data, self.model))
            if is_first:
                self._unused_random = modes.random_state(self._devices)
        if (is_training or batch not in self._stateless) and self._state.has_changed():
            output = copied(output, self.model)  # It may be part of that state.
            self._state.restore()
        elif not is_training:
            self._stateless.add(batch)
        return output

    def unrefined(self) -> contextlib.AbstractContextManager[None]:
        return temporarily((each, "enabled", False) for each in self._refinements if each.parts())

    def expected(self, batch: Batch, *, keeps: bool = False) -> Any:
        """The float model's output. It is kept in the batch on request, while there is room."""
        if batch.expected is not None:
            return batch.expected
        runner = self._reference or self
        with runner.unrefined():
            output = runner.run(batch)
            if not self._is_repeatable:
                _check_repeats(output, runner.run(batch))
                self._is_repeatable = True
        if self.metric is None:
            has_classes = not transformers.has_no_classes(self.model)
            self.metric = metrics.default_metric(output) if has_classes else "mse"
        if keeps and isinstance(self.metric, str):  # The user's own may write to it.
            self._room -= sum(each.numel() for each in metrics.compared(output).values())
            batch.expected = metrics.compared(output) if self._room >= 0 else None
        return output

    def damages(
        self,
        batch: Batch,
        expected: Any,
        trials: Sequence[Trial],
        title: str,
        base: Trial | None = None,
        around: Callable[[int], contextlib.AbstractContextManager[Any]] | None = None,
    ) -> Iterator[Damage]:
        """Each trial changes `base`, and its run starts from the first block that it changes."""
        assert self.metric is not None
        base = base or {}
        recording = self._skippable(batch, base) if len(trials) >= _LEAST_TRIALS_TO_SKIP else None
        with progress_bar(trials, title, "run", self.is_shown and len(trials) > 1) as shown:
            for index, trial in enumerate(shown):
                with contextlib.ExitStack() as stack:
                    if recording is not None:
                        stack.enter_context(recording.skipping(recording.count_before(trial)))
                    if around is not None:
                        stack.enter_context(around(index))
                    output = self.run(batch, {**base, **trial})
                yield metrics.measure(self.metric, expected, output, batch.padding)

    def recording(self, *, keeps_outputs: bool = False) -> Recording:
        return Recording(self.model, self.blocks, keeps_outputs=keeps_outputs)

    def repeat(self, batch: Batch, recording: Recording, index: int, values: Values) -> Values:
        """One block's call, with the quantizers as they are."""
        if batch not in self._stateless or self.is_sharded or batch.random is None:
            raise ReplayError
        batch.padding.counts.clear()
        with modes.drawing_from(batch.random, self._devices):
            return recording.repeat(index, values)

    def _skippable(self, batch: Batch, base: Trial) -> Recording | None:
        """If no block needs anything that another did but its output, and nor does the model."""
        recording, values = self.recording(keeps_outputs=True), Values()
        with _at_widths(base):
            with recording.attached():
                whole = checksum_of(named_outputs(self.run(batch, dict.fromkeys(base))))
            try:
                for index in range(len(recording.calls)):
                    values = self.repeat(batch, recording, index, values)
                with recording.skipping(len(recording.calls)):
                    skipped = checksum_of(named_outputs(self.run(batch, dict.fromkeys(base))))
            except Exception:
                self._state.restore()
                return None
        return recording if len(whole) > 1 and is_close(whole, skipped) else None

    def _probe(self, batch: Batch, probe: Probe, is_training: bool, changes_padding: bool) -> None:
        def see(quantizer: Any, args: Any, output: Tensor) -> None:
            probe.nan_at_padding(quantizer, output, self.axes.get(quantizer))

        outputs: list[Any] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._masks.attached(batch.mask, changes_padding=changes_padding))
            stack.enter_context(self.model.register_forward_hook(lambda *c: outputs.append(c[-1])))
            if self._looks_at == "products":
                stack.enter_context(watching_products(self.model, probe, lambda product: None))
            elif self._looks_at == "quantizers":
                stack.enter_context(hooked(self.quantizers, see))
            result = self.run(batch, is_training=is_training)
        # What `forward` makes of the model's output may hide that a real value has moved.
        own = [each for each in outputs if each is not result]
        found = named_outputs(result) | named_outputs({"model's": own})
        floats = {k: v for k, v in found.items() if v.is_floating_point() and v.numel()}
        # Labels are often the inputs, padding and all.
        probe.outputs = {k: v for k, v in floats.items() if v.dim() or k[-4:] != "loss"} or floats


def _check_repeats(first: Any, second: Any) -> None:
    """A GPU need not sum in the same order twice."""
    for a, b in zip(named_outputs(first).values(), named_outputs(second).values(), strict=False):
        if a.is_floating_point() and a.shape == b.shape and not a.equal(b):
            noise = max(1e-4, 8 * torch.finfo(a.dtype).eps)
            if (a.float() - b.float()).norm() > noise * a.float().norm():
                raise ValueError(
                    "model gives two results for one batch, so no damage can be measured. It has "
                    "state that is not in a buffer or an attribute; reset that in forward="
                )


def _at_widths(trial: Trial) -> contextlib.AbstractContextManager[None]:
    """As if the quantizers had been prepared with them."""
    changes: list[tuple[object, str, Any]] = []
    for quantizer, width in trial.items():
        if width is not None:
            low, high = quantizer.quant_min, quantizer.quant_max
            low, high = code_range(width, low < 0, low == -high)
            values = {"num_bits": width, "quant_min": low, "quant_max": high, "log_gain": None}
            changes += [(quantizer, *each) for each in values.items()]
    return temporarily(changes)
