"""Turns a copy of a prepared model into the form that is exported: integers and fixed grids."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.nn import FakeQuantize, QuantizedLayer, Table
from torch_qdq.nn.layer import BIAS_CODES
from torch_qdq.ops.affine import dequantize_affine, quantize_affine
from torch_qdq.workflow.survey import modules_of, quantizers_of


class _StoredParameters:
    def simulated_parameters(self: Any) -> tuple[Tensor, Tensor | None]:
        # ONNX Runtime rounds the other operand of a float MatMul to 8 bits if it sees the weight
        # come from DequantizeLinear. Through float64 it is arithmetic, with the same bits.
        is_float_product = self.weight_codes.dim() == 2 and not _has_integer_kernel(self)
        weight = dequantize_affine(
            self.weight_codes,
            self.weight_scale,
            self.weight_zero_point,
            dtype=torch.float64 if is_float_product else torch.float32,
            **self.weight_quantizer.grouping(self.weight_codes),
        ).float()
        if self.bias_codes is None:
            return weight, getattr(self, "bias", None)
        return weight, dequantize_affine(self.bias_codes, self.bias_scale, axis=0)


class _StoredEntries:
    def entries(self: Any) -> Tensor:
        return self.stored_entries


@torch.no_grad()
def freeze(model: nn.Module, weight_dtype: torch.dtype) -> None:
    """Layers with no range stay as they are, and raise if they are called."""
    for layer in modules_of(model, QuantizedLayer).values():
        if (
            layer.weight_quantizer is not None
            and layer.weight_quantizer.enabled
            and _is_ready(layer)
        ):
            _store(layer, _StoredParameters, **_integer_parameters(layer, weight_dtype))
        if layer.input_quantizer and layer.output_quantizer and not _has_integer_kernel(layer):
            layer.input_quantizer.register_forward_hook(_hide_origin)
        if weight_dtype == torch.uint8:
            for quantizer in filter(None, [layer.input_quantizer, layer.output_quantizer]):
                _make_unsigned(quantizer)
    for table in modules_of(model, Table).values():
        if _is_ready(table):
            _store(table, _StoredEntries, stored_entries=table.entries())
    for quantizer in modules_of(model, FakeQuantize).values():
        if not quantizer.per_call and quantizer.is_ready:
            scale, _ = quantizer.grid()
            quantizer.log_gain = None  # Before set_grid clears it, as the original shares it.
            quantizer.set_grid(scale, quantizer.zero_point)
            quantizer.zero_point = quantizer.zero_point.to(quantizer.code_dtype)


def _has_integer_kernel(layer: QuantizedLayer) -> bool:
    inputs, weights = layer.input_quantizer, layer.weight_quantizer
    if inputs is None or weights is None or inputs.per_call or weights.block_size is not None:
        return False
    if (inputs.round_mode, inputs.reciprocal) != ("HALF_TO_EVEN", False):
        return False
    return all(each.enabled and each.num_bits <= 8 for each in (inputs, weights))


def _make_unsigned(quantizer: FakeQuantize) -> None:
    """The same grid. ONNX Runtime's own conversion of int8 can leave a graph that it rejects."""
    if quantizer.code_dtype == torch.int8 and not quantizer.per_call:
        quantizer.quant_min += 128
        quantizer.quant_max += 128
        quantizer.zero_point += 128
        quantizer.symmetric = False


def _hide_origin(quantizer: nn.Module, args: Any, output: Tensor) -> Tensor:
    """ONNX Runtime quantizes a layer's float parameters if it lies directly between two grids."""
    return output.maximum(torch.tensor(-torch.inf))


def _is_ready(layer: nn.Module) -> bool:
    return all(each.is_ready for each in quantizers_of(layer).values())


def _store(module: nn.Module, mixin: type, **buffers: Tensor | None) -> None:
    module.__class__ = type(type(module).__name__, (mixin, type(module)), {})
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)


def _integer_parameters(layer: QuantizedLayer, dtype: torch.dtype) -> dict[str, Tensor | None]:
    weight, bias, quantizer = layer.weight, getattr(layer, "bias", None), layer.weight_quantizer
    assert quantizer is not None
    grid, bias_scale = layer.parameter_grids(weight, bias)
    codes, scale = quantizer.quantize(weight, grid), grid[0]
    offset = 128 if codes.dtype == torch.int8 and dtype == torch.uint8 else 0
    codes = (codes.int() + offset).to(dtype if offset else codes.dtype)
    bias_codes = None
    if bias is not None and bias_scale is not None:
        options: dict[str, Any] = {"axis": 0, "round_mode": quantizer.round_mode, **BIAS_CODES}
        bias_codes = quantize_affine(bias, bias_scale, dtype=torch.int32, **options)
    return {
        "weight_codes": codes,
        "weight_scale": scale,
        "weight_zero_point": torch.full_like(scale, offset, dtype=codes.dtype),
        "bias_codes": bias_codes,
        "bias_scale": bias_scale,
    }
