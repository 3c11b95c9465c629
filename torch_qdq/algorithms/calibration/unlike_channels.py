"""Finds an input whose channels are too unlike for its one grid, as pascals and g are."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from torch_qdq.algorithms.calibration.observers import Range
from torch_qdq.graph import QuantizedGraph, structure
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn import FakeQuantize, Quantizer, model_tree
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.runner import Batch, Runner
from torch_qdq.run.state import copied
from torch_qdq.targets import TARGETS
from torch_qdq.targets.families import REARRANGEMENTS, SELECTIONS

_LEAST_STEPS = 8  # A channel with fewer is starved, if it also has under that share of the grid:
_LEAST_SHARE = 1 / 16
_MOST_ERROR = 0.1  # Of an output's spread, from rounding the starved channels alone.
_LEAST_LEAD = 3  # Of that error, over the one from rounding all the other channels.
_LEAST_VALUES = 8  # The spread of fewer can be small by chance.
_MOST_BATCHES, _MOST_VALUES = 32, 1 << 22  # That are kept.
_MOVES = *REARRANGEMENTS, *SELECTIONS, "getitem"

Read = tuple[Any, int]  # A quantizer, and which of its calls.
Input = tuple[str, int | None]  # Its name, and the axis along which `refine` can scale it.
Ends = tuple[Tensor, Tensor]
See = Callable[[Read, Tensor], Tensor | None]  # It may return other values for the read.


class _SliceEnds:
    """The least and the greatest finite value of each slice, in all the batches."""

    def __init__(self) -> None:
        self._ends: dict[int, Tensor | None] = {}  # None for an axis whose size varies.
        self._count = 0

    def observe(self, values: Tensor) -> None:
        if not values.numel():
            return
        self._count += values.numel()
        highs = torch.stack([-values, values]).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        for axis in range(-values.dim(), 0):
            new = highs.movedim(axis, 1).reshape(2, values.size(axis), -1).amax(2)
            old = self._ends.get(axis, new)
            self._ends[axis] = None if old is None or old.shape != new.shape else old.maximum(new)

    def by_axis(self) -> dict[int, Ends]:
        """For the axes whose slices have enough values."""
        return {
            axis: (-each[0], each[1])
            for axis, each in self._ends.items()
            if each is not None and self._count >= _LEAST_VALUES * each.size(1)
        }


class InputSample:
    """Keeps batches from all parts of the data, which can be read only once."""

    def __init__(self, runner: Runner, host: QuantizedGraph) -> None:
        self._runner, self._host, self._count, self._stride = runner, host, 0, 1
        self._kept: list[tuple[Batch, list[tuple[Read, Tensor]]]] = []
        self._has_floats = not getattr(TARGETS.get(host.target_name), "integer_only", False)
        self.reads = dict(_input_reads(host, self._has_floats))
        self._ends = {read: _SliceEnds() for read in self.reads}

    @contextlib.contextmanager
    def watching(self, batch: Batch) -> Iterator[None]:
        is_kept = self._count % self._stride == 0
        self._count += 1
        seen: list[tuple[Read, Tensor]] = []

        def see(read: Read, values: Tensor) -> None:
            self._ends[read].observe(values)
            if is_kept:
                seen.append((read, values.clone()))

        with self._hooked(see):
            yield
        if not is_kept:
            return
        data = copied(batch.data, self._runner.model)
        self._kept.append((Batch(data, None, random=batch.random), seen))
        size = sum(values.numel() for _, each in self._kept for _, values in each)
        if self._kept[1:] and (len(self._kept) > _MOST_BATCHES or size > _MOST_VALUES):
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def refuse_lost_inputs(self, ranges: Mapping[Quantizer, Range]) -> None:
        for read, (name, axis) in self.reads.items():
            calls = [values for _, seen in self._kept for each, values in seen if each == read]
            if not calls or (quantizer := read[0]) not in ranges:
                continue
            low, high = ranges[quantizer]
            step = float(quantizer.fit_grid(low, high)[0])
            least = min(_LEAST_STEPS * step, _LEAST_SHARE * float(high - low))
            ends = self._ends[read].by_axis()
            if axis is None:
                starved, steps = _starved(calls, ends, least), calls[0].new_tensor(step)
            elif axis in ends:
                starved, steps = _starved_if_scaled(ends[axis], axis, quantizer.num_bits)
            else:
                continue
            if starved:
                with self._runner:
                    error = self._error_from(read, starved, steps)
                if error > _MOST_ERROR:
                    raise ValueError(_message(name, quantizer, step, error, self._has_floats))

    def _error_from(self, read: Read, starved: dict[int, Tensor], steps: Tensor) -> float:
        """0 if the others do as much, as for an output that any rounding upsets, such as a rank."""

        def rounding(is_starved: bool, each: Read, values: Tensor) -> Tensor | None:
            if each != read:
                return None
            flags = values.new_zeros((), dtype=torch.bool)
            for axis, slices in starved.items():
                flags = flags | slices.view(-1, *[1] * (-1 - axis))
            return ((values / steps).round() * steps).where(flags == is_starved, values)

        exact = self._outputs(lambda *_: None)
        error = _distance(self._outputs(partial(rounding, True)), exact)
        if error <= _MOST_ERROR:
            return error
        of_others = _distance(self._outputs(partial(rounding, False)), exact)
        return error if error > _LEAST_LEAD * of_others else 0

    def _outputs(self, see: See) -> list[Tensor]:
        """Each float output of the graph, for all the batches."""
        results = collections.defaultdict[str, list[Tensor]](list)

        def note(host: nn.Module, args: Any, output: Any) -> None:
            for name, each in named_outputs(output).items():
                results[name] += [each.flatten().float().clone()] * each.is_floating_point()

        with hooked([self._host], note), self._hooked(see):
            for batch, _ in self._kept:
                self._runner.run(batch)
        return [torch.cat(each) for each in results.values() if each]

    @contextlib.contextmanager
    def _hooked(self, see: See) -> Iterator[None]:
        counts = collections.Counter[Any]()

        def hook(quantizer: Any, args: Any, values: Tensor) -> Any:
            read = quantizer, counts[quantizer]
            counts[quantizer] += 1
            return see(read, values) if read in self.reads else None

        with (
            hooked([self._host], lambda *_: counts.clear(), before=True),
            hooked({quantizer for quantizer, _ in self.reads}, hook),
        ):
            yield


def input_samples(runner: Runner) -> list[InputSample]:
    hosts = model_tree.modules_of(runner.model, QuantizedGraph).values()
    return [sample for host in hosts if (sample := InputSample(runner, host)).reads]


def _distance(actual: list[Tensor], exact: list[Tensor]) -> float:
    """Of the worst output, over its spread. One whose size depends on the data does not count."""
    errors = [0.0]
    for ours, theirs in zip(actual, exact, strict=True):
        if ours.shape == theirs.shape:
            ours, theirs = (each[theirs.isfinite()] for each in (ours, theirs))
            if len(theirs) >= _LEAST_VALUES and (spread := theirs.std()) > 0:
                errors.append(float((ours - theirs).square().mean().sqrt() / spread))
    return max(errors)


def _input_reads(host: QuantizedGraph, has_floats: bool) -> Iterator[tuple[Read, Input]]:
    """Those of the quantizers on its inputs.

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
            axis = place.activation_axis if has_floats and _is_layer(host, place) else None
            yield (module, counts[module]), (name, axis)
        counts[module] += 1


def _is_layer(host: QuantizedGraph, place: Any) -> bool:
    return any(each.place is place and each.sources for each in host.placed_weights())


def _starved(calls: Sequence[Tensor], ends: dict[int, Ends], least: float) -> dict[int, Tensor]:
    """By axis, which slices vary by less than that. Any but the batch's may have the channels."""
    found, calls = {}, [each for each in calls if each.numel()]
    for axis, (low, high) in ends.items():
        if calls and (axis == -1 or axis > -calls[0].dim()) and (flags := high - low < least).any():
            rows = torch.cat([each.movedim(axis, 0).reshape(len(low), -1) for each in calls], 1)
            # A rare outlier starves them too, but that is a matter of the calibration's method.
            if (rows.abs().nanmedian(1).values >= least).any():
                found[axis] = flags
    return found


def _starved_if_scaled(ends: Ends, axis: int, num_bits: int) -> tuple[dict[int, Tensor], Tensor]:
    """Those that lie too far from zero even for grids of their own, and those grids' steps."""
    low, high = ends
    steps = (high.clamp(min=0) - low.clamp(max=0)) / (2**num_bits - 1)
    flags = (low < high) & (high - low < _LEAST_STEPS * steps)
    steps = steps.where(steps > 0, 1).view(-1, *[1] * (-1 - axis))
    return {axis: flags} if flags.any() else {}, steps


def _message(name: str, quantizer: Any, step: float, error: float, has_floats: bool) -> str:
    other = "give the layer 16 bits with overrides, or " * (quantizer.num_bits <= 8)
    if has_floats:
        other = "leave the ops up to the first linear or convolution in float with overrides, or "
    return (
        f"model's input {name!r} has channels that are too unlike, or too far from zero, for one "
        f"grid. {quantizer.label} would have steps of {step:.3g}, and on the channels that vary by "
        f"only a few of those, that alone gives an error of {error:.0%} of the output's spread. To "
        f"keep them, {other}subtract each channel's mean and divide by its spread before the "
        "model, and take that step out of the model"
    )
