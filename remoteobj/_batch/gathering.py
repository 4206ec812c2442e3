"""Waiting for the calls that one command has sent to several shards, and joining their outcomes.

Every command that goes by message waits in `gather`, so this is where a lost worker is noticed,
and where a step that was lost with its worker is recovered.
"""

from time import monotonic

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._step.rows import Rows, join
from remoteobj._wire.exceptions import add_note
from remoteobj._workers.call import DONE, LOST
from remoteobj._workers.wait import Operation, Wait, until_done

_STRAGGLER_SECONDS = 0.5  # How long a lost worker's error waits for the other workers' replies.
_MOST_OTHER_ERRORS = 3  # How many of the errors that are not raised are quoted.


def gather(selection: Selection, calls: list[ShardCall], is_step: bool = False) -> Operation[None]:
    """Wait for all `calls`, and raise their errors.

    If a call is LOST, its worker is restarted if it may be. If the calls are those of a step, the
    lost call is then replaced in `calls` by a call that gets the step's rows from the new worker.
    """
    yield Wait(calls)  # A wait also ends as soon as one of its calls is LOST.
    # Hot path: a list is faster here than a generator.
    while any([call.state is not DONE for call in calls]):  # noqa: C419
        for index, call in enumerate(calls):
            if call.state is LOST:
                stepping_ids = call.ids if is_step else []
                calls[index] = call.shard.recover(call, stepping_ids)

        waiting = [call for call in calls if not call.done]
        if any(call.state is LOST for call in calls):
            # The command has failed. The other workers' results should reach `batch.last`, but a
            # worker that hangs must not hide the error.
            yield from until_done(waiting, monotonic() + _STRAGGLER_SECONDS)
        elif waiting:
            yield Wait(waiting)
            continue
        _raise_first_error(calls, selection.ids)
        return


def rows_of(selection: Selection, calls: list[ShardCall]) -> Rows:
    """The rows that `calls` have got, in the order of the selection's envs."""
    rows = calls[0].rows if len(calls) == 1 else join([call.rows for call in calls])
    if rows.ids == selection.ids:
        return rows
    by_env = rows.by_env()
    return join([by_env[env] for env in selection.ids])


def _raise_first_error(calls: list[ShardCall], ids: list[int]) -> None:
    """Raise the first error, if any, with a note of the others. A lost worker's comes first."""
    failed = [call for call in calls if call.done and call.error is not None]
    if not failed:
        return
    failed.sort(key=lambda call: (call.state is not LOST, ids.index(call.ids[0])))
    first = failed[0].error
    assert first is not None

    others = []
    for call in failed:
        call.mark_read()
        errors: dict[str, Exception | None]
        if call.errors:
            errors = {f"env {env}": error for env, error in call.errors.items()}
        else:  # The call has failed as a whole.
            errors = {name_envs(call.ids): call.error}
        for envs, error in errors.items():
            if error is not first:
                others.append(f"{envs}: {error!r:.200}")
    if others:
        examples = "; ".join(others[:_MOST_OTHER_ERRORS])
        add_note(first, f"{len(others)} more failed, such as {examples}")
    raise first
