"""A layer with quantizers on its input, weight, bias and output."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn.fake_quantize import FakeQuantize, Grid, load_refinements_anew
from torch_qdq.nn.layer_types import LayerType, layer_type_of
from torch_qdq.nn.parameters import IntegerParameters, grids, integers, simulated
from torch_qdq.nn.refinement import times
from torch_qdq.nn.small_floats import AnyFakeQuantize

Merge = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


class QuantizedLayer(nn.Module):
    """`prepare` gives a layer a subclass of this and of its own class, so it keeps all it had.

    `weight` and `bias` stay the float parameters. Each quantizer may be None.
    """

    float_class: type[nn.Module]
    layer_type: LayerType
    input_name: str
    has_reader = False
    weight: Tensor
    input_quantizer: AnyFakeQuantize | None
    weight_quantizer: AnyFakeQuantize | None
    output_quantizer: AnyFakeQuantize | None

    def forward(self, *args: Any, merge_adapters: Merge | None = None, **kwargs: Any) -> Tensor:
        if not args and self.input_name not in kwargs:
            raise TypeError(f"{type(self).__name__} needs its argument {self.input_name!r}")
        input, args = (args[0], args[1:]) if args else (kwargs.pop(self.input_name), ())
        input = self.simulated_input(input)
        weight, bias = self.merged_parameters(merge_adapters)
        if self.has_reader and weight is self.weight:
            # Or a `WeightReader` would take this product for its own.
            weight = weight.view_as(weight)
        output = self.layer_type.compute(self, input, weight, bias, *args, **kwargs)
        return output if self.output_quantizer is None else self.output_quantizer(output)

    def simulated_input(self, input: Tensor) -> Tensor:
        if self.input_quantizer is not None:
            return self.input_quantizer(input)
        refinement = None if self.weight_quantizer is None else self.weight_quantizer.refinement
        return input if refinement is None else times(input, refinement.float_input_factors)

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, on their grids."""
        bias = getattr(self, "bias", None)
        return simulated(self.weight, bias, self.weight_quantizer, self.input_quantizer)

    def merged_parameters(self, merge_adapters: Merge | None) -> tuple[Tensor, Tensor | None]:
        """The same, after a function has added adapters to the floats."""
        if merge_adapters is None:
            return self.simulated_parameters()
        merged = merge_adapters(self.weight, getattr(self, "bias", None))
        return simulated(*merged, self.weight_quantizer, self.input_quantizer)

    def integer_parameters(self) -> IntegerParameters:
        """The codes and grids behind `simulated_parameters`. None for one that stays in float."""
        bias = getattr(self, "bias", None)
        return integers(self.weight, bias, self.weight_quantizer, self.input_quantizer)

    def parameter_grids(self, weight: Tensor, bias: Tensor | None) -> tuple[Grid, Tensor | None]:
        """The weight's grid, and the bias's scale unless it has to stay in float."""
        if not isinstance(self.weight_quantizer, FakeQuantize):
            raise ValueError("parameter_grids needs a layer whose weight is quantized to integers")
        return grids(weight, bias, self.weight_quantizer, self.input_quantizer)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        load_refinements_anew(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self.float_class,), self.__getstate__()


def quantized_class(float_class: type) -> type[QuantizedLayer]:
    return _class_for(float_class, layer_type_of(float_class))


@functools.cache
def _class_for(float_class: Any, layer_type: LayerType) -> type[QuantizedLayer]:
    _, input_name, *_ = inspect.signature(float_class.forward).parameters
    members = {"float_class": float_class, "layer_type": layer_type, "input_name": input_name}
    return type(f"Quantized{float_class.__name__}", (QuantizedLayer, float_class), members)


def _new_layer(float_class: type) -> QuantizedLayer:
    return object.__new__(quantized_class(float_class))
