"""Gathers a method's statistics in bounded memory, and in time that is linear in the depth."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_qdq.algorithms.refinement.method import Method, Statistic
from torch_qdq.run.products import Product, watching_products
from torch_qdq.run.progress import progress_bar
from torch_qdq.run.replay import Recording, ReplayError, Values
from torch_qdq.run.runner import Batch

_MOST_STATISTICS = 1 << 25  # Values held at one time, unless one place has more.
_MOST_RECORDED = 1 << 28  # Values of the arguments that no block returned.

# Which of the lists of batches has just ended, and the statistics of it and of those before it.
Gathered = Iterator[tuple[int, dict[Any, Statistic]]]


class _Group:
    """The first of `wanted` that the model uses. Those that have no room are `postponed`."""

    def __init__(self, method: Method, wanted: set[Any]) -> None:
        self.statistics: dict[Any, Statistic] = {}
        self.postponed: set[Any] = set()
        self._method, self._wanted, self._size = method, set(wanted), 0
        self._axes: dict[Any, Any] = {}

    def watching(self, batch: Batch) -> contextlib.AbstractContextManager[Any]:
        return watching_products(self._method.runner.model, batch.padding, self._see)

    def _see(self, product: Product) -> None:
        place, geometry, kind = product.place, product.geometry, self._method.statistic
        axes = product.read.axes if product.read and not place.is_whole_layer else None
        if self._axes.setdefault(place, axes) != axes:  # It has a grid for each.
            self._wanted.discard(place)
            self.statistics.pop(place, None)
        if place in self._wanted and place not in self.statistics and geometry is not None:
            size = kind.size(geometry)
            if self.statistics and self._size + size > _MOST_STATISTICS:
                self._wanted.remove(place)
                self.postponed.add(place)
            else:
                self.statistics[place] = kind(geometry, product.input)
                self._size += size
        if place in self.statistics:
            self.statistics[place].add(product)


def gather(method: Method, parts: list[list[Batch]]) -> Gathered:
    """In float. Whole runs serve the first places, and any others that a replay cannot."""
    runner, pending = method.runner, set(method.places)
    recordings: dict[Batch, Recording] | None = {}
    while pending:
        group = _Group(method, pending)
        for part, batches in enumerate(parts):
            for batch in progress_bar(batches, method.title, "batch", runner.is_shown):
                with contextlib.ExitStack() as stack:
                    if recordings is not None:
                        recordings[batch] = runner.recording()
                        stack.enter_context(recordings[batch].attached())
                    stack.enter_context(group.watching(batch))
                    runner.run(batch)
                size = sum(each.size for each in (recordings or {}).values())
                recordings = recordings if group.postponed and size <= _MOST_RECORDED else None
            yield part, group.statistics
        pending = group.postponed
        del group
        if recordings is not None:
            with contextlib.suppress(ReplayError):
                yield from _by_block(method, parts, recordings, pending)
            recordings = None


def _by_block(
    method: Method, parts: list[list[Batch]], recordings: dict[Batch, Recording], pending: set[Any]
) -> Gathered:
    """Takes out of `pending` each place that only one call of a block uses."""
    runner = method.runner
    if len({tuple(call.block for call in each.calls) for each in recordings.values()}) > 1:
        return
    by_call: dict[Any, set[Any]] = {}
    for place in pending:
        calls = {call for each in recordings.values() for call in each.uses.get(place, ())}
        if len(calls) == 1 and None not in calls:
            by_call.setdefault(calls.pop(), set()).add(place)
    # For each batch, how many calls it is past, and what later ones need of those.
    progress = {batch: (0, Values()) for batch in recordings}

    def repeat(batch: Batch, index: int, group: _Group) -> None:
        start, values = progress.pop(batch)
        for earlier in range(start, index):
            values = runner.repeat(batch, recordings[batch], earlier, values)
        with group.watching(batch):
            after = runner.repeat(batch, recordings[batch], index, values)
        progress[batch] = (index, values) if group.postponed else (index + 1, after)

    for index in progress_bar(sorted(by_call), method.title, "block", runner.is_shown):
        wanted = by_call[index]
        while wanted and all(start <= index for start, _ in progress.values()):
            group = _Group(method, wanted)
            for part, batches in enumerate(parts):
                runner.enable({})
                for batch in batches:
                    repeat(batch, index, group)
                yield part, group.statistics
            pending -= wanted - group.postponed
            wanted = group.postponed
