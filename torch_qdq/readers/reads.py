"""Tells the workflow of each product that a module makes with a quantized weight."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_qdq.readers.parts import Part
from torch_qdq.readers.products import Role


@dataclass(frozen=True)
class Read:
    """`args` are the product's float arguments, and `axes` the weight's that it sums over."""

    part: Part
    role: Role
    axes: tuple[int, ...]
    args: list[Any]

    @property
    def layer(self) -> Any:
        return self.part.layer


_LISTENERS: contextvars.ContextVar[tuple[Callable[[Read], Any], ...]] = contextvars.ContextVar(
    "listeners", default=()
)


@contextlib.contextmanager
def listening(listener: Callable[[Read], Any]) -> Iterator[None]:
    token = _LISTENERS.set((*_LISTENERS.get(), listener))
    try:
        yield
    finally:
        _LISTENERS.reset(token)


def announce(read: Read) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for listener in _LISTENERS.get():
            listener(read)
