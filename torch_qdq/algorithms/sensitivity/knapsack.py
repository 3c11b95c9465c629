"""The multiple-choice knapsack, solved for every budget at once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Widths = tuple[int, ...]  # One for each weight.

_MOST_POINTS = 4096


class Point(NamedTuple):
    size: int
    damage: float
    widths: Widths


def pareto_front(
    sizes: Sequence[Mapping[int, int]], damages: Sequence[Mapping[int, float]]
) -> list[Point]:
    """Each choice of widths that no other beats in both sums, from the smallest to the best.

    The arguments have an entry for each weight, by width. The front can double with each weight,
    so a long one is thinned evenly, and keeps its ends.
    """
    front = [Point(0, 0.0, ())]
    for size_at, damage_at in zip(sizes, damages, strict=True):
        # Of two widths that tie, the wider is the safer on other data.
        extensions = sorted(
            (point.size + size, point.damage + damage_at[width], -width, index)
            for index, point in enumerate(front)
            for width, size in size_at.items()
        )
        previous, front = front, []
        for size, damage, negated_width, index in extensions:
            if not front or damage < front[-1].damage:
                front.append(Point(size, damage, (*previous[index].widths, -negated_width)))
        front = [*front[: -1 : math.ceil(len(front) / _MOST_POINTS)], front[-1]]
    return front
