"""Counts each env's steps, episodes and returns, in the caller, so that they outlast its workers.

A step only adds an entry to a list. Entries are summed in bulk, an episode at a time.
"""

import math
import re
from functools import reduce
from itertools import groupby
from operator import iadd, itemgetter
from typing import Any, NamedTuple

import numpy as np

from remoteobj._errors import SerializationError
from remoteobj._step.frozen import Frozen, thaw
from remoteobj._step.messages import DONE, REPLAYED, WAS_RESET, Timing, was_stepped

# The `ids`, `flags`, `rewards` and `timings` of one `Results`.
Entry = tuple[list[int], bytes | bytearray, list[Frozen], dict[int, Timing]]

# The steps of one episode, in the letters of `_kind`: "ssepprsscrs" has "sse", "ssc" and "s".
_RUN = re.compile(b"s++[ec]?|[ec]")
_RECENT_EPISODES = 100


def _kind(flags: int) -> str:
    """A step, one that ends the episode, a cut that ends it with no step, a reset, or a replay."""
    if was_stepped(flags):
        return "e" if flags & DONE else "s"
    return "r" if flags == WAS_RESET else "p" if flags & REPLAYED else "c"


_KINDS = "".join(map(_kind, range(256))).encode()
_STEP, _CUT = b"sc"


class Episode(NamedTuple):
    """The one that is under way, or has just ended."""

    total: float = 0.0
    length: int = 0
    is_over: bool = False


class Counts(NamedTuple):
    steps: int = 0
    episodes: int = 0
    episode: Episode = Episode()
    recent_returns: tuple[float, ...] = ()
    seconds: float = 0.0  # Spent in `timed_steps` steps.
    timed_steps: int = 0


class Ledger:
    """That of one shard."""

    def __init__(self, envs: int) -> None:
        self.entries: list[Entry] = []
        self.room = max(16, min(256, 65536 // envs))  # For entries.
        self._counts: dict[int, Counts] = {}
        self._sums = 0

    def counts_of(self, env: int) -> Counts:
        """As of the last `sum_up`."""
        return self._counts.get(env, Counts())

    def set_episode(self, env: int, episode: Episode) -> None:
        self._counts[env] = self.counts_of(env)._replace(episode=episode)

    def sum_up(self, reward_is_total: bool) -> None:
        sums, entries, new = self._sums, self.entries.copy(), dict[int, Counts]()
        for ids, run in groupby(entries, itemgetter(0)):
            _, flags, rewards, timings = zip(*run, strict=True)
            kinds, all_rewards = (
                b"".join(flags).translate(_KINDS),
                reduce(iadd, rewards, list[Any]()),
            )
            timed = list(filter(None, timings))
            for row, env in enumerate(ids):
                column = slice(row, None, len(ids))
                counts = new.get(env) or self.counts_of(env)
                own = [timing[env] for timing in timed if env in timing]
                new[env] = _count(counts, kinds[column], all_rewards[column], own, reward_is_total)
        # Operators only, so that neither another thread nor Ctrl-C gets a row counted twice.
        done = slice(len(entries))
        if sums == self._sums:
            self._sums += 1
            self._counts |= new
            del self.entries[done]


def _count(
    counts: Counts, kinds: bytes, rewards: list[Any], timings: list[Timing], reward_is_total: bool
) -> Counts:
    try:
        sum(rewards)
    except TypeError:
        rewards = list(map(_as_float, rewards))
    (total, length, is_over), steps, returns = counts.episode, counts.steps, []
    for run in _RUN.finditer(kinds):
        start, end = run.span()
        last = kinds[end - 1]
        if last == _CUT:
            end -= 1
            if start == end and (start or is_over or not length):
                continue
        if start or is_over:
            total, length = 0.0, 0
        if not reward_is_total:
            total = sum(rewards[start:end], total)
        elif end > start:
            total = rewards[end - 1]
        steps, length = steps + end - start, length + end - start
        if is_over := last != _STEP:
            returns.append(total)
    return Counts(
        steps,
        counts.episodes + len(returns),
        Episode() if kinds.rstrip(b"pc").endswith(b"r") else Episode(total, length, is_over),
        (*counts.recent_returns, *returns)[-_RECENT_EPISODES:],
        counts.seconds + sum(seconds for seconds, _ in timings),
        counts.timed_steps + sum(weight for _, weight in timings),
    )


def _as_float(frozen: Frozen) -> float:
    """That of several agents is their sum."""
    try:
        reward: Any = thaw(frozen)
        if isinstance(reward, np.generic):
            return float(reward)
        return float(
            np.sum(np.asarray([*reward.values()] if type(reward) is dict else reward, float))
        )
    except (SerializationError, TypeError, ValueError):
        return math.nan
