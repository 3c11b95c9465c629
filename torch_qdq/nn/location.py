"""Tells users where in their model an error arose."""

import traceback
from typing import TypeVar

from torch import nn

E = TypeVar("E", bound=Exception)


def name_in_running_model(module: nn.Module) -> str | None:
    """A module does not know its name, but the outermost module that is calling it does."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    models = (each for each in reversed(callers) if isinstance(each, nn.Module))
    names = (name for model in models for name, each in model.named_modules() if each is module)
    return next(names, None) or None


def located(error: E, module: nn.Module, label: str | None = None) -> E:
    """Adds `label`, or else the module's name, to the message."""
    if label is not None:
        error.args = (f"{error} (in {label[:1].lower()}{label[1:]})",)
    elif name := name_in_running_model(module):
        error.args = (f"{error} (in layer {name!r})",)
    return error
