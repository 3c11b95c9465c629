"""A weight and its bias on their grids, for layers and for the ops of a graph alike."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import is_call_watched, is_traced, may_record_tangents
from torch_qdq._groups import spread
from torch_qdq.nn.bias import BIAS_CODES, bias_scale_of, least_weight_scale
from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.nn.parameters_node import quantize_parameters
from torch_qdq.nn.plain_export import refuse_plain_onnx_export
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.nn.refinement import NEAREST, Rounding, has_values
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.nn.transposed import TransposedWeightQuantizer
from torch_qdq.ops.affine import dequantize_affine, fake_quantize_affine, quantize_affine
from torch_qdq.ops.affine.dynamic import KernelFactors

IntegerParameters = tuple[QuantizedTensor | None, QuantizedTensor | None]


def simulated(
    weight: Tensor,
    bias: Tensor | None,
    weights: AnyFakeQuantize | None,
    inputs: AnyFakeQuantize | None,
    rounding: Rounding,
) -> tuple[Tensor, Tensor | None]:
    """`weights` and `inputs` are the quantizers of the weight and of the layer's input."""
    if weights is None or not weights.enabled:
        return weight, bias
    refuse_plain_onnx_export()
    if rounding is NEAREST and isinstance(weights, NonUniformQuantizer):
        return weights(weight), bias
    if rounding is not NEAREST and fits_one_pass(weight, weights, rounding):
        # The result is laid out as the offsets are, here as in the steps below.
        weight = weight if rounding.offsets is None else weight.contiguous()
        if weight.is_contiguous():
            return in_one_pass(weight, bias, weights, inputs, rounding, (None, None))
    # A hook on the quantizer is shown the grid, which the fused kernel finds only as it runs.
    if rounding is NEAREST and isinstance(weights, FakeQuantize) and _can_be_bypassed(weights):
        input_scale = _input_scale(bias, weights, inputs)
        if input_scale is not None and _fit_one_node(weight, bias, weights):
            return quantize_parameters(weight, bias, input_scale, weights)
        weight, scale, _ = weights.fitted(weight, _least_scale(weight, bias, weights, input_scale))
        bias_scale = bias_scale_of(bias, scale, input_scale)
    else:
        grid, bias_scale = grids(weight, bias, weights, inputs, rounding.gains)
        weight = weights(shifted(weight, rounding.offsets, weights, grid), grid).to(weight.dtype)
    return weight, _simulated_bias(bias, bias_scale, weights)


def fits_one_pass(weight: Tensor, weights: AnyFakeQuantize | None, rounding: Rounding) -> bool:
    """Whether `in_one_pass` may stand in for `simulated`: it records nothing, and calls no hook."""
    if is_traced() or may_record_tangents() or not isinstance(weights, FakeQuantize):
        return False
    learned = (each for each in (weight, weights.log_gain) if each is not None)
    return (
        not (torch.is_grad_enabled() and any(each.requires_grad for each in learned))
        and has_values(weight)
        and weights.enabled
        and weights.groups == 1
        and (rounding.gains is None or weights.log_gain is None)  # The kernel takes one gain.
        and _can_be_bypassed(weights)
    )


def in_one_pass(
    weight: Tensor,
    bias: Tensor | None,
    weights: Any,
    inputs: AnyFakeQuantize | None,
    rounding: Rounding,
    factors: KernelFactors,
) -> tuple[Tensor, Tensor | None]:
    """`simulated` for the weight times its factors, with no other tensor of its size."""
    input_scale = _input_scale(bias, weights, inputs)
    least_scale = _least_scale(weight, bias, weights, input_scale)
    weight, scale = weights._fit_refined(weight, *rounding, factors, least_scale)
    return weight, _simulated_bias(bias, bias_scale_of(bias, scale, input_scale), weights)


def integers(
    weight: Tensor,
    bias: Tensor | None,
    weights: AnyFakeQuantize | None,
    inputs: AnyFakeQuantize | None,
    rounding: Rounding,
) -> IntegerParameters:
    """The codes and grids behind `simulated`. None for a tensor that stays in float."""
    if weights is None or not weights.enabled:
        return None, None
    if rounding is NEAREST and isinstance(weights, NonUniformQuantizer):
        return weights.stored(weight), None
    grid, bias_scale = grids(weight, bias, weights, inputs, rounding.gains)
    moved = shifted(weight, rounding.offsets, weights, grid)
    if isinstance(weights, NonUniformQuantizer):
        return weights.stored(moved, grid, weights.tensor_scale(weight)), None
    (scale, zero_point), codes = grid, weights.quantize(moved, grid)
    integer_weight = QuantizedTensor(
        codes,
        scale,
        (torch.zeros_like(scale) if zero_point is None else zero_point).to(codes.dtype),
        groups=weights.groups,
        num_bits=weights.num_bits,
        symmetric=weights.symmetric,
        **weights.grouping(weight),
    )
    if bias is None or bias_scale is None:
        return integer_weight, None
    codes = quantize_affine(
        bias, bias_scale, dtype=torch.int32, axis=0, round_mode=weights.round_mode
    )
    zeros = torch.zeros_like(codes)
    return integer_weight, QuantizedTensor(codes, bias_scale, zeros, axis=0, symmetric=True)


def grids(
    weight: Tensor,
    bias: Tensor | None,
    weights: AnyFakeQuantize,
    inputs: AnyFakeQuantize | None,
    gains: Tensor | None,
) -> tuple[ScaleAndZero, Tensor | None]:
    """The weight's grid, and the bias's scale unless it has to stay in float."""
    scale, zero_point = weights.grid(weight)
    if gains is not None:
        scale = weights.storable(scale * gains, weights.tensor_scale(weight))
    if isinstance(weights, NonUniformQuantizer):
        return (scale, None), None
    input_scale = _input_scale(bias, weights, inputs)
    least_scale = _least_scale(weight, bias, weights, input_scale)
    if least_scale is not None:
        scale = torch.where(least_scale > scale, least_scale, scale)
    return (scale, zero_point), bias_scale_of(bias, scale.detach(), input_scale)


def shifted(
    weight: Tensor, offsets: Tensor | None, weights: AnyFakeQuantize, grid: ScaleAndZero
) -> Tensor:
    """So that the nearest codes are those that `refine` has chosen. A pruned weight stays 0."""
    if offsets is None:
        return weight
    dtype, grouping = torch.promote_types(weight.dtype, torch.float32), weights.grouping(weight)
    offsets = offsets * weight.detach().bool()
    if isinstance(weights, NonUniformQuantizer):  # Its scales may be negative.
        steps = spread(grid[0].detach() * weights.offset_step, weight, **grouping)
        return (offsets * steps.to(dtype)).add_(weight)
    return dequantize_affine(offsets, grid[0].detach(), dtype=dtype, **grouping).add_(weight)


def _simulated_bias(bias: Tensor | None, scale: Tensor | None, weights: Any) -> Tensor | None:
    if bias is None or scale is None:
        return bias
    return fake_quantize_affine(bias, scale, axis=0, round_mode=weights.round_mode, **BIAS_CODES)


def _input_scale(
    bias: Tensor | None, weights: FakeQuantize, inputs: AnyFakeQuantize | None
) -> Tensor | None:
    """None if the bias stays in float."""
    if bias is None or not isinstance(inputs, FakeQuantize) or weights.block_size is not None:
        return None
    if weights.follows_dtype:  # Such a runtime adds the bias in float.
        return None
    return inputs.grid()[0].detach() if inputs.enabled and not inputs.per_call else None


def _least_scale(
    weight: Tensor, bias: Tensor | None, weights: FakeQuantize, input_scale: Tensor | None
) -> Tensor | None:
    """The least scales of the weight with which the bias fits int32."""
    if bias is None or input_scale is None:
        return None
    least_scale = least_weight_scale(bias.detach(), input_scale)
    # Biases share a scale if the weight has one, or in a grouped ConvTranspose of format 0.1.
    scales = 1 if weights.axis is None else weight.size(weights.axis) * weights.groups
    return least_scale.view(-1, scales).amax(0) if scales < bias.size(0) else least_scale


def _can_be_bypassed(quantizer: FakeQuantize) -> bool:
    """Whether nobody could tell that its op was called and not the module."""
    is_ours = type(quantizer) in (FakeQuantize, TransposedWeightQuantizer)
    return is_ours and quantizer.is_fused and not is_call_watched(quantizer)


def _fit_one_node(weight: Tensor, bias: Any, quantizer: FakeQuantize) -> bool:
    return (
        not (is_traced() or may_record_tangents())
        and weight.requires_grad == bias.requires_grad
        and quantizer.log_gain is None
        and (quantizer.groups, quantizer.range_shape) == (1, bias.shape)
    )
