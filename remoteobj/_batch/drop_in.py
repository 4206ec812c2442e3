"""All that the drop-ins know of a batch, beyond its public interface."""

from collections.abc import Callable, Sequence
from typing import Any

from remoteobj._backends.process import ProcessBackend
from remoteobj._batch.arguments import Workers, is_integer, name_envs, one_per_env
from remoteobj._batch.batches import AsyncBatch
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
    """What every drop-in for a batch has beyond its original."""

    _batch: Batch

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method at `path` in each env, with `args` and `kwargs`.

        The call is repeated after a restart, so use this for settings such as a curriculum.
        """
        return self._batch.broadcast(path, *args, **kwargs)

    def stats(self) -> Stats:
        """Each env's steps, episodes, returns, speed and memory, as a batch gives them."""
        return self._batch.stats()


class DropInProxy(WorkerProxy[Any], Closing):
    """Like a `ChildProxy`, but its errors do not advise a `restart()` that users cannot reach."""

    def __init__(self, factory: Callable[[], Any], backend: Backend, timeout: float | None) -> None:
        label = Label("the worker", ids=(), advice="")
        seconds = check_limit("timeout", timeout)
        group = WorkerGroup([factory], [label], backend, WORKER_HOOKS, seconds)
        super().__init__(group, KeepAlive(group), group.workers[0])


class DropInBatch(AsyncBatch):
    """Its `obs` is one array or else a tuple by env, for each library to batch in its own way."""

    _is_drop_in = True

    def __init__(
        self, *args: Any, backend: Backend | None, start_method: str | None = None, **options: Any
    ) -> None:
        if start_method not in (None, "fork", "forkserver", "spawn"):
            raise ValueError(f'a start method is "fork", "forkserver" or "spawn": {start_method!r}')
        backend = backend or ProcessBackend(start="fork" if start_method == "fork" else "fresh")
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
        """Run `fn(env, its item of values, name)`, and again after a restart, as for a `set`."""
        view = self if ids is None else self[ids]
        each = one_per_env(values, len(view), "values")
        arguments = map_distinct(lambda value: ((fn, value, name), {}), each)
        commands = self._scheduler.commands("apply", name, arguments, is_setting=True)
        drive(self._scheduler.run(view._selection, commands))

    def note_call(self, name: str, has_arguments: bool) -> None:
        """Tell of a method that is called through `apply`, for the warning about a restart."""
        if has_arguments:
            for shard in self._scheduler.shards:
                shard.worker.unrepeated_calls.add(name)

    def close_after(self, seconds: float | None) -> None:
        """`close`, but commands that are still running are interrupted after `seconds`."""
        OrderlyClose(self._group, CloseLimits(commands=seconds)).run()

    def terminate(self) -> None:
        """`close`, but the workers are killed, and their envs are not closed."""
        for worker in self._group.workers:
            if worker.is_remote and not self._group.closed:
                worker.abandon()
        self._group.close()

    def in_flight(self) -> list[int]:
        """The envs whose steps were sent and not received, in that order."""
        return self._scheduler.first_ready.in_flight()

    def recv_ready(self, count: int, timeout: float | None) -> Step:
        """All finished steps, once there are `count`, or some after a wait of `timeout`."""
        count = min(count, len(self.in_flight()))
        while True:
            deadline = deadline_after(timeout)
            if step := drive(
                self._scheduler.first_ready.recv_ready(self._selection, count, deadline)
            ):
                return step

    def needing_reset(self) -> list[int]:
        """The envs whose last reset has failed, or that have loaded a game since."""
        if self._scheduler.stepper.lockstep.is_settled():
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
    """The rewards in the envs' own types."""
    return step._rows.own_rewards()


def info_arrays(step: Step) -> dict[str, Any] | None:
    """For each key of the infos an array by env, if they are all that regular."""
    if step._records is None:
        return None if step.infos else {}
    form, data = step._records
    return form.arrays_of(data)


def unusual_rows(step: Step) -> list[int]:
    """The rows that have a `final_obs`, or that `crashed`."""
    rows = step._rows
    crashed = flag_bytes(CRASHED, rows.data)
    if 1 not in crashed:
        return [*map(rows.index_of, rows.extras)]
    return [row for row, env in enumerate(rows.ids) if crashed[row] or env in rows.extras]
