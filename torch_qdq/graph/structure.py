"""The containers in which a model takes and returns its tensors."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]  # The keys and positions that lead to a value.

TRACED = Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
CONSTANTS = type(None), Number, str, bytes, enum.Enum, torch.dtype, torch.device


@dataclass(frozen=True)
class Slot:
    """Where a tensor goes."""


@dataclass(frozen=True)
class Container:
    cls: Any
    items: dict[Any, Any]


def items_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, TRACED):
        return None
    if dataclasses.is_dataclass(value):  # transformers' outputs are mappings too.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    items = items_of(value)
    if items is None:
        return {path: value}
    found = {}
    for key, each in items.items():
        found.update(leaves(each, (*path, key)))
    return found


def template_of(value: Any) -> Any:
    """`value` without its tensors, which `filled` takes in the order of `leaves`."""
    items = items_of(value)
    if items is None:
        return Slot() if isinstance(value, TRACED) else value
    return Container(type(value), {key: template_of(each) for key, each in items.items()})


def filled(template: Any, tensors: Iterator[Any]) -> Any:
    if not isinstance(template, Container):
        return next(tensors) if isinstance(template, Slot) else template
    cls, items = template.cls, {key: filled(each, tensors) for key, each in template.items.items()}
    if dataclasses.is_dataclass(cls):
        return template.cls(**items)
    if issubclass(cls, Mapping):
        return template.cls(items)
    return cls(*items.values()) if hasattr(cls, "_fields") else cls(list(items.values()))


def shown(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
