"""Looks for the best widths within a budget. Sums propose them, and only real runs are believed."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch_qdq.algorithms.sensitivity.knapsack import Point, Widths, pareto_front

Damages = Sequence[Mapping[int, float]]  # For each weight, by width.

_CORRECTIONS = 3
_CANDIDATES = 4  # Neighbours on the front are so close that a sum may misrank them.


class Search:
    """`alone` has the damage of each weight by itself. `measure` runs the whole model."""

    def __init__(
        self,
        sizes: Sequence[Mapping[int, int]],
        alone: Damages,
        measure: Callable[[list[Widths]], list[float]],
    ) -> None:
        self._sizes, self._alone, self._measure = sizes, alone, measure
        self._tried: dict[Widths, Point] = {}

    def least_damage(self, max_size: float) -> Point:
        """The narrowest widths must fit in `max_size`."""

        def try_front(front: list[Point]) -> None:
            fitting = [each.widths for each in front if each.size <= max_size]
            self._try(fitting[-_CANDIDATES:])

        return self._corrected(
            try_front, lambda point: (point.size > max_size, point.damage, point.size)
        )

    def least_size(self, max_damage: float) -> Point:
        """If nothing is within `max_damage`, the result has the least damage that was found."""

        def is_within(point: Point) -> bool:
            return self._try([point.widths])[0].damage <= max_damage

        def try_front(front: list[Point]) -> None:
            first = bisect.bisect_left(front, True, key=is_within)
            self._try(each.widths for each in front[max(first - _CANDIDATES, 0) : first])

        (widest,) = self._try([tuple(max(each) for each in self._sizes)])
        if widest.damage > max_damage and (best := self.least_damage(math.inf)).damage > max_damage:
            return best
        return self._corrected(
            try_front, lambda point: (point.damage > max_damage, point.size, point.damage)
        )

    def _corrected(
        self, try_front: Callable[[list[Point]], None], rank: Callable[[Point], tuple[float, ...]]
    ) -> Point:
        """Damages do not add up, so they are measured again around the best widths so far."""
        try_front(pareto_front(self._sizes, self._alone))
        best = min(self._tried.values(), key=rank)
        for _ in range(_CORRECTIONS):
            start = best
            try_front(pareto_front(self._sizes, self._damages_around(start.widths)))
            best = min(self._tried.values(), key=rank)
            if best is start:
                break
        return best

    def _damages_around(self, widths: Widths) -> Damages:
        """The model's damage with one width changed. What all have in common moves no front."""
        changed = [
            {width: (*widths[:index], width, *widths[index + 1 :]) for width in options}
            for index, options in enumerate(self._sizes)
        ]
        self._try(each for options in changed for each in options.values())
        return [
            {width: self._tried[each].damage for width, each in options.items()}
            for options in changed
        ]

    def _try(self, candidates: Iterable[Widths]) -> list[Point]:
        wanted = list(dict.fromkeys(candidates))
        if new := [each for each in wanted if each not in self._tried]:
            for widths, damage in zip(new, self._measure(new), strict=True):
                size = sum(at[width] for at, width in zip(self._sizes, widths, strict=True))
                self._tried[widths] = Point(size, damage, widths)
        return [self._tried[each] for each in wanted]
