"""How a convolution or a pooling of torch, in any number of dimensions, lies on an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite
from torch_qdq.export.litert.moves import padded

CHANNELS_LAST = 0, 2, 3, 1


@dataclass(frozen=True)
class Window:
    """Along one axis: `count` windows over `size` elements, the first `before` ahead of them."""

    size: int = 1
    count: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        return max((self.count - 1) * self.stride + self.span - self.size - self.before, 0)

    @property
    def same_padding(self) -> tuple[int, int]:
        """SAME puts the odd element last, where torch pads both ends alike."""
        padding = max((self.count - 1) * self.stride + self.span - self.size, 0)
        return padding // 2, padding - padding // 2

    @property
    def is_same(self) -> bool:
        has_count = self.count == math.ceil(self.size / self.stride)
        return has_count and self.before == self.same_padding[0]

    def position(self, index: int, tap: int) -> int:
        return index * self.stride + tap * self.dilation - self.before


def windows_of(
    call: OpToWrite, sizes: Sequence[int], counts: Sequence[int], kernel: Sequence[int]
) -> list[Window]:
    """`sizes` and `counts` may be whole shapes."""
    rank, padding = len(kernel), call.options["padding"]
    strides, dilations = call.per_axis("stride", rank, kernel), call.per_axis("dilation", rank, [1])
    if isinstance(padding, str):
        spans = ((size - 1) * each for size, each in zip(kernel, dilations, strict=True))
        before = [span // 2 * (padding == "same") for span in spans]
    else:
        before = call.per_axis("padding", rank)
    columns = sizes[-rank:], counts[-rank:], kernel, strides, dilations, before
    return [Window(*each) for each in zip(*columns, strict=True)]


def as_images(add: Builder, x: Operand, rank: int) -> Operand:
    """With a batch, and with a height of 1 if it has only a length."""
    batch = x.shape[0] if x.rank == rank + 2 else 1
    return add.reshape(x, (batch, x.shape[-rank - 1], *[1] * (rank == 1), *x.shape[-rank:]))


def as_pair(windows: Sequence[Window]) -> list[Window]:
    return [Window(), *windows][-2:]


def placed(
    add: Builder,
    x: Operand,
    windows: Sequence[Window],
    fill: float | None = None,
    *,
    allows_same: bool = True,
) -> tuple[Any, dict[str, Any]]:
    """The channels-last input of an op over two axes, and the options that place its windows."""
    pads = [(each.before, each.after) for each in windows]
    is_same = allows_same and any(map(any, pads)) and all(each.is_same for each in windows)
    x = Operand(add.stored(x, CHANNELS_LAST), x.shape, CHANNELS_LAST)
    options = {"strideH": windows[0].stride, "strideW": windows[1].stride}
    if is_same:
        return x.value, {"padding": "SAME", **options}
    return add.stored(padded(add, x, pads, fill)), {"padding": "VALID", **options}


def images_like(x: Operand, channels: int, sizes: Sequence[int]) -> Operand:
    return Operand(x.value, (x.shape[0], channels, *sizes), CHANNELS_LAST)
