"""Rewrites a file's graph into the forms of its ops that both LiteRT Micro and Vela take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.elementwise import broadcast
from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.export.litert.windows import Window
from torch_qdq.integer.micro.circuit import grid_of

_MOST_PARTS = 10  # Of a concatenation.
_MOST_STRIDE = 3
_ENDS = "QUANTIZE", "DEQUANTIZE", "RESHAPE"  # The ops that may have floats, at the file's ends.


def for_micro(graph: Graph) -> Graph:
    if empty := [name for name, value in graph.outputs.items() if 0 in value.shape]:
        raise ValueError(
            f"model has an empty output, {empty[0]!r}, which LiteRT Micro cannot allocate; "
            "leave it out"
        )
    add = Builder(is_delegated=False)
    add.graph = Graph(graph.inputs, graph.outputs)
    _as_codes_from_the_start(add, graph)
    for value in graph.values():
        value.is_int4 = False  # Vela takes only bytes, and compresses them itself.
        if value.dtype == torch.int64 and value.scales is None:
            value.dtype = torch.int32
            value.data = None if value.data is None else value.data.int()
    for operator in graph.operators:
        add.name = operator.output.name
        count = len(add.graph.operators)
        result = _REWRITES[operator.code](add, operator) if operator.code in _REWRITES else None
        if result is None:
            add.graph.operators.append(operator)
        elif _is_new(result, operator.output, add.graph.operators[count:]):
            add.graph.operators[-1].output = operator.output
        else:
            add.op("RESHAPE", [result, operator.output.shape], in_order(operator.output))
            add.graph.operators[-1].output = operator.output
    add.graph.remove_unused()
    _share_constants(add.graph)
    for operator in add.graph.operators:
        has_floats = any(
            each.dtype.is_floating_point for each in (*operator.inputs, operator.output)
        )
        if has_floats and operator.code not in _ENDS:
            raise NotImplementedError(
                f"model has an op that LiteRT Micro would run in float, at {operator.output.name!r}"
            )
    return add.graph


def _share_constants(graph: Graph) -> None:
    """Each tensor takes flash and RAM, and an unrolled cell has the same ones in every step."""
    firsts: dict[object, Value] = {}

    def shared(value: Value) -> Value:
        if value.data is None:
            return value
        contents = (
            each.numpy().tobytes() for each in (value.data, value.scales) if each is not None
        )
        key = value.shape, value.dtype, value.grid, value.scale_axis, *contents
        return firsts.setdefault(key, value)

    for operator in graph.operators:
        operator.inputs = [*map(shared, operator.inputs)]


def _is_new(result: Value, output: Value, added: list[Operator]) -> bool:
    """Whether nothing else knows it, so that `output` can take its place."""
    is_last = bool(added) and added[-1].output is result
    return is_last and result.shape == output.shape and added[-1].code != "RESHAPE"


def _as_codes_from_the_start(add: Builder, graph: Graph) -> None:
    """Bytes and samples are codes with a scale of 1. Micro moves no uint8, and Vela no floats."""
    codes = dict[Value, Value]()
    for value in graph.inputs.values():
        if value.dtype == torch.uint8:
            codes[value] = add.unary(
                "QUANTIZE", in_order(value), grid=grid_of(torch.int8, 1, -128)
            ).value
        elif value.dtype == torch.int16 and value.grid is None:
            codes[value], value.grid = value, grid_of(torch.int16, 1)
    for operator in graph.operators:
        is_reached = operator.inputs[0] in codes
        operator.inputs = [codes.get(each, each) for each in operator.inputs]
        if not is_reached or operator.code == "QUANTIZE":
            continue
        x = operator.inputs[0]
        if operator.code in ("DEQUANTIZE", "CAST"):
            codes[operator.output] = x
            continue
        if operator.code == "PADV2":  # For a max pool.
            lowest = torch.tensor(torch.iinfo(x.dtype).min, dtype=x.dtype)
            operator.inputs[2] = add.constant(lowest, x.grid).value
        codes[operator.output] = operator.output
        operator.output.dtype, operator.output.grid = x.dtype, x.grid


def _listed(constant: Value) -> Any:
    assert constant.data is not None
    return constant.data.tolist()


def _viewed(add: Builder, value: Value, shape: Sequence[int]) -> Operand:
    return in_order(add.stored(Operand(value, tuple(shape), tuple(range(len(shape))))))


def _as_row(add: Builder, value: Value, first: int, last: int | None = None) -> Operand:
    """As an image whose width has those axes, along which Vela can stride and reduce."""
    shape, end = value.shape, (first if last is None else last) + 1
    return _viewed(add, value, [1, *map(math.prod, (shape[:first], shape[first:end], shape[end:]))])


def _joined(add: Builder, parts: list[Value], axis: int) -> Value:
    while parts[1:]:
        batches = [parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS)]
        parts = []
        for each in batches:
            like = in_order(each[0]).resized(axis, sum(part.shape[axis] for part in each))
            parts.append(
                add.op("CONCATENATION", each, like, axis=axis).value if each[1:] else each[0]
            )
    return parts[0]


def _concatenation(add: Builder, operator: Operator) -> Value | None:
    is_long = len(operator.inputs) > _MOST_PARTS
    return _joined(add, operator.inputs, operator.options["axis"]) if is_long else None


def _gather(add: Builder, operator: Operator) -> Value | None:
    """With constant indices, as slices. Micro's GATHER has no int16, and an Ethos-U55 has none."""
    x, indices = operator.inputs
    if indices.data is None:
        return None
    row, runs = _as_row(add, x, operator.options["axis"]), list[range]()
    for index in indices.data.flatten().tolist():
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    slices = {run: add.take(row, 2, run).value for run in dict.fromkeys(runs)}
    return _joined(add, [slices[run] for run in runs], 2)


def _slice(add: Builder, operator: Operator) -> Value | None:
    x, *limits = operator.inputs
    (axis,) = (at for at, size in enumerate(x.shape) if size != operator.output.shape[at])
    start, end, step = (_listed(each)[axis] for each in limits)
    if step == 1 and len(x.shape) <= 4:
        return None
    return add.take(_as_row(add, x, axis), 2, range(start, end, step)).value


def _transpose(add: Builder, operator: Operator) -> Value | None:
    """Of more than four axes, as swaps of two neighbouring stretches of them."""
    x, wanted = operator.inputs[0], _listed(operator.inputs[1])
    if len(wanted) <= 4:
        return None
    sizes, wanted = x.shape, [axis for axis in wanted if x.shape[axis] != 1]
    order, done = sorted(wanted), 0
    while done < len(order):
        start = end = order.index(wanted[done])
        while end < len(order) and order[end] == wanted[done + end - start]:
            end += 1
        before, passed, moved, after = (
            order[:done],
            order[done:start],
            order[start:end],
            order[end:],
        )
        if passed:
            shape = [
                math.prod(sizes[axis] for axis in each) for each in (before, passed, moved, after)
            ]
            x = add.stored(_viewed(add, x, shape), [0, 2, 1, 3])
        order, done = before + moved + passed + after, done + len(moved)
    return x


def _padding(add: Builder, operator: Operator) -> Value | None:
    x, pads, *fill = operator.inputs
    if len(x.shape) <= 4:
        return None
    return _padded(add, x, _listed(pads), fill)


def _padded(add: Builder, x: Value, pairs: list[list[int]], fill: list[Value]) -> Value:
    """An axis at a time, as the channels of another shape."""
    shape = list(x.shape)
    for axis, pair in enumerate(pairs):
        if any(pair):
            inner = math.prod(shape[axis + 1 :])
            row = _viewed(add, x, [1, 1, math.prod(shape[:axis]), shape[axis] * inner])
            shape[axis] += sum(pair)
            inputs: Any = [row.value, [*[[0, 0]] * 3, [each * inner for each in pair]], *fill]
            x = add.op(
                "PADV2" if fill else "PAD", inputs, row.resized(3, shape[axis] * inner)
            ).value
    return _viewed(add, x, shape).value


def _convolution(add: Builder, operator: Operator) -> None:
    """With a stride over 3 Vela takes no padding, and crashes on a PAD that it could take in."""
    (x, weight, _), options = operator.inputs, operator.options
    strides, before = (options["strideH"], options["strideW"]), add.graph.operators[-1:]
    if max(strides) <= _MOST_STRIDE:
        return
    if options["padding"] == "SAME":
        dilations = options["dilationHFactor"], options["dilationWFactor"]
        sizes = (each.shape[1:3] for each in (x, operator.output, weight))
        windows = (Window(*each) for each in zip(*sizes, strides, dilations, strict=True))
        pairs = [[0, 0], *([*each.same_padding] for each in windows), [0, 0]]
        operator.inputs[0], options["padding"] = _padded(add, x, pairs, []), "VALID"
    elif before and before[0].code == "PAD" and before[0].output is x:
        operator.inputs[0] = _padded(add, before[0].inputs[0], _listed(before[0].inputs[1]), [])


def _extreme(add: Builder, operator: Operator) -> Value | None:
    """Micro has that of int8 alone."""
    (x, axes), code = operator.inputs, operator.code.removeprefix("REDUCE_") + "IMUM"
    if x.dtype == torch.int8:
        return None
    return _halved(add, code, in_order(x), _listed(axes))


def _halved(add: Builder, code: str, x: Operand, axes: list[int]) -> Value:
    for axis in axes:
        shape, row = x.resized(axis, 1).shape, _as_row(add, x.value, axis)
        while (size := row.shape[2]) > 1:
            halves = range(math.ceil(size / 2)), range(size // 2, size)
            row = broadcast(add, code, *(add.take(row, 2, each) for each in halves))
        x = _viewed(add, add.stored(row), shape)
    return x.value


def _mean(add: Builder, operator: Operator) -> Value | None:
    """Vela takes it over the height and the width of one image."""
    x, axes = operator.inputs[0], _listed(operator.inputs[1])
    is_image = len(x.shape) == 4 and x.shape[0] == 1 and set(axes) <= {1, 2}
    if is_image or axes != [*range(axes[0], axes[-1] + 1)]:
        return None
    row = _as_row(add, x, axes[0], axes[-1])
    grid = operator.output.grid
    return add.op("MEAN", [row.value, [2]], row.resized(2, 1), grid=grid, keepDims=True).value


def _position(add: Builder, operator: Operator) -> Value:
    """Micro has that of int8 alone. The distances from the maximum keep it in that type."""
    x, axes = in_order(operator.inputs[0]), operator.inputs[1]
    if (grid := x.value.grid) is not None and grid.dtype == torch.int16:
        peaks = in_order(_halved(add, "MAXIMUM", x, _listed(axes)))
        x = broadcast(add, "SUB", x, peaks, grid=grid.whole)
        x = add.unary("QUANTIZE", x, grid=grid_of(torch.int8, grid.scale))
    like = in_order(operator.output)
    return add.op("ARG_MAX", [x.value, axes], like, dtype=torch.int32, outputType="INT32").value


_REWRITES: dict[str, Callable[[Builder, Operator], Value | None]] = {
    "CONCATENATION": _concatenation,
    "CONV_2D": _convolution,
    "GATHER": _gather,
    "STRIDED_SLICE": _slice,
    "TRANSPOSE": _transpose,
    "MEAN": _mean,
    "ARG_MAX": _position,
    **dict.fromkeys(["PAD", "PADV2"], _padding),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN"], _extreme),
}
