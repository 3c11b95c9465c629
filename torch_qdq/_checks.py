"""Checks of plain arguments, for modules and the workflow."""

from collections.abc import Collection
from numbers import Integral


def check_integer(name: str, value: object, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but got {value!r}")
    number = int(value)
    if number < least or (most is not None and number > most):
        expected = f"{least} or more" if most is None else f"in {least}..{most}"
        raise ValueError(f"{name} must be {expected}, but got {number}")
    return number


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, but got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but got {value!r}")


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, but got {type(value).__name__}")
