"""Finds the layers that a name or a pattern such as "blocks.*.mlp" stands for."""

import collections
import difflib
import itertools
from collections.abc import Iterable
from fnmatch import fnmatchcase


class NameIndex:
    """A pattern matches a module, and all that the module holds.

    With a pattern for each of many layers, trying every pair would take too long.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._names_under: dict[str, list[str]] = collections.defaultdict(list)
        self._paths_with: dict[str, list[str]] = collections.defaultdict(list)
        for name in self._names:
            for path in itertools.accumulate(name.split("."), "{}.{}".format):
                self._names_under[path].append(name)
        for path in self._names_under:
            for part in set(path.split(".")):
                self._paths_with[part].append(path)

    def matching(self, pattern: str) -> set[str]:
        paths = [pattern]
        if _has_wildcard(pattern):
            paths += (path for path in self._candidates(pattern) if fnmatchcase(path, pattern))
        return {name for path in paths for name in self._names_under.get(path, ())}

    def checked(self, argument: str, pattern: object) -> set[str]:
        """`matching`, for a pattern that must match something."""
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes names or patterns, but got {pattern!r}")
        if names := self.matching(pattern):
            return names
        close = difflib.get_close_matches(pattern, self._names)
        hint = f". The closest are {', '.join(map(repr, close))}" if close else ""
        raise ValueError(f"{argument} has {pattern!r}, which matches no layer{hint}")

    def _candidates(self, pattern: str) -> Iterable[str]:
        """The paths that have the rarest of the pattern's literal parts."""
        parts = [] if "[" in pattern else pattern.split(".")  # A dot may stand within brackets.
        holders = (self._paths_with.get(part, []) for part in parts if not _has_wildcard(part))
        return min(holders, key=len, default=self._names_under)


def _has_wildcard(text: str) -> bool:
    return not set(text).isdisjoint("*?[")
