"""Taking and restoring snapshots of envs.

A snapshot of an env has two halves. One is an idle fork of the env's worker, which `_copying`
makes. The other is what the caller knew of the env at that moment, its `SavedEnv`. To restore a
snapshot, the idle fork is forked again, and the new copy takes the place of the env's process.
`_batch/__init__.py` follows a restore from end to end.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn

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

# What the error adds if a snapshot's process has died.
_ADVICE = "It cannot be restored any more; the batch is as it was."


class _CopiedEnv(NamedTuple):
    """One env of a snapshot."""

    worker: Worker  # The idle fork.
    saved: SavedEnv


class Snapshot(Unique):
    """Exact copies of some envs, which `batch.snapshot()` returns and `batch.restore()` takes.

    It can be restored any number of times, but only in the batch that it is from. `len(snapshot)`
    is its number of envs.

    A snapshot keeps an idle process for each env. Those end when you close the snapshot, leave its
    `with` block or drop it, and when its batch is closed.
    """

    def __init__(self, group: WorkerGroup, envs: Sequence[_CopiedEnv]) -> None:
        self._group = group
        self._envs = envs
        self._finalizer = weakref.finalize(self, _begin_closing, [env.worker for env in envs])
        self._finalizer.atexit = False  # At exit, closing the batch ends them.

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a Snapshot cannot be pickled or copied, because it is a set of processes. To resume "
            "a run in another process, use Episodes and its state_dict()"
        )

    def close(self) -> None:
        """End the snapshot's processes. It cannot be restored afterwards."""
        drive(retire([env.worker for env in self._envs]))
        self._finalizer.detach()  # Ctrl-C: this comes last, so an interrupted close is finished.

    def _is_closed(self) -> bool:
        if not self._finalizer.alive:
            return True
        return any(env.worker.connection.ending for env in self._envs)

    def __len__(self) -> int:
        return len(self._envs)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ids = [env.saved.latest.ids[0] for env in self._envs]
        state = "closed" if self._is_closed() or self._group.closed else "open"
        return f"<Snapshot of {name_envs(ids)}: {state}>"


def take(scheduler: Scheduler, selection: Selection) -> Operation[Snapshot]:
    """Fork the worker of each env in `selection`."""
    shards = _copyable_shards(scheduler, selection)
    saved: dict[ShardProxy, SavedEnv] = {}

    def save(shard: ShardProxy) -> None:
        # This runs as the worker reports its fork, so both halves are of the same moment.
        saved[shard] = shard.save()

    orders = []
    for shard in shards:
        order = CopyOrder(
            source=shard.worker,
            label=Label(f"the snapshot of {name_envs(shard.ids)}", shard.ids, _ADVICE),
            is_snapshot=True,
            on_copied=partial(save, shard),
            find_context=EnvShard.context,
        )
        orders.append(order)
    with new_copies(scheduler.group) as copies:
        yield from copy_workers(scheduler.group, orders, copies)
        envs = [_CopiedEnv(copy, saved[shard]) for copy, shard in zip(copies, shards, strict=True)]
        return Snapshot(scheduler.group, envs)


def restore(
    scheduler: Scheduler, selection: Selection, snapshot: Snapshot, seeds: list[int | None] | None
) -> Operation[Step]:
    """Replace the process of each env in `selection` by a new copy of the snapshot's."""
    group = scheduler.group
    shards = _copyable_shards(scheduler, selection)
    sources = _sources_for(snapshot, group, len(shards))
    orders = [
        CopyOrder(source.worker, shard.worker.connection.label)
        for source, shard in zip(sources, shards, strict=True)
    ]
    with new_copies(group) as copies:
        # All the copies are made first, so that the batch is unchanged if one of them fails.
        yield from copy_workers(group, orders, copies)
        group.check_open()
        scheduler.first_ready.discard(selection)
        replacements = [
            shard.restore(copy, source.saved)
            for shard, copy, source in zip(shards, copies, sources, strict=True)
        ]
    yield from started(replacements)
    if seeds is not None:
        yield from scheduler.reseed(selection, seeds)
    return scheduler.last(selection)


def _begin_closing(workers: Sequence[Worker]) -> None:
    """Close a dropped snapshot's workers without waiting, since this runs in a finalizer."""
    for worker in workers:
        worker.close()


def _copyable_shards(scheduler: Scheduler, selection: Selection) -> list[ShardProxy]:
    """Each env's shard. A fork copies a whole worker, so the env must be alone in its shard."""
    scheduler.group.check_open()
    shards = [scheduler.shard_of[env] for env in selection.ids]
    for shard in shards:
        scheduler.group.check_can_copy(shard.worker)
        if len(shard.ids) > 1:
            raise cannot_copy(f"{name_envs(shard.ids)} share a worker: leave out workers=")
    return shards


def _sources_for(snapshot: Snapshot, group: WorkerGroup, count: int) -> Sequence[_CopiedEnv]:
    """For each of `count` envs, the env of the snapshot that it is to be a copy of."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"restore() takes what snapshot() returned, not {snapshot!r:.80}")
    if snapshot._group is not group:
        raise ValueError("this snapshot is of another batch, and can be restored only in that one")
    if snapshot._is_closed():
        raise ClosedError("this snapshot is closed; take a new one")
    if len(snapshot) == count:
        return snapshot._envs
    if len(snapshot) == 1:
        return [snapshot._envs[0]] * count
    raise ValueError(
        f"a snapshot of {len(snapshot)} envs cannot be restored into {count}: it must be of as "
        "many, or of one. Use a view, such as batch[:2].restore(snapshot)"
    )
