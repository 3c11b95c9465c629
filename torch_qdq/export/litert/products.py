"""Writes convolutions and matrix products, on codes or on floats."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.graph import Unsupported, Value
from torch_qdq.export.litert.limits import check_sums
from torch_qdq.export.litert.moves import padded
from torch_qdq.export.litert.windows import (
    CHANNELS_LAST,
    Window,
    as_images,
    as_pair,
    images_like,
    placed,
    windows_of,
)
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.kernels import Linear
from torch_qdq.integer.micro.steps import PerChannel
from torch_qdq.targets import families
from torch_qdq.targets.families import aten

_TAP_WIDTH = 8


@dataclass(frozen=True, eq=False)
class Weights:
    """`data` has floats, or codes if there are `scales`. `output` is the grid of an integer op."""

    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    num_bits: int = 8
    output: Grid | None = None

    @staticmethod
    def of(add: Builder, call: OpToWrite) -> "Weights | None":
        """None if they depend on the model's inputs."""
        if isinstance(kernel := call.kernel, Linear):
            if kernel.inputs[0].dtype == torch.int8:
                check_sums(kernel.bound + int(kernel.bias.long().abs().max()))
            return Weights(kernel.weight, kernel.bias, kernel.scale, kernel.num_bits, kernel.output)
        weight, bias = call.options["weight"], call.options["bias"]
        if isinstance(weight, Operand) or isinstance(bias, Operand):
            return None
        return Weights.of_floats(add, weight, bias)

    @staticmethod
    def of_floats(add: Builder, weight: Tensor, bias: Tensor | None) -> "Weights":
        """As codes, if the floats have come of such."""
        source = add.dequantized.get(weight)
        if source is None or source.grouping["block_size"] is not None or source.num_bits > 8:
            return Weights(weight, bias)
        return Weights(source.weight, bias, source.scale, source.num_bits)

    def inputs(
        self, add: Builder, x: Operand, axis: int = 0, *, may_pack: bool = True
    ) -> tuple[Value, Value]:
        """The weight and the bias in the file. The output channels lie along `axis`."""
        weight, channels = add.constant(self.data).value, self.data.size(axis)
        bias = (
            torch.zeros(channels, dtype=torch.float32)
            if self.bias is None
            else self.bias.expand(channels)
        )
        if self.scales is None:
            return weight, add.constant(bias).value
        weight.scales, weight.scale_axis = self.scales.expand(channels), axis
        # A state dict may have brought wider codes.
        weight.is_int4 = may_pack and self.num_bits <= 4 and self.data.equal(self.data.clamp(-8, 7))
        if (grid := x.value.grid) is None:
            floats = add.unary("DEQUANTIZE", in_order(weight), dtype=torch.float32)
            return floats.value, add.constant(bias).value
        sums = add.constant(bias.long() if grid.dtype == torch.int16 else bias).value
        sums.scales = (weight.scales * grid.scale).clamp(min=torch.finfo(torch.float32).tiny)
        return weight, sums

    def options(self) -> dict[str, Any]:
        is_wide = self.output is not None and self.output.dtype == torch.int16
        return {"grid": self.output, **({"quantizedBiasType": "INT64"} if is_wide else {})}


def fully_connected(add: Builder, x: Operand, weights: Weights, axis: int = -1) -> Operand:
    like = replace(x.resized(axis, len(weights.data)), order=x.ending_in(axis))
    may_pack = not (add.is_delegated and x.shape[axis] % 2)  # It needs rows of whole bytes.
    if weights not in add.parameters:
        add.parameters[weights] = weights.inputs(add, x, may_pack=may_pack)
    inputs = add.stored(x, like.order), *add.parameters[weights]
    return add.op("FULLY_CONNECTED", inputs, like, keepNumDims=True, **weights.options())


def per_channel(add: Builder, x: Operand, step: PerChannel) -> Operand:
    x = Operand(add.stored(x, order := x.ending_in(step.axis)), x.shape, order)
    *outer, width, channels = 1, *x.stored_shape
    image = Operand(x.value, (1, channels, math.prod(outer), width), CHANNELS_LAST)
    weights = Weights(step.weight.view(-1, 1, 1, 1), step.bias, step.scale, 8, step.output)
    windows = [Window(size, size) for size in image.shape[2:]]
    return replace(x, value=_convolution_2d(add, image, weights, windows, channels).value)


def _linear(add: Builder, call: OpToWrite) -> Any:
    weights, x = Weights.of(add, call), add.operand(call.args[0])
    if weights is None or weights.data.dim() != 2:
        return NotImplemented
    rows = x if x.rank > 1 else add.reshape(x, (1, *x.shape))
    return add.reshape(fully_connected(add, rows, weights), call.shape)


def _matmul(add: Builder, call: OpToWrite) -> Operand:
    a, b = map(add.operand, call.args)
    a = a if a.rank > 1 else add.reshape(a, (1, *a.shape))
    b = b if b.rank > 1 else add.reshape(b, (*b.shape, 1))
    if call.kernel is not None and a.value.dtype == torch.int8:
        check_sums(a.shape[-1] * math.prod(each.most_steps for each in call.kernel.inputs))
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    inputs = [add.as_in_torch(each) for each in (a, b)]
    like = in_order(replace(a.value, shape=shape))
    return add.reshape(add.op("BATCH_MATMUL", inputs, like, grid=call.grid), call.shape)


def _convolution(add: Builder, call: OpToWrite) -> Operand:
    weights, x = Weights.of(add, call), add.operand(call.args[0])
    if weights is None:
        raise Unsupported("with a weight that depends on the input")
    is_transposed, kernel = "transpose" in call.op, weights.data.shape[2:]
    # A transposed convolution has its windows on the output.
    shapes = (call.shape, x.shape) if is_transposed else (x.shape, call.shape)
    windows, x = windows_of(call, *shapes, kernel), as_images(add, x, len(kernel))
    batch, data = x.shape[0], weights.data.unsqueeze(2) if len(kernel) == 1 else weights.data
    if len(kernel) == 3:
        x = _depth_in_channels(add, x, windows[0], is_transposed)
        data = data.transpose(1, 2).flatten(0, 1) if is_transposed else data.flatten(1, 2)
    write = _transposed_2d if is_transposed else _convolution_2d
    y = write(add, x, replace(weights, data=data), as_pair(windows), call.options["groups"])
    if len(kernel) == 3:
        y = add.reshape(y, (batch, call.shape[-3], *y.shape[1:])).permuted([0, 2, 1, 3, 4])
    return add.reshape(y, call.shape)


def _depth_in_channels(add: Builder, x: Operand, window: Window, is_transposed: bool) -> Operand:
    """LiteRT convolves codes in two dimensions. Each output depth becomes an image of its taps."""
    (batch, channels, depth, *image), taps = x.shape, range(window.kernel)
    if is_transposed:
        feeding = {(window.position(i, tap), tap): i for i in range(depth) for tap in taps}
        indices = [feeding.get((i, tap), depth) for i in range(window.size) for tap in taps]
    else:
        positions = (window.position(i, tap) for i in range(window.count) for tap in taps)
        indices = [each if 0 <= each < depth else depth for each in positions]
    x = padded(add, x, [(0, int(depth in indices)), (0, 0), (0, 0)])
    count = len(indices) // len(taps)
    x = add.reshape(add.take(x, 2, indices), (batch, channels, count, len(taps), *image))
    x = x.permuted([0, 2, 1, 3, 4, 5])
    x = Operand(add.stored(x, [0, 1, 4, 5, 2, 3]), x.shape, (0, 1, 4, 5, 2, 3))
    return add.reshape(x, (batch * count, channels * len(taps), *image))


def _convolution_2d(
    add: Builder, x: Operand, weights: Weights, windows: list[Window], groups: int
) -> Operand:
    if add.is_delegated and x.value.dtype == torch.int8 and groups == 1:
        x, weights, windows = _stride_in_channels(add, x, weights, windows)
    input, options = placed(add, x, windows)
    options |= {"dilationHFactor": windows[0].dilation, "dilationWFactor": windows[1].dilation}
    channels, code, axes = len(weights.data), "CONV_2D", CHANNELS_LAST
    options |= weights.options()
    if groups == x.shape[1] > 1:
        code, axes = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        options["depthMultiplier"] = channels // groups
        options.pop("quantizedBiasType", None)
    weights = replace(weights, data=weights.data.permute(axes))
    # The delegate takes no int4 here, and the kernels that then run round in another way.
    parameters = weights.inputs(add, x, axes.index(0), may_pack=not add.is_delegated)
    like = images_like(x, channels, [each.count for each in windows])
    return add.op(code, [input, *parameters], like, **options)


def _stride_in_channels(
    add: Builder, x: Operand, weights: Weights, windows: list[Window]
) -> tuple[Operand, Weights, list[Window]]:
    """The same sums from fewer taps. XNNPACK takes as long for a tap of 3 channels as for 8."""
    (batch, channels, height, width), (down, old) = x.shape, windows
    stride, lead = old.stride, -old.before % old.stride
    taps = math.ceil((lead + old.kernel) / stride)
    new = Window(width // stride, old.count, taps, before=math.ceil(old.before / stride))
    fits = width % stride == 0 and new.before + new.size + new.after == new.count - 1 + taps
    if not (fits and old.dilation == 1 and taps < old.kernel and channels * stride <= _TAP_WIDTH):
        return x, weights, windows
    data = torch.nn.functional.pad(weights.data, (lead, taps * stride - lead - old.kernel))
    data = data.unflatten(3, (taps, stride)).permute(0, 4, 1, 2, 3).flatten(1, 2)
    x = Operand(
        add.stored(x, CHANNELS_LAST), (batch, channels * stride, height, new.size), CHANNELS_LAST
    )
    return x, replace(weights, data=data), [down, new]


def _transposed_2d(
    add: Builder, x: Operand, weights: Weights, windows: list[Window], groups: int
) -> Operand:
    """LiteRT has no groups, dilation or output padding. Zeros in the weight stand for them."""
    down, across = windows
    # The delegate takes no kernel that is shorter than its stride.
    reach = [max(w.span, w.stride, w.size + w.before - (w.count - 1) * w.stride) for w in windows]
    inputs, outputs = len(weights.data) // groups, weights.data.size(1)
    data = weights.data.new_zeros(groups, outputs, *reach, groups, inputs)
    taps = data[:, :, : down.span : down.dilation, : across.span : across.dilation]
    blocks = weights.data.unflatten(0, (groups, inputs))
    taps.diagonal(dim1=0, dim2=4).copy_(blocks.permute(2, 3, 4, 1, 0))
    weights = replace(weights, data=data.flatten(0, 1).flatten(3))

    dense = [replace(w, kernel=size, dilation=1) for w, size in zip(windows, reach, strict=True)]
    is_same = all(each.is_same for each in dense)
    sizes = [each.size if is_same else (each.count - 1) * each.stride + each.span for each in dense]
    like = images_like(x, groups * outputs, sizes)
    weight, bias = weights.inputs(add, x, may_pack=False)
    y = add.op(
        "TRANSPOSE_CONV",
        [like.stored_shape, weight, add.stored(x, CHANNELS_LAST), bias],
        like,
        padding="SAME" if is_same else "VALID",
        strideH=down.stride,
        strideW=across.stride,
        **weights.options(),
    )
    for axis, window in enumerate([] if is_same else windows, 2):
        y = add.take(y, axis, range(window.before, window.before + window.size))
    return y


WRITERS = writers(
    {
        aten("linear"): _linear,
        families.MATMULS: _matmul,
        families.CONVOLUTIONS + families.TRANSPOSED_CONVOLUTIONS: _convolution,
    }
)
