"""Runs an op through the CPU for a device that has no kernel for it."""

import functools
import warnings
from typing import Any

from torch import Tensor

from torch_qdq._extension import native, why_no_cuda
from torch_qdq._integration.definition import OpDefinition

_OTHER_DEVICES = "MPS", "XPU", "HPU", "MTIA", "XLA", "PrivateUse1"


def register(definition: OpDefinition) -> None:
    kernel = functools.partial(_through_cpu, definition)
    for key in _OTHER_DEVICES if native.has_cuda else ("CUDA", *_OTHER_DEVICES):  # ROCm's too.
        definition.library.impl(definition.op, kernel, key)


def _through_cpu(definition: OpDefinition, /, *args: Any, **options: Any) -> Any:
    given = definition.by_name(args, options)
    device = args[0].device
    for name, value in given.items():
        if isinstance(value, Tensor) and value.device != device:
            may_be_on_cpu = name not in definition.data
            if not (may_be_on_cpu and value.is_cpu):
                place = "on the CPU or on" if may_be_on_cpu else "on"
                raise ValueError(
                    f"{name} must be {place} the input's device, {device}, but is on {value.device}"
                )
    _warn_once(device.type)
    results = definition.op(
        **{k: v.cpu() if isinstance(v, Tensor) else v for k, v in given.items()}
    )
    # The fake kernel knows each output's device: the gradient of a CPU parameter stays there.
    outputs = definition.fake(*args, **options)
    if isinstance(outputs, Tensor):
        return outputs.copy_(results)
    return tuple(each.copy_(result) for each, result in zip(outputs, results, strict=True))


@functools.cache
def _warn_once(device: str) -> None:
    warnings.warn(
        f"torch_qdq has no kernels for {device}, so its ops copy their tensors to the CPU and "
        "back. The results are the same, but it is slow."
        + (f" {why_no_cuda()}" if device == "cuda" else ""),
        stacklevel=1,
    )
