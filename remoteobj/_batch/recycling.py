"""When workers are recycled: closed, and replaced by new ones, to give back leaked memory.

`ShardProxy.replace_if_lost` starts the new worker, as it does after a crash. So a recycling that is
given up halfway is finished by the next command.

With "same_step", a worker that is due must be closed between an ending and its reset. So its steps
have `defers_reset`. One that ends an episode `is_unfinished`, until `ShardProxy.reset_ended` has
sent a `second` call, whose rows are merged with the `earlier` ones.
"""

from collections.abc import Callable

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._workers.group import WorkerGroup, wait_for_closing
from remoteobj._workers.wait import Operation, until_done


class Recycler:
    """It `is_automatic` in a batch that has `recycle_after`."""

    def __init__(
        self, group: WorkerGroup, is_automatic: bool, forget_step: Callable[[int], None]
    ) -> None:
        self._group, self._is_automatic, self._forget_step = group, is_automatic, forget_step

    def recycle(self, selection: Selection) -> Operation[None]:
        for shard, ids, _ in selection.shares:
            if len(ids) < len(shard.ids):
                raise ValueError(
                    f"{name_envs(shard.ids)} share a worker, and can only be recycled together"
                )
        yield from self._wait_until_idle(selection)
        yield from self._start_afresh(selection.shards)

    def before_reset(self, selection: Selection) -> Operation[None]:
        """For envs that are about to load or reset."""
        if self._is_automatic:
            yield from self._wait_until_idle(selection)  # Or the moment would depend on timing.
            yield from self._start_afresh(_due(selection))

    def before_step(self, selection: Selection) -> Operation[None]:
        """For envs whose step resets them if they have ended."""
        yield from self.settle(selection)
        idle = (shard for shard in _due(selection) if not shard.worker.pending)
        yield from _replace([shard for shard in idle if shard.have_all_ended()])

    def settle(self, selection: Selection, waits: bool = True) -> Operation[None]:
        """Finish the steps whose reset was deferred, even if nobody has collected them.

        Unless it `waits`, this only sends the second call of those that are answered.
        """
        for shard in selection.shards if self._is_automatic else ():
            if (call := shard.deferring) is None:
                continue
            if waits and call.id:
                yield from until_done([call])
            if call.done and call.is_unfinished:
                second = yield from self.finish(call)
                yield from until_done([second] if waits else [])

    def finish(self, call: ShardCall) -> Operation[ShardCall]:
        shard = call.shard
        if call.second is None and shard.worker is call.worker and shard.have_all_ended():
            yield from _replace([shard])
        with self._group.lock:
            call.second = call.second or shard.reset_ended(call)
        return call.second

    def _wait_until_idle(self, selection: Selection) -> Operation[None]:
        yield from self.settle(selection)
        yield from until_done(
            [c for shard in selection.shards for c in shard.worker.pending.copy()]
        )

    def _start_afresh(self, shards: list[ShardProxy]) -> Operation[None]:
        for shard in shards:
            shard.needs_reset.update(shard.ids)
            for env in shard.ids:
                self._forget_step(env)
        yield from _replace(shards)


def _due(selection: Selection) -> list[ShardProxy]:
    return [
        shard for shard, ids, _ in selection.shares if shard.is_due and len(ids) == len(shard.ids)
    ]


def _replace(shards: list[ShardProxy]) -> Operation[None]:
    yield from wait_for_closing([shard.worker for shard in shards])
    for shard in shards:
        shard.replace_if_lost()
