"""Writes activations whose grids are found as the model runs, and those that suit no kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from onnxscript import ir

from torch_qdq._integration.onnx.values import Value
from torch_qdq.export.onnx.builder import Builder, rank_of
from torch_qdq.integer.grid import Grid
from torch_qdq.nn import FakeQuantize
from torch_qdq.ops.affine.dynamic import dynamic_in_onnx, grid_in_onnx
from torch_qdq.ops.affine.fake_quantize import fake_quantize_in_onnx
from torch_qdq.ops.onnx_options import onnx_without_nan

_ANY_TOKEN = 2**40  # A block that holds it.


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


@dataclass(frozen=True)
class BlockCodes:
    """What MatMulNBits would find by itself in `source`, with blocks of `size`."""

    source: ir.Value
    size: int


@onnx_without_nan()
def as_its_op(add: Builder, input: Any, quantizer: FakeQuantize) -> ir.Value:
    x = Value(add, input, torch.float32, (1,) * rank_of(input))  # A builder needs no sizes.
    names = "quant_min", "quant_max", "round_mode", "reciprocal", "axis"
    options = {name: getattr(quantizer, name) for name in names}
    options["block_size"] = _ANY_TOKEN if quantizer.per_token else quantizer.block_size
    if quantizer.per_call:
        gain = _gain_of(quantizer, x)
        return dynamic_in_onnx(x, gain, None, symmetric=quantizer.symmetric, **options)[0].handle
    grid = Grid.of(quantizer)
    scale, zero_point = x.constant(grid.scale, x.dtype), x.constant(grid.zero_point, grid.dtype)
    return fake_quantize_in_onnx(x, scale, zero_point, **options).handle


def _gain_of(quantizer: FakeQuantize, like: Value) -> Value | None:
    return None if quantizer.log_gain is None else like.like(quantizer._gain().item())


def block_codes(input: Any, quantizer: FakeQuantize) -> BlockCodes | None:
    """None unless it rounds as MatMulNBits does with `accuracy_level=4`."""
    grid = quantizer.quant_min, quantizer.quant_max, quantizer.symmetric, quantizer.round_mode
    if grid != (-127, 127, True, "HALF_TO_EVEN") or quantizer.log_gain is not None:
        return None
    size, is_last = quantizer.block_size, quantizer.axis in (-1, rank_of(input) - 1)
    return BlockCodes(input, size) if size is not None and is_last else None


def quantize(
    add: Builder, placeholder: Any, grid: FakeQuantize
) -> tuple[ir.Value, TensorCodes | RowCodes]:
    """Replaces the placeholder. Returns the new float value, and the codes behind it."""
    input = placeholder.inputs[0]
    codes: TensorCodes | RowCodes
    is_plain = not (grid.per_token or grid.symmetric) and grid.log_gain is None
    if is_plain and (grid.quant_min, grid.quant_max) == (0, 255):
        found = add.ops("DynamicQuantizeLinear", [input], {}, 3)
        values, codes = add.op("DequantizeLinear", *found), TensorCodes(*found)
    else:
        rows, codes = _quantize_rows(add, input, grid)
        values = add.op("Reshape", rows, add.op("Shape", input), allowzero=1)
    add.replace(placeholder.outputs[0], values)
    return values, codes


def _quantize_rows(add: Builder, input: ir.Value, grid: FakeQuantize) -> tuple[ir.Value, RowCodes]:
    rows = add.op("Flatten", input, axis=rank_of(input) - 1)

    def reach(side: str) -> Value:
        ends = add.op(side, add.op(f"Reduce{side}", rows, [1]), torch.tensor(0).float())
        if not grid.per_token:
            ends = add.op("Expand", add.op(f"Reduce{side}", ends), add.op("Shape", ends))
        return Value(add, ends, torch.float32, ())

    lo, hi = reach("Min"), reach("Max")
    gain, limits = _gain_of(grid, lo), (grid.quant_min, grid.quant_max)
    scale, zero_point = grid_in_onnx(lo, hi, gain, None, codes=limits, symmetric=grid.symmetric)
    offset = 128 if limits[0] < 0 else 0  # The kernels take unsigned activations.
    zero_point = zero_point + offset if offset else zero_point

    parameters = [each.reshape([-1]).handle for each in (scale, zero_point.cast(torch.uint8))]
    codes = add.op("QuantizeLinear", rows, *parameters, axis=0)
    if limits[1] - limits[0] < 255:
        codes = add.op("Clip", codes, *(torch.tensor(limits) + offset).to(torch.uint8))
    values = add.op("DequantizeLinear", codes, *parameters, axis=0)
    return values, RowCodes(
        input, codes, scale.handle, offset if grid.symmetric else zero_point.handle
    )
