"""A layer with quantizers on its input, weight, bias and output."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import is_call_watched, is_traced, may_record_tangents
from torch_qdq.nn.bias import BIAS_CODES, bias_scale_of, least_weight_scale
from torch_qdq.nn.fake_quantize import FakeQuantize, Grid
from torch_qdq.nn.layer_types import LayerType, layer_type_of
from torch_qdq.nn.parameters_node import quantize_parameters
from torch_qdq.nn.plain_export import refuse_plain_onnx_export
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.nn.transposed import TransposedWeightQuantizer
from torch_qdq.ops.affine import fake_quantize_affine, quantize_affine


class QuantizedLayer(nn.Module):
    """`prepare` gives a layer a subclass of this and of its own class, so it keeps all it had.

    `weight` and `bias` stay the float parameters. Each quantizer may be None.
    """

    float_class: type[nn.Module]
    layer_type: LayerType
    input_name: str
    weight: Tensor
    input_quantizer: FakeQuantize | None
    weight_quantizer: FakeQuantize | None
    output_quantizer: FakeQuantize | None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not args and self.input_name not in kwargs:
            raise TypeError(f"{type(self).__name__} needs its argument {self.input_name!r}")
        input, args = (args[0], args[1:]) if args else (kwargs.pop(self.input_name), ())
        inputs, outputs = self.input_quantizer, self.output_quantizer
        if inputs is not None:
            input = inputs(input)
        output = self.layer_type.compute(self, input, *self.simulated_parameters(), *args, **kwargs)
        return output if outputs is None else outputs(output)

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, on their grids."""
        weight, bias, quantizer = self.weight, getattr(self, "bias", None), self.weight_quantizer
        if quantizer is None or not quantizer.enabled:
            return weight, bias
        refuse_plain_onnx_export()
        # A hook on the quantizer is shown the grid, which the fused kernel finds only as it runs.
        if _can_be_bypassed(quantizer):
            input_scale = self._input_scale(bias)
            if input_scale is not None and _fit_one_node(weight, bias, quantizer):
                return quantize_parameters(weight, bias, input_scale, quantizer)
            least_scale = self._least_scale(weight, bias, input_scale)
            weight, scale, _ = quantizer.fitted(weight, least_scale)
            bias_scale = bias_scale_of(bias, scale, input_scale)
        else:
            grid, bias_scale = self.parameter_grids(weight, bias)
            weight = quantizer(weight, grid)
        if bias is not None and bias_scale is not None:
            options = {"axis": 0, "round_mode": quantizer.round_mode, **BIAS_CODES}
            bias = fake_quantize_affine(bias, bias_scale, **options)
        return weight, bias

    @torch.no_grad()
    def integer_parameters(self) -> tuple[QuantizedTensor | None, QuantizedTensor | None]:
        """The codes and grids behind `simulated_parameters`. None for one that stays in float."""
        weight, bias, quantizer = self.weight, getattr(self, "bias", None), self.weight_quantizer
        if quantizer is None or not quantizer.enabled:
            return None, None
        (scale, zero_point), bias_scale = self.parameter_grids(weight, bias)
        codes = quantizer.quantize(weight, (scale, zero_point))
        integer_weight = QuantizedTensor(
            codes,
            scale,
            (torch.zeros_like(scale) if zero_point is None else zero_point).to(codes.dtype),
            groups=quantizer.groups,
            **quantizer.grouping(weight),
        )
        if bias is None or bias_scale is None:
            return integer_weight, None
        codes = quantize_affine(
            bias, bias_scale, dtype=torch.int32, axis=0, round_mode=quantizer.round_mode
        )
        return integer_weight, QuantizedTensor(codes, bias_scale, torch.zeros_like(codes), axis=0)

    def parameter_grids(self, weight: Tensor, bias: Tensor | None) -> tuple[Grid, Tensor | None]:
        """The weight's grid, and the bias's scale unless it has to stay in float."""
        assert self.weight_quantizer is not None
        scale, zero_point = self.weight_quantizer.grid(weight)
        input_scale = self._input_scale(bias)
        least_scale = self._least_scale(weight, bias, input_scale)
        if least_scale is not None:
            scale = torch.where(least_scale > scale, least_scale, scale)
        return (scale, zero_point), bias_scale_of(bias, scale.detach(), input_scale)

    def _input_scale(self, bias: Tensor | None) -> Tensor | None:
        """None if the bias stays in float."""
        weights, inputs = self.weight_quantizer, self.input_quantizer
        assert weights is not None
        is_static = inputs is not None and inputs.enabled and not inputs.per_call
        if bias is None or inputs is None or not is_static or weights.block_size is not None:
            return None
        return inputs.grid()[0].detach()

    def _least_scale(
        self, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None
    ) -> Tensor | None:
        """The least scales of the weight with which the bias fits int32."""
        weights = self.weight_quantizer
        if weights is None or bias is None or input_scale is None:
            return None
        least_scale = least_weight_scale(bias.detach(), input_scale)
        # Biases share a scale if the weight has one, or in a grouped ConvTranspose of format 0.1.
        scales = 1 if weights.axis is None else weight.size(weights.axis) * weights.groups
        return least_scale.view(-1, scales).amax(0) if scales < bias.size(0) else least_scale

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self.float_class,), self.__getstate__()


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


def quantized_class(float_class: type) -> type[QuantizedLayer]:
    return _class_for(float_class, layer_type_of(float_class))


@functools.cache
def _class_for(float_class: Any, layer_type: LayerType) -> type[QuantizedLayer]:
    _, input_name, *_ = inspect.signature(float_class.forward).parameters
    members = {"float_class": float_class, "layer_type": layer_type, "input_name": input_name}
    return type(f"Quantized{float_class.__name__}", (QuantizedLayer, float_class), members)


def _new_layer(float_class: type) -> QuantizedLayer:
    return object.__new__(quantized_class(float_class))
