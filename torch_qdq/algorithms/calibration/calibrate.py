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
from torch_qdq.algorithms.calibration.zeros import settle_zeros
from torch_qdq.graph.sole_readers import sole_readers
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.place import Place
from torch_qdq.run.batches import Forward, require_batches
from torch_qdq.run.masks import MaskOf
from torch_qdq.run.ranks import Ranks
from torch_qdq.run.runner import Runner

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

    Raises:
        ValueError: If the one grid of a graph's input would lose channels that the output depends
            on, and `refine` could not mend that.
    """
    runner = Runner(
        model, batches, forward=forward, mask=mask, progress=progress, looks_at="quantizers"
    )
    check_flags(across_ranks=across_ranks, train_mode=train_mode)
    new_observer = _observer_factory(method, percentile)
    ranks = Ranks(runner.model, group, across_ranks)
    model_tree.require_quantizers(runner.quantizers)
    if any(tensor.is_meta for each in runner.quantizers for tensor in each.state_dict().values()):
        raise ValueError("model has quantizers on the meta device; call prepare after loading it")

    # What evaluation saw comes last and so wins, as that is what is deployed.
    modes = [True, False] if train_mode else [False]
    collectors = [RangeCollector(runner, new_observer, is_training) for is_training in modes]
    count = 0
    with ranks.failing_together("calibrate"), runner:
        for data in runner.data("Calibrating"):
            count += 1
            for collector in collectors:
                collector.observe(*data)
    require_batches(int(ranks.sum(torch.tensor([count], device="cpu"))))
    observers = dict(item for each in collectors for item in each.finish(ranks).items())
    verdicts = collectors[-1].parts.verdicts(ranks)
    if collectors[-1].observers and not observers:
        raise ValueError("batches gave no finite value to any quantizer of the model")

    ranges = {quantizer: each.range() for quantizer, each in observers.items()}
    for quantizer, reader in sole_readers(runner.model).items():
        if quantizer in ranges:
            low, high = ranges[quantizer]
            reach = observers[quantizer].reach()
            with torch.no_grad():
                needed = reader.needed(reach.minimum(torch.stack([-low, high]).to(reach)))
            under, over = needed.amax(1).tolist()
            ranges[quantizer] = low.clamp(min=-under), high.clamp(max=over)
    for sample in collectors[-1].inputs:
        with ranks.failing_together("calibrate"):
            sample.refuse_lost_inputs(ranges)
    zeros = settle_zeros(runner.model, ranges)
    _warn_of_gaps(runner, {place for each in collectors for place in each.used}, ranges, zeros)
    model_tree.name_quantizers(runner.model)
    for quantizer, (low, high) in ranges.items():
        quantizer.set_range(low, high).channel_reach = observers[quantizer].reach().cpu()
    for grid, is_apart in verdicts.items():
        grid.keep_apart(is_apart)
    for layer in collectors[-1].watched:
        layer.is_read_in_float = layer.is_read_in_float or layer in collectors[-1].read_in_float
    return model


def _warn_of_gaps(
    runner: Runner, used: set[Place], ranges: dict[Quantizer, Any], zeros: list[Quantizer]
) -> None:
    missed = model_tree.missed_weights(runner.model, used)
    names = {each: name for name, each in model_tree.modules_of(runner.model, Quantizer).items()}
    for name, place in reversed(runner.places.items()):
        names |= dict.fromkeys(place.quantizers().values(), name)
    unused = [name for name, each in runner.places.items() if each in missed]
    passed = {
        each.input_quantizer for each in runner.places.values() if each.alias and each not in used
    }
    unseen = [q for q in runner.quantizers if not (q.per_call or q in ranges or q in passed)]
    for layers, message in (
        ([*unused, *map(names.get, unseen)], _NO_DATA),
        (map(names.get, zeros), _ZEROS),
    ):
        if listed := ", ".join(map(repr, dict.fromkeys(layers))):
            warnings.warn(message.format(listed), stacklevel=3)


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
