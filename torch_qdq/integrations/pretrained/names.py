"""Writes many layers' names as one, such as "blocks.{0..11}.mlp"."""

import collections
import itertools
import math
import re
from collections.abc import Iterable, Iterator

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_RANGES = 32  # In one name.
_INDEX = re.compile("0|[1-9][0-9]*")


def abbreviated(names: Iterable[str]) -> list[str]:
    paths = [tuple(name.split(".")) for name in names]
    for position in reversed(range(max(map(len, paths), default=0))):
        paths = list(_merged_at(position, paths))
    return sorted(".".join(path) for path in paths)


def expanded(name: str) -> Iterator[str]:
    """One at a time, as a damaged name may stand for any number of them."""
    pieces = _RANGE.split(name)
    ranges = [range(int(a), int(b) + 1) for a, b in zip(pieces[1::3], pieces[2::3], strict=True)]
    if len(ranges) > _MOST_RANGES:
        raise ValueError(f"quantization_config is damaged: a name has {len(ranges)} ranges")
    if not all(ranges):
        raise ValueError(f"quantization_config is damaged: {name!r} has an empty range")
    for count in range(math.prod(map(len, ranges))):
        parts = [pieces[0]]
        for indices, text in zip(ranges, pieces[3::3], strict=True):
            count, position = divmod(count, len(indices))
            parts += str(indices[position]), text
        yield "".join(parts)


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
