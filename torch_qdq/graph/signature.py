"""The arguments that a graph was traced for. Others would give a wrong result, so they raise."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_qdq.graph.structure import CONSTANTS, Path, leaves, shown

Bounds = tuple[int, int | None]  # Of one size.

_AGAIN = "Call prepare_graph with example_args like these"


@dataclass
class Signature:
    positional: list[str]
    defaults: dict[str, Any]
    constants: dict[Path, Any] = field(default_factory=dict)
    tensors: dict[Path, list[Bounds]] = field(default_factory=dict)
    size_names: dict[Path, dict[int, str]] | None = None

    @staticmethod
    def of(forward: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(forward).parameters.values()
        return Signature(
            [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD],
            {each.name: each.default for each in parameters if isinstance(each.default, CONSTANTS)},
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        count = len(self.positional)
        named = {self.positional[index]: each for index, each in enumerate(args[:count])}
        for name in kwargs:
            if name in named:
                raise TypeError(f"forward got two values for the argument {name!r}")
        return {**named, **({"*args": args[count:]} if args[count:] else {}), **kwargs}

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Path, Any]:
        """Each value in the arguments, but for those that only spell out a default."""
        return leaves(
            {
                name: value
                for name, value in self.by_name(args, kwargs).items()
                if not (isinstance(value, CONSTANTS) and value == self.defaults.get(name))
            }
        )

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The graph's, in its order."""
        given = self.given(args, kwargs)
        for path, value in given.items():
            if path in self.tensors:
                _check_tensor(path, value, self.tensors[path])
            elif path not in self.constants:
                raise TypeError(f"The model was traced without {shown(path)}. {_AGAIN}")
            elif not isinstance(value, CONSTANTS) or value != self.constants[path]:
                raise ValueError(
                    f"The model was traced with {shown(path)}={self.constants[path]!r}, "
                    f"but got {value!r}. {_AGAIN}"
                )
        for path in (*self.tensors, *self.constants):
            if path not in given:
                raise TypeError(f"The model was traced with {shown(path)}, and needs it. {_AGAIN}")
        return [given[path] for path in self.tensors]


def _check_tensor(path: Path, value: Any, shape: list[Bounds]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{shown(path)} must be a tensor, but got {type(value).__name__}")
    fits = value.dim() == len(shape)
    for size, (least, most) in zip(value.shape, shape, strict=False):
        fits = fits and (least == 0 or size >= least) and (most is None or size <= most)
    if not fits:
        sizes = ", ".join(map(_shown_size, shape))
        raise ValueError(
            f"{shown(path)} must have the shape [{sizes}], but got {list(value.shape)}. "
            "To let a size vary, pass dynamic_shapes to prepare_graph, and see that the model does "
            "not fix it, as len(x) does where x.size(0) would not"
        )


def _shown_size(bounds: Bounds) -> str:
    least, most = bounds
    if most is None:
        return f"{least} or more" if least else "any"
    return str(least) if least == most else f"{least} to {most}"
