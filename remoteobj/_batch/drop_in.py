"""All that the drop-ins in `compat` know of the library, beyond its public interface.

A drop-in imitates another library's vector env, and needs a few things that users do not, such as
starting a reset without waiting for it. `compat` may import only this module, so that the rest of
`_batch` can change without it. That is why some names are only passed on here.
"""

from collections.abc import Callable, Sequence
from typing import Any

from remoteobj._backends.process import ProcessBackend
from remoteobj._batch.arguments import is_integer, name_envs, one_per_env
from remoteobj._batch.batches import AsyncBatch, SyncBatch, Workers
from remoteobj._batch.interface import Batch
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.stats import Stats
from remoteobj._envs.dialects import (
    DropInGymnasium,
    DropInTextWorld,
    EitherGym,
    ResetKeywords,
    SeededByReset,
)
from remoteobj._proxy.interface import Proxy, function_name
from remoteobj._proxy.owning import WORKER_HOOKS, Closing, choose_backend
from remoteobj._proxy.proxies import WorkerProxy
from remoteobj._step.frozen import map_distinct
from remoteobj._step.rows import CRASHED, DONE, flag_bytes
from remoteobj._workers.backend import Backend, check_limit
from remoteobj._workers.closing import OrderlyClose
from remoteobj._workers.connection import CloseLimits, Label
from remoteobj._workers.group import KeepAlive, WorkerGroup
from remoteobj._workers.options import OnCrash
from remoteobj._workers.wait import Started, deadline_after, drive

__all__ = [
    "Backend",
    "Batch",
    "BatchMethods",
    "DropInBatch",
    "DropInGymnasium",
    "DropInProxy",
    "DropInSyncBatch",
    "DropInTextWorld",
    "EitherGym",
    "OnCrash",
    "Proxy",
    "ResetKeywords",
    "SeededByReset",
    "Started",
    "Workers",
    "check_limit",
    "choose_backend",
    "deadline_after",
    "env_rewards",
    "info_arrays",
    "is_integer",
    "name_envs",
    "one_per_env",
    "unusual_rows",
]


class BatchMethods:
    """The methods that every drop-in for a batch has, and that its original lacks."""

    _batch: Batch

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, and return a list of the results.

        The call is repeated after a restart, so use this for settings such as a curriculum.

        Args:
            path: The method's name, or a dotted path to it.
            *args: The method's positional arguments, which are the same for every env.
            **kwargs: The method's keyword arguments, which are the same for every env.
        """
        return self._batch.broadcast(path, *args, **kwargs)

    def stats(self) -> Stats:
        """Return each env's steps, episodes, returns, speed and memory, as a batch does."""
        return self._batch.stats()


class DropInProxy(WorkerProxy[Any], Closing):
    """Like a `ChildProxy`, but its errors do not advise a `restart()` that users cannot reach."""

    def __init__(self, factory: Callable[[], Any], backend: Backend, timeout: float | None) -> None:
        label = Label("the worker", ids=(), advice="")
        seconds = check_limit("timeout", timeout)
        group = WorkerGroup([factory], [label], backend, WORKER_HOOKS, seconds)
        super().__init__(group, KeepAlive(group), group.workers[0])


class DropInSyncBatch(SyncBatch):
    """The batch inside a drop-in that has no workers."""

    _is_drop_in = True


class DropInBatch(AsyncBatch):
    """The batch inside a drop-in.

    Its `obs` is one array, or else a tuple by env, which each library then batches in its own way.
    The `start_...` methods send a command at once, and return a `Started` to wait on.
    """

    _is_drop_in = True

    def __init__(
        self, *args: Any, backend: Backend | None, start_method: str | None = None, **options: Any
    ) -> None:
        if start_method not in (None, "fork", "forkserver", "spawn"):
            raise ValueError(f'a start method is "fork", "forkserver" or "spawn": {start_method!r}')
        if not backend:
            backend = ProcessBackend(start="fork" if start_method == "fork" else "fresh")
        super().__init__(*args, backend=backend, **options)

    def start_step(self, actions: Any) -> Started[Step]:
        return Started(self._scheduler.stepper.stepping(self._selection, actions))

    def start_reset(self, ids: Sequence[int], seeds: Sequence[Any], options: Any) -> Started[Reset]:
        return Started(self[ids]._reset(seeds, options, keep_options=False))

    def start_apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Started[Any]:
        return Started(self._run("apply", function_name(fn), (fn, *args), kwargs))

    def apply_setting(
        self, fn: Callable[..., Any], name: str, values: Any, ids: Sequence[int] | None = None
    ) -> None:
        """Run `fn(env, value, name)` with each env's item of `values`, and again after a restart.

        This counts as a `set` of the attribute `name`. It is for the envs `ids`, by default all.
        """
        view = self if ids is None else self[ids]
        values = one_per_env(values, len(view), "values")
        arguments = map_distinct(lambda value: ((fn, value, name), {}), values)
        commands = self._scheduler.commands("apply", name, arguments, is_setting=True)
        drive(self._scheduler.run(view._selection, commands))

    def record_call(self, name: str, has_arguments: bool) -> None:
        """Record that a method is called through `apply`, so that a restart's warning names it."""
        if has_arguments:
            for shard in self._scheduler.shards:
                shard.worker.unrepeated_calls.add(name)

    def close_after(self, seconds: float | None) -> None:
        """Like `close`, but commands that are still running are interrupted after `seconds`."""
        OrderlyClose(self._group, CloseLimits(commands=seconds)).run()

    def terminate(self) -> None:
        """Like `close`, but the workers are killed, and their envs are not closed."""
        for worker in self._group.workers:
            if worker.is_remote and not self._group.closed:
                worker.abandon()
        self._group.close()

    def in_flight(self) -> list[int]:
        """The envs whose steps were sent and not received, in the order of sending."""
        return self._scheduler.first_ready.in_flight()

    def recv_ready(self, count: int, timeout: float | None) -> Step:
        """Receive all finished steps, once there are `count`.

        After `timeout` seconds fewer will do, but it goes on waiting until there is at least one.
        """
        count = min(count, len(self.in_flight()))
        while True:
            deadline = deadline_after(timeout)
            step = drive(self._scheduler.first_ready.recv_ready(self._selection, count, deadline))
            if step is not None:
                return step

    def needing_reset(self) -> list[int]:
        """The envs whose last reset has failed, or that have loaded a game since."""
        if self._scheduler.stepper.lockstep.is_ready():  # Hot path: then no env needs one.
            return []
        return sorted([env for shard in self._scheduler.shards for env in shard.needs_reset])

    def without_result(self) -> list[int]:
        """The envs that have been neither reset nor stepped."""
        table = self._scheduler.reader.latest.table(self._selection.ids)
        is_blank = (table["flags"] == 0) & (table["steps"] == 0)
        return is_blank.nonzero()[0].tolist()  # type: ignore[no-any-return]

    def ended(self) -> list[int]:
        """The envs whose latest row is done."""
        flags = self._scheduler.reader.latest.table(self._selection.ids)["flags"]
        return (flags & DONE).nonzero()[0].tolist()  # type: ignore[no-any-return]


def env_rewards(step: Step) -> list[Any]:
    """The rewards in the types that the envs gave them, and not as float64."""
    return step._rows.own_rewards()


def info_arrays(step: Step) -> dict[str, Any] | None:
    """For each key of the infos, an array by env. `None` if the infos are too irregular."""
    if step._records is not None:
        form, data = step._records
        return form.arrays_of(data)
    if step.infos:
        return None
    return {}


def unusual_rows(step: Step) -> list[int]:
    """The indices of the rows that have `Extras`, such as a `final_obs`, or that `crashed`."""
    rows = step._rows
    crashed = flag_bytes(CRASHED, rows.data)
    if 1 not in crashed:  # Hot path: this does not loop over all the envs.
        return [rows.index_of(env) for env in rows.extras]
    return [row for row, env in enumerate(rows.ids) if crashed[row] or env in rows.extras]
