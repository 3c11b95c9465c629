"""Describes how a model is quantized, as the `quantization_config` of its config.json."""

import collections
import json
import re
from dataclasses import asdict
from typing import Any

from torch import nn

from torch_qdq.graph import QuantizedGraph
from torch_qdq.integrations import adapters
from torch_qdq.integrations.pretrained import names
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.place import Place
from torch_qdq.nn.refinement import Refinement
from torch_qdq.nn.settings import Settings
from torch_qdq.packed.layers import FACTOR_BUFFERS, PackedPlace
from torch_qdq.packed.weight import TENSORS, PackedWeight
from torch_qdq.readers.modules import WeightReader

METHOD = "torch_qdq"
VERSION = 3
# In the config of a model in memory, whose layers may still change. It stands for the folder's.
POINTER = {"quant_method": METHOD}

# What a group or a spec means where it leaves an option out. As part of the format, these stay
# as they are if the defaults of `prepare` change.
_SPEC_DEFAULTS = {"num_bits": None, "block_size": None, "format": None, "scale_rounding": "FLOOR"}
SPEC_DEFAULTS: dict[str, dict[str, Any]] = {
    "weights": _SPEC_DEFAULTS | {"per_channel": True, "symmetric": True, "full_range": False},
    "activations": _SPEC_DEFAULTS | {"per_token": False, "symmetric": False, "dynamic": False},
}
GROUP_DEFAULTS = {"outputs": False, "tables": False, "learn_ranges": False}

_GRID_OPTIONS = (
    *("enabled", "quant_min", "quant_max", "symmetric", "format", "axis", "block_size"),
    *("per_call", "per_token", "round_mode", "reciprocal", "scale_rounding"),
)
# FSDP and activation checkpointing show in the modules' names, but not in a state dict's.
_WRAPPERS = re.compile(r"\._(fsdp|checkpoint)_wrapped_module\b")


def describe(model: nn.Module) -> dict[str, Any]:
    """For a model that has quantized layers and no `obstacle`."""
    layers: dict[str, Any] = model_tree.places_of(model)
    packed = {name: each for name, each in layers.items() if isinstance(each, PackedPlace)}
    groups = collections.defaultdict(list)
    for name, layer in layers.items():
        options = _without_defaults(layer.prepared_with)
        if name in packed and layer.alias:
            options["axes"] = layer.packed_weight.layout.axes
        groups[json.dumps(options)].append(_WRAPPERS.sub("", name))
    has_readers = any(each.has_reader for each in packed.values())
    simulated = [name for name, each in layers.items() if each.weight_quantizer is not None]
    of_packed = {"packed": True, "tied": _tied(packed)} | (
        {"simulated": simulated} if simulated else {}
    )
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "target": next(iter(layers.values())).prepared_with.target_name,
        "all_weights": has_readers or bool(model_tree.modules_of(model, WeightReader)),
        "groups": [
            json.loads(options) | {"layers": names.abbreviated(members)}
            for options, members in groups.items()
        ],
        "tensors": len(quantizer_keys(model)),
    } | (of_packed if packed else {})


def _tied(places: dict[str, PackedPlace]) -> dict[str, str]:
    """For each that shares its packed weight, the place under whose name that is stored."""
    firsts = {each.packed_weight: name for name, each in reversed(places.items())}
    found = {name: firsts[each.packed_weight] for name, each in places.items()}
    return {name: first for name, first in found.items() if first != name}


def quantizer_keys(model: nn.Module) -> set[str]:
    """Those of its state dict. A quantizer that has several names counts under the first."""
    return {
        _WRAPPERS.sub("", key)
        for name, module in model.named_modules()
        if isinstance(module, Quantizer | Refinement | PackedWeight | PackedPlace)
        for members in (module.named_parameters, module.named_buffers)
        for key, _ in members(name, remove_duplicate=False)
        if _is_stored_with(module, key.removeprefix(f"{name}."))
    }


def _is_stored_with(module: nn.Module, key: str) -> bool:
    if isinstance(module, PackedPlace):
        return key in FACTOR_BUFFERS
    return key in TENSORS or not isinstance(module, PackedWeight)


def record_quantizers(model: nn.Module) -> None:
    """Notes what `prepare` has made, because a description can bring back only that."""
    for layer in model_tree.places_of(model).values():
        if layer.prepared_with:
            vars(layer)["prepared_quantizers"] = _quantizer_options(layer)


def obstacle(model: nn.Module) -> str | None:
    """Why loading could not build this model again from a description."""
    if name := next(iter(adapters.adapters_of(model)), None):
        return f"it has an adapter on {name!r}; call merge_and_unload first"
    for name, module in model.named_modules():
        if isinstance(module, QuantizedGraph):
            return "it is from prepare_graph; store it with torch.save"
        if type(module) is nn.Identity and hasattr(module, "track_running_stats"):
            return f"its BatchNorm {name!r} is folded; store it with torch.save"
    layers: dict[str, Any] = model_tree.places_of(model)
    for name, layer in layers.items():
        if changed_by_hand(layer):
            return (
                f"a quantizer of {name!r} was placed, changed or switched off by hand; use the "
                "overrides of prepare, or store it with torch.save"
            )
    if len({layer.prepared_with.target_name for layer in layers.values()}) > 1:
        return "its parts have different targets; store it with torch.save"
    return None


def changed_by_hand(layer: Place) -> bool:
    return vars(layer).get("prepared_quantizers") != _quantizer_options(layer)


def _quantizer_options(layer: Place) -> dict[str, list[Any]]:
    return {
        tensor: [getattr(quantizer, option, None) for option in _GRID_OPTIONS]
        for tensor, quantizer in layer.quantizers().items()
    }


def _without_defaults(settings: Settings) -> dict[str, Any]:
    def differing(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if defaults.get(name, ...) != value}

    options = settings.options()
    specs = {
        name: options[name] and differing(asdict(options[name]), defaults)
        for name, defaults in SPEC_DEFAULTS.items()
    }
    return differing(options | specs, GROUP_DEFAULTS)
