"""Finds the modules, quantized layers and quantizers in a model, and copies it."""

import copy
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel

from torch_qdq._compat import inside_compiled
from torch_qdq.graph import QuantizedGraph, QuantizedOp
from torch_qdq.integrations import offloading
from torch_qdq.nn import NumericVerify, QuantizedLayer, Quantizer, Table
from torch_qdq.nn.small_floats import SmallFloatQuantizer
from torch_qdq.readers import QuantizedWeight, WeightReader

M = TypeVar("M", bound=nn.Module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within torch.compile's and DDP's wrappers, whose names are the original ones."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    compiled = inside_compiled(model)
    return model if compiled is None else unwrapped(compiled)


def check_float_model(model: nn.Module, caller: str) -> None:
    if unwrapped(model) is not model:
        raise ValueError(f"model is a {type(model).__name__}; call {caller} before wrapping it")
    if isinstance(model, ScriptModule):
        raise ValueError(f"model is TorchScript; call {caller} on the module that it was made from")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer | QuantizedGraph | WeightReader):
            raise ValueError(f"model is prepared already: layer {name!r} is quantized")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"model has a lazy parameter, {name!r}; run the model once first")


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def copy_of(model: M, *, shares_parameters: bool = False, on_cpu: bool = False) -> M:
    """With `on_cpu`, a tensor goes straight there, and takes no more memory on its device."""
    # weight_norm and pruning keep a computed weight, which deepcopy refuses.
    values = (value for module in model.modules() for value in vars(module).values())
    attributes = [each for each in values if isinstance(each, Tensor)]
    memo: dict[int, Any] = {
        id(each): each.detach().clone()
        for each in attributes
        if not each.is_leaf and (each.is_cpu or not on_cpu)
    }
    memo |= {id(each): each for each in offloading.stores_of(model)}
    if shares_parameters:
        memo |= {id(each): each for each in model.parameters()}
    for each in (*model.parameters(), *model.buffers(), *attributes) if on_cpu else ():
        if not each.is_cpu:
            moved, is_parameter = each.detach().cpu(), isinstance(each, nn.Parameter)
            memo[id(each)] = nn.Parameter(moved, each.requires_grad) if is_parameter else moved
    return copy.deepcopy(model, memo)


def float32_copy_on_cpu(model: M) -> M:
    """In eval mode, and only to be read."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"model must be in memory, but {name!r} is offloaded or has no data")
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise TypeError(
                f"model must be float32, but {name!r} is {parameter.dtype}; call float()"
            )
    return copy_of(model, shares_parameters=True, on_cpu=True).eval()


def change_class(module: Any, new_class_for: Callable[[Any], type]) -> None:
    cls = module.__class__
    if nn.utils.parametrize.is_parametrized(module):
        # torch's class for this one module has to stay outermost, to be removed later.
        module.__class__ = type(cls.__name__, (new_class_for(cls.__base__),), dict(vars(cls)))
    else:
        module.__class__ = new_class_for(cls)
    offloading.follow_class(module)


def modules_of(model: nn.Module, kind: type[M]) -> dict[str, M]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Prepared layers, a graph's ops, tables, and the quantizers that stand by themselves."""
    layers: dict[str, nn.Module] = {}
    owned: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer | QuantizedOp | Table | NumericVerify):
            owned.update(quantizers_of(module).values())
        if isinstance(module, QuantizedWeight):
            layers[joined(name.rpartition(".")[0], module.path)] = module
        elif isinstance(module, QuantizedOp):
            layers[name.rpartition(".")[0] if module.stands_for_parent else name] = module
        elif isinstance(module, QuantizedLayer | Table | Quantizer) and module not in owned:
            layers[name] = module
    return layers


def prepared_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those of `quantized_layers` that have a weight, and that a run may or may not reach."""
    layers = quantized_layers(model).items()
    return {name: m for name, m in layers if isinstance(m, QuantizedLayer | QuantizedWeight)}


def quantizers_of(layer: nn.Module) -> dict[str, Quantizer]:
    """By the tensor that each works on: "input", "weight" or "output". Ops may share one."""
    if isinstance(layer, Quantizer):
        return {"input": layer}
    if isinstance(layer, QuantizedOp):
        return dict(layer.quantizers())
    return {
        name.removesuffix("_quantizer"): child
        for name, child in layer.named_children()
        if isinstance(child, Quantizer)
    }


def require_quantizers(found: Collection[object]) -> None:
    if not found:
        raise ValueError("model has no quantizers; pass the result of prepare or prepare_graph")


def refuse_small_floats(model: nn.Module, caller: str, allowed: Collection[str] = ()) -> None:
    for name, quantizer in modules_of(model, SmallFloatQuantizer).items():
        if quantizer.format not in allowed:
            taken = " or ".join(["integers", *map(repr, allowed)])
            raise ValueError(
                f"model has the format {quantizer.format!r} in {name!r}, but {caller} takes only "
                f"{taken}"
            )
