"""The tensors in whatever a model returns."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor


def named_fields(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, Mapping):
        return output
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return output._asdict() if hasattr(output, "_asdict") else None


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
    elif (fields := named_fields(output)) is not None:
        for key, each in fields.items():
            yield from _with_names(each, f"{name}_{key}" if name else str(key))
    elif isinstance(output, tuple | list):
        for index, each in enumerate(output):
            yield from _with_names(each, f"{name or 'output'}_{index}")
