"""Builds and loads the device of stand_in.cpp, which a process then has for good."""

from pathlib import Path

import torch
from torch.utils import backend_registration, cpp_extension
from torch.utils._pytree import tree_map_only

NAME = "standin"
_ATEN = torch.library.Library("aten", "IMPL")


def load(folder):
    folder.mkdir(parents=True, exist_ok=True)
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    module = torch.get_device_module(NAME)
    module.get_rng_state = lambda device: torch.get_rng_state()
    module.set_rng_state = lambda state, device: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    source = str(Path(__file__).with_suffix(".cpp"))
    cpp_extension.load(NAME, [source], build_directory=str(folder), is_python_module=False)
    _ATEN.impl("take", _refuse, "PrivateUse1")
    _ATEN.impl("convolution_overrideable", _on_cpu(torch.convolution), "PrivateUse1")
    _ATEN.impl("convolution_backward_overrideable", _on_cpu(_convolution_backward), "PrivateUse1")


def _refuse(*args):
    raise NotImplementedError("Apple's GPUs lack this op")


def _on_cpu(function):
    def run(*args):
        devices = {each.device for each in args if torch.is_tensor(each)}
        assert len(devices) == 1, f"a convolution got tensors on {devices}"
        results = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tree_map_only(torch.Tensor, lambda each: each.to(NAME), results)

    return run


def _convolution_backward(grad, input, weight, *options):
    return torch.ops.aten.convolution_backward(grad, input, weight, [grad.size(1)], *options)
