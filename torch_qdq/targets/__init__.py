"""The runtimes that a model can be prepared for, as data."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_qdq._checks import check_choice, check_type
from torch_qdq._compat import schema_of
from torch_qdq.targets.families import CLAMPS
from torch_qdq.targets.language_models import GGUF, VLLM
from torch_qdq.targets.litert import LITERT, LITERT_MICRO, LITERT_REFERENCE
from torch_qdq.targets.onnxruntime import ONNXRUNTIME
from torch_qdq.targets.target import Kernel, Target, Weight

__all__ = [
    "CLAMPS",
    "TARGETS",
    "Kernel",
    "Target",
    "Weight",
    "register_pattern",
    "register_target",
]

TARGETS = {
    "onnxruntime": ONNXRUNTIME,
    "litert": LITERT,
    "litert-reference": LITERT_REFERENCE,
    "litert-micro": LITERT_MICRO,
    "gguf": GGUF,
    "vllm": VLLM,
}


def register_target(name: str, target: Target) -> None:
    """Lets `prepare` and `prepare_graph` take `target=name`."""
    check_type("name", name, str)
    check_type("target", target, Target)
    TARGETS[name] = target


def register_pattern(target: str, pattern: str | Sequence[str], kernel: Kernel) -> None:
    """Tells `prepare_graph` that a target runs an op, or a chain of ops, as one integer kernel.

    Args:
        target: The target's name.
        pattern: An op such as "aten.layer_norm", or a list of them in which each is the only
            reader of the one before. No quantizer is put between them. The longest match wins.
        kernel: Replaces any that the target has for this pattern.
    """
    check_choice("target", target, TARGETS)
    check_type("kernel", kernel, Kernel)
    ops = tuple(pattern) if isinstance(pattern, list | tuple) else (pattern,)
    if not ops or not all(isinstance(op, str) and _is_op(op) for op in ops):
        raise ValueError(
            f"pattern must name ops of torch.ops, as 'aten.add' does, but got {pattern!r}"
        )
    if kernel.grid == "kept" and len(ops) > 1:
        raise ValueError(
            f"pattern must be one op if the kernel's grid is 'kept', but got {pattern!r}"
        )
    if kernel.weight is not None and kernel.weight.name not in _argument_names(ops[0]):
        raise ValueError(
            f"kernel has the weight {kernel.weight.name!r}, but {ops[0]} has no such argument"
        )
    TARGETS[target] = replace(TARGETS[target], kernels={**TARGETS[target].kernels, ops: kernel})


def _argument_names(name: str) -> set[str]:
    packet = operator.attrgetter(name)(torch.ops)
    schemas = (schema_of(getattr(packet, overload)) for overload in packet.overloads())
    return {argument.name for schema in schemas for argument in schema.arguments}


def _is_op(name: str) -> bool:
    namespace, _, op = name.partition(".")
    return bool(namespace and op) and hasattr(getattr(torch.ops, namespace), op)
