"""Waiting for one command's calls to several shards, and making one outcome of theirs."""

from time import monotonic

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._step.rows import Rows, join
from remoteobj._wire.exceptions import add_note
from remoteobj._workers.call import DONE, LOST
from remoteobj._workers.wait import Operation, Wait, until_done

_STRAGGLER_SECONDS = 0.5  # How long a lost worker's error waits for the other workers' replies.


def gather(selection: Selection, calls: list[ShardCall], is_step: bool = False) -> Operation[None]:
    """Wait for all `calls` and raise their errors. A step that was lost is recovered in place."""
    yield Wait(calls)
    while any([call.state is not DONE for call in calls]):  # noqa: C419  # A generator is slower.
        for index, call in enumerate(calls):
            if call.state is LOST:
                calls[index] = call.shard.recover(call, call.ids if is_step else [])
        waiting = [call for call in calls if not call.done]
        if any(call.state is LOST for call in calls):
            yield from until_done(waiting, monotonic() + _STRAGGLER_SECONDS)
        elif waiting:
            yield Wait(waiting)
            continue
        return _raise_errors(calls, selection.ids)


def rows_of(selection: Selection, calls: list[ShardCall]) -> Rows:
    rows = calls[0].rows if len(calls) == 1 else join([call.rows for call in calls])
    if rows.ids == selection.ids:
        return rows
    return join(map(rows.by_env().__getitem__, selection.ids))


def _raise_errors(calls: list[ShardCall], ids: list[int]) -> None:
    """Raise the first error, a lost worker's before any other, and mention the rest on it."""
    failed = [call for call in calls if call.done and call.error is not None]
    failed.sort(key=lambda call: (call.state is not LOST, ids.index(call.ids[0])))
    if not failed:
        return
    first, others = failed[0].error, []
    assert first is not None
    for call in failed:
        call.mark_read()
        errors = {f"env {env}": error for env, error in call.errors.items()}
        for name, error in errors.items() or [(name_envs(call.ids), call.error)]:
            if error is not first:
                others.append(f"{name}: {error!r:.200}")
    if others:
        add_note(first, f"{len(others)} more failed, such as " + "; ".join(others[:3]))
    raise first
