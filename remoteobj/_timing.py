"""Comparing speeds fairly, for `python -m remoteobj tune` and the benchmarks.

A machine's speed drifts, so timing one contender after another would favour some. Instead, all are
timed in several short rounds, and they are compared within each round.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter, sleep

Work = Callable[[], object]

_WARM_UP_FRACTION = 0.25
_PAUSE_SECONDS = 0.005  # Long enough for the last contender's workers to stop spinning.


def seconds_per_call(work: Work, seconds: float) -> float:
    """Time `work` for about `seconds`, after an untimed warm-up that wakes its workers."""
    _repeat(work, seconds * _WARM_UP_FRACTION)
    return _repeat(work, seconds)


def _repeat(work: Work, seconds: float) -> float:
    """Call `work` until `seconds` have passed, and at least once. Return the mean time."""
    calls = 0
    start = perf_counter()
    while True:
        work()
        calls += 1
        elapsed = perf_counter() - start
        if elapsed >= seconds:
            return elapsed / calls


def round_robin(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Yield each name once in each round, with a different name going first each time."""
    for index in range(rounds):
        first = index % len(names)
        for name in (*names[first:], *names[:first]):
            yield name
            sleep(_PAUSE_SECONDS)


def median_ratio(slower: Sequence[float], faster: Sequence[float]) -> float:
    """Return the median speed-up, given the times of two contenders in each round."""
    return statistics.median(slow / fast for slow, fast in zip(slower, faster, strict=True))
