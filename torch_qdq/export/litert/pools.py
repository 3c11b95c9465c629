"""Writes pooling and resizing."""

import functools
import math
from typing import Any

import torch

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.elementwise import broadcast
from torch_qdq.export.litert.limits import check_sums
from torch_qdq.export.litert.products import Weights, fully_connected
from torch_qdq.export.litert.windows import (
    CHANNELS_LAST,
    Window,
    as_images,
    as_pair,
    images_like,
    placed,
    windows_of,
)
from torch_qdq.targets import families
from torch_qdq.targets.families import aten
from torch_qdq.targets.litert import POOLS, refuse_pool, refuse_resize


def _windows(call: OpToWrite, shape: tuple[int, ...]) -> list[Window] | None:
    """None if they differ in size."""
    sizes, rank = call.args[0].shape, int(call.op[-2])
    if "kernel_size" in call.options:
        return windows_of(call, sizes, shape, call.per_axis("kernel_size", rank))
    pairs = list(zip(sizes[-rank:], shape[-rank:], strict=True))
    if any(size % count for size, count in pairs):
        return None
    return [Window(size, count, size // count, size // count) for size, count in pairs]


def _pooled(
    add: Builder, code: str, x: Operand, windows: list[Window], fill: Any = None, **placing: bool
) -> Operand:
    x, (down, across) = as_images(add, x, len(windows)), as_pair(windows)
    input, options = placed(add, x, [down, across], fill, **placing)
    like = images_like(x, x.shape[1], [down.count, across.count])
    return add.op(
        code, [input], like, filterHeight=down.kernel, filterWidth=across.kernel, **options
    )


def _max_pool(add: Builder, call: OpToWrite) -> Any:
    """An adaptive one also returns indices, which LiteRT does not have."""
    x, is_adaptive = call.args[0], "adaptive" in call.op
    shape = tuple(call.result[0].shape) if is_adaptive else call.shape
    windows = _windows(call, shape)
    if windows is not None and len(windows) < 3 and all(each.dilation == 1 for each in windows):
        dtype = x.value.dtype
        lowest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min
        fill = None if x.value.is_rectified else lowest  # The delegate pads only with zero.
        x = add.reshape(_pooled(add, "MAX_POOL_2D", x, windows, fill), shape)
        return [x, None] if is_adaptive else x
    for axis in range(-int(call.op[-2]), 0):
        members = _members(x.shape[axis], shape[axis], None if windows is None else windows[axis])
        # A shorter window repeats its last element.
        taps = [
            add.take(x, axis, [each[min(tap, len(each) - 1)] for each in members])
            for tap in range(max(map(len, members)))
        ]
        x = functools.reduce(functools.partial(broadcast, add, "MAXIMUM"), taps)
    return [x, None] if is_adaptive else x


def _members(size: int, count: int, window: Window | None) -> list[list[int]]:
    if window is None:
        return [
            [*range(i * size // count, math.ceil((i + 1) * size / count))] for i in range(count)
        ]
    positions = ([window.position(i, tap) for tap in range(window.kernel)] for i in range(count))
    return [[each for each in taps if 0 <= each < size] for taps in positions]


def _average_pool(add: Builder, call: OpToWrite) -> Operand:
    windows = _windows(call, call.shape)
    if windows is None or call.op not in POOLS or refuse_pool({"": call.args[0], **call.options}):
        return _separable(add, call)
    if call.kernel is not None:
        check_sums(math.prod(each.kernel for each in windows) * call.kernel.inputs[0].most_steps)
    counts_padding = any(each.before for each in windows) and call.options["count_include_pad"]
    pooled = _pooled(add, "AVERAGE_POOL_2D", call.args[0], windows, allows_same=not counts_padding)
    return add.reshape(pooled, call.shape)


def _resize(add: Builder, call: OpToWrite) -> Operand:
    if refuse_resize(call.options):
        return _separable(add, call)
    x, aligns = as_images(add, call.args[0], len(call.shape) - 2), call.options["align_corners"]
    sizes = (1, *call.shape[2:])[-2:]
    inputs, like = (add.stored(x, CHANNELS_LAST), sizes), images_like(x, x.shape[1], sizes)
    options = {"alignCorners": aligns, "halfPixelCenters": not aligns}
    return add.reshape(add.op("RESIZE_BILINEAR", inputs, like, **options), call.shape)


def _separable(add: Builder, call: OpToWrite) -> Operand:
    """A float op that is a matrix along each axis. Its answer to impulses gives the matrices."""
    x, rank = call.args[0], int(call.op.removesuffix("_aa")[-2])
    sizes = x.shape[-rank:]
    gain = call.applied_to(call.result.new_ones(1, 1, *sizes)).flatten()[0]
    for axis, size in enumerate(sizes):
        line = [size if each == axis else 1 for each in range(rank)]
        impulses = torch.eye(size, dtype=gain.dtype).view(size, 1, *line)
        answers = call.applied_to(impulses.expand(size, 1, *sizes))
        matrix = answers.movedim(2 + axis, 0).flatten(2)[..., 0]
        # Each matrix has the other axes' gains in it as well.
        x = fully_connected(add, x, Weights(matrix / gain if axis else matrix), axis - rank)
    return x


WRITERS = writers(
    {
        families.MAX_POOLS + aten("", "adaptive_max_pool"): _max_pool,
        families.AVERAGE_POOLS: _average_pool,
        families.LINEAR_RESIZES: _resize,
        aten(
            "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
        ): _separable,
    }
)
