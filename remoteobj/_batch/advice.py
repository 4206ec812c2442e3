"""Noticing that a batch is slower than it could be, and fixing that or saying how to.

Two things commonly slow a batch down:

- After its work, each of torch's threads spins for milliseconds, on a core that a worker needs.
  If steps are long enough, the `Advisor` releases those threads before each step.
- The *layout*, which is how the envs are spread over processes, does not suit the envs' speed. The
  `Advisor` estimates what the best layout would gain, from the time that the envs themselves take.

Advice is logged at most once in a process, and only after a batch has been stepping for a while.
"""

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

_ADVISE_AFTER_SECONDS = 10.0
_REVIEW_SECONDS = 1.0  # The time to aim for between two reviews.
_MOST_GROWTH = 4  # By this factor, the number of steps between reviews may grow at once.
_LEAST_STEPS = 10  # An env's speed is not judged from fewer.

# What a step costs beyond the envs' own time, if every process has a core,
_SPINNING_SECONDS = 10e-6
# and otherwise for each worker that a core must wake.
_WAKING_SECONDS = 25e-6

_LEAST_SPEEDUP = 1.3  # Another layout is advised only if it is this many times as fast,
_LEAST_SAVING = 0.1  # and saves this fraction of the time from one step to the next.
_WAITING_MARGIN = 1.5  # See `layout_advice`.

_BUSY_FRACTION = 0.2  # Other threads count as busy if they use this much of one core.
_RELEASE_SECONDS = 0.25e-3  # For each thread, a step this long pays for starting it again.

_has_advised = False


class _Clocks(NamedTuple):
    """The clocks at one review."""

    steps: int
    wall_seconds: float
    other_threads_seconds: float  # The processor time of all threads but this one.


def _read_clocks(steps: int) -> _Clocks:
    return _Clocks(steps, monotonic(), process_time() - thread_time())


class Advisor:
    """Reviews the steps of a whole batch about once a second.

    It counts steps to know when a review is due, because that is cheaper than reading a clock.
    """

    def __init__(
        self, group: WorkerGroup, shards: Sequence[ShardProxy], reader: Reader, config: EnvConfig
    ) -> None:
        self._group = group
        self._reader = reader
        self._shards = len(shards)
        self._workers = sum(shard.worker.is_remote for shard in shards)
        self._can_use_caller = _can_use_caller(group, config)
        self._release_threads: Callable[[], object] | None = None
        self._steps = 0
        self._next_review = 1  # A number of steps.
        self._last_clocks: _Clocks | None = None
        self._stepping_seconds = 0.0

    def before_step(self) -> None:
        # Hot path: each step of the whole batch comes here.
        self._steps += 1
        if self._steps >= self._next_review:
            self._review()
        if self._release_threads:
            self._release_threads()

    def layout_advice(self, table: Any, wall_seconds: float = 0.0) -> str:
        """Say which layout would be clearly faster, or return "" if none would.

        `table` has each env's latest row. `wall_seconds` is the time from one step to the next,
        which includes the user's own work, or 0 if that is unknown.
        """
        is_on_this_machine = self._group.memory is not None
        if table["steps"].min() < _LEAST_STEPS or not is_on_this_machine:
            return ""
        if self._reader.api.is_async:
            return ""
        env_seconds = table["seconds"] / table["steps"]
        cores = usable_cores()

        # Envs that seem to take longer than the whole step did are waiting, and need no core.
        if 0 < _WAITING_MARGIN * wall_seconds < env_seconds.sum() / cores:
            return ""

        best_shards = min(cores, len(table))
        if self._can_use_caller:
            arguments = 'workers="auto", use_caller=True'
            best_workers = best_shards - 1
        else:
            arguments = 'workers="auto"'
            best_workers = best_shards
        present = _estimate_step(env_seconds, self._shards, self._workers, cores)
        best = _estimate_step(env_seconds, best_shards, best_workers, cores)
        if present < _LEAST_SPEEDUP * best or present - best < _LEAST_SAVING * wall_seconds:
            return ""

        if self._reader.is_local:
            return f"These envs take turns in one process: AsyncBatch({arguments}) would be faster."
        milliseconds = 1e3 * env_seconds.mean()
        return f"For steps of {milliseconds:.2g} ms an env, {arguments} would be faster."

    def _review(self) -> None:
        global _has_advised
        now = _read_clocks(self._steps)
        last = self._last_clocks
        self._last_clocks = now
        if last is None:
            self._next_review = self._steps + _LEAST_STEPS
            return

        steps = now.steps - last.steps
        seconds = max(now.wall_seconds - last.wall_seconds, 1e-6)
        steps_to_next = min(_MOST_GROWTH * steps, int(steps * _REVIEW_SECONDS / seconds))
        self._next_review = now.steps + max(1, steps_to_next)
        self._stepping_seconds += min(seconds, 2 * _REVIEW_SECONDS)  # The rest was a pause.

        latest = self._reader.latest
        table = latest.table(latest.ids)
        thread_advice = ""
        if now.other_threads_seconds - last.other_threads_seconds > _BUSY_FRACTION * seconds:
            thread_advice = self._handle_busy_threads(table)

        if _has_advised or self._stepping_seconds < _ADVISE_AFTER_SECONDS:
            return
        advice = self.layout_advice(table, seconds / steps) or thread_advice
        if advice:
            _has_advised = True
            log.warning("%s", advice)

    def _handle_busy_threads(self, table: Any) -> str:
        """If torch's threads take the workers' cores, begin to release them, or return advice."""
        torch = imported("torch")
        if self._release_threads or not self._workers or not hasattr(torch, "_C"):
            return ""
        threads = torch.get_num_threads()
        cores = usable_cores()
        if threads < 2 or threads + self._workers <= cores:
            return ""
        env_seconds = table["seconds"] / table["steps"].clip(1)
        step_seconds = env_seconds.sum() / min(self._shards, cores)
        if step_seconds > _RELEASE_SECONDS * threads:
            self._release_threads = openmp_pause(torch._C.__file__)
        if self._release_threads:
            return ""
        return (
            "torch's idle threads are taking the cores of this batch's workers: unless your model "
            "needs them, torch.set_num_threads(1) would be faster."
        )


def _can_use_caller(group: WorkerGroup, config: EnvConfig) -> bool:
    """Whether `use_caller=True` would go with the batch's other options."""
    has_time_limit = min(group.timeout, config.soft_timeout) < math.inf
    if has_time_limit or group.max_restarts or config.recycle_after:
        return False
    return not group.backend or group.backend._is_callers_python


def _estimate_step(env_seconds: Any, shards: int, workers: int, cores: int) -> float:
    """How many seconds a step takes, if each env needs a core for its `env_seconds`."""
    working = float(max(env_seconds.sum() / min(shards, cores), env_seconds.max()))
    if workers == 0:
        return working
    if workers < cores:
        return working + _SPINNING_SECONDS
    return working + _WAKING_SECONDS * workers / cores
