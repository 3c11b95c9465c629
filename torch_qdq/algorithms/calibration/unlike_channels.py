"""Finds an input whose channels are too unlike for its one grid, as pascals and g are."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from torch_qdq.algorithms.calibration.observers import Range
from torch_qdq.graph import QuantizedGraph, structure
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn import FakeQuantize, Quantizer, model_tree
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.state import copied
from torch_qdq.targets import TARGETS
from torch_qdq.targets.families import REARRANGEMENTS, SELECTIONS

_LEAST_STEPS = 8  # A channel with fewer is starved, if it also has under that share of the grid:
_LEAST_SHARE = 1 / 16
_MOST_ERROR = 0.1  # Of an output's spread, from rounding the starved channels alone.
_LEAST_VALUES = 8  # The spread of fewer can be small by chance.
_MOST_CALLS, _MOST_VALUES = 32, 1 << 22  # That are kept.
_MOVES = *REARRANGEMENTS, *SELECTIONS, "getitem"

Read = tuple[Any, int]  # A quantizer, and which of its calls.


class InputSample:
    """Keeps calls of a graph from all parts of the data, which can be read only once."""

    def __init__(self, host: QuantizedGraph) -> None:
        self._host, self._calls, self._count, self._stride = host, list[Any](), 0, 1
        self._has_floats = not getattr(TARGETS.get(host.target_name), "integer_only", False)
        self.reads = dict(_input_reads(host, self._has_floats))

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return self._host.register_forward_pre_hook(self._keep, with_kwargs=True)

    def refuse_lost_inputs(self, ranges: Mapping[Quantizer, Range]) -> None:
        """The quantizers must be off."""
        reads = [read for read in self.reads if read[0] in ranges]
        seen = collections.defaultdict[Read, list[Tensor]](list)
        with self._host.returning_floats():
            exact = self._outputs(reads, lambda read, values: seen[read].append(values))
            for read, values in seen.items():
                (quantizer, _), (low, high) = read, ranges[read[0]]
                step = float(quantizer.fit_grid(low, high)[0])
                starved = _starved(values, min(_LEAST_STEPS * step, _LEAST_SHARE * (high - low)))
                if starved and (error := self._error(exact, read, starved, step)) > _MOST_ERROR:
                    raise ValueError(
                        _message(self.reads[read], quantizer, step, error, self._has_floats)
                    )

    def _keep(self, host: nn.Module, *arguments: Any) -> None:
        if self._count % self._stride == 0:
            self._calls.append(copied(arguments))
            size = sum(each.numel() for each in named_outputs(self._calls).values())
            if self._calls[1:] and (len(self._calls) > _MOST_CALLS or size > _MOST_VALUES):
                self._calls, self._stride = self._calls[::2], 2 * self._stride
        self._count += 1

    def _error(
        self, exact: list[Tensor], read: Read, starved: dict[int, Tensor], step: float
    ) -> float:
        def rounded(_: Read, values: Tensor) -> Tensor:
            for axis, flags in starved.items():
                flags = flags.view(-1, *[1] * (values.dim() - 1 - axis))
                values = ((values / step).round() * step).where(flags, values)
            return values

        errors = [0.0]
        for ours, theirs in zip(self._outputs([read], rounded), exact, strict=True):
            ours, theirs = (each[theirs.isfinite()] for each in (ours, theirs))
            if len(theirs) >= _LEAST_VALUES and (spread := theirs.std()) > 0:
                errors.append(float((ours - theirs).square().mean().sqrt() / spread))
        return max(errors)

    def _outputs(self, reads: list[Read], see: Callable[[Read, Tensor], Any]) -> list[Tensor]:
        """Each of all calls. `see` may return other values for a read."""
        counts, results = collections.Counter[Any](), []

        def hook(quantizer: Any, args: Any, values: Tensor) -> Any:
            read = quantizer, counts[quantizer]
            counts[quantizer] += 1
            return see(read, values) if read in reads else None

        with contextlib.ExitStack() as stack:
            for quantizer in {each for each, _ in reads}:
                stack.enter_context(quantizer.register_forward_hook(hook))
            for args, kwargs in map(copied, self._calls):
                counts.clear()
                found = named_outputs(self._host.forward(*args, **kwargs)).values()
                results.append([t.flatten().float() for t in found if t.is_floating_point()])
        return [torch.cat(each) for each in zip(*results, strict=True)]


def input_samples(model: nn.Module) -> list[InputSample]:
    samples = map(InputSample, model_tree.modules_of(model, QuantizedGraph).values())
    return [each for each in samples if each.reads]


def _input_reads(host: QuantizedGraph, has_floats: bool) -> Iterator[tuple[Read, str]]:
    """Those of the quantizers on its inputs, each with that input's name.

    Where a target has floats, `refine` can scale the channels for a layer, and `calibrate` keeps
    those of a `JoinedGrid` apart. Fewer than 8 bits are coarse by the user's choice.
    """
    graph, counts = host.eval_trace.program.graph(), collections.Counter[Any]()
    names = map(structure.shown, host.traced_signature.tensors)
    inputs: dict[Node, str] = dict(zip(graph.find_nodes(op="placeholder"), names, strict=True))
    for node in graph.nodes:
        name = inputs.get(next(iter(node.all_input_nodes), node))
        module: Any = fetch(host, node.target) if node.op == "call_module" else None
        if name and op_of(node) in _MOVES:
            inputs[node] = name
        elif name and type(module) is FakeQuantize and module.num_bits >= 8:
            place = fetch(host, node.target.rpartition(".")[0])
            if not (has_floats and _is_layer(host, place)):
                yield (module, counts[module]), name
        counts[module] += 1


def _is_layer(host: QuantizedGraph, place: Any) -> bool:
    return any(each.place is place and each.sources for each in host.placed_weights())


def _starved(calls: Sequence[Tensor], least: Any) -> dict[int, Tensor]:
    """By axis, which slices vary by less than that. Any but the batch's may have the channels."""
    found = {}
    for axis in range(int(calls[0].dim() > 1), calls[0].dim()):
        if len({each.size(axis) for each in calls}) == 1:
            rows = torch.cat([each[None].transpose(0, axis + 1).flatten(1) for each in calls], 1)
            if not len(rows) or rows.size(1) < _LEAST_VALUES:
                continue
            # A rare outlier starves them too, but that is a matter of the calibration's method.
            has_loud_one = rows.abs().median(1).values.max() >= least
            if has_loud_one and (flags := rows.amax(1) - rows.amin(1) < least).any():
                found[axis] = flags
    return found


def _message(name: str, quantizer: Any, step: float, error: float, has_floats: bool) -> str:
    other = "give the layer 16 bits with overrides, or " * (quantizer.num_bits <= 8)
    if has_floats:
        other = "leave the ops before the first linear or convolution in float with overrides, or "
    return (
        f"model's input {name!r} has channels that are too unlike for one grid. {quantizer.label} "
        f"would have steps of {step:.3g}, and on the channels that vary by only a few of those, "
        f"that alone gives an error of {error:.0%} of the output's spread. To keep them, {other}"
        "subtract each channel's mean and divide by its spread before the model, and take that "
        "step out of the model"
    )
