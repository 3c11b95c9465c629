"""Makes a prepared model's `save_pretrained` write how the model is quantized."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.integrations import versions
from torch_qdq.integrations.pretrained import description, keys
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.layer_types import qualified_name
from torch_qdq.nn.mixins import Mixin, mix_in
from torch_qdq.packed.layers import PackedPlace
from torch_qdq.packed.weight import PackedWeight

_NOT_DESCRIBED = "from_pretrained will not quantize the model that save_pretrained writes, as {}"


class SavingModel(Mixin):
    """A method on the instance would be a reference cycle, and keep dropped models in memory."""

    def save_pretrained(
        self: Any,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As in transformers. The config also says how the model is quantized."""
        packed = model_tree.modules_of(self, PackedPlace).values()
        if packed and getattr(self, "_hf_peft_config_loaded", False):  # It writes only the adapter.
            save = super().save_pretrained  # type: ignore[misc]
            return save(save_directory, is_main_process, state_dict, *args, **kwargs)
        if any(
            each.alias for each in packed
        ):  # It would try to split the experts' stumbling blocks.
            kwargs["save_original_format"] = False
        state = _as_stored(self, self.state_dict() if state_dict is None else state_dict)
        with _configured(self.config, _quantization_config(self)):
            return super().save_pretrained(  # type: ignore[misc]
                save_directory, is_main_process, state, *args, **kwargs
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Trainer resumes by passing the weights file to load_state_dict.
        for key in list(state_dict):
            if key.startswith(prefix) and (own_key := keys.revealed(key)):
                state_dict[prefix + own_key] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class SavingAdapters(Mixin):
    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """As in peft, which writes the adapters alone."""
        # A converted base is frozen, so its own folder has all but the adapters.
        if model_tree.places_of(self) and not model_tree.modules_of(self, PackedPlace):
            reason = "peft writes the adapters alone, without ranges; call merge_and_unload first"
            warnings.warn(_NOT_DESCRIBED.format(reason), stacklevel=2)
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]


# By name, so that neither package needs an import.
_MIXINS = {
    "transformers.modeling_utils.PreTrainedModel": SavingModel,
    "peft.peft_model.PeftModel": SavingAdapters,
}


def extend_save_pretrained(model: nn.Module) -> None:
    """For the models of transformers and peft within it, once their classes change no more."""
    modules: Any = model.modules()
    savable = [each for each in modules if _mixin_for(each.__class__)]
    if savable:
        description.record_quantizers(model)
    # Or from_pretrained(folder, config=model.config) would give the float model.
    outer = next((each for each in savable if _mixin_for(each.__class__) is SavingModel), None)
    if outer is not None and getattr(outer.config, "quantization_config", None) is None:
        outer.config.quantization_config = dict(description.POINTER)
    for each in savable:
        with_saving(each)


def with_saving(model: Any) -> Any:
    mixin = _mixin_for(model.__class__)
    return model if isinstance(model, mixin) else mix_in(model, mixin)


@functools.cache
def _mixin_for(cls: Any) -> Any:
    return next(filter(None, (_MIXINS.get(qualified_name(each)) for each in cls.__mro__)), None)


def _quantization_config(model: Any) -> Any:
    """What config.json is to have. None leaves it out."""
    present = getattr(model.config, "quantization_config", None)
    if isinstance(present, dict) and present.get("quant_method") == description.METHOD:
        present = None  # The pointer, or left from a folder that was opened in float.
    if not model_tree.places_of(model):
        return present
    if present is not None:
        reason: str | None = "its config has another method's quantization_config"
    elif not (reason := description.obstacle(model)):
        # No error, which would end a training run at its first checkpoint.
        if problem := versions.shortfall("transformers", "Loading what save_pretrained writes"):
            warnings.warn(problem, stacklevel=3)
        return description.describe(model)
    if model_tree.modules_of(model, PackedPlace):  # It has no float weights to fall back on.
        raise ValueError(f"from_pretrained could not load this converted model, as {reason}")
    warnings.warn(_NOT_DESCRIBED.format(reason), stacklevel=3)
    return present


@contextlib.contextmanager
def _configured(config: Any, quantization_config: Any) -> Iterator[None]:
    """Only while saving, because the layers may change and other models may share the config."""
    name, attributes = "quantization_config", vars(config)
    before = {name: attributes.pop(name)} if name in attributes else {}
    if quantization_config is not None:
        attributes[name] = quantization_config
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def _as_stored(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers refuses tensors that share memory, unless the model declares them as tied."""
    aliases = {
        f"{alias}.{key}"
        for module, (_, *others) in model_tree.names_by_module(model).items()
        if isinstance(module, Quantizer | PackedWeight)
        for alias in others
        for key in module.state_dict()
    }
    own_keys = description.quantizer_keys(model)
    ours = {key: tensor for key, tensor in state.items() if key in own_keys}
    theirs = {key: each for key, each in state.items() if not (key in ours or key in aliases)}
    if ours and not keys.survive_saving(model, ours):
        ours = {keys.disguised(key): tensor for key, tensor in ours.items()}
    return theirs | ours | _stumbling_blocks(model)


def _stumbling_blocks(model: nn.Module) -> dict[str, Tensor]:
    """For each packed weight, a float one that does not fit.

    Without them, a loader that does not unpack the weights would take them for missing, and make
    them up at random.
    """
    return {
        name if place.alias else f"{name}.weight": torch.zeros(1)
        for name, place in model_tree.places_of(model).items()
        if isinstance(place, PackedPlace) and not place.is_tied
    }
