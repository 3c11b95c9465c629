"""Writes static activations, in the forms that ONNX Runtime turns into integer kernels.

An op that computes stands between DequantizeLinear and QuantizeLinear, as the runtime expects. One
that only moves or clamps values is written on the codes themselves.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from onnxscript import ir

from torch_qdq.export.onnx.builder import Builder, beside_image, constant_of, only_reader, rank_of
from torch_qdq.export.onnx.placeholders import Lookup
from torch_qdq.integer.arithmetic import CPUS, arithmetic_on
from torch_qdq.integer.chains import Link
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.lookup import rows_of

# Quantizing before these gives the same codes as after them, and takes no more work.
_COMMUTING = {
    "DepthToSpace",
    "Flatten",
    "Identity",
    "MaxPool",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_SELECTIONS = {"Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin", "Slice", "Split"}
_MOVES = _COMMUTING | _SELECTIONS | {"Expand", "Tile"}
_SIDES_OF_CLAMPS = {"Clip": (0, 1), "Max": (0,), "Min": (1,)}


def is_move(node: Any) -> bool:
    if node.op_type == "Resize":
        return node.attributes.get_string("mode") in (None, "nearest")
    return node.op_type in _MOVES


@dataclass(frozen=True)
class Codes:
    value: ir.Value
    grid: Grid


class Activations:
    """Takes the nodes in order. `codes` has those behind each float that lies on a grid."""

    def __init__(self, builder: Builder) -> None:
        self.codes: dict[Any, Codes] = {}
        self._add = builder

    def quantize(self, placeholder: Any, grid: Grid) -> None:
        codes = Codes(self._quantized(placeholder.inputs[0], grid), grid)
        self._replace(placeholder.outputs[0], codes)

    def carry(self, node: Any) -> None:
        """Rewrites a node whose first input has codes, if the runtime then stays in integers."""
        codes, add = self.codes[node.inputs[0]], self._add
        if node.op_type == "Shape":
            node.replace_input_with(0, codes.value)
        elif node.op_type == "ReduceMean":
            self._mean(node, codes)
        elif node.op_type == "Sub" and node.inputs[1] in self.codes:
            negated = self.dequantized(self._negated(self.codes[node.inputs[1]]))
            add.replace(node.outputs[0], add.op("Add", node.inputs[0], negated))
        elif node.op_type == "Relu":
            self._replace(
                node.outputs[0], replace(codes, value=self._clamped(codes, [0, torch.inf]))
            )
        elif (inputs := self._inputs_as_codes(node, codes)) is not None:
            moved = add.ops(node.op_type, inputs, node.attributes, len(node.outputs))
            for old, new in zip(node.outputs, moved, strict=True):
                self._replace(old, replace(codes, value=new))

    def dequantized(self, codes: Codes) -> ir.Value:
        return self._add.op("DequantizeLinear", codes.value, *parameters_of(codes.grid))

    def _replace(self, old: ir.Value, codes: Codes) -> None:
        new = self.dequantized(codes)
        self._add.replace(old, new)
        self.codes[new] = codes

    def _inputs_as_codes(self, node: Any, codes: Codes) -> list[Any] | None:
        others = list(node.inputs[1:])
        if node.op_type == "Concat":
            parts = [self.codes.get(each) for each in node.inputs]
            is_tied = all(each is not None and each.grid == codes.grid for each in parts)
            return [each.value for each in parts if each] if is_tied else None
        if node.op_type == "Pad":
            pads, fill, *axes = [*others, None][: max(len(others), 2)]
            is_zero = fill is None or constant_of(fill) == 0
            return [codes.value, pads, parameters_of(codes.grid)[1], *axes] if is_zero else None
        if node.op_type == "MaxPool" and any(each.uses() for each in node.outputs[1:]):
            return None
        return [codes.value, *others] if is_move(node) else None

    def _quantized(self, value: Any, grid: Grid) -> ir.Value:
        add, node, known = self._add, value.producer(), self.codes.get(value)
        if known is not None and known.grid == grid:
            return known.value
        if (constant := constant_of(value)) is not None:
            return add.stored(f"{value.name}_codes", grid.codes_of(constant))
        if isinstance(lookup := add.item_of(value), Lookup):
            return self._looked_up(node.inputs[0], lookup, grid)
        # As early as it can be, which is right after the op whose kernel is to take it in.
        if node is not None and only_reader(value) is not None:
            if (limits := _limits_of(node)) is not None:
                return self._clamped(Codes(self._quantized(node.inputs[0], grid), grid), limits)
            if node.op_type in _COMMUTING and len(node.outputs) == 1:
                inputs = self._quantized(node.inputs[0], grid), *node.inputs[1:]
                return add.ops(node.op_type, inputs, node.attributes)[0]
        return self._rounded(value, grid)

    def _rounded(self, value: ir.Value, grid: Grid) -> ir.Value:
        return self._narrowed(self._add.op("QuantizeLinear", value, *parameters_of(grid)), grid)

    def _narrowed(self, codes: ir.Value, grid: Grid) -> ir.Value:
        limits = torch.tensor([grid.lowest, grid.highest], dtype=grid.dtype)
        return codes if grid.fills_its_dtype else self._add.op("Clip", codes, *limits)

    def _clamped(self, codes: Codes, limits: list[float]) -> ir.Value:
        bounds = codes.grid.codes_of(torch.tensor(limits, dtype=torch.float32))
        if bounds.tolist() == [codes.grid.lowest, codes.grid.highest]:
            return codes.value
        return self._add.op("Clip", codes.value, *bounds)

    def _looked_up(self, input: ir.Value, lookup: Lookup, grid: Grid) -> ir.Value:
        add, codes = self._add, self._quantized(input, lookup.input)
        if lookup.links:
            return self._narrowed(self._chained(codes, lookup.links, input), grid)
        entries = lookup.entries.clamp(grid.lowest, grid.highest)
        if lookup.factors is not None:
            entries, starts = rows_of(entries, lookup.factors)
            indices = add.cast(add.cast(codes, torch.uint8), torch.int32)
            return add.op("Gather", entries, add.op("Add", indices, starts))
        # The runtime convolves with the channels last. These cancel the transposes that it adds.
        rank, is_image = rank_of(input), _comes_of_convolution(codes)
        codes = add.op("Transpose", codes, perm=[0, *range(2, rank), 1]) if is_image else codes
        # Gather copies element by element, and takes 7 times as long.
        indices = add.cast(add.op("Reshape", codes, [-1]), torch.int32)
        found = add.op("GatherElements", entries, indices)
        found = add.op("Reshape", found, add.op("Shape", codes), allowzero=1)
        order = [0, rank - 1, *range(1, rank - 1)]
        return add.op("Transpose", found, perm=order) if is_image else found

    def _chained(self, first: ir.Value, links: list[Link], like: ir.Value) -> ir.Value:
        add, codes = self._add, first
        for link in links:
            every = link.input.every_code()
            is_alone = link.constant is not None and link.constant.dim() == 0
            results = (link.run(arithmetic_on(cpu, "onnxruntime"), every, every) for cpu in CPUS)
            if is_alone and all(map(every.equal, results)):
                continue  # The same codes, which the next link reads on another grid.
            operands = [Codes(codes, link.input)]
            if link.other is not None:
                other = first
                if link.constant is not None:
                    other = add.stored("constant", beside_image(link.constant, like))
                operands.append(Codes(other, link.other))
            result = add.op(link.op.title(), *map(self.dequantized, operands))
            codes = self._rounded(result, link.output)
        return codes

    def _negated(self, codes: Codes) -> Codes:
        """The runtime has no integer subtraction, but flipping each bit mirrors a grid."""
        every = torch.iinfo(codes.grid.dtype)
        grid = replace(codes.grid, zero_point=every.min + every.max - codes.grid.zero_point)
        return Codes(self._add.op("BitwiseNot", codes.value), grid)

    def _mean(self, node: Any, codes: Codes) -> None:
        """As GlobalAveragePool, since ReduceMean has no integer kernel."""
        add, rank = self._add, rank_of(node.inputs[0])
        given = constant_of(node.inputs[1]) if node.inputs[1:] else torch.arange(rank)
        if given is None or not given.numel() or not rank:
            return
        axes = sorted((given.flatten() % rank).tolist())
        kept = [axis for axis in range(rank) if axis not in axes]
        keeps = node.attributes.get_int("keepdims", 1)
        if kept == [0, 1]:
            mean = add.op("GlobalAveragePool", node.inputs[0])
            mean = mean if keeps else add.op("Squeeze", mean, axes)
        else:
            rows = add.op("Transpose", codes.value, perm=kept + axes)
            sizes = add.op("Shape", rows, end=len(kept))
            rows = add.op("Unsqueeze", add.op("Flatten", rows, axis=len(kept)), [0])
            mean = add.op("GlobalAveragePool", self.dequantized(replace(codes, value=rows)))
            mean = add.op("Reshape", mean, sizes, allowzero=1)
            mean = add.op("Unsqueeze", mean, axes) if keeps else mean
        add.replace(node.outputs[0], mean)


def parameters_of(grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    scale = torch.tensor(grid.scale, dtype=torch.float32)
    return scale, torch.tensor(grid.zero_point, dtype=grid.dtype)


def _limits_of(node: Any) -> list[float] | None:
    """Those of a clamp to fixed numbers."""
    if node.op_type == "Relu":
        return [0, torch.inf]
    sides = _SIDES_OF_CLAMPS.get(node.op_type)
    if sides is None or len(node.inputs) > 1 + len(sides):
        return None
    limits = [-torch.inf, torch.inf]
    for side, given in zip(sides, node.inputs[1:], strict=False):
        if (constant := constant_of(given)) is not None and constant.dim() == 0:
            limits[side] = float(constant)
        elif given is not None:
            return None
    return limits


def _comes_of_convolution(codes: Any) -> bool:
    node = codes.producer()
    while node is not None and node.op_type in ("Clip", "QuantizeLinear"):
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Conv"
