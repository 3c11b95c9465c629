"""Finds out what reads a layer's output, by watching one run of the model."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.nn import QuantizedLayer, Quantizer
from torch_qdq.workflow.survey import modules_of

_RELUS = {functional.relu, functional.relu_, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}

# The torch function that read an output, and the innermost of the watched modules that called it.
Reader = tuple[Callable[..., Any] | None, nn.Module | None]


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.producers = WeakTensorKeyDictionary()
        self.readers: dict[nn.Module, set[Reader]] = {}
        self.sources: dict[nn.Module, set[nn.Module | None]] = {}
        self.inside: nn.Module | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_only_metadata = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        if not reads_only_metadata:
            self.note_reads((args, kwargs), func)
            if func in _RELUS:  # If it worked in place, later readers see its result.
                self.producers.pop(result, None)
        return result

    def note_reads(self, tensors: Any, func: Callable[..., Any] | None) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, Tensor) and tensor in self.producers:
                self.readers[self.producers[tensor]].add((func, self.inside))

    def note_output(self, producer: nn.Module, args: Any, output: Any) -> None:
        self.readers.setdefault(producer, set())
        if isinstance(output, Tensor):
            self.producers[output] = producer

    def enter(self, consumer: nn.Module, args: Any) -> None:
        self.inside = consumer
        self.sources.setdefault(consumer, set()).add(self.producers.get(args[0]) if args else None)

    def leave(self, *args: Any) -> None:
        self.inside = None


def _watch(
    model: nn.Module,
    run: Callable[[], Any],
    producers: Iterable[nn.Module],
    consumers: Iterable[nn.Module] = (),
) -> _Watcher:
    watcher, results = _Watcher(), []
    with contextlib.ExitStack() as hooks:
        for producer in producers:
            hooks.enter_context(producer.register_forward_hook(watcher.note_output, prepend=True))
        for consumer in consumers:
            hooks.enter_context(consumer.register_forward_pre_hook(watcher.enter))
            hooks.enter_context(consumer.register_forward_hook(watcher.leave))
        hooks.enter_context(model.register_forward_hook(lambda *call: results.append(call[-1])))
        with watcher:
            results.append(run())
    # An output that is still alive was returned, in whatever container, or kept for later.
    watcher.note_reads(list(watcher.producers.keys()), None)
    return watcher


def exclusive_pairs(
    model: nn.Module,
    run: Callable[[], Any],
    producers: Iterable[nn.Module],
    consumers: Iterable[nn.Module],
) -> dict[nn.Module, nn.Module]:
    """Producers whose output goes to one consumer alone, which takes nothing else."""
    watcher = _watch(model, run, producers, consumers)
    return {
        producer: consumer
        for consumer, (producer, *others) in watcher.sources.items()
        if producer is not None
        and not others
        and {module for _, module in watcher.readers[producer]} == {consumer}
    }


def output_quantizers(model: nn.Module) -> dict[nn.Module, Quantizer]:
    """By layer, those with a calibrated range."""
    return {
        layer: layer.output_quantizer
        for layer in modules_of(model, QuantizedLayer).values()
        if layer.output_quantizer is not None and not layer.output_quantizer.per_call
    }


def signed_outputs(model: nn.Module, run: Callable[[], Any]) -> set[Quantizer]:
    """Calls `run`. Returns the output quantizers that more than a ReLU read."""
    quantizers = output_quantizers(model)
    if not quantizers:
        run()
        return set()
    return {
        quantizers[layer]
        for layer, readers in _watch(model, run, quantizers).readers.items()
        if not readers or any(func not in _RELUS for func, _ in readers)
    }
