"""Sets a model's activation ranges from data."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from tqdm.auto import tqdm

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.nn import Quantizer
from torch_qdq.workflow import running, survey
from torch_qdq.workflow.findings import Findings
from torch_qdq.workflow.observers import LeastSquares, MinMax, Percentile

M = TypeVar("M", bound=nn.Module)

_NO_DATA = (
    "These layers saw no data: {}. One that has no range raises if it is called. One whose parent "
    "reads its weight directly stays in float."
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
    if any(tensor.is_meta for each in quantizers.values() for tensor in each.state_dict().values()):
        raise ValueError("model has quantizers on the meta device; call prepare after loading it")
    findings = Findings(inner, new_observer)
    is_shared = across_ranks and dist.is_available() and dist.is_initialized()

    try:
        with tqdm(batches, "Calibrating", unit="batch", leave=False, disable=not progress) as shown:
            findings.gather(shown, run)
    finally:
        if is_shared:  # Even after an error, or the other ranks would wait for this one.
            findings.combine(group)
    if findings.failed:
        raise RuntimeError("calibrate failed on another rank")
    if not findings.batch_count:
        raise ValueError("batches is empty, or is an iterator that has been used up")
    ranges = findings.ranges()
    if findings.observers and not ranges:
        raise ValueError("batches gave no finite value to any quantizer of the model")

    owners = {each: _layer_name(name) for name, each in quantizers.items()}
    uncalled = [name for name, each in findings.layers.items() if each not in findings.called]
    unseen = [owners[each] for each in findings.observers if each not in ranges]
    _warn_of([*uncalled, *unseen], _NO_DATA)
    _warn_of([owners[each] for each, ends in ranges.items() if not torch.cat(ends).any()], _ZEROS)
    for quantizer, (low, high) in ranges.items():
        quantizer.set_range(low, high)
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


def _layer_name(quantizer_name: str) -> str:
    layer, _, attribute = quantizer_name.rpartition(".")
    return layer if attribute in ("input_quantizer", "output_quantizer") else quantizer_name


def _warn_of(layers: list[str], message: str) -> None:
    if layers:
        warnings.warn(message.format(", ".join(map(repr, dict.fromkeys(layers)))), stacklevel=3)
