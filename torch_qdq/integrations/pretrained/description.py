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
from torch_qdq.readers.modules import WeightReader

METHOD = "torch_qdq"
VERSION = 2
# In the config of a model in memory, whose layers may still change. It stands for the folder's.
POINTER = {"quant_method": METHOD}

# What a group or a spec means where it leaves an option out. As part of the format, these stay
# as they are if the defaults of `prepare` change.
_SPEC_DEFAULTS = {"num_bits": None, "block_size": None, "format": None, "scale_rounding": "FLOOR"}
SPEC_DEFAULTS: dict[str, dict[str, Any]] = {
    "weights": _SPEC_DEFAULTS | {"per_channel": True, "symmetric": True},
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
    groups = collections.defaultdict(list)
    for name, layer in layers.items():
        groups[json.dumps(_without_defaults(layer.prepared_with))].append(_WRAPPERS.sub("", name))
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "target": next(iter(layers.values())).prepared_with.target_name,
        "all_weights": bool(model_tree.modules_of(model, WeightReader)),
        "groups": [
            json.loads(options) | {"layers": names.abbreviated(members)}
            for options, members in groups.items()
        ],
        "tensors": len(quantizer_keys(model)),
    }


def quantizer_keys(model: nn.Module) -> set[str]:
    """Those of its state dict. A quantizer that has several names counts under the first."""
    return {
        _WRAPPERS.sub("", key)
        for name, quantizer in model.named_modules()
        if isinstance(quantizer, Quantizer | Refinement)
        for members in (quantizer.named_parameters, quantizer.named_buffers)
        for key, _ in members(name, remove_duplicate=False)
    }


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
        if vars(layer).get("prepared_quantizers") != _quantizer_options(layer):
            return (
                f"a quantizer of {name!r} was placed, changed or switched off by hand; use the "
                "overrides of prepare, or store it with torch.save"
            )
    if len({layer.prepared_with.target_name for layer in layers.values()}) > 1:
        return "its parts have different targets; store it with torch.save"
    return None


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
