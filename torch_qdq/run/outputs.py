"""The tensors in whatever a model returns."""

from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor

from torch_qdq.graph.structure import items_of


def named_outputs(output: Any) -> dict[str, Tensor]:
    """Named after their keys and positions. Other objects, such as caches, are passed over."""
    named: dict[str, Tensor] = {}
    for name, tensor in _with_names(output, ""):
        named[unused_name(name, named)] = tensor
    return named


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _with_names(output: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield name or "output", output
    elif isinstance(output, tuple | list) and not hasattr(output, "_asdict"):
        for index, each in enumerate(output):
            yield from _with_names(each, f"{name or 'output'}_{index}")
    else:
        fields = output._asdict() if hasattr(output, "_asdict") else items_of(output) or {}
        for key, each in fields.items():
            yield from _with_names(each, f"{name}_{key}" if name else str(key))
