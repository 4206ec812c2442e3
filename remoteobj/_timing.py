"""Timing contenders fairly on a machine whose speed drifts: short rounds, taken in turn."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter, sleep

Work = Callable[[], object]


def seconds_per_call(work: Work, seconds: float) -> float:
    """Time `work` for about `seconds`, after a little of it untimed to wake its workers."""
    for duration in seconds / 4, seconds:
        calls, start = 0, perf_counter()
        while True:
            work()
            calls += 1
            if (elapsed := perf_counter() - start) >= duration:
                break
    return elapsed / calls


def round_robin(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each name once in each round, with a different one going first."""
    for index in range(rounds):
        first = index % len(names)
        for name in (*names[first:], *names[:first]):
            yield name
            sleep(0.005)  # Its workers stop spinning.


def median_ratio(slower: Sequence[float], faster: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))
