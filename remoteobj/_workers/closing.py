"""What `close()` and the end of a `with` block promise: no work is lost, or else there is an error.

They first wait for the calls that are *owed*, which are those that the user has futures for. Then
they close the group, and raise what went wrong. Garbage collection and exit close the group
directly, and only log what goes wrong.
"""

import math
import sys
from time import monotonic
from typing import NamedTuple

from remoteobj._errors import ClosedError
from remoteobj._host.verbs import STARTUP_VERBS
from remoteobj._wire.exceptions import add_note
from remoteobj._workers import aio
from remoteobj._workers.call import BaseCall
from remoteobj._workers.connection import FINISH_SECONDS, CloseLimits
from remoteobj._workers.group import WorkerGroup, log_problems
from remoteobj._workers.wait import Operation, Wait, deadline_after, drive
from remoteobj._workers.worker import Call, Worker, is_in_callback

_COMMAND_SECONDS = 60.0  # How long each command may take, unless `close` was given a timeout.
_CHECK_SECONDS = 0.1  # How often the wait looks which commands are running.


class OrderlyClose:
    """One `close` by the user.

    Args:
        group: The workers to close.
        limits: `limits.close` is the user's timeout. It limits the wait for owed calls too.
        error: The exception that is leaving a `with` block, if there is one.
    """

    def __init__(
        self, group: WorkerGroup, limits: CloseLimits, error: BaseException | None = None
    ) -> None:
        self._group = group
        self._limits = limits
        self._deadline = deadline_after(limits.close)
        handled = error or sys.exception()
        # An error of ours would hide the one that is being handled, as in a `finally` clause.
        self._may_raise = handled is None
        is_ctrl_c = handled is not None and not isinstance(handled, Exception)
        self._may_wait = error is None and not is_ctrl_c and limits.commands is None
        self._owed: list[Call] = []

    def run(self) -> None:
        try:
            drive(self._finishing_commands())
        finally:
            drive(self._ending())

    async def run_async(self) -> None:
        try:
            await aio.drive(self._finishing_commands())
        finally:
            await aio.drive(self._ending())

    def _finishing_commands(self) -> Operation[None]:
        """Wait for the owed calls, for as long as their workers make progress."""
        group = self._group
        with group.mutex.lock:
            if group.closed or group.mutex.is_busy:
                return
            self._owed = [call for call in group.unanswered() if call.is_owed()]
        if not self._may_wait or is_in_callback(group.workers):
            return
        may_raise = self._may_raise
        self._may_raise = False  # Ctrl-C: if it ends the wait, no error of ours may replace it.
        patience = _Patience(_COMMAND_SECONDS if self._limits.close is None else math.inf)
        while monotonic() < self._deadline:
            # A worker answers in order, so it is enough to wait for its last owed call.
            last_calls = {call.worker: call for call in self._owed if call.is_owed()}
            calls = [call for worker, call in last_calls.items() if patience.lasts_for(worker)]
            if not calls:
                break
            yield Wait(calls, deadline=min(self._deadline, monotonic() + _CHECK_SECONDS))
        for call in self._owed:
            if call.is_owed():  # Its worker has had its time, and is now interrupted at once.
                call.is_given_up = True
                self._limits = self._limits._replace(commands=0.0)
        self._may_raise = may_raise

    def _ending(self) -> Operation[None]:
        """Close the group, and then raise or log what went wrong."""
        problems = yield from self._group.closing(self._limits)
        dropped = [call for call in self._owed if call.is_dropped()]
        if dropped:
            problems.append(
                ClosedError(
                    f"closing dropped {len(dropped)} command(s) that had not finished, beginning "
                    f"with {dropped[0]}. Wait for them, cancel them, or pass a longer "
                    "close(timeout=)"
                )
            )
        if not (problems and self._may_raise):
            log_problems(problems)
            return
        first, *others = problems
        for other in others:
            add_note(first, f"Also while closing: {other!r:.300}")
        raise first


class _Running(NamedTuple):
    call: BaseCall | None  # `None` if the worker is idle.
    first_seen: float


class _Patience:
    """Gives each command `seconds` to finish, from when it is first seen to be running."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._running: dict[Worker, _Running] = {}

    def lasts_for(self, worker: Worker) -> bool:
        """Return whether the worker's running command has time left."""
        worker.catch_up()
        with worker.mutex.lock:
            call = worker.connection.running_call()
        running = self._running.get(worker)
        if running is None or running.call is not call:
            running = _Running(call, first_seen=monotonic())
            self._running[worker] = running
        return monotonic() - running.first_seen < self._seconds_for(call)

    def _seconds_for(self, call: BaseCall | None) -> float:
        # If nothing is running, the owed calls wait for a pool's lease that nobody is using.
        if call is None or call.done or call.is_given_up:
            return FINISH_SECONDS
        if call.verb in STARTUP_VERBS:  # These have limits of their own.
            return math.inf
        return self._seconds
