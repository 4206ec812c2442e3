"""The caller's side of copying workers: see `_backends/posix/forking.py`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from remoteobj._workers.group import WorkerGroup, retire
from remoteobj._workers.remote_worker import RemoteWorker
from remoteobj._workers.wait import Operation, drive
from remoteobj._workers.worker import Call, Worker, WorkerLabel


class CopyOrder(NamedTuple):
    source: Worker
    label: WorkerLabel
    is_snapshot: bool = False  # It runs nothing, and is only there to be copied again.
    on_copied: Callable[[], object] | None = None  # Runs in the order of the source's replies.
    first_call: tuple[str, tuple[Any, ...]] | None = None  # A method, and its arguments.


def copy_workers(group: WorkerGroup, orders: Sequence[CopyOrder]) -> Operation[list[Worker]]:
    """Make all the copies, among the group's `spares`, or else none."""
    copies: list[Worker] = []
    calls: list[Call] = []
    try:
        for order in orders:
            assert isinstance(order.source, RemoteWorker)
            address = group.expect_copy(order.source, order.label, order.is_snapshot, copies)
            copy = copies[-1]
            calls.append(call := Call(order.source, "copy", ""))
            call.on_value, call.logs_if_unread = _noting(copy, order), False
            order.source.submit(call, "copy", "", (*address, order.is_snapshot), {})
            if order.first_call:
                method, args = order.first_call
                calls.append(call := Call(copy, "copy", ""))
                call.logs_if_unread = False
                copy.submit(call, "call", method, args, {})
        # One by one, for a copy that was never made answers nothing.
        for call in calls:
            yield (call,), 1, math.inf
            call.collect()
    except BaseException:
        for copy in copies:
            copy.kill()
        group.dismiss(copies)
        drive(retire(copies))  # So that none is still there when the object is to be closed.
        raise
    return copies


def _noting(copy: Worker, order: CopyOrder) -> Callable[[Call, int], None]:
    def note(call: Call, pid: int) -> None:
        copy.pid, copy.class_name = pid, order.source.class_name
        if order.on_copied:
            order.on_copied()

    return note
