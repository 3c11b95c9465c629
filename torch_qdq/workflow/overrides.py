"""Which of `prepare`'s overrides apply to a layer."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch_qdq.workflow.settings import Settings, checked_options

Overrides = Mapping[str, Mapping[str, Any] | int | None]

_FLOAT = {"weights": None, "activations": None, "tables": False}


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern names this module or one that holds it."""
    parts = name.split(".")
    paths = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def check_patterns(argument: str, patterns: Iterable[object], names: list[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes names or patterns, but got {pattern!r}")
        if not any(matches(pattern, name) for name in names):
            close = difflib.get_close_matches(pattern, names)
            hint = f". The closest are {', '.join(map(repr, close))}" if close else ""
            raise ValueError(f"{argument} has {pattern!r}, which matches no layer{hint}")


def checked_overrides(overrides: Overrides, defaults: Settings) -> dict[str, dict[str, Any]]:
    """For each pattern, the options that it changes."""

    def options_of(value: object, where: str) -> dict[str, Any]:
        if value is None:
            return _FLOAT
        if isinstance(value, Mapping):
            return checked_options(dict(value), where)
        if not isinstance(value, int):
            raise TypeError(
                f"the value{where} must be None, a bit width or a dict such as "
                f"{{'weights': 4}}, but got {value!r}"
            )
        return {
            name: dataclasses.replace(spec, num_bits=wider.num_bits)
            for name, wider in checked_options(
                {"weights": value, "activations": value}, where
            ).items()
            if (spec := getattr(defaults, name)) is not None
        }

    return {key: options_of(value, f" in overrides[{key!r}]") for key, value in overrides.items()}


def settings_for(
    names: list[str], defaults: Settings, overrides: dict[str, dict[str, Any]]
) -> Settings:
    """A module has several names if it is shared. Later overrides win."""
    settings = defaults
    for pattern, options in overrides.items():
        if any(matches(pattern, name) for name in names):
            settings = dataclasses.replace(settings, **options)
    return settings
