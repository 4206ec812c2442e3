"""Enforces `timeout` and `soft_timeout` on the command that a process is running.

Only the caller can do that, because the worker may be stuck in native code. The caller has no timer
thread, so it checks the limits whenever somebody waits for the worker or checks on it.

A call with a `timeout`
-----------------------

1. `RemoteConnection.send` sets `since`, which starts the clock. If the call waits behind others,
   the clock starts when the reply before it arrives.
2. The waiter sleeps no longer than until `next_deadline`, and then polls.
3. The poll finds no reply, so `_check_silence` calls `enforce`. That sees that the limit has
   passed.
4. `_time_out` makes sure that the worker has not just gone on to a later command, and calls
   `RemoteConnection.kill_for_timeout`. The connection is now KILLING, and ignores replies.
   `Shutdown.abort` has the backend send a signal, at which the worker writes its stack and dies. If
   it lives on for a second, it is killed.
5. A later poll finds that the process has ended. The call is LOST, with a `CallTimeout` from
   `losses.py`. `BaseProxy._run` or `Future.result` raises that error. The calls behind it get
   `WorkerDied`, or go back to their pool.

A call with a `soft_timeout`
----------------------------

Steps 1 to 3 are the same. Then `_interrupt` has the worker raise an exception in the command, and
records that in `Progress.interrupted_at`. When the reply comes, whatever it says, the connection
replaces it with `soft_timeout_error`. If the command goes on regardless, `timeout` still kills it.
If there is no `timeout`, the call fails a moment later, and the command is left running.

In a batch, the soft timeout applies to each *timed section*, which is a stretch of one env's code,
and not to the whole command. The worker then reports the error itself, as that of the one env. The
worker's half of all this is in `_host/timed_sections.py`.

What does not count
-------------------

The clock runs while the caller is elsewhere. But a poll reads before it enforces, so a reply that
has arrived is never late, and the clock restarts whenever a poll moves bytes. The clock stands
still while the worker waits for the answer to a question, and while the whole job is suspended.
"""

import math
from collections import deque
from time import monotonic
from typing import Any, NamedTuple, Protocol

from remoteobj._errors import CallTimeout
from remoteobj._wire.exceptions import Failure
from remoteobj._workers.backend import Transport
from remoteobj._workers.call import CANCELLED, BaseCall
from remoteobj._workers.connection import OpenQuestion, State

_SECTION_CHECK_SECONDS = 0.01  # How late the clock of a timed section may start.
_UNWIND_SECONDS = 1.0  # How long an interrupted command has to stop, if it has no `timeout`.
_REPEAT_SIGNAL_SECONDS = 0.5
_NO_SECTION = 0


class Progress(NamedTuple):
    """What the caller knows of the running command, besides when it last heard from the worker.

    Ctrl-C: this is immutable, so that one assignment changes all its fields together.
    """

    seconds: float = 0.0  # How long the command had run before its last question.
    section_id: int = _NO_SECTION  # The timed section that it was last seen in.
    section_limit: float = math.inf  # The value of `seconds` at which that section is overdue.
    interrupted_at: float = math.inf  # When it was interrupted for passing its soft timeout.
    began_at: float = 0.0  # The latest time at which it can have begun, or 0 if not needed yet.

    def after(self, seconds: float) -> "Progress":
        """Return the progress after the command has run for `seconds` more."""
        # Hot path: `_replace` would slow each callback.
        return Progress(self.seconds + seconds, *self[1:])

    def entering(self, section_id: int, seconds_left: float) -> "Progress":
        """Return the progress in another timed section, which has not been interrupted."""
        limit = self.seconds + seconds_left
        return Progress(self.seconds, section_id, limit, began_at=self.began_at)


NO_PROGRESS = Progress()  # Most commands end with this, for they neither ask nor come near a limit.


class TimedConnection(Protocol):
    """What `TimeLimits` needs of its `RemoteConnection`."""

    state: State
    pending: deque[BaseCall]
    question: OpenQuestion | None

    def running_call(self) -> BaseCall | None: ...
    def describe(self) -> str: ...
    def read_replies(self) -> bool: ...
    def kill_for_timeout(self, call: BaseCall, limit: float) -> None: ...


class TimeLimits:
    """The clock of one connection's running command.

    The connection is passed to each method. A field would make a reference cycle, and a process
    whose start was interrupted must end as soon as its connection is garbage.
    """

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport = transport
        self._timeout = timeout
        # When the running command's clock was last started or restarted.
        self.since = monotonic()
        self.progress = NO_PROGRESS
        self.signalled_at = self.since  # When the worker was last signalled to stop a command.
        self._protected_pids: list[int] = []  # The processes that a soft timeout leaves alone.
        self._section_check_due = math.inf  # Never, until the worker shows that it has sections.

    # What the worker reports.

    def record_processes(self, pids: list[int], has_sections: bool) -> None:
        """Take in a `ProcessReport`, which the worker sends before code with a soft timeout."""
        self._protected_pids = pids
        if has_sections:
            self._section_check_due = monotonic() + _SECTION_CHECK_SECONDS

    def progress_at_question(self, busy_seconds: float) -> Progress:
        """Return the progress of a command that has asked a question after `busy_seconds`."""
        progress = self.progress
        if progress is NO_PROGRESS:
            progress = Progress(began_at=self.since)
        return progress.after(busy_seconds)

    # When the limits pass.

    def next_deadline(self, connection: TimedConnection) -> float:
        """Return when `enforce` must next be called, even if the worker stays silent."""
        return min(
            self._hard_deadline(connection),
            self._soft_deadline(connection),
            self._section_check_due,
            monotonic() + self._timeout,  # Another thread may read a reply, so that a call begins.
        )

    def _timeout_of(self, call: BaseCall) -> float:
        return call.time_limit or self._timeout

    def _hard_deadline(self, connection: TimedConnection) -> float:
        """Return when the process is to be killed. Closing has its own limits: `shutdown.py`."""
        call = connection.running_call()
        if call is None or call.verb == "close" or connection.state is State.KILLING:
            return math.inf
        return self._deadline_for(connection, self._timeout_of(call))

    def _soft_deadline(self, connection: TimedConnection) -> float:
        """Return when the command is to be interrupted, or given up if that has been done."""
        call = connection.running_call()
        progress = self.progress
        if call is None or call.done or connection.state is not State.RUNNING:
            return math.inf
        if progress.interrupted_at == math.inf:
            limit = progress.section_limit if progress.section_id else call.soft_timeout
            return self._deadline_for(connection, limit)
        if progress.section_id or self._timeout_of(call) != math.inf:
            return math.inf
        return progress.interrupted_at + _UNWIND_SECONDS

    def _deadline_for(self, connection: TimedConnection, limit: float) -> float:
        """Return when the running command will have run for `limit` seconds."""
        seconds_left = limit - self.progress.seconds
        if connection.question and seconds_left > 0:
            return math.inf  # The command is waiting for the caller.
        return self.since + seconds_left

    # What happens then.

    def enforce(self, connection: TimedConnection) -> bool:
        """Act on the limit that the running command has passed. Return False if there is none."""
        now = monotonic()
        if now >= self._section_check_due and connection.pending:
            self._follow_section(connection, now)
        if now < self._hard_deadline(connection) and now < self._soft_deadline(connection):
            return False
        self._discount_pauses()  # This is costly, so it is done only now. It may move both limits.
        call = connection.pending[0]
        if now >= self._hard_deadline(connection):
            self._time_out(connection, call)
        elif now >= self._soft_deadline(connection):
            self._enforce_soft_timeout(connection, call)
        return True

    def _time_out(self, connection: TimedConnection, call: BaseCall) -> None:
        """Kill the worker, unless it has begun a later command, in which case `call` has ended."""
        limit = self._timeout_of(call)
        if limit == math.inf:
            limit = call.soft_timeout
        cancels = self._transport.cancel_writer()
        if cancels is None:
            connection.kill_for_timeout(call, limit)
            return
        with cancels.halting(call.id + 1, stands=lambda: connection.state is State.KILLING):
            if cancels.last_begun() <= call.id:
                connection.kill_for_timeout(call, limit)

    def _enforce_soft_timeout(self, connection: TimedConnection, call: BaseCall) -> None:
        if self.progress.interrupted_at == math.inf:
            section_id = self.progress.section_id
            self._transport.cancel(
                section_id or call.id, decide=lambda: self._interrupt(connection, call, section_id)
            )
        elif call.may_crash:  # It has ignored the interrupt, and would delay the calls behind it.
            self._time_out(connection, call)
        else:
            call.fail(_ignored_interrupt_error(connection, call))

    def _interrupt(self, connection: TimedConnection, call: BaseCall, section_id: int) -> bool:
        """Return whether the overdue code is still running, so that the worker is to be signalled.

        This is the `decide` of `Transport.cancel`, so the worker can begin nothing else meanwhile.
        """
        while not call.done and connection.read_replies():
            self.since = monotonic()
        if call.done or self._running_section()[0] != section_id:
            if section_id:
                self.progress = self.progress.entering(_NO_SECTION, math.inf)
            return False
        now = monotonic()
        self.signalled_at = now
        self.progress = self.progress._replace(interrupted_at=now)
        self._transport.interrupt_processes(self._protected_pids)
        return True

    def repeat_signal(self, connection: TimedConnection, now: float) -> None:
        """Signal the worker again, if a command that was cancelled or interrupted has not stopped.

        A signal that comes just before a blocking system call does not interrupt that system call.
        """
        call = connection.running_call()
        if call is None or now <= self.signalled_at + _REPEAT_SIGNAL_SECONDS:
            return
        if call.state is CANCELLED:
            stuck_id = call.id
        elif self.progress.interrupted_at != math.inf:
            stuck_id = self.progress.section_id or call.id
        else:
            return
        self.signalled_at = now
        self._transport.cancel(stuck_id, decide=lambda: not connection.read_replies())

    def _follow_section(self, connection: TimedConnection, now: float) -> None:
        """Look which timed section is running. Its time counts from when it is first seen."""
        self._section_check_due = now + _SECTION_CHECK_SECONDS
        section_id, limit = self._running_section()
        if section_id != self.progress.section_id:
            self._discount_pauses()
            # The command has run for this long since the time that `progress.seconds` covers.
            unreported = 0.0 if connection.question else monotonic() - self.since
            self.progress = self.progress.entering(section_id, unreported + limit)

    def _running_section(self) -> tuple[int, float]:
        """Return the id of the timed section that the worker is in, and that section's limit."""
        cancels = self._transport.cancel_writer()
        if cancels is None:
            return _NO_SECTION, math.inf
        return cancels.running_section()

    def _discount_pauses(self) -> None:
        """Take the time for which the job was suspended off the running command's time.

        Both this clock and the worker's reports count such a pause.
        """
        if not self.progress.began_at:
            self.progress = self.progress._replace(began_at=self.since)
        paused = self._transport.paused_seconds(self.progress.began_at)
        self.progress = self.progress.after(-paused)


def soft_timeout_error(connection: TimedConnection, call: BaseCall, reply: Any) -> CallTimeout:
    """Return the error for an interrupted call. Its cause shows where the command had got to."""
    error = CallTimeout(
        f"{connection.describe()} did not finish {call} within its soft_timeout of "
        f"{call.soft_timeout:g} s, and was interrupted. The object lives on.",
        killed=False,
    )
    error.__cause__ = reply.error.__cause__ if type(reply) is Failure else None
    return error


def _ignored_interrupt_error(connection: TimedConnection, call: BaseCall) -> CallTimeout:
    return CallTimeout(
        f"{connection.describe()} did not finish {call} within its soft_timeout of "
        f"{call.soft_timeout:g} s, and has ignored the interrupt. It is still busy, so later "
        "commands will wait. Pass timeout= too, to have such a worker killed.",
        killed=False,
    )
