"""The caller's side of snapshots and clones: it orders workers to copy themselves.

Each new copy is an *unassigned* `Worker`: it belongs to a group, which closes it in the end, but it
serves no env or proxy. A snapshot stays unassigned. Any other copy soon hands its process to one of
the group's regular workers, by a `Replacement`. `forking.py` is the worker's side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from remoteobj._workers.call import quiet
from remoteobj._workers.connection import Label
from remoteobj._workers.group import WorkerGroup, retire
from remoteobj._workers.wait import Operation, drive, until_done
from remoteobj._workers.worker import Call, Replacement, Worker


class CopyOrder(NamedTuple):
    """Describes one copy that is to be made."""

    source: Worker
    label: Label  # What errors call the copy.
    is_snapshot: bool = False  # A snapshot runs nothing, and is only there to be copied again.
    # Runs in the caller as the source's reply arrives, and so before any later reply is handled.
    on_copied: Callable[[], object] | None = None
    # Runs in the source. Given its object, it finds the context in which to run the user's hooks.
    find_context: Callable[[Any], Context | None] | None = None


@contextmanager
def new_copies(group: WorkerGroup) -> Iterator[list[Worker]]:
    """Give a list for `copy_workers` to fill. If the block fails, end the copies in the list.

    A copy that a queued `Replacement` is waiting to use is not ended.
    """
    copies: list[Worker] = []
    try:
        yield copies
    except BaseException:
        wanted = _awaited_by_replacements(group)
        unused = [copy for copy in copies if copy not in wanted and not copy.connection.ending]
        for copy in unused:
            copy.connection.kill()
        # Wait until they are gone, because only the last living copy closes the object.
        drive(retire(unused))
        raise


def _awaited_by_replacements(group: WorkerGroup) -> set[Worker]:
    copies = set()
    for worker in group.workers:
        for entry in worker.queue.copy():  # Another thread may change the queue.
            if isinstance(entry, Replacement) and entry.copy is not None:
                copies.add(entry.copy)
    return copies


def copy_workers(
    group: WorkerGroup, orders: Sequence[CopyOrder], copies: list[Worker]
) -> Operation[None]:
    """Make a copy for each order, and resume those that are not snapshots.

    Args:
        group: The group to which the copies will belong.
        orders: The copies to make. The sources work on them at the same time.
        copies: The list from `new_copies`. Each copy is added as soon as it has a `Worker`, so that
            it is ended if this fails or is interrupted.
    """
    fork_calls: list[Call] = []
    to_resume: list[Worker] = []
    for order in orders:
        fork_calls.append(_submit_fork(group, order, copies))
        if not order.is_snapshot:
            to_resume.append(copies[-1])
    yield from until_done(fork_calls)
    failed = _first_failed(fork_calls)

    if failed is None:
        # Resuming is a command of its own, so a hook that fails or hangs there costs only the copy.
        resume_calls = [copy.submit(quiet(Call(copy, "resume"))) for copy in to_resume]
        yield from until_done(resume_calls)
        failed = _first_failed(resume_calls)

    if failed is not None:
        yield from _wait_for_middle_processes([call.worker for call in fork_calls])
        failed.collect()  # This raises its error.


def _submit_fork(group: WorkerGroup, order: CopyOrder, copies: list[Worker]) -> Call:
    """Add a worker with no process yet to `copies`, and ask the source to fork that process."""
    order.source.restart_if_lost()
    address = group.expect_copy(order.source, order.label, order.is_snapshot, copies)
    arguments = *address, order.is_snapshot, order.find_context
    call = quiet(Call(order.source, "copy", "", (arguments, {})))
    call.on_reply = partial(_on_forked, copies[-1], order)
    return order.source.submit(call)


def _on_forked(copy: Worker, order: CopyOrder, call: Call, pid: int) -> None:
    """Record the source's reply, which says that `copy` now has a process."""
    assert call.connection is not None
    copy.connection.record_built(pid, call.connection.class_name)
    copy.origin = order.source.origin
    if order.on_copied:
        order.on_copied()


def _first_failed(calls: list[Call]) -> Call | None:
    for call in calls:
        if call.error is not None:
            return call
    return None


def _wait_for_middle_processes(sources: list[Worker]) -> Operation[None]:
    """Wait until the process between each source and its copy is gone.

    A source reaps that process before it takes its next command. So this sends each source a
    command that does nothing: a "release" of no references.
    """
    calls = [source.submit(quiet(Call(source, "release"))) for source in sources]
    yield from until_done(calls)
