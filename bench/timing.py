"""Times calls against each other on a machine that may be noisy."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Call = Callable[[], Any]


def _wait_until_idle() -> None:
    """One library's threads spin for a while after a call, and would slow the next one's."""
    for _ in range(40):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _seconds_per_call(call: Call, seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return elapsed / count


def _take_turn(call: Call, seconds: float) -> float:
    _wait_until_idle()
    _seconds_per_call(call, seconds / 2)  # Wakes its threads and fills the caches.
    return _seconds_per_call(call, seconds)


def time_in_turns(calls: list[Call], rounds: int = 11, turn: float = 0.01) -> list[float]:
    """Median seconds for each call. They take turns, so that a slow spell hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for index in range(rounds):
        for call, seen in zip(calls, times, strict=True):
            if index < 3 or min(seen) < 5 * turn:  # A slow call needs few turns.
                seen.append(_take_turn(call, turn))
    return [statistics.median(seen) for seen in times]
