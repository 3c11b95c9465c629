"""What a model holds: layers that are quantized, that could be, and that cannot be."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torch_qdq.nn import NumericVerify, QuantizedLayer, Quantizer, Table
from torch_qdq.nn.layer_types import layer_type_of, qualified_name, registered_base

_TRANSFORMERS_ACTIVATIONS = [
    "FastGELUActivation",
    "GELUActivation",
    "GELUTanh",
    "NewGELUActivation",
    "PytorchGELUTanh",
    "QuickGELUActivation",
    "SiLUActivation",
]
_TABLE_ACTIVATIONS = {
    *map(qualified_name, [nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU]),
    *(f"transformers.activations.{name}" for name in _TRANSFORMERS_ACTIVATIONS),
}

M = TypeVar("M", bound=nn.Module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within torch.compile's and DDP's wrappers, whose names are the original ones."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def copy_of(model: M, *, shares_parameters: bool = False) -> M:
    # weight_norm and pruning keep a computed weight, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {
        id(each): each.detach().clone()
        for each in attributes
        if isinstance(each, Tensor) and not each.is_leaf
    }
    if shares_parameters:
        memo |= {id(each): each for each in model.parameters()}
    return copy.deepcopy(model, memo)


def weight_of(layer: Any) -> Any:
    """Computing a parametrized weight can change state, as spectral_norm does."""
    if nn.utils.parametrize.is_parametrized(layer, "weight"):
        return copy.deepcopy(layer.parametrizations.weight)()
    return getattr(layer, "weight", None)


def modules_of(model: nn.Module, kind: type[M]) -> dict[str, M]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Replaces it wherever it is held. Returns the model, which is `new` if it was `old`."""
    if model is old:
        return new
    for name in names_by_module(model)[old]:
        model.set_submodule(name, new)
    return model


def is_table_activation(module: nn.Module) -> bool:
    return qualified_name(type(module)) in _TABLE_ACTIVATIONS


def quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Prepared layers, tables, and the quantizers that stand by themselves."""
    layers: dict[str, nn.Module] = {}
    owned: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer | Table | NumericVerify):
            owned.update(quantizers_of(module).values())
        if isinstance(module, QuantizedLayer | Table | Quantizer) and module not in owned:
            layers[name] = module
    return layers


def quantizers_of(layer: nn.Module) -> dict[str, Quantizer]:
    """By the tensor that each works on: "input", "weight" or "output"."""
    if isinstance(layer, Quantizer):
        return {"input": layer}
    return {
        name.removesuffix("_quantizer"): child
        for name, child in layer.named_children()
        if isinstance(child, Quantizer)
    }


def obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each float layer of a known type, why it cannot be quantized, or None if it can."""
    read_by_parent = {each.out_proj for each in modules_of(model, nn.MultiheadAttention).values()}
    found: dict[nn.Module, str | None] = {}
    for module in model.modules():
        base = registered_base(type(module))
        if base is None or isinstance(module, QuantizedLayer):
            continue
        weight, axis = weight_of(module), layer_type_of(base).channel_axis
        if module in read_by_parent:
            found[module] = "MultiheadAttention reads its weight and never calls it"
        elif type(module).forward is not base.forward or "forward" in vars(module):  # type: ignore[attr-defined]
            found[module] = f"{type(module).__name__} has a forward of its own; see register_layer"
        elif not (isinstance(weight, Tensor) and weight.is_floating_point()):
            found[module] = "it has no floating-point weight"
        elif not -weight.dim() <= axis < weight.dim():
            found[module] = f"its weight has no axis {axis}"
        else:
            found[module] = None
    return found


def float_layers(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each layer whose weights are not quantized, and why."""
    reasons = obstacles(model)
    for name, module in model.named_modules():
        if module in reasons:
            yield name, reasons[module] or "left in float by request"
        elif not isinstance(
            module, QuantizedLayer | Quantizer | nn.utils.parametrize.ParametrizationList
        ) and any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
            yield name, f"{type(module).__name__} is not a registered layer type"
