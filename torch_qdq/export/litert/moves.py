"""Writes the ops that only move values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.elementwise import broadcast
from torch_qdq.targets.families import aten


def padded(
    add: Builder, x: Operand, pads: Sequence[Sequence[int]], fill: float | None = None
) -> Operand:
    """`pads` has a pair for each of the last axes. `fill` is a code if `x` has codes; None is 0."""
    pairs, like = [(0, 0)] * x.rank, x
    for axis, (before, after) in enumerate(pads, x.rank - len(pads)):
        x = add.take(x, axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        pairs[axis] = max(before, 0), max(after, 0)
        like = like.resized(axis, x.shape[axis] + sum(pairs[axis]))
    if like.shape == x.shape:
        return x
    inputs, grid = [add.stored(x), [pairs[axis] for axis in x.order]], x.value.grid
    if fill in (None, 0 if grid is None else grid.zero_point):
        return add.op("PAD", inputs, like)  # type: ignore[arg-type]
    value = add.constant(torch.tensor(fill, dtype=x.value.dtype), grid).value
    return add.op("PADV2", [*inputs, value], like)  # type: ignore[list-item]


def pairs_of(pad: Sequence[int]) -> list[Sequence[int]]:
    """torch lists the last axis first."""
    return [pad[start : start + 2] for start in range(0, len(pad), 2)][::-1]


def gathered(add: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis:][1:])
    like = in_order(replace(x.value, shape=shape))
    return add.op("GATHER", [add.as_in_torch(x), add.as_in_torch(indices)], like, axis=axis)


def _reshape(add: Builder, call: OpToWrite) -> Any:
    return NotImplemented if "dtype" in call.options else add.reshape(call.args[0], call.shape)


def _selection(add: Builder, call: OpToWrite) -> Any:
    """Runs the op on each element's coordinates, which shows where it takes its results from."""
    x = call.args[0]
    if not isinstance(x, Operand):
        return NotImplemented
    x = x if x.rank else add.reshape(x, [1])
    axes = (torch.arange(size, dtype=torch.float32) for size in x.shape)
    coordinates = torch.meshgrid(*axes, indexing="ij")
    sources = [call.applied_to(each.view(call.args[0].shape)) for each in coordinates]
    if isinstance(call.result, Tensor):
        return selected(add, x, sources)
    return [selected(add, x, each) for each in zip(*sources, strict=True)]


def selected(add: Builder, x: Operand, sources: Sequence[Tensor]) -> Operand:
    shape = sources[0].shape
    if not sources[0].numel():
        return add.constant(torch.empty(shape, dtype=x.value.dtype), x.value.grid)
    # For each axis of the input, those of the result along which its coordinate changes.
    targets = [
        [axis for axis in range(len(shape)) if not each.equal(each.roll(1, axis))]
        for each in sources
    ]
    every = [axis for each in targets for axis in each]
    if any(each[1:] for each in targets) or len(set(every)) < len(every):
        strides = torch.empty(x.shape, device="meta").stride()
        offsets: Any = sum(
            each.int() * stride for each, stride in zip(sources, strides, strict=True)
        )
        return gathered(add, add.reshape(x, [math.prod(x.shape)]), 0, add.constant(offsets))
    for axis, (source, target) in enumerate(zip(sources, targets, strict=True)):
        line = source[tuple(slice(None) if [each] == target else 0 for each in range(len(shape)))]
        x = add.take(x, axis, line.flatten().int().tolist())
    x = x.permuted(sorted(range(x.rank), key=targets.__getitem__))
    x = add.reshape(x, [size if axis in every else 1 for axis, size in enumerate(shape)])
    for axis, size in enumerate(shape):
        x = x if axis in every else add.take(x, axis, [0] * size)
    return x


def _nearest(add: Builder, call: OpToWrite) -> Any:
    x = call.args[0]
    # For other factors, the kernels do not all round a position as torch does.
    factors = [new / size for size, new in zip(x.shape, call.shape, strict=True)]
    if not all(each in (1, 2, 4, 8, 16) for each in factors) or any(
        each % 1 for each in call.options.get("scale_factors") or ()
    ):
        return _selection(add, call)
    like = Operand(x.value, call.shape, (0, 2, 3, 1))
    return add.op("RESIZE_NEAREST_NEIGHBOR", [add.stored(x, like.order), call.shape[2:]], like)


def _pad(add: Builder, call: OpToWrite) -> Any:
    if call.options.get("mode", "constant") != "constant":
        return _selection(add, call)
    return padded(add, call.args[0], pairs_of(call.options["pad"]), call.options["value"])


def _concatenation(add: Builder, call: OpToWrite) -> Operand:
    axis = call.options["dim"] % len(call.shape)
    parts = [add.operand(each, call.result.dtype) for each in call.args[0]]
    if call.op == "aten.stack":
        parts = [add.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return joined(add, parts, axis)


def joined(add: Builder, parts: list[Operand], axis: int) -> Operand:
    parts = [each for each in parts if 0 not in each.shape] or parts[:1]
    leader = max(parts, key=lambda x: (x.value.data is None, math.prod(x.shape)))
    if len(parts) == 1:
        return leader
    inputs = [add.stored(each, leader.order) for each in parts]
    like = leader.resized(axis, sum(each.shape[axis] for each in parts))
    return add.op("CONCATENATION", inputs, like, axis=leader.place_of(axis))


def _embedding(add: Builder, call: OpToWrite) -> Operand:
    return gathered(add, add.operand(call.args[0]), 0, add.operand(call.args[1]))


def _index(add: Builder, call: OpToWrite) -> Any:
    given = call.args[1] if call.op == "aten.index" else [call.options["index"]]
    if not any(isinstance(each, Operand) for each in given):
        return _selection(add, call)
    x, indices = add.operand(call.args[0]), given[-1]
    axis = call.options.get("dim", len(given) - 1) % x.rank
    if any(each is not None for each in given[:-1]) or indices.value.dtype == torch.bool:
        return NotImplemented
    indices = add.operand(indices, torch.int32)
    if call.op == "aten.index":  # Which may count from the end.
        indices = broadcast(add, "FLOOR_MOD", indices, add.operand(x.shape[axis], torch.int32))
    if call.op != "aten.gather":
        return add.reshape(gathered(add, x, axis, indices), call.shape)
    offsets = torch.arange(math.prod(x.shape), dtype=torch.int32).view(x.shape)
    starts = offsets.narrow(axis, 0, 1)[tuple(map(slice, indices.shape))]
    steps = broadcast(add, "MUL", indices, add.operand(offsets.stride(axis), torch.int32))
    indices = broadcast(add, "ADD", steps, add.constant(starts))
    return gathered(add, add.reshape(x, [offsets.numel()]), 0, indices)


WRITERS = writers(
    {
        aten("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze"): (
            _reshape
        ),
        aten(
            "permute transpose t slice select narrow split split_with_sizes chunk unbind expand "
            "expand_as repeat flip roll unfold diagonal upsample_nearest1d upsample_nearest3d",
            "_upsample_nearest_exact",
            "reflection_pad",
            "replication_pad",
        ): _selection,
        aten("upsample_nearest2d"): _nearest,
        aten("pad constant_pad_nd"): _pad,
        aten("cat stack"): _concatenation,
        aten("embedding"): _embedding,
        aten("index index_select gather"): _index,
    }
)
