"""Times calls against each other on a machine that may be noisy."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable

Call = Callable[[], object]


def keep_freed_memory() -> None:
    """Stops glibc returning large buffers to the system, which would time page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def _seconds_per_call(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def time_in_turns(calls: list[Call], rounds: int = 21, turn: float = 0.005) -> list[float]:
    """Median seconds for each call. They take turns, so that a slow spell hits all alike."""
    for call in calls:
        call()
    counts = [max(1, round(turn / _seconds_per_call(call, 2))) for call in calls]
    turns = [list(map(_seconds_per_call, calls, counts)) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]
