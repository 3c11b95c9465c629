"""Quantizes a float model of transformers as a description says, and loads the quantizers."""

import glob
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from torch_qdq.integrations.pretrained import keys, names
from torch_qdq.integrations.pretrained.description import POINTER, quantizer_keys
from torch_qdq.integrations.pretrained.packed import WithheldWeights
from torch_qdq.integrations.pretrained.parsing import Description, parse
from torch_qdq.nn import model_tree
from torch_qdq.nn.layer_types import registered_base
from torch_qdq.nn.refinement import Refinement

_MOST_OF_ANOTHER_HEAD = 10_000  # Layers.


def description_beside(files: list[str]) -> Description | None:
    """For a model that is loaded with the config of a prepared one. None if the folder is float."""
    path = Path(files[0]).with_name("config.json") if files else None
    config = json.loads(path.read_bytes()) if path and path.is_file() else {}
    if (stored := config.get("quantization_config", POINTER)) != POINTER:
        return parse(stored)
    if _read_tensors(files):
        raise ValueError(
            "config is that of a quantized model, but the folder's config.json does not describe "
            "it. Load the folder without config, or delete config.quantization_config for floats"
        )
    return None


def with_tied_heads(model: Any, description: Description, files: Iterable[str]) -> Description:
    """A head that the folder lacks shares the codes of the embedding that it is tied to."""
    own_names = _OwnNames(model)
    layers = _layers_of(description, own_names)
    packed = layers.keys() - map(own_names.of, description.simulated)
    stored, groups, tied = _keys_in(files), [*description.groups], dict(description.tied)
    for keys_of_tie in getattr(model, "all_tied_weights_keys", {}).items():
        head, embedding = (each.removesuffix(".weight") for each in keys_of_tie)
        if embedding in packed and head not in layers and keys_of_tie[0] not in stored:
            groups.append(([head], layers[embedding][0] | {"activations": None}, None))
            tied[head] = embedding
    return replace(description, groups=groups, tied=tied)


def withhold_packed_weights(model: Any, description: Description) -> WithheldWeights:
    """Before transformers loads the model's other weights."""
    own_names = _OwnNames(model)
    layers = _layers_of(description, own_names)
    packed = layers.keys() - map(own_names.of, description.simulated)
    axes = {
        name: layers[name][1]
        for name in own_names.known
        if name in packed and layers[name][0]["weights"] and own_names.has_weight(name)
    }
    tied = {own_names.of(name): own_names.of(first) for name, first in description.tied.items()}
    kept = {name: first for name, first in tied.items() if name and first}
    if unknown := {*kept, *kept.values()} - axes.keys():
        raise ValueError(f"quantization_config is damaged: {min(unknown)!r} cannot be tied")
    return WithheldWeights(model, axes, kept)


def _layers_of(description: Description, own_names: "_OwnNames") -> dict[str, Any]:
    return {
        own: (options, axes)
        for abbreviations, options, axes in description.groups
        for abbreviation in abbreviations
        for name in names.expanded(abbreviation)
        if (own := own_names.of_layer(name)) is not None
    }


def quantize_as_described(
    model: Any,
    description: Description,
    files: Iterable[str],
    prepare: Callable[..., Any],
    withheld: WithheldWeights | None,
) -> None:
    """In place. transformers has loaded, tied and dispatched the weights."""
    if withheld is not None:
        withheld.put_stand_ins()
    own_names = _OwnNames(model)
    layers = {name: options for name, (options, _) in _layers_of(description, own_names).items()}
    # An override covers all that its module holds, so outer layers come first.
    modules = model_tree.names_by_module(model)
    in_float = dict.fromkeys(modules[each][0] for each in modules if registered_base(type(each)))
    overrides = {glob.escape(name): each for name, each in sorted((in_float | layers).items())}
    try:
        prepare(
            model,
            target=description.target,
            weights=None,
            activations=None,
            overrides=overrides,
            inplace=True,
            embeddings=True,
            all_weights=description.all_weights,
        )
    except ValueError as error:
        raise ValueError(f"quantization_config does not fit the model: {error}") from None
    if differing := model_tree.places_of(model).keys() ^ layers.keys():
        raise ValueError(f"quantization_config does not fit the model at {min(differing)!r}")
    stored = _read_tensors(files)
    if len(stored) != description.tensors:
        raise ValueError(
            f"quantization_config expects {description.tensors} tensors of quantizers, but the "
            f"weights files have {len(stored)}. If the model was saved in float since, delete "
            "quantization_config from its config.json"
        )
    tensors = {own: each for key, each in stored.items() if (own := own_names.of_key(key))}
    if withheld is not None:
        withheld.pack(tensors)
    _load(model, tensors, description.version)


class _OwnNames:
    """A folder may be opened with another head than it was saved with, or with none."""

    def __init__(self, model: Any) -> None:
        self.prefix = f"{model.base_model_prefix}."
        self.has_other_head = type(model).__name__ not in (model.config.architectures or [])
        modules = model.named_modules(remove_duplicate=False)
        parameters = model.named_parameters(remove_duplicate=False)
        self.known = dict([*modules, *parameters])
        self.seen: set[str] = set()

    def of_layer(self, name: str) -> str | None:
        """None for a layer of a head that this model does not have."""
        if name in self.seen:
            raise ValueError(f"quantization_config is damaged: it has the layer {name!r} twice")
        own = self.of(name)
        if own is None and not self.has_other_head:
            raise ValueError(f"quantization_config has the layer {name!r}, but the model does not")
        self.seen.add(name)
        if len(self.seen) > len(self.known) + _MOST_OF_ANOTHER_HEAD:
            raise ValueError(
                "quantization_config is damaged: it has far more layers than the model"
            )
        return own

    def of_key(self, key: str) -> str | None:
        holder = _holder_of(key)
        own = self.of(holder)
        return own and own + key.removeprefix(holder)

    def has_weight(self, own: str) -> bool:
        """Not if it is an activation that becomes a table."""
        return isinstance(self.known[own], Tensor) or hasattr(self.known[own], "weight")

    def of(self, name: str) -> str | None:
        others = [name.removeprefix(self.prefix), self.prefix + name] if self.has_other_head else []
        return next((each for each in (name, *others) if each in self.known), None)


def _holder_of(key: str) -> str:
    """The module of the float model that a quantizer's tensor belongs to."""
    return re.sub(rf"(\.\w+_quantizers)?\.({keys.OWN_PART})", "", key)


def _keys_in(files: Iterable[str]) -> dict[str, Any]:
    """With the open file that has each."""
    opened = [
        safe_open(each, framework="pt") for each in files if str(each).endswith(".safetensors")
    ]
    return {key: file for file in opened for key in file.keys()}  # noqa: SIM118


@torch.inference_mode(False)
def _read_tensors(files: Iterable[str]) -> dict[str, Tensor]:
    """Not through transformers, whose conversions and offloading are meant for weights."""
    is_ours = re.compile(keys.PATTERN).search
    found = _keys_in(files).items()
    return {keys.revealed(key) or key: file.get_tensor(key) for key, file in found if is_ours(key)}


def _load(model: Any, tensors: dict[str, Tensor], version: int) -> None:
    try:
        model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        raise ValueError(f"quantization_config does not fit the weights files: {error}") from None
    expected = {key for key in quantizer_keys(model) if ".packed_weight." not in key}
    differing = expected ^ tensors.keys()
    # Version 1 had other keys for what refine finds, and version 2 had none for small floats.
    if version < 3:
        differing = {key for key in differing if ".refinement." not in key}
    if differing:
        key = min(differing)
        problem = "has no use for" if key in tensors else "needs, but the weights files lack,"
        raise ValueError(f"quantization_config {problem} the tensor {key!r}")
    for name, refinement in model_tree.modules_of(model, Refinement).items():
        refinement.awaits_weight = False
        if refinement.problem:
            raise ValueError(f"The weights files are damaged: {name} does not fit its mark")
