"""Quantizes a layer's input, weight and bias in one autograd node.

The kernels are those of the quantizers. On a small layer, three nodes and the calls around them
cost more than the kernels do.
"""

from typing import Any

import torch
from torch import Tensor

from torch_qdq.nn.bias import BIAS_CODES, least_weight_scale
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.ops.affine.dynamic import call_dynamic
from torch_qdq.ops.affine.fake_quantize import call_affine, call_backward


def _options(quantizer: FakeQuantize) -> tuple[Any, ...]:
    """In the order of the ops' schemas."""
    codes = quantizer.quant_min, quantizer.quant_max
    return *codes, quantizer.axis, None, quantizer.round_mode, quantizer.reciprocal


class QuantizeOperands(torch.autograd.Function):
    """For a static input and a weight with a scale for each bias, with no learned range."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: FakeQuantize,
        weights: FakeQuantize,
    ) -> tuple[Tensor | None, ...]:
        of_input, of_weight = _options(inputs), _options(weights)
        of_bias = *BIAS_CODES.values(), 0, None, weights.round_mode, False
        scale, zero_point = inputs.scale, None if inputs.symmetric else inputs.zero_point
        least = None if bias is None else least_weight_scale(bias, scale)

        new_input = call_affine(input, scale, zero_point, *of_input)
        new_weight, *weight_grid = call_dynamic(weight, None, least, *of_weight, weights.symmetric)
        new_bias = bias_scale = None
        if bias is not None:
            bias_scale = weight_grid[0] * scale
            new_bias = call_affine(bias, bias_scale, None, *of_bias)

        outputs = new_input, new_weight, new_bias
        saved = [input, scale, zero_point, weight, *weight_grid, bias, bias_scale, None]
        constants = []
        for index, output in enumerate(outputs):
            if output is not None and not ctx.needs_input_grad[index]:
                constants.append(output)
                saved[3 * index] = None
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.options = of_input, of_weight, of_bias
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, found = ctx.saved_tensors, []
        for index, grad in enumerate(grads):
            if grad is not None:
                operand, options = saved[3 * index : 3 * index + 3], ctx.options[index]
                grad, _ = call_backward(grad, *operand, *options, False)
            found.append(grad)
        return *found, None, None


# Function.apply itself only adds steps for torch.func, under which this is not used.
quantize_operands: Any = super(torch.autograd.Function, QuantizeOperands).apply
