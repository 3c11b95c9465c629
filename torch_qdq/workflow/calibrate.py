"""Sets a model's activation ranges from data."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_qdq.nn import QuantizedLayer, Quantizer
from torch_qdq.nn.checks import check_choice, check_flags
from torch_qdq.workflow import running, survey
from torch_qdq.workflow.dataflow import rectified_quantizers
from torch_qdq.workflow.observers import LeastSquares, MinMax, Percentile

M = TypeVar("M", bound=nn.Module)


def calibrate(
    model: M,
    batches: Iterable[Any],
    *,
    method: str = "minmax",
    forward: running.Forward | None = None,
    percentile: float = 99.99,
    progress: bool = True,
    across_ranks: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> M:
    """Runs the model in float, in eval mode, and stores each range that it sees. Returns it.

    Values that are not finite are ignored. A warning names the layers that saw no data. If the
    call fails, nothing has changed.

    Args:
        model: From `prepare`, or any model that holds modules of `torch_qdq.nn`.
        batches: Read once. A batch is a tensor, a tuple of arguments or a dict of keywords.
        method: "minmax" covers every value, "percentile" leaves out the tails, and "mse" takes
            the range with the least squared error.
        forward: `forward(model, batch)` runs the model, for any other kind of batch.
        percentile: The share of values under the range's top, and over its bottom.
        progress: Shows a progress bar.
        across_ranks: If torch.distributed is initialised, every rank must call this, and all
            get the ranges of all their data. False keeps to this process.
        group: The ranks to combine. The default is all of them.
    """
    inner = survey.unwrapped(model)
    running.check_batches(batches)
    run = partial(running.checked_forward(forward), inner)
    check_flags(progress=progress, across_ranks=across_ranks)
    new_observer = _observer_factory(method, percentile)
    quantizers = survey.modules_of(inner, Quantizer)
    if not quantizers:
        raise ValueError("model has no quantizers; pass the one that torch_qdq.prepare returned")
    observers = {name: new_observer(each) for name, each in quantizers.items() if not each.per_call}
    layers = survey.modules_of(inner, QuantizedLayer)
    called: set[nn.Module] = set()
    is_shared = across_ranks and dist.is_available() and dist.is_initialized()

    count, failed = 0, True
    try:
        with tqdm(batches, "Calibrating", unit="batch", leave=False, disable=not progress) as shown:
            count = _observe(inner, shown, run, observers.values(), called)
        failed = False
    finally:
        # Even after an error, or the other ranks would wait for this one.
        tally = torch.tensor([failed, count, *(each in called for each in layers.values())])
        if is_shared:
            tally = tally.to(next(iter([*inner.parameters(), *inner.buffers(), tally])).device)
            dist.all_reduce(tally, group=group)
    failures, count, *calls = tally.tolist()
    if failures:
        raise RuntimeError("calibrate failed on another rank")
    if not count:
        raise ValueError("batches is empty, or is an iterator that has been used up")
    if is_shared:
        for observer in observers.values():
            observer.combine(group)

    ranges = {name: each.range() for name, each in observers.items() if each.saw_data()}
    if observers and not ranges:
        raise ValueError("batches gave no finite value to any quantizer of the model")
    unseen = [name for name, was_called in zip(layers, calls, strict=True) if not was_called]
    _warn_of([*unseen, *(_layer_name(name) for name in observers if name not in ranges)])
    for name, (low, high) in ranges.items():
        quantizers[name].set_range(low, high)
    return model


def _observer_factory(method: str, percentile: float) -> Callable[[Quantizer], MinMax]:
    if not isinstance(percentile, Real) or not 50 < percentile <= 100:
        raise ValueError(f"percentile must be over 50 and at most 100, but got {percentile!r}")
    methods: dict[str, Callable[[Quantizer], MinMax]] = {
        "minmax": MinMax,
        "percentile": partial(Percentile, percentile=float(percentile)),
        "mse": LeastSquares,
    }
    check_choice("method", method, methods)
    return methods[method]


def _observe(
    model: nn.Module,
    batches: Iterable[Any],
    run: Callable[[Any], Any],
    observers: Iterable[MinMax],
    called: set[nn.Module],
) -> int:
    """Feeds the observers and fills `called`. Returns the number of batches."""
    count = 0
    with running.inspecting(model) as hooks:
        running.enable_only(model, [])
        for layer in survey.modules_of(model, QuantizedLayer).values():
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: called.add(layer)))
        for count, batch in enumerate(batches, 1):
            if count == 1:
                rectified = rectified_quantizers(model, lambda: run(running.cloned(batch)))  # noqa: B023
                for observer in observers:
                    hook = partial(_feed, observer, observer.quantizer in rectified)
                    hooks.enter_context(observer.quantizer.register_forward_hook(hook))
            run(batch)
    return count


def _feed(observer: MinMax, is_rectified: bool, module: Any, args: Any, values: Tensor) -> None:
    observer.observe(values.relu() if is_rectified else values)


def _layer_name(quantizer_name: str) -> str:
    layer, _, attribute = quantizer_name.rpartition(".")
    return layer if attribute in ("input_quantizer", "output_quantizer") else quantizer_name


def _warn_of(unseen: list[str]) -> None:
    if unseen:
        warnings.warn(
            f"These layers saw no data: {', '.join(map(repr, dict.fromkeys(unseen)))}. One that "
            "has no range raises if it is called. One whose parent reads its weight directly "
            "stays in float.",
            stacklevel=3,
        )
