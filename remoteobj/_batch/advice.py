"""Keeping a batch fast unasked: releasing torch's idle threads, and saying what else would help."""

import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic, process_time, thread_time
from typing import Any, NamedTuple

from remoteobj._batch.reader import Reader
from remoteobj._batch.shard_proxy import ShardProxy
from remoteobj._envs.config import EnvConfig
from remoteobj._system.cores import usable_cores
from remoteobj._system.modules import imported
from remoteobj._system.threads import openmp_pause
from remoteobj._workers.group import WorkerGroup

log = logging.getLogger("remoteobj")

_ADVISE_AFTER_SECONDS, _REVIEW_SECONDS, _LEAST_STEPS = 10.0, 1.0, 10
# Beyond the envs' own time, a step costs the first if every process has a core. Otherwise it costs
# the second for each worker that a core must wake.
_SPINNING_SECONDS, _WAKING_SECONDS = 10e-6, 25e-6
_CLEARLY = 1.3  # As fast.
_RELEASE_SECONDS = 0.25e-3  # For each thread, a step this long pays for starting it again.

_has_advised = False


class _Reading(NamedTuple):
    """The clocks at one review."""

    steps: int
    wall: float
    other_threads: float  # Their processor time.


def _read_clocks(steps: int) -> _Reading:
    return _Reading(steps, monotonic(), process_time() - thread_time())


class Advisor:
    """It reviews the steps of the whole batch about once a second."""

    def __init__(
        self, group: WorkerGroup, shards: Sequence[ShardProxy], reader: Reader, config: EnvConfig
    ) -> None:
        self._group, self._reader, self._shares = group, reader, len(shards)
        self._workers = sum(shard.worker.is_remote for shard in shards)
        is_limited = min(group.timeout, config.soft_timeout) < math.inf
        is_guarded = is_limited or group.max_restarts or config.recycle_after
        self._needs_workers = is_guarded or (group.backend and not group.backend._is_callers_python)
        self._release_threads: Callable[[], object] | None = None
        self._steps, self._next_review = 0, 1
        self._last: _Reading | None = None
        self._stepping_seconds = 0.0

    def before_step(self) -> None:
        self._steps += 1
        if self._steps >= self._next_review:
            self._review()
        if self._release_threads:
            self._release_threads()

    def layout_advice(self, table: Any, wall_seconds: float = 0.0) -> str:
        """`table` has each env's row. A gain must matter beside a step's `wall_seconds`."""
        is_here = self._group.memory is not None
        if table["steps"].min() < _LEAST_STEPS or not is_here or self._reader.api.is_async:
            return ""
        seconds, cores = table["seconds"] / table["steps"], usable_cores()
        now, shares = _estimate(seconds, self._shares, self._workers, cores), min(cores, len(table))
        arguments, workers = 'workers="auto"', shares
        if not self._needs_workers:
            arguments, workers = 'workers="auto", use_caller=True', shares - 1
        best = _estimate(seconds, shares, workers, cores)
        # Envs that seem to take longer than the step did are waiting, and need no core for that.
        is_waiting = 0 < 1.5 * wall_seconds < seconds.sum() / cores
        if now < _CLEARLY * best or now - best < wall_seconds / 10 or is_waiting:
            return ""
        if self._reader.is_local:
            return f"These envs take turns in one process: AsyncBatch({arguments}) would be faster."
        return f"For steps of {1e3 * seconds.mean():.2g} ms an env, {arguments} would be faster."

    def _review(self) -> None:
        global _has_advised
        last, self._last = self._last, (now := _read_clocks(self._steps))
        if last is None:
            self._next_review = self._steps + _LEAST_STEPS
            return
        steps, wall = now.steps - last.steps, max(now.wall - last.wall, 1e-6)
        self._next_review = now.steps + max(1, min(4 * steps, int(steps * _REVIEW_SECONDS / wall)))
        self._stepping_seconds += min(wall, 2 * _REVIEW_SECONDS)  # The rest was a pause.
        table = self._reader.latest.table(self._reader.latest.ids)
        threads_are_busy = now.other_threads - last.other_threads > wall / 5
        advice = self._review_threads(table, threads_are_busy)
        is_due = not _has_advised and self._stepping_seconds >= _ADVISE_AFTER_SECONDS
        if is_due and (advice := self.layout_advice(table, wall / steps) or advice):
            _has_advised = True
            log.warning("%s", advice)

    def _review_threads(self, table: Any, are_busy: bool) -> str:
        """After its work, each of torch's threads spins for milliseconds, on a worker's core."""
        torch = imported("torch")
        if not (are_busy and self._workers and hasattr(torch, "_C")) or self._release_threads:
            return ""
        if (threads := torch.get_num_threads()) < 2 or threads + self._workers <= usable_cores():
            return ""
        seconds = (table["seconds"] / table["steps"].clip(1)).sum() / min(
            self._shares, usable_cores()
        )
        if seconds > _RELEASE_SECONDS * threads:
            self._release_threads = openmp_pause(torch._C.__file__)
        if self._release_threads:
            return ""
        return (
            "torch's idle threads are taking the cores of this batch's workers: unless your model "
            "needs them, torch.set_num_threads(1) would be faster."
        )


def _estimate(seconds: Any, shares: int, workers: int, cores: int) -> float:
    """How long a step takes, if each env needs a core for its `seconds`."""
    working = max(seconds.sum() / min(shares, cores), seconds.max())
    if workers < cores:
        return float(working + _SPINNING_SECONDS * bool(workers))
    return float(working + _WAKING_SECONDS * workers / cores)
