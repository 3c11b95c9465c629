"""Sets a model's activation ranges from data."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.algorithms.calibration.collector import RangeCollector
from torch_qdq.algorithms.calibration.observers import MinMax, Percentile, least_squares
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.run import modes
from torch_qdq.run.batches import (
    Forward,
    check_batches,
    checked_forward,
    cloned,
    require_batches,
)
from torch_qdq.run.padding import MaskOf, Padding
from torch_qdq.run.progress import progress_bar, shows_progress

M = TypeVar("M", bound=nn.Module)

_NO_DATA = (
    "These layers saw no data: {}. One that has no range raises if it is called: pass "
    "train_mode=True if it runs only in training, or leave it in float with the overrides of "
    "prepare. One whose parent reads its weight directly stays in float; see all_weights for the "
    "products that prepare can follow."
)
_ZEROS = (
    "These layers saw only zeros: {}. They will clip all else to zero, and so cannot learn. "
    "Calibrate again after some training in float, or leave them out with overrides."
)


def calibrate(
    model: M,
    batches: Iterable[Any],
    *,
    method: str = "minmax",
    forward: Forward | None = None,
    percentile: float = 99.99,
    progress: bool | None = None,
    across_ranks: bool = True,
    group: "dist.ProcessGroup | None" = None,
    mask: MaskOf | None = None,
    train_mode: bool = False,
) -> M:
    """Runs the model in float, in eval mode, and stores each range that it sees. Returns it.

    Padding, and values that are not finite, are ignored. A warning names the layers that saw no
    data. If the call fails, nothing has changed.

    Args:
        model: From `prepare` or `prepare_graph`, or any model that holds modules of `torch_qdq.nn`.
        batches: Read once. A batch is a tensor, a tuple of arguments or a dict of keywords.
        method: "minmax" covers every value, "percentile" leaves out the tails, and "mse" takes
            the range with the least squared error.
        forward: `forward(model, batch)` runs the model, for any other kind of batch.
        percentile: The share of values under the range's top, and over its bottom.
        progress: Whether to show a progress bar. None shows it on a terminal or in a notebook.
        across_ranks: If torch.distributed is initialised, every rank must call this, and all
            get the ranges of all their data. False keeps to this process.
        group: The ranks to combine. The default is all of them.
        mask: `mask(batch)` returns a tensor of [batch, tokens] that is 0 at padding, or None. By
            default the model's own `attention_mask` or `src_key_padding_mask` is followed.
        train_mode: Also runs each batch in train mode, for the layers that only training reaches.
    """
    inner = model_tree.unwrapped(model)
    check_batches(batches)
    run = partial(checked_forward(forward), inner)
    check_flags(across_ranks=across_ranks, train_mode=train_mode)
    is_shown, new_observer = shows_progress(progress), _observer_factory(method, percentile)
    quantizers = model_tree.modules_of(inner, Quantizer)
    model_tree.require_quantizers(quantizers)
    if any(tensor.is_meta for each in quantizers.values() for tensor in each.state_dict().values()):
        raise ValueError("model has quantizers on the meta device; call prepare after loading it")
    padding = Padding(inner, mask)
    collectors = [RangeCollector(inner, new_observer, padding) for _ in range(1 + train_mode)]
    in_eval, in_training = collectors[0], collectors[-1]

    count, has_failed = 0, True
    try:
        with (
            modes.inspecting(inner),
            padding.attached(),
            progress_bar(batches, "Calibrating", "batch", is_shown) as shown,
        ):
            modes.enable_only(inner, [])
            for batch in shown:
                if train_mode:
                    with modes.in_train_mode(inner):
                        in_training.observe(run, cloned(batch))
                in_eval.observe(run, batch)
                count += 1
        has_failed = False
    finally:
        # Even after an error, or the other ranks would wait for this one.
        if across_ranks and dist.is_available() and dist.is_initialized():
            count, has_failed = _combine_ranks(inner, collectors, count, has_failed, group)
    if has_failed:
        raise RuntimeError("calibrate failed on another rank")
    require_batches(count)
    # What evaluation saw comes last and so wins, as that is what is deployed.
    ranges = dict(item for each in reversed(collectors) for item in each.ranges().items())
    if in_eval.observers and not ranges:
        raise ValueError("batches gave no finite value to any quantizer of the model")

    owners = {each: name for name, each in quantizers.items()}
    for name, layer in reversed(model_tree.quantized_layers(inner).items()):
        owners |= dict.fromkeys(model_tree.quantizers_of(layer).values(), name)
    called = in_eval.called | in_training.called
    uncalled = [name for name, each in in_eval.layers.items() if each not in called]
    unseen = [owners[each] for each in in_eval.observers if each not in ranges]
    _warn_of([*uncalled, *unseen], _NO_DATA)
    _warn_of([owners[each] for each, ends in ranges.items() if not torch.cat(ends).any()], _ZEROS)
    for quantizer, (low, high) in ranges.items():
        quantizer.set_range(low, high)
    return model


def _combine_ranks(
    model: nn.Module,
    collectors: list[RangeCollector],
    count: int,
    has_failed: bool,
    group: "dist.ProcessGroup | None",
) -> tuple[int, bool]:
    """Returns the number of all ranks' batches, and whether any rank has failed."""
    devices = (each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta)
    tally = torch.tensor([count, has_failed], device=next(devices, torch.device("cpu")))
    dist.all_reduce(tally, group=group)
    count, failures = tally.tolist()
    for collector in [] if failures else collectors:
        collector.combine(group, tally.device)
    return count, failures > 0


def _observer_factory(method: str, percentile: float) -> Callable[[Quantizer], MinMax]:
    if not isinstance(percentile, Real) or not 50 < percentile <= 100:
        raise ValueError(f"percentile must be over 50 and at most 100, but got {percentile!r}")
    methods: dict[str, Callable[[Quantizer], MinMax]] = {
        "minmax": MinMax,
        "percentile": partial(Percentile, percentile=float(percentile)),
        "mse": least_squares,
    }
    check_choice("method", method, methods)
    return methods[method]


def _warn_of(layers: list[str], message: str) -> None:
    if layers:
        warnings.warn(message.format(", ".join(map(repr, dict.fromkeys(layers)))), stacklevel=3)
