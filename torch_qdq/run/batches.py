"""Calls a model with the kinds of batch that users have."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

Forward = Callable[[Any, Any], Any]

_ADVICE = (
    "A batch is a tensor, a tuple of arguments or a dict of keyword arguments. For anything else, "
    "such as inputs and labels, pass forward=lambda model, batch: model(batch[0])"
)


def check_batches(batches: object) -> None:
    if isinstance(batches, Tensor | Mapping | str) or hasattr(batches, "__array__"):
        raise TypeError(
            f"batches must hold batches, but is a {type(batches).__name__}. For one, pass [batch]"
        )
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be iterable, but got {type(batches).__name__}")


def require_batches(count: int) -> None:
    if not count:
        raise ValueError("batches is empty, or is an iterator that has been used up")


def checked_forward(forward: Forward | None) -> Forward:
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be callable as forward(model, batch), but got {forward!r}")
    return call_with_batch if forward is None else forward


def as_arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch), {}) if isinstance(batch, tuple | list) else None


def example_arguments(
    model: nn.Module, example_args: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments = as_arguments(example_args)
    if arguments is None:
        raise TypeError(
            "example_args must be a tensor, a tuple of arguments or a dict of keyword "
            f"arguments, but got {type(example_args).__name__}"
        )
    try:
        inspect.signature(model.forward).bind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise TypeError(f"The model cannot take example_args: {error}") from None
    return arguments


def call_with_batch(model: nn.Module, batch: Any) -> Any:
    arguments = as_arguments(batch)
    if arguments is None:
        raise TypeError(f"batches has a {type(batch).__name__}. {_ADVICE}")
    args, kwargs = arguments
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"The model cannot take a batch: {error}. {_ADVICE}") from None
    try:
        return model(*args, **kwargs)
    except Exception as error:
        if len(args) < 2:
            raise
        # Labels may have been taken for a mask.
        raise RuntimeError(
            f"The model failed on a batch of {len(args)} arguments: {error}. {_ADVICE}"
        ) from error
