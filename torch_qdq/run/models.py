"""Takes a model out of its wrappers, and copies it."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel

from torch_qdq._compat import inside_compiled
from torch_qdq.integrations import offloading
from torch_qdq.nn.host import Host
from torch_qdq.nn.model_tree import joined, places_of
from torch_qdq.packed.layers import refuse_packed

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
    refuse_packed(model)
    for name, module in model.named_modules():
        if isinstance(module, Host) and (names := [*places_of(module)]):
            raise ValueError(
                f"model is prepared already: layer {joined(name, names[0])!r} is quantized. If "
                "from_pretrained did that, load it with a config that has no quantization_config"
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"model has a lazy parameter, {name!r}; run the model once first")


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


def check_in_memory(name: str, parameter: Tensor) -> None:
    if parameter.is_meta:
        raise ValueError(f"model must be in memory, but {name!r} is offloaded or has no data")


def float32_copy_on_cpu(model: M) -> M:
    """In eval mode, and only to be read."""
    for name, parameter in model.named_parameters():
        check_in_memory(name, parameter)
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise TypeError(
                f"model must be float32, but {name!r} is {parameter.dtype}; call float()"
            )
    return copy_of(model, shares_parameters=True, on_cpu=True).eval()
