"""A layer with quantizers on its input, weight, bias and output."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn.host import Host, PlacedWeight
from torch_qdq.nn.layer_types import LayerType, has_own_forward, layer_type_of
from torch_qdq.nn.parameters import IntegerParameters
from torch_qdq.nn.place import Parameters, Place
from torch_qdq.nn.substitution import call_with_weight

Merge = Callable[[Tensor, Tensor | None], Parameters]


class QuantizedLayer(Host, Place):
    """`prepare` gives a layer a subclass of this and of its own class, so it keeps all it had.

    `weight` and `bias` stay the float parameters. Each quantizer may be None.
    """

    name_prefix = "Quantized"
    is_whole_layer = True
    layer_type: LayerType
    input_name: str
    has_reader = False
    is_read_in_float = False  # Whether `calibrate` saw a use outside its own call.
    keeps_forward = False  # For an embedding that does more than look up, as Gemma's does.
    weight: Tensor

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        _, input_name, *_ = *inspect.signature(float_class.forward).parameters, ""
        kind = layer_type_of(float_class)
        facts = {"is_transposed": kind.channel_axis in (1, -1), "takes_factors": kind.is_plain}
        facts["keeps_forward"] = kind.is_embedding and has_own_forward(float_class)
        return {"layer_type": kind, "input_name": input_name, **facts}

    def forward(self, *args: Any, merge_adapters: Merge | None = None, **kwargs: Any) -> Tensor:
        if self.keeps_forward:
            weight, _ = self.simulated_parameters(merge_adapters)
            output = call_with_weight(self, weight, super(Place, self).forward, *args, **kwargs)
            return self.simulated_output(output)
        if not args and self.input_name not in kwargs:
            raise TypeError(f"{type(self).__name__} needs its argument {self.input_name!r}")
        input, args = (args[0], args[1:]) if args else (kwargs.pop(self.input_name), ())
        input = self.simulated_input(input)
        weight, bias = self.simulated_parameters(merge_adapters)
        if self.has_reader and weight is self.weight:
            # Or a `WeightReader` would take this product for its own.
            weight = weight.view_as(weight)
        output = self.layer_type.compute(self, input, weight, bias, *args, **kwargs)
        return self.simulated_output(output)

    def simulated_parameters(self, merge_adapters: Merge | None = None) -> Parameters:
        """The weight and the bias, on their grids. A function may first add adapters to them."""
        floats = self.weight, getattr(self, "bias", None)
        return self.simulated(*(floats if merge_adapters is None else merge_adapters(*floats)))

    def integer_parameters(self) -> IntegerParameters:
        """The codes and grids behind `simulated_parameters`. None for one that stays in float.

        They are for an input that `input_factors` have multiplied, and give an output that
        `output_factors` are yet to.
        """
        return self.integers(self.weight, getattr(self, "bias", None))

    def placed_weights(self) -> list[PlacedWeight]:
        # A parametrized or pruned weight has other names.
        sizes = {k: v.numel() for k, v in self.named_parameters() if "weight" in k and v.dim() > 0}
        names = [name for name in sizes if "_quantizer." not in name]
        sources = sorted(names, key=sizes.__getitem__)[-1:]
        kind, groups = self.layer_type, getattr(self, "groups", 1)
        has_product = not (kind.is_embedding or kind.is_transposed_convolution)

        def floats() -> Parameters:
            return weight_of(self), getattr(self, "bias", None)

        is_known = has_product and isinstance(groups, int) and kind.channel_axis in (0, 1, -1)
        return [PlacedWeight(self, self, sources, floats, groups if is_known else None)]


def weight_of(layer: Any) -> Any:
    """Computing a parametrized weight can change state, as spectral_norm does."""
    if nn.utils.parametrize.is_parametrized(layer, "weight"):
        return copy.deepcopy(layer.parametrizations.weight)()
    return getattr(layer, "weight", None)
