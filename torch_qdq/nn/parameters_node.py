"""Quantizes a layer's weight and bias in one autograd node.

On a small layer, two nodes and the calls around them cost more than the kernels do.
"""

from typing import Any

import torch
from torch import Tensor

from torch_qdq.nn.bias import BIAS_CODES, bias_scale_of, least_weight_scale
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.ops.affine.dynamic import call_dynamic
from torch_qdq.ops.affine.fake_quantize import call_affine, call_backward


class QuantizeParameters(torch.autograd.Function):
    """For a weight with a scale for each bias, and with no learned range."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, input_scale: Tensor, quantizer: FakeQuantize
    ) -> tuple[Tensor, Tensor]:
        # The ops' options, in the order of their schemas.
        codes, rounding = (quantizer.quant_min, quantizer.quant_max), quantizer.round_mode
        ctx.of_weight = *codes, quantizer.axis, None, rounding, quantizer.reciprocal
        ctx.of_bias = *BIAS_CODES.values(), 0, None, rounding, False

        least = least_weight_scale(bias, input_scale)
        new_weight, scale, zero_point = call_dynamic(
            weight, None, least, *ctx.of_weight, quantizer.symmetric
        )
        bias_scale = bias_scale_of(bias, scale, input_scale)
        new_bias = call_affine(bias, bias_scale, None, *ctx.of_bias)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, scale, zero_point, bias, bias_scale)
        return new_weight, new_bias

    @staticmethod
    def backward(ctx: Any, of_weight: Tensor | None, of_bias: Tensor | None) -> Any:
        weight, scale, zero_point, bias, bias_scale = ctx.saved_tensors
        if of_weight is not None:
            of_weight, _ = call_backward(
                of_weight, weight, scale, zero_point, *ctx.of_weight, False
            )
        if of_bias is not None:
            of_bias, _ = call_backward(of_bias, bias, bias_scale, None, *ctx.of_bias, False)
        return of_weight, of_bias, None, None


# Function.apply itself only adds steps for torch.func, under which this is not used.
quantize_parameters: Any = super(torch.autograd.Function, QuantizeParameters).apply
