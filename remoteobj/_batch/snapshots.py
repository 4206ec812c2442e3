"""Snapshots of envs. Each is an idle fork of the env's worker, and restoring forks that again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.results import Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import SavedEnv, ShardProxy
from remoteobj._copying.orders import CopyOrder, copy_workers, new_copies
from remoteobj._envs.shard import EnvShard
from remoteobj._errors import ClosedError
from remoteobj._workers.backend import cannot_copy
from remoteobj._workers.connection import Label
from remoteobj._workers.group import Unique, WorkerGroup, retire, started
from remoteobj._workers.wait import Operation, drive
from remoteobj._workers.worker import Worker

_ADVICE = "It cannot be restored any more; the batch is as it was."


class _Part(NamedTuple):
    """One env of a snapshot."""

    worker: Worker
    saved: SavedEnv


class Snapshot(Unique):
    """Exact copies of some envs, for `restore`. Closing or dropping it, or its batch, ends it."""

    def __init__(self, group: WorkerGroup, parts: Sequence[_Part]) -> None:
        self._group, self._parts = group, parts
        self._dismiss = weakref.finalize(self, _dismiss, [part.worker for part in parts])
        self._dismiss.atexit = False

    def close(self) -> None:
        """End its processes."""
        drive(retire([part.worker for part in self._parts]))
        self._dismiss.detach()  # Only now, in case that is interrupted.

    def _is_closed(self) -> bool:
        return not self._dismiss.alive or any(part.worker.connection.ending for part in self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ids = [env for part in self._parts for env in part.saved.latest.ids]
        is_open = not (self._is_closed() or self._group.closed)
        return f"<Snapshot of {name_envs(ids)}: {'open' if is_open else 'closed'}>"


def take(scheduler: Scheduler, selection: Selection) -> Operation[Snapshot]:
    shards, saved = _shards(scheduler, selection), dict[ShardProxy, SavedEnv]()

    def save(shard: ShardProxy) -> None:
        saved[shard] = shard.save()

    orders = []
    for shard in shards:
        label = Label(f"the snapshot of {name_envs(shard.ids)}", shard.ids, _ADVICE)
        orders.append(CopyOrder(shard.worker, label, True, partial(save, shard), EnvShard.context))
    with new_copies(scheduler.group) as copies:
        yield from copy_workers(scheduler.group, orders, copies)
        return Snapshot(scheduler.group, list(map(_Part, copies, map(saved.__getitem__, shards))))


def restore(
    scheduler: Scheduler, selection: Selection, snapshot: Snapshot, seeds: list[int | None] | None
) -> Operation[Step]:
    group, shards = scheduler.group, _shards(scheduler, selection)
    parts = _parts_for(snapshot, group, len(shards))
    orders = [CopyOrder(parts[n].worker, s.worker.connection.label) for n, s in enumerate(shards)]
    with new_copies(group) as copies:
        yield from copy_workers(group, orders, copies)  # All of them, before the batch changes.
        group.check_open()
        scheduler.first_ready.forget(selection)
        replacements = [shard.restore(copies[n], parts[n].saved) for n, shard in enumerate(shards)]
    yield from started(replacements)
    if seeds is not None:
        yield from scheduler.reseed(selection, seeds)
    return scheduler.last(selection)


def _dismiss(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.close()


def _shards(scheduler: Scheduler, selection: Selection) -> list[ShardProxy]:
    scheduler.group.check_open()
    shards = [scheduler.shard_of[env] for env in selection.ids]
    for shard in shards:
        scheduler.group.check_can_copy(shard.worker)
        if len(shard.ids) > 1:
            raise cannot_copy(f"{name_envs(shard.ids)} share a worker: leave out workers=")
    return shards


def _parts_for(snapshot: Snapshot, group: WorkerGroup, count: int) -> Sequence[_Part]:
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"restore() takes what snapshot() returned, not {snapshot!r:.80}")
    if snapshot._group is not group:
        raise ValueError("this snapshot is of another batch, and can be restored only in that one")
    if snapshot._is_closed():
        raise ClosedError("this snapshot is closed; take a new one")
    if len(snapshot) not in (1, count):
        raise ValueError(
            f"a snapshot of {len(snapshot)} envs cannot be restored into {count}: it must be of as "
            "many, or of one. Use a view, such as batch[:2].restore(snapshot)"
        )
    return snapshot._parts if len(snapshot) == count else [*snapshot._parts] * count
