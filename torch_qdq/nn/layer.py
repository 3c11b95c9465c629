"""A layer with quantizers on its input, weight, bias and output."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import has_hooks
from torch_qdq.nn.fake_quantize import FakeQuantize, Grid
from torch_qdq.nn.layer_types import LayerType, layer_type_of
from torch_qdq.nn.plain_export import refuse_plain_onnx_export
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.ops.affine import fake_quantize_affine, quantize_affine

_BIAS_CODES: dict[str, Any] = {"quant_min": -(2**31), "quant_max": 2**31 - 1}
# A bias may take half of an int32 accumulator.
_BIAS_SHARE = 2.0**30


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
        if self.input_quantizer is not None:
            input = self.input_quantizer(input)
        output = self.layer_type.compute(self, input, *self.simulated_parameters(), *args, **kwargs)
        return output if self.output_quantizer is None else self.output_quantizer(output)

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, on their grids."""
        weight, bias, quantizer = self.weight, getattr(self, "bias", None), self.weight_quantizer
        if quantizer is None or not quantizer.enabled:
            return weight, bias
        refuse_plain_onnx_export()
        # A hook on the quantizer is shown the grid, which the fused kernel finds only as it runs.
        if quantizer.per_call and not has_hooks(quantizer, "forward", "forward_pre"):
            input_scale, least_scale = self._bias_limits(weight, bias)
            weight, scale, _ = quantizer.fitted(weight, least_scale)
            bias_scale = _bias_scale(bias, scale, input_scale)
        else:
            grid, bias_scale = self.parameter_grids(weight, bias)
            weight = quantizer(weight, grid)
        if bias is not None and bias_scale is not None:
            options = {"axis": 0, "round_mode": quantizer.round_mode, **_BIAS_CODES}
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
        input_scale, least_scale = self._bias_limits(weight, bias)
        if least_scale is not None:
            scale = torch.where(least_scale > scale, least_scale, scale)
        return (scale, zero_point), _bias_scale(bias, scale.detach(), input_scale)

    def _bias_limits(
        self, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The input's scale, and the least scales of the weight with which the bias fits int32."""
        weights, inputs = self.weight_quantizer, self.input_quantizer
        assert weights is not None
        is_static = inputs is not None and inputs.enabled and not inputs.per_call
        if bias is None or inputs is None or not is_static or weights.block_size is not None:
            return None, None
        input_scale = inputs.grid()[0].detach()
        # Tiny weights, as folding a BatchNorm can leave, would make the bias overflow.
        least_scale = bias.detach().float().abs() / (input_scale * _BIAS_SHARE)
        # Biases share a scale if the weight has one, or in a grouped ConvTranspose of format 0.1.
        scales = 1 if weights.axis is None else weight.size(weights.axis) * weights.groups
        if scales < bias.size(0):
            least_scale = least_scale.view(-1, scales).amax(0)
        return input_scale, least_scale

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self.float_class,), self.__getstate__()


def _bias_scale(bias: Tensor | None, scale: Tensor, input_scale: Tensor | None) -> Tensor | None:
    if bias is None or input_scale is None:
        return None
    product = scale * input_scale
    sharing = bias.size(0) // product.size(0)
    return product.repeat(sharing) if sharing > 1 else product


def quantized_class(float_class: type) -> type[QuantizedLayer]:
    return _class_for(float_class, layer_type_of(float_class))


@functools.cache
def _class_for(float_class: Any, layer_type: LayerType) -> type[QuantizedLayer]:
    _, input_name, *_ = inspect.signature(float_class.forward).parameters
    members = {"float_class": float_class, "layer_type": layer_type, "input_name": input_name}
    return type(f"Quantized{float_class.__name__}", (QuantizedLayer, float_class), members)


def _new_layer(float_class: type) -> QuantizedLayer:
    return object.__new__(quantized_class(float_class))
