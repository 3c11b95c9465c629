"""The one way in which a module of the user's gets our methods: as a subclass of its own class."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn


class Mixin(nn.Module):
    """Its methods come before those of `float_class`, the class that the module had."""

    float_class: Any
    mixin: type["Mixin"]
    name_prefix = ""  # Without one, transformers still finds a class by its name.

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        cls, mixins = type(self), list[Any]()
        while issubclass(cls, Mixin):
            cls, mixins = cls.float_class, [cls.mixin, *mixins]
        return new_mixed, (mixins, cls), self.__getstate__()


M = TypeVar("M", bound=Mixin)


def mix_in(module: Any, mixin: type[M]) -> M:
    return _with_class(module, lambda cls: mixed_class(mixin, cls))


def mix_out(module: Any, mixin: type[Mixin]) -> Any:
    def without(cls: Any) -> Any:
        inner = cls.float_class
        return inner if cls.mixin is mixin else mixed_class(cls.mixin, without(inner))

    return _with_class(module, without)


def _with_class(module: Any, change: Callable[[Any], Any]) -> Any:
    cls = module.__class__
    if nn.utils.parametrize.is_parametrized(module):
        # torch's class for this one module has to stay outermost, to be removed later.
        module.__class__ = type(cls.__name__, (change(cls.__base__),), dict(vars(cls)))
    else:
        module.__class__ = change(cls)
    # Whoever wraps `forward` keeps the bound method, and may have left it in its place.
    for name, value in list(vars(module).items()):
        is_own = isinstance(value, MethodType) and value.__self__ is module
        if is_own and value.__func__ is cls.forward:
            vars(module)[name] = MethodType(type(module).forward, module)
            if name == "forward":
                del vars(module)[name]
    return module


def _new_class(mixin: Any, float_class: Any) -> Any:
    members = {"mixin": mixin, "float_class": float_class, **mixin.members_for(float_class)}
    if not mixin.name_prefix:
        members |= {"__module__": float_class.__module__, "__qualname__": float_class.__qualname__}
    return type(mixin.name_prefix + float_class.__name__, (mixin, float_class), members)


mixed_class: Any = functools.cache(_new_class)


def new_mixed(mixins: list[Any], cls: Any) -> Any:
    for mixin in mixins:
        cls = mixed_class(mixin, cls)
    return object.__new__(cls)


def like_forward_of(float_class: Any) -> Callable[[Any], Any]:
    """A decorator, because exporters and trainers read the names of the arguments."""
    return functools.wraps(float_class.forward, updated=())
