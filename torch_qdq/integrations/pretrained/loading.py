"""Quantizes a float model of transformers as a description says, and loads the quantizers."""

import glob
import re
from collections.abc import Iterable
from typing import Any

from safetensors import safe_open
from torch import Tensor

from torch_qdq.integrations import offloading
from torch_qdq.integrations.pretrained import keys, names
from torch_qdq.integrations.pretrained.description import quantizer_keys
from torch_qdq.integrations.pretrained.parsing import Description
from torch_qdq.nn import model_tree
from torch_qdq.preparation import eligibility, prepare, undo


def quantize_as_described(model: Any, description: Description, files: Iterable[str]) -> None:
    """In place. transformers has loaded, tied and dispatched the weights."""
    own_names = _OwnNames(model)
    layers = {
        own: options
        for abbreviations, options in description.groups
        for abbreviation in abbreviations
        for name in names.expanded(abbreviation)
        if (own := own_names.of_layer(name)) is not None
    }
    # An override covers all that its module holds, so outer layers come first.
    modules = model_tree.names_by_module(model)
    in_float = dict.fromkeys(modules[each][0] for each in eligibility.obstacles(model))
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
    if differing := model_tree.quantized_layers(model).keys() ^ layers.keys():
        raise ValueError(f"quantization_config does not fit the model at {min(differing)!r}")
    stored = _read_tensors(files, description.tensors)
    _load(model, {own: each for key, each in stored.items() if (own := own_names.of_key(key))})
    vars(model)[undo.LOADED] = True


class _OwnNames:
    """A folder may be opened with another head than it was saved with, or with none."""

    def __init__(self, model: Any) -> None:
        self.prefix = f"{model.base_model_prefix}."
        self.has_other_head = type(model).__name__ not in (model.config.architectures or [])
        modules = model.named_modules(remove_duplicate=False)
        parameters = model.named_parameters(remove_duplicate=False)
        self.known = {name for name, _ in (*modules, *parameters)}
        self.seen: set[str] = set()

    def of_layer(self, name: str) -> str | None:
        """None for a layer of a head that this model does not have."""
        if name in self.seen:
            raise ValueError(f"quantization_config is damaged: it has the layer {name!r} twice")
        own = self._own(name)
        if own is None and (name.startswith(self.prefix) or not self.has_other_head):
            raise ValueError(f"quantization_config has the layer {name!r}, but the model does not")
        self.seen.add(name)
        return own

    def of_key(self, key: str) -> str | None:
        holder = _holder_of(key)
        own = self._own(holder)
        return own and own + key.removeprefix(holder)

    def _own(self, name: str) -> str | None:
        others = [name.removeprefix(self.prefix), self.prefix + name] * self.has_other_head
        return next((each for each in (name, *others) if each in self.known), None)


def _holder_of(key: str) -> str:
    """The module of the float model that a quantizer's tensor belongs to."""
    return re.sub(r"(\.\w+_quantizers)?\.(input|weight|output)_quantizer\..*", "", key)


def _read_tensors(files: Iterable[str], count: int) -> dict[str, Tensor]:
    """Not through transformers, whose conversions and offloading are meant for weights."""
    tensors = {}
    for path in files:
        if str(path).endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                for key in filter(re.compile(keys.PATTERN).search, file.keys()):
                    tensors[keys.revealed(key) or key] = file.get_tensor(key)
    if len(tensors) != count:
        raise ValueError(
            f"quantization_config expects {count} tensors of quantizers, but the weights files "
            f"have {len(tensors)}. If the model was saved in float since, delete "
            "quantization_config from its config.json"
        )
    return tensors


def _load(model: Any, tensors: dict[str, Tensor]) -> None:
    # A refinement goes to the device of its layer's weight, but an offloaded one has none.
    for key, tensor in tensors.items():
        tensors[key] = tensor.to(offloading.execution_device(model.get_submodule(_holder_of(key))))
    try:
        model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        raise ValueError(f"quantization_config does not fit the weights files: {error}") from None
    if differing := quantizer_keys(model) ^ tensors.keys():
        key = min(differing)
        problem = "has no use for" if key in tensors else "needs, but the weights files lack,"
        raise ValueError(f"quantization_config {problem} the tensor {key!r}")
