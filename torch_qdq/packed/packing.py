"""Puts packed weights in place of a prepared model's float ones."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.nn import QuantizedLayer, model_tree
from torch_qdq.nn.host import PlacedWeight, unfollow_ties
from torch_qdq.nn.mixins import mix_in, mix_out
from torch_qdq.nn.place import Place
from torch_qdq.nn.refinement import with_factors
from torch_qdq.packed.layers import (
    FACTOR_BUFFERS,
    PackedHolder,
    PackedLayer,
    PackedPlace,
)
from torch_qdq.packed.outside_reads import WAS_SIMULATED
from torch_qdq.packed.weight import PackedWeight, RowLayout, layout_of, pack
from torch_qdq.readers.modules import WeightReader

# For a weight, the axes that its products sum over if it is a module's own, and else None.
SummedAxes = dict[Place, tuple[int, ...] | None]
Source = Callable[[PlacedWeight, RowLayout], tuple[PackedWeight, Tensor | None]]


def _as_simulated(placed: PlacedWeight, layout: RowLayout) -> tuple[PackedWeight, Tensor | None]:
    """The weight, and the bias if the simulation changes it."""
    place, (weight, bias) = placed.place, placed.floats()
    simulated = None if bias is None else place.simulated(weight, bias)[1]
    return pack(place, layout, weight, bias), None if simulated is bias else simulated


@torch.inference_mode(False)
@torch.no_grad()
def pack_in_place(model: nn.Module, weights: SummedAxes, source: Source = _as_simulated) -> None:
    """Lets go of each float weight as soon as it is packed. No parameter is written to."""
    placed_weights = model_tree.placed_weights(model)
    by_parameter: dict[int, list[PackedWeight]] = {}
    # Taken now, as the address of a parameter that has been freed may be used again.
    origins = {place: id(each.tensors[0]) for place, each in placed_weights.items() if each.sources}
    for place, placed in placed_weights.items():
        if place in weights:
            layout = layout_of(place, placed.floats()[0], weights[place])
            weight, bias = source(placed, layout)
            earlier = by_parameter.setdefault(origins.get(place, id(place)), [])
            state = weight.state_dict()
            same = (each for each in earlier if each.layout == layout and each.has_state(state))
            if (first := next(same, None)) is None:
                earlier.append(weight)
            _replace(placed, first or weight, bias).is_tied = first is not None
        elif place.alias:  # It enters no product, and so the simulation leaves it in float.
            delattr(placed.host, next(k for k, v in placed.host.named_children() if v is place))
    for reader in model_tree.modules_of(model, WeightReader).values():
        mix_out(reader, WeightReader)
    for module in model.modules():
        vars(module)[WAS_SIMULATED] = True
    unfollow_ties(model)


def _replace(placed: PlacedWeight, weight: PackedWeight, bias: Tensor | None) -> PackedPlace:
    place: Any = placed.place
    parts = place.refined_parts()
    factors = {
        buffer: getattr(place, name) if name in parts else None
        for buffer, name in zip(FACTOR_BUFFERS, ("input_factors", "output_factors"), strict=True)
    }
    del place.weight_quantizer, place.refinement
    place.weight_quantizer = place.refinement = None
    if place.alias:
        path, _, name = place.alias.rpartition(".")
        holder: Any = operator.attrgetter(path)(placed.host) if path else placed.host
        remove_parameter(holder, name)
        if not isinstance(holder, PackedHolder):
            mix_in(holder, PackedHolder).packed_places = {}
        place.__class__ = PackedPlace
        holder.packed_places[name] = place
    else:
        has_reader, kind, layout = place.has_reader, place.layer_type, weight.layout
        remove_parameter(place, "weight")
        mix_in(mix_out(place, QuantizedLayer), PackedLayer).has_reader = has_reader
        has_rows = len(layout.shape) == 2 and layout.axes == (1 - kind.channel_axis,)
        place.is_linear = has_rows and kind.is_plain and layout.num_bits <= 8
        place.is_lookup = has_rows and kind.is_embedding
        if bias is not None:
            place.bias = nn.Parameter(bias, place.bias.requires_grad)
    place.packed_weight = weight.train(place.training)
    for name, each in factors.items():
        place.register_buffer(name, each)
    for quantizer in place.quantizers().values():
        quantizer.freeze()
    if recorded := vars(place).get("prepared_quantizers"):
        recorded.pop("weight", None)
    return place


@torch.no_grad()
def unpack_in_place(layer: Any) -> None:
    """Makes a packed layer a float one of its own class, with the factors in its weight."""
    weight, bias = layer.packed_weight.dequantize(), getattr(layer, "bias", None)
    columns, rows = (
        f if f is None else f.flatten() for f in (layer.input_factors, layer.output_factors)
    )
    weight = with_factors(weight, rows, columns, layer.is_transposed)
    if rows is not None and bias is not None:
        bias.mul_(rows)
    for name in ("packed_weight", "input_quantizer", "output_quantizer", *FACTOR_BUFFERS):
        delattr(layer, name)
    mix_out(layer, PackedLayer).weight = nn.Parameter(weight.contiguous(), requires_grad=False)


def remove_parameter(module: Any, name: str) -> None:
    if not nn.utils.parametrize.is_parametrized(module, name):
        setattr(module, name, None)  # A recurrent layer keeps a list of its own.
        delattr(module, name)
        return
    # torch's own function would write to the original, and to a class that copies share.
    cls, members = type(module), {k: v for k, v in vars(type(module)).items() if k != name}
    del module.parametrizations[name]
    if module.parametrizations:
        module.__class__ = type(cls.__name__, cls.__bases__, members)
    else:
        module.__class__ = cls.__base__
        del module.parametrizations
