"""Sets attributes for the length of a `with` block."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def temporarily(changes: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Each change is an object, the name of its attribute, and the value."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
