"""Takes the quantizers out of a model that transformers' `from_pretrained` has quantized.

In release 0.1 that call gave a float model, which programs prepare and load the state into.
"""

import contextlib
import warnings
from typing import Any

from torch import nn

from torch_qdq.integrations.pretrained.saving import Saving
from torch_qdq.nn import QuantizedLayer, Table, model_tree
from torch_qdq.readers import QuantizedWeight, WeightReader

LOADED = "is_quantized_by_loading"
_ADDED_TO_LAYERS = (
    *("input_quantizer", "weight_quantizer", "output_quantizer"),
    *("has_reader", "prepared_with", "prepared_quantizers"),
)


def float_view(model: nn.Module) -> nn.Module:
    """The model itself, or if loading has quantized it, a float copy with the same parameters."""
    if model_tree.unwrapped(model) is not model or not _loaded_parts(model):
        return model
    warnings.warn(
        "from_pretrained has quantized model already; prepare starts again from its float "
        "weights, without the stored ranges and refinements",
        stacklevel=3,
    )
    return made_float(model_tree.copy_of(model, shares_parameters=True))


def made_float(model: nn.Module) -> nn.Module:
    """In place."""
    for part in _loaded_parts(model):
        delattr(part, LOADED)
        for name, module in list(part.named_modules(remove_duplicate=False)):
            parent, _, attribute = name.rpartition(".")
            if isinstance(module, Table):
                setattr(part.get_submodule(parent), attribute, module.fn)
            elif isinstance(module, QuantizedWeight):
                _drop(part.get_submodule(parent), attribute)
            else:
                _restore_class(module)
    return model


def _loaded_parts(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if LOADED in vars(each)]


def _drop(module: nn.Module, attribute: str) -> None:
    with contextlib.suppress(AttributeError):
        delattr(module, attribute)


def _restore_class(module: Any) -> None:
    if isinstance(module, Saving):
        module.__class__ = module.plain_class
    if isinstance(module, QuantizedLayer):
        for attribute in _ADDED_TO_LAYERS:
            _drop(module, attribute)
    while isinstance(module, QuantizedLayer | WeightReader):
        model_tree.change_class(module, lambda cls: cls.float_class)
