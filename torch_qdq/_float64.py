"""Keeps float64 off the devices that may lack it, as Apple's GPUs and some of Intel's do."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import tree_map_only


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "meta")


def for_float64(tensor: Tensor) -> Tensor:
    """The tensor as it is, on a device where it can meet float64."""
    return tensor if has_float64(tensor.device) else tensor.cpu()


def in_float64(tensor: Tensor) -> Tensor:
    return for_float64(tensor).double()


def back_to(device: torch.device, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """In two steps, or the gradient would become float64 on the device."""
    return tensor.to(dtype).to(device)


class OnCpu(TorchFunctionMode):
    """For a user's function, which may have tensors of its own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)
