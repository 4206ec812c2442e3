"""A race times its contenders in alternating rounds, and compares them round by round."""

import gc
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from benchmarks.contenders import Timer
from remoteobj._timing import round_robin


@dataclass
class Race:
    name: str
    # Contenders named "X / setting" are settings of X, which stands for the fastest of them.
    contenders: Mapping[str, AbstractContextManager[Timer]]
    comparisons: Sequence[tuple[str, str, float | None]]  # Ours, theirs, target speed ratio.
    seconds: float = 0.15


def run(race: Race, rounds: int) -> list[dict[str, Any]]:
    times: dict[str, list[float]] = {name: [] for name in race.contenders}
    with ExitStack() as stack:
        timers = {name: stack.enter_context(each) for name, each in race.contenders.items()}
        for name in tqdm(
            round_robin(list(timers), rounds), race.name, rounds * len(timers), leave=False
        ):
            times[name].append(timers[name](race.seconds))
        timers.clear()
    gc.collect()
    return [_compare(race.name, times, *comparison) for comparison in race.comparisons]


def _compare(
    work: str, times: dict[str, list[float]], ours: str, theirs: str, target: float | None
) -> dict[str, Any]:
    ours, theirs = _fastest(times, ours), _fastest(times, theirs)
    ratios = [their / our for our, their in zip(times[ours], times[theirs], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return {
        "work": work,
        "ours": ours,
        "theirs": theirs,
        "our_us": round(statistics.median(times[ours]) * 1e6, 1),
        "their_us": round(statistics.median(times[theirs]) * 1e6, 1),
        "ratio": round(median, 3),
        "quartiles": [round(low, 3), round(high, 3)],
        "target": target,
    }


def _fastest(times: dict[str, list[float]], name: str) -> str:
    settings = [each for each in times if name in (each, each.partition(" / ")[0])]
    return min(settings, key=lambda each: statistics.median(times[each]))
