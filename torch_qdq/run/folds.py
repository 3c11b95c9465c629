"""Finds, by watching a run, where a factor on a layer's input could go into an earlier weight.

Each tensor that comes from a norm or a linear layer has a twin, which says from which of its
channels each element comes. An op that keeps a factor moves the twin as it moves the tensor. Any
other op spoils the channels that it reads.
"""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq._temporary import temporarily
from torch_qdq.integrations import offloading
from torch_qdq.nn.place import Place
from torch_qdq.readers.parts import CASTS, RESHAPES, VIEWS
from torch_qdq.run.dataflow import TorchCall, hooked, tensors_in, watching
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.runner import Batch, Runner

_MOVES = RESHAPES | VIEWS | {"getitem", "repeat", "repeat_interleave"}
_ELEMENTWISE = CASTS | {"dropout", "mul", "rmul"}
# The operand whose rows the result mixes, by its place among the call's tensors.
_MIXES = {"matmul": 1, "bmm": 1, "scaled_dot_product_attention": 2}
_TOLERANCE = 0.02  # For a norm that computes in bfloat16.


@dataclass(frozen=True, eq=False)
class Fold:
    """To scale some channels of `writer` scales the inputs of `readers`, and nothing else.

    Attributes:
        writer: A quantized linear layer or a norm.
        channels: For each input of a reader, the writer's channel. Heads may share some.
        offset: What a norm adds to its weight before it multiplies by that. None for a layer.
    """

    writer: Any
    readers: list[Place]
    channels: Tensor
    offset: int | None

    def of_writer(self, factors: Tensor) -> Tensor:
        """From one for each input of a reader to one for each channel of the writer."""
        is_norm = self.offset is not None
        count = len(self.writer.weight if is_norm else self.writer.output_factors)
        return factors.new_ones(count).index_put_((self.channels.to(factors.device),), factors)


def scaled_norm(norm: nn.Module, offset: int, factors: Tensor) -> dict[str, Tensor]:
    """The float32 parameters with which its output is multiplied by `factors`."""
    found = {}
    for name, parameter in norm.named_parameters(recurse=False):
        if name in ("weight", "bias"):
            added = offset if name == "weight" else 0
            found[name] = (parameter.float() + added) * factors.to(parameter.device) - added
    return found


def folds_in(runner: Runner, example: Batch) -> list[Fold]:
    layers = [each for each in runner.places.values() if each.is_whole_layer]
    ends = [*layers, *filter(_may_be_norm, runner.model.modules())]
    tracker = _Tracker()
    with (
        runner.unrefined(),
        hooked(ends, tracker.enter, before=True, with_kwargs=True),
        hooked(ends, tracker.leave, with_kwargs=True),
        watching(runner.model, tracker.see),
    ):
        returned = runner.run(example)
    for each in named_outputs(returned).values():
        tracker.spoil(each)
    return tracker.folds()


class _Tracker:
    def __init__(self) -> None:
        self._twins = WeakTensorKeyDictionary()  # For each tensor, its writer and its twin.
        self._spoiled: dict[nn.Module, set[int]] = collections.defaultdict(set)
        self._reads: dict[Place, list[Any]] = collections.defaultdict(list)
        self._offsets: dict[nn.Module, int | None] = {}
        self._depth = 0

    def enter(self, module: Any, args: Any, kwargs: Any) -> None:
        self._depth += 1
        for tensor in tensors_in(args, kwargs):
            writer, twin = self._twins.get(tensor, (None, None))
            rows = None if twin is None else twin.reshape(-1, *twin.shape[-1:])
            if _is_linear(module) and rows is not None and len(rows) and (rows == rows[0]).all():
                self._reads[module].append((writer, rows[0].long().cpu()))
            else:
                self._reads[module].append((None, None))
                self.spoil(tensor)

    def leave(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.dim():
            is_layer = isinstance(module, Place)
            offset = None if is_layer else _offset_of(module, args, kwargs, output)
            if _is_linear(module) or offset is not None:
                self._offsets[module] = offset
                self._follow(output, module, torch.arange(output.size(-1), device=output.device))
        self._depth -= 1

    def see(self, call: TorchCall) -> None:
        if self._depth or call.name == "stride":
            return
        tensors = call.tensors
        known = [at for at, each in enumerate(tensors) if each in self._twins]
        kept = _MIXES.get(call.name, known[0] if len(known) == 1 else None)
        for at in known:
            if at != kept or not self._carry(call, at):
                self.spoil(tensors[at])

    def spoil(self, tensor: Tensor) -> None:
        if tensor in self._twins:
            writer, twin = self._twins[tensor]
            self._spoiled[writer].update(twin.flatten().bincount().nonzero().flatten().tolist())

    def folds(self) -> list[Fold]:
        by_writer = collections.defaultdict(list)
        for reader, reads in self._reads.items():
            for writer, channels in reads:
                by_writer[writer].append((reader, channels))
        by_writer.pop(None, None)
        return [
            Fold(writer, list(dict(reads)), channels, self._offsets[writer])
            for writer, reads in by_writer.items()
            for channels in [reads[0][1]]
            if self._spoiled[writer].isdisjoint(channels.tolist())
            if all(
                source is writer and own.equal(channels)
                for reader, _ in reads
                for source, own in self._reads[reader]
            )
        ]

    def _carry(self, call: TorchCall, at: int) -> bool:
        """Whether the call keeps a factor of its tensor in that place."""
        tensors, result = call.tensors, call.result
        writer, twin = self._twins[tensors[at]]
        if call.name in _MOVES and call.input is tensors[at] and call.args:
            with contextlib.suppress(RuntimeError):  # A view as another dtype.
                moved = call.function(twin, *call.args[1:], **call.kwargs)
                for each, own in zip(tensors_in(result), tensors_in(moved), strict=True):
                    self._twins[each] = writer, own
                return True
        others = tensors[:at] + tensors[at + 1 :]
        if not isinstance(result, Tensor) or any(each is result for each in others):
            return False
        if call.name in _MIXES:
            if min(twin.dim(), result.dim()) < 3 or not (twin == twin[..., :1, :]).all():
                return False
            twin = twin[..., :1, :].repeat_interleave(result.size(-3) // twin.size(-3), -3)
        elif call.name == "cat":  # With a cache that is still empty.
            if any(each.numel() for each in others):
                return False
        elif call.name not in _ELEMENTWISE or (call.name in CASTS and at > 0):
            return False
        self._follow(result, writer, twin)
        return result.is_floating_point()

    def _follow(self, tensor: Tensor, writer: nn.Module, channels: Tensor) -> None:
        """The twin has the tensor's strides, so that it takes the same views."""
        dense = torch.empty_like(tensor, dtype=torch.int32)
        self._twins[tensor] = writer, dense.copy_(channels)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, Place) and module.takes_factors and module.activation_axis == -1


def _may_be_norm(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 1 and not any(module.children())


def _scaled_data(norm: Any, offset: int, factors: Tensor) -> Iterator[tuple[Tensor, str, Tensor]]:
    for name, value in scaled_norm(norm, offset, factors).items():
        parameter = getattr(norm, name)
        yield parameter, "data", value.to(parameter.dtype)


def _offset_of(norm: Any, args: Any, kwargs: Any, output: Tensor) -> int | None:
    """The one with which `scaled_norm` does what it says, if any."""
    if output.shape[-1:] != norm.weight.shape:
        return None
    factors = 2.0 ** (torch.arange(output.size(-1), device=output.device) % 3 - 1)
    expected = (output * factors).nan_to_num(0)
    for offset in 0, 1:
        with offloading.loaded(norm), temporarily(_scaled_data(norm, offset, factors)):
            found = type(norm).forward(norm, *args, **kwargs)
        if (found.nan_to_num(0) - expected).norm() < _TOLERANCE * expected.norm():
            return offset
    return None
