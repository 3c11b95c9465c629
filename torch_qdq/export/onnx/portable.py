"""Writes plain QDQ: each op stands between DequantizeLinear and QuantizeLinear, in floats."""

from typing import Any

import torch
from onnxscript import ir

from torch_qdq.export.onnx import dynamic
from torch_qdq.export.onnx.activations import is_move, parameters_of
from torch_qdq.export.onnx.builder import Builder, constant_of
from torch_qdq.export.onnx.placeholders import suits_kernels
from torch_qdq.integer.grid import Grid
from torch_qdq.nn import FakeQuantize


def lower(model: ir.Model, add: Builder) -> None:
    grids: dict[Any, Grid] = {}

    def on_grid(value: Any, grid: Grid) -> ir.Value:
        if (constant := constant_of(value)) is not None:
            codes = add.stored(f"{value.name}_codes", grid.codes_of(constant))
        else:
            limits = grid.values_of(torch.tensor([grid.lowest, grid.highest], dtype=grid.dtype))
            value = value if grid.fills_its_dtype else add.op("Clip", value, *limits)
            codes = add.op("QuantizeLinear", value, *parameters_of(grid))
        grids[result := add.op("DequantizeLinear", codes, *parameters_of(grid))] = grid
        return result

    for node in list(model.graph.all_nodes()):
        add.place, item = node, add.item_of(node.outputs[0])
        first: Any = next(iter(node.inputs), None)
        if isinstance(item, FakeQuantize):
            if item.per_call or not suits_kernels(item):
                add.replace(node.outputs[0], dynamic.as_its_op(add, first, item))
            else:
                grid = Grid.of(item)
                add.replace(
                    node.outputs[0], first if grids.get(first) == grid else on_grid(first, grid)
                )
        elif first in grids and _keeps_the_grid(node):
            moved = add.ops(node.op_type, node.inputs, node.attributes, len(node.outputs))
            for old, new in zip(node.outputs, moved, strict=True):
                is_float = old is node.outputs[0] or node.op_type == "Split"
                new.type, new.shape = old.type, old.shape
                add.replace(old, on_grid(new, grids[first].whole) if is_float else new)


def _keeps_the_grid(node: Any) -> bool:
    if node.op_type == "Pad":
        return all(each is None or constant_of(each) == 0 for each in node.inputs[2:3])
    return node.op_type == "Relu" or is_move(node)
