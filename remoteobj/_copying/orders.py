"""The caller's side of copying workers: see `_copying/forking.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any, NamedTuple

from remoteobj._workers.call import Call, quiet
from remoteobj._workers.connection import Label
from remoteobj._workers.group import WorkerGroup, retire
from remoteobj._workers.wait import Operation, drive, until_done
from remoteobj._workers.worker import Replacement, Worker


class CopyOrder(NamedTuple):
    source: Worker
    label: Label
    is_snapshot: bool = False  # It runs nothing, and is only there to be copied again.
    on_copied: Callable[[], object] | None = None  # Runs in the order of the source's replies.
    # Runs in the source. Given its object, it finds the context in which to run the hooks.
    find_context: Callable[[Any], Context | None] | None = None


@contextmanager
def new_copies(group: WorkerGroup) -> Iterator[list[Worker]]:
    """A list for copies. If the block fails, those that no replacement waits to use are ended."""
    copies: list[Worker] = []
    try:
        yield copies
    except BaseException:
        entries = [entry for worker in group.workers for entry in worker.queue.copy()]
        wanted = {entry.copy for entry in entries if isinstance(entry, Replacement)}
        unused = [each for each in copies if each not in wanted and not each.connection.ending]
        for copy in unused:
            copy.connection.kill()
        drive(retire(unused))  # So that none is still there when the object is to be closed.
        raise


def copy_workers(
    group: WorkerGroup, orders: Sequence[CopyOrder], copies: list[Worker]
) -> Operation[None]:
    """Add a copy for each order to `copies`, and to the group's `spares`."""
    forks: list[Call] = []
    running: list[Worker] = []
    for order in orders:
        order.source.restart_if_lost()
        address = group.expect_copy(order.source, order.label, order.is_snapshot, copies)
        arguments = *address, order.is_snapshot, order.find_context
        call = quiet(Call(order.source, "copy", "", (arguments, {})))
        call.on_reply = _noting(copies[-1], order)
        forks.append(order.source.submit(call))
        running += () if order.is_snapshot else copies[-1:]
    yield from until_done(forks)
    calls = forks
    if all(call.error is None for call in forks):
        # A command of their own, so that a hook which fails or hangs there costs only the copy.
        calls = [copy.submit(quiet(Call(copy, "resume"))) for copy in running]
        yield from until_done(calls)
    if failed := [call for call in calls if call.error is not None]:
        # A source answers again once the process between it and its copy is gone.
        yield from until_done([c.worker.submit(quiet(Call(c.worker, "release"))) for c in forks])
        failed[0].collect()


def _noting(copy: Worker, order: CopyOrder) -> Callable[[Call, int], None]:
    def note(call: Call, pid: int) -> None:
        copy.connection.note_built(pid, call.connection.class_name)
        copy.origin = order.source.origin
        if order.on_copied:
            order.on_copied()

    return note
