"""Writes many layers' names as one, such as "blocks.{0..11}.mlp"."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_INDEX = re.compile("0|[1-9][0-9]*")


def abbreviated(names: Iterable[str]) -> list[str]:
    paths = [tuple(name.split(".")) for name in names]
    for position in reversed(range(max(map(len, paths), default=0))):
        paths = list(_merged_at(position, paths))
    return sorted(".".join(path) for path in paths)


def expanded(name: str) -> Iterator[str]:
    if not (found := _RANGE.search(name)):
        yield name
        return
    first, last = map(int, found.groups())
    if first > last:
        raise ValueError(f"quantization_config is damaged: {name!r} has an empty range")
    for index in range(first, last + 1):
        yield from expanded(f"{name[: found.start()]}{index}{name[found.end() :]}")


def _merged_at(position: int, paths: list[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    indices = collections.defaultdict(list)
    for path in paths:
        if position < len(path) and _INDEX.fullmatch(path[position]):
            indices[path[:position], path[position + 1 :]].append(int(path[position]))
        else:
            yield path
    for (before, after), found in indices.items():
        for _, run in itertools.groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0]):
            first, *others = (index for _, index in run)
            yield (*before, f"{{{first}..{others[-1]}}}" if others else str(first), *after)
