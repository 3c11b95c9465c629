"""Joins the parts of torch that take seconds to import, once someone else has imported them."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch_qdq._compat import warn_of_loss

Step = Callable[[], None]


class _FollowImports:
    """An import finder that finds nothing itself, and adds steps to the real loader."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Step]] = {}
        self.is_finding: set[str] = set()
        self.has_failed: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self.is_finding:
            return None
        self.is_finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            # Not by `name`, because a loader may serve other modules too.
            for step in self.waiting.pop(module.__name__, []):
                self.run(module.__name__, step)

        spec.loader.exec_module = execute_and_follow
        return spec

    def run(self, name: str, step: Step) -> None:
        """An error here would break the import for everyone, whether they use our ops or not."""
        try:
            if name not in self.has_failed:
                step()
        except Exception as error:
            self.has_failed.add(name)
            warn_of_loss(f"the ops have no rules in {name}", repr(error))


_FOLLOWER = _FollowImports()
sys.meta_path.insert(0, _FOLLOWER)


def when_imported(name: str, step: Step) -> None:
    if name in sys.modules:
        _FOLLOWER.run(name, step)
    else:
        _FOLLOWER.waiting.setdefault(name, []).append(step)
