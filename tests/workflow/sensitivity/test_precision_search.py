"""The knapsack and the search behind `choose_precision`, on made-up damages."""

import itertools
import math
import random

import pytest

from torch_qdq.algorithms.sensitivity.knapsack import pareto_front
from torch_qdq.algorithms.sensitivity.search import Search

WIDTHS = 2, 4, 8


def total(tables, widths):
    return sum(table[width] for table, width in zip(tables, widths, strict=True))


def random_tables(seed, count):
    draw = random.Random(seed)
    counts = [draw.randrange(1, 10**6) for _ in range(count)]
    sizes = [{width: each * width for width in WIDTHS} for each in counts]
    return sizes, [{width: draw.random() / width for width in WIDTHS} for _ in counts]


@pytest.mark.parametrize("seed", range(5))
def test_front_is_that_of_trying_everything(seed):
    sizes, damages = random_tables(seed, 5)
    everything = [
        (total(sizes, each), total(damages, each), each)
        for each in itertools.product(WIDTHS, repeat=5)
    ]
    unbeaten = [a for a in everything if not any(b < a and b[1] <= a[1] for b in everything)]
    assert [each.widths for each in pareto_front(sizes, damages)] == [
        widths for *_, widths in sorted(unbeaten)
    ]


def test_front_that_doubles_is_thinned_and_keeps_its_ends():
    sizes = [{4: 2**index, 8: 2 ** (index + 1)} for index in range(20)]
    front = pareto_front(sizes, [{4: 2.0**index, 8: 0.0} for index in range(20)])
    assert 2000 < len(front) < 5000
    assert (front[0].widths, front[-1].widths) == ((4,) * 20, (8,) * 20)


@pytest.mark.parametrize("seed", range(3))
def test_real_runs_correct_sensitivities_that_mislead(seed):
    sizes, real = random_tables(seed, 10)
    _, misleading = random_tables(seed + 100, 10)
    front = pareto_front(sizes, real)
    best = front[len(front) // 2]

    def search():
        return Search(sizes, misleading, lambda some: [total(real, each) for each in some])

    assert search().least_damage(best.size).widths == best.widths
    assert search().least_size(best.damage + 1e-9).widths == best.widths


def test_damages_that_compound_stay_within_the_budget():
    sizes, alone = random_tables(0, 10)

    def damage(widths):
        return math.expm1(total(alone, widths))

    found = Search(sizes, alone, lambda some: [*map(damage, some)]).least_size(2.0)
    assert found.damage == damage(found.widths) <= 2
    assert found.size == min(x.size for x in pareto_front(sizes, alone) if damage(x.widths) <= 2)
