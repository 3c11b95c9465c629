"""Tells the workflow of each time that a run uses a quantized weight."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Use:
    """`weight` and `bias` are the floats that are quantized, and `result` goes to the product.

    Attributes:
        read: For a product that a module makes by itself, a second `Use` has its `readers.Read`.
    """

    place: Any
    weight: Tensor
    bias: Tensor | None
    result: Tensor
    read: Any = None


_LISTENERS: contextvars.ContextVar[tuple[Callable[[Use], Any], ...]] = contextvars.ContextVar(
    "listeners", default=()
)


@contextlib.contextmanager
def listening(listener: Callable[[Use], Any]) -> Iterator[None]:
    token = _LISTENERS.set((*_LISTENERS.get(), listener))
    try:
        yield
    finally:
        _LISTENERS.reset(token)


def has_listeners() -> bool:
    return bool(_LISTENERS.get())


def announce(*fields: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for listener in _LISTENERS.get():
            listener(Use(*fields))
