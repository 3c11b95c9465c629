"""Adapts a frozen model so that ONNX Runtime's default options keep its arithmetic."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.integer.freeze import FrozenLayer, mixed_in
from torch_qdq.nn import FakeQuantize, QuantizedLayer
from torch_qdq.workflow.model_tree import modules_of


class _WidenedWeight(FrozenLayer):
    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        # ONNX Runtime rounds the other operand of a float MatMul to 8 bits if it sees the weight
        # come from DequantizeLinear. Through float64 it is arithmetic, with the same bits.
        return super().dequantized_weight(torch.float64).to(dtype)


def adapt(frozen: nn.Module, weight_dtype: torch.dtype) -> None:
    for layer in modules_of(frozen, QuantizedLayer).values():
        if not _has_integer_kernel(layer):
            if isinstance(layer, FrozenLayer) and layer.weight_codes.dim() == 2:
                mixed_in(layer, _WidenedWeight)
            if layer.input_quantizer and layer.output_quantizer:
                layer.input_quantizer.register_forward_hook(_hide_origin)
        if weight_dtype == torch.uint8:
            _make_weight_unsigned(layer)
            for quantizer in filter(None, [layer.input_quantizer, layer.output_quantizer]):
                _make_unsigned(quantizer)


def _has_integer_kernel(layer: QuantizedLayer) -> bool:
    inputs, weights = layer.input_quantizer, layer.weight_quantizer
    if inputs is None or weights is None or inputs.per_call or weights.block_size is not None:
        return False
    if (inputs.round_mode, inputs.reciprocal) != ("HALF_TO_EVEN", False):
        return False
    if getattr(layer, "weight_groups", 1) > 1:  # It is rearranged after it is dequantized.
        return False
    return all(each.enabled and each.num_bits <= 8 for each in (inputs, weights))


def _make_weight_unsigned(layer: QuantizedLayer) -> None:
    """The same values. On x86 without VNNI, ONNX Runtime saturates uint8 times int8."""
    if isinstance(layer, FrozenLayer) and layer.weight_codes.dtype == torch.int8:
        layer.weight_codes, layer.weight_zero_point = (
            (each.int() + 128).to(torch.uint8)
            for each in (layer.weight_codes, layer.weight_zero_point)
        )


def _make_unsigned(quantizer: FakeQuantize) -> None:
    """The same grid. ONNX Runtime's own conversion of int8 can leave a graph that it rejects."""
    if quantizer.code_dtype == torch.int8 and not quantizer.per_call:
        quantizer.quant_min += 128
        quantizer.quant_max += 128
        quantizer.zero_point = (quantizer.zero_point.int() + 128).to(torch.uint8)
        quantizer.symmetric = False


def _hide_origin(quantizer: nn.Module, args: Any, output: Tensor) -> Tensor:
    """ONNX Runtime quantizes a layer's float parameters if it lies directly between two grids."""
    return output.maximum(torch.tensor(-torch.inf, dtype=output.dtype))
