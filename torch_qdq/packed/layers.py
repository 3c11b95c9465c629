"""Layers, and the places of modules' own weights, that compute with a `PackedWeight`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import break_graphs_at, buffers_of, outside_graphs
from torch_qdq.nn.layer import QuantizedLayer
from torch_qdq.nn.layer_types import LayerType
from torch_qdq.nn.mixins import Mixin
from torch_qdq.nn.place import Place
from torch_qdq.nn.quantizer import keeping_dtype
from torch_qdq.nn.refinement import times
from torch_qdq.packed.lazy import LazyWeight, lazy_weight
from torch_qdq.packed.matrix import FLOAT_INPUT, InputOptions, options_for
from torch_qdq.packed.outside_reads import refusal_of_read, weight_in_graph
from torch_qdq.packed.weight import PackedWeight

FACTOR_BUFFERS = "packed_input_factors", "packed_output_factors"


class PackedPlace(Place):
    """Keeps the quantizers of its input and its output, and the factors that `refine` gave them.

    Attributes:
        has_reader: Whether the simulation quantized products that other modules made with it.
        is_tied: Whether an earlier place has the same `packed_weight`.
    """

    packed_weight: PackedWeight
    packed_input_factors: Tensor | None
    packed_output_factors: Tensor | None
    has_reader = True
    is_tied = keeps_forward = False

    @property
    def input_factors(self) -> Tensor | None:
        return self.packed_input_factors

    @property
    def output_factors(self) -> Tensor | None:
        return self.packed_output_factors

    def scaled_input(self, input: Tensor) -> Tensor:
        factors = buffers_of(self)["packed_input_factors"]
        return input if factors is None else times(input, factors)

    def simulated_input(self, input: Tensor) -> Tensor:
        return super().simulated_input(self.scaled_input(input))

    def for_the_op(self, input: Tensor, *, is_split: bool = False) -> tuple[Tensor, InputOptions]:
        """The input, and the options that leave its quantizing to the op where that can do it."""
        options = options_for(self.input_quantizer)
        # A range for the whole tensor must see all of it.
        if options is None or (is_split and options.input_range == "per_tensor"):
            return self.simulated_input(input), FLOAT_INPUT
        return self.scaled_input(input), options

    def simulated_output(self, output: Tensor) -> Tensor:
        quantizer, factors = self.output_quantizer, buffers_of(self)["packed_output_factors"]
        output = output if quantizer is None else quantizer(output)
        return output if factors is None else times(output, factors)

    def readable_weight(self) -> Tensor:
        """For code that reads the weight and does not call the layer."""
        has_factors = self.input_factors is not None or self.output_factors is not None
        has_quantizers = self.input_quantizer is not None or self.output_quantizer is not None
        acts = has_factors or (self.has_reader and has_quantizers)
        weight, place = self.packed_weight, self if acts else None
        if not torch.compiler.is_compiling():
            return _lazy_weight_of(self, place)
        # Dequantizing every expert or entry on each step would cost more than a break in the graph.
        is_stack = self.alias is not None and len(weight.layout.shape) == 3
        is_cheap = torch.compiler.is_exporting() or not (is_stack or self.keeps_forward)
        if is_cheap and not acts:
            if self.has_reader:
                return weight.dequantize()
            if torch.compiler.is_dynamo_compiling():
                return weight_in_graph(weight.dequantize(), self)
        return _lazy_weight_after_break(self, place)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        factors = {name: getattr(self, name) for name in FACTOR_BUFFERS}
        super()._apply(fn, recurse)
        for name, each in factors.items():
            setattr(self, name, each if each is None else keeping_dtype(fn)(each))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A refined model has factors that another lacks, and may have come untied."""
        own = f"{prefix}packed_weight."
        stored = {k.removeprefix(own): v for k, v in state_dict.items() if k.startswith(own)}
        if stored and self.is_tied and not self.packed_weight.has_state(stored):
            self.packed_weight, self.is_tied = copy.deepcopy(self.packed_weight), False
        for name in FACTOR_BUFFERS:
            if (each := state_dict.get(prefix + name)) is not None:
                setattr(self, name, torch.empty_like(each, device=self.packed_weight.codes.device))
            elif stored:
                setattr(self, name, None)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _lazy_weight_of(owner: PackedPlace, place: PackedPlace | None) -> Tensor:
    weight, refusal = owner.packed_weight, None if owner.has_reader else refusal_of_read(owner)
    return lazy_weight(weight.matrix(), weight.layout, weight.anchor.dtype, place, refusal)


@outside_graphs
def _lazy_weight_after_break(*arguments: Any) -> Tensor:
    break_graphs_at(LazyWeight)
    return _lazy_weight_of(*arguments)


class PackedHolder(Mixin):
    """A module whose parameters of the names in `packed_places` are now packed."""

    packed_places: dict[str, PackedPlace]

    def __getattr__(self, name: str) -> Any:
        place = self.__dict__.get("packed_places", {}).get(name)
        return super().__getattr__(name) if place is None else place.readable_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("packed_places", {}):
            raise AttributeError(f"{name} is packed, and cannot be replaced")
        super().__setattr__(name, value)


class PackedLayer(Mixin, PackedPlace):
    """`convert` gives a layer a subclass of this and of its own class.

    `bias` is the one that the simulation computed with, and `weight` can only be read.
    """

    name_prefix = "Packed"
    is_whole_layer = True
    layer_type: LayerType
    input_name: str
    is_linear = is_lookup = False  # Whether the rows of its matrix are its outputs, or entries.

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        return QuantizedLayer.members_for(float_class)

    @property
    def weight(self) -> Tensor:
        return self.readable_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError("weight is packed, and cannot be replaced")
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.keeps_forward:  # It reads `weight`, which unpacks only the rows that are looked up.
            return self.simulated_output(super(Place, self).forward(*args, **kwargs))
        if not args and self.input_name not in kwargs:
            raise TypeError(f"{type(self).__name__} needs its argument {self.input_name!r}")
        input, args = (args[0], args[1:]) if args else (kwargs.pop(self.input_name), ())
        weight: PackedWeight = self.packed_weight
        if self.is_linear:
            output = self._linear(weight, input, *args, **kwargs)
        elif self.is_lookup:
            rows = weight.matrix().rows(input.flatten()).dequantize(weight.anchor.dtype)
            output = rows.view(*input.shape, weight.length)
        else:
            floats = self.simulated_input(input), weight.dequantize(), getattr(self, "bias", None)
            output = self.layer_type.compute(self, *floats, *args, **kwargs)
        return self.simulated_output(output)

    def _linear(self, weight: PackedWeight, input: Tensor) -> Tensor:
        input, options = self.for_the_op(input)
        device = "cpu" if input.is_meta else input.device.type
        if torch.is_autocast_enabled(device) and input.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype(device))
        return weight.matrix().linear(input, self.bias, options)  # type: ignore[arg-type]


def refuse_packed(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, PackedPlace):
            raise ValueError(
                f"model is converted already: {name or 'it'!r} has a packed weight. Pass the "
                "model that convert was given"
            )
