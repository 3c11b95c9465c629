"""Writes activations whose grids are found as the model runs."""

from dataclasses import dataclass
from typing import Any

import torch
from onnxscript import ir

from torch_qdq._integration.onnx.values import Value
from torch_qdq.export.onnx.builder import Builder, rank_of
from torch_qdq.export.onnx.placeholders import Dynamic
from torch_qdq.ops.affine.dynamic import grid_in_onnx

_WHOLE_BYTE = Dynamic(per_token=False, symmetric=False, codes=(0, 255), gain=None)


@dataclass(frozen=True)
class TensorCodes:
    """What DynamicQuantizeLinear returns."""

    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value


@dataclass(frozen=True)
class RowCodes:
    """A uint8 matrix of tokens, with a column of scales and one of float zero points."""

    source: ir.Value  # The floats, in their own shape.
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value | int


def quantize(
    add: Builder, placeholder: Any, grid: Dynamic
) -> tuple[ir.Value, TensorCodes | RowCodes]:
    """Replaces the placeholder. Returns the new float value, and the codes behind it."""
    input = placeholder.inputs[0]
    codes: TensorCodes | RowCodes
    if grid == _WHOLE_BYTE:
        found = add.ops("DynamicQuantizeLinear", [input], {}, 3)
        values, codes = add.op("DequantizeLinear", *found), TensorCodes(*found)
    else:
        rows, codes = _quantize_rows(add, input, grid)
        values = add.op("Reshape", rows, add.op("Shape", input), allowzero=1)
    add.replace(placeholder.outputs[0], values)
    return values, codes


def _quantize_rows(add: Builder, input: ir.Value, grid: Dynamic) -> tuple[ir.Value, RowCodes]:
    rows = add.op("Flatten", input, axis=rank_of(input) - 1)

    def reach(side: str) -> Value:
        ends = add.op(side, add.op(f"Reduce{side}", rows, [1]), torch.tensor(0).float())
        if not grid.per_token:
            ends = add.op("Expand", add.op(f"Reduce{side}", ends), add.op("Shape", ends))
        return Value(add, ends, torch.float32, ())

    lo, hi = reach("Min"), reach("Max")
    gain = None if grid.gain is None else lo.like(grid.gain)
    scale, zero_point = grid_in_onnx(lo, hi, gain, None, codes=grid.codes, symmetric=grid.symmetric)
    offset = 128 if grid.codes[0] < 0 else 0  # The kernels take unsigned activations.
    zero_point = zero_point + offset if offset else zero_point

    parameters = [each.reshape([-1]).handle for each in (scale, zero_point.cast(torch.uint8))]
    codes = add.op("QuantizeLinear", rows, *parameters, axis=0)
    if grid.codes[1] - grid.codes[0] < 255:
        codes = add.op("Clip", codes, *(torch.tensor(grid.codes) + offset).to(torch.uint8))
    values = add.op("DequantizeLinear", codes, *parameters, axis=0)
    return values, RowCodes(
        input, codes, scale.handle, offset if grid.symmetric else zero_point.handle
    )
