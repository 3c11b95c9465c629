"""Works with the hooks that accelerate puts on a model for its device map and for offloading.

It keeps a module's `forward` as `_old_forward`, and wraps that to load and move tensors.
"""

import contextlib
import tempfile
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.integrations.versions import require


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether anything but accelerate's hook stands in place of its class's `forward`."""
    own = vars(module).get("_old_forward" if _hooks(module) else "forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def execution_device(module: nn.Module) -> torch.device | None:
    devices = (getattr(hook, "execution_device", None) for hook in _hooks(module))
    return next((torch.device(each) for each in devices if each is not None), None)


def is_offloaded(module: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for hook in _hooks(module))


def offloads_its_children(module: nn.Module) -> bool:
    """Its hook would look for the quantizers' tensors among the stored ones."""
    return is_offloaded(module) and any(
        getattr(hook, "place_submodules", False) for hook in _hooks(module)
    )


def stores_of(model: nn.Module) -> list[Any]:
    """What holds the offloaded weights. It is only read, so copies of a model can share it."""
    hooks = (hook for module in model.modules() for hook in _hooks(module))
    return [store for hook in hooks if (store := getattr(hook, "weights_map", None)) is not None]


def loaded(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    if not (is_offloaded(module) and any(each.is_meta for each in module.parameters())):
        return contextlib.nullcontext()
    require("accelerate", "Reading an offloaded weight")
    from accelerate.utils import align_module_device

    return align_module_device(module)


def on_disk(tensor: Tensor) -> Tensor:
    """A copy in a file without a name, whose pages the system may drop from memory."""
    with tempfile.NamedTemporaryFile() as file:
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor)


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))
