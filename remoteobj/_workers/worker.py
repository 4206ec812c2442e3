"""`Worker`: one place in a proxy, pool or batch, which outlives the processes that fill it.

Calls go straight to its connection, unless a `Replacement` is in its queue. Then they wait behind
that, so none can overtake it. Whoever waits for one of them moves the queue on, by `poll`.
"""

import logging
import math
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from remoteobj._errors import CallCancelled, ClosedError
from remoteobj._host.protocol import Built
from remoteobj._wire.serialize import PICKLING_ERRORS, Pickled, serialization_error
from remoteobj._workers.call import CANCELLED, LOST, NEW, Call, quiet
from remoteobj._workers.connection import FINISH_SECONDS, USUAL_LIMITS, CloseLimits, Connection
from remoteobj._workers.loans import check_not_in_callback, collecting_loans, grant

if TYPE_CHECKING:
    from remoteobj._pool.balancer import Balancer

log = logging.getLogger("remoteobj")

# Fills in the "setup" call that a new object gets first. It runs just as that takes over, after
# every reply of the former object's, and again if it is interrupted.
Prepare = Callable[[Call], None]


class Mutex:
    """Under its lock, only a signal or log handler can find it busy."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_busy = False  # A message is being sent or read.


def reentry_error() -> RuntimeError:
    return RuntimeError(
        "this proxy or batch was used from a signal or log handler while it was sending or reading "
        "a message; the handler's command was not run. Set a flag there, and act on it afterwards"
    )


class Owner(Protocol):
    """What a worker needs of its group."""

    closed: str | None
    unread_errors: dict[object, str]

    def connect(self, worker: "Worker", build: Call) -> Connection:
        """Start an empty process, and fill in the call that builds its object."""


class Reason(Enum):
    START = auto()
    CRASH = auto()
    RESTART = auto()  # Commands that are still running are interrupted, as by `close`.
    RECYCLE = auto()  # They may take their time, unless nobody waits for them any more.
    RESTORE = auto()


@dataclass
class Replacement:
    reason: Reason
    build: Call
    setup: Call
    prepare: Prepare | None
    copy: "Worker | None"  # Its process takes over, and it gets the former process in return.
    held_up_by: Call | None = None  # The running command of the former's that nobody waits for,
    held_up_since = 0.0  # and when that was first seen.


class DroppedRef(weakref.ref[Any]):
    """Its callback queues it. That runs no Python code, so it cannot swallow a Ctrl-C."""

    number: int


class Worker:
    def __init__(
        self, owner: Owner, connection: Connection, mutex: Mutex, is_remote: bool, origin: int = 0
    ) -> None:
        self.connection, self.mutex, self.is_remote = connection, mutex, is_remote
        self.origin = origin  # The index of its factory, which a restore may change.
        self.queue: deque[Call | Replacement] = deque()
        self.needs_poll = False  # There is work that no pipe will announce.
        self.contended = False  # Threads have been seen to read each other's replies.
        self.prepare: Prepare | None = None  # Unless a replacement has its own.
        self.before_command: Callable[[], None] | None = None
        self.balancer: Balancer | None = None  # In a pool.
        self.max_restarts: float = 0
        self.restarts = 0
        self.restarts_in_a_row = 0  # Cleared by whoever sees the new object do well.
        # Methods that were called with arguments, and that a new object does not get again.
        self.unrepeated_calls: set[str] = set()
        self.failed_starts = 0  # How many processes in a row, before this one, failed to start.
        self.dropped: deque[DroppedRef] = deque()  # Kept objects that it has yet to let go of.
        self.referenced: set[DroppedRef] = set()
        self.unread_errors, self._owner = owner.unread_errors, owner

    def submit(self, call: Call) -> Call:
        """Send a command. All that goes wrong with it is reported through `call`."""
        mutex = self.mutex
        with mutex.lock:
            if mutex.is_busy:
                raise reentry_error()
            if self.before_command:
                self.before_command()
            if self.connection.question and call.verb != "release":
                check_not_in_callback([self])
            if self.dropped and call.verb != "release":
                self.release_dropped()
            if self.connection.exit:
                self.restart_if_lost()
            if self.queue:
                self.poll()
            try:
                mutex.is_busy = self.is_remote
                must_poll = self._enqueue(call) if self.queue else self.connection.send(call)
            finally:
                mutex.is_busy = False
            if must_poll:
                self.poll()
        return call

    def poll(self) -> bool:
        """Read once without blocking, and move the queue on. Return whether any bytes moved."""
        mutex = self.mutex
        with mutex.lock:
            if mutex.is_busy:
                raise reentry_error()
            try:
                self.needs_poll = mutex.is_busy = True
                moved = self.connection.poll()
                if self.queue:
                    self._advance()
                self.needs_poll = mutex.is_busy = False
            except BaseException as error:
                mutex.is_busy = False
                traceback.clear_frames(error.__traceback__)  # They may hold a half-started process.
                self._wake_all()  # Other waiters must take over.
                raise
            if self.balancer:
                self.balancer.run_if_due(self)
        return moved

    def catch_up(self) -> None:
        """Read all that has arrived, unless a handler has interrupted that very work."""
        if self.is_remote:
            with self.mutex.lock:
                while not self.mutex.is_busy and self.poll():
                    pass

    def unanswered(self) -> list[Call]:
        with self.mutex.lock:
            queued = [each.setup if isinstance(each, Replacement) else each for each in self.queue]
            return [*self.connection.pending, *queued]

    def cancel(self, call: Call) -> bool:
        """Return whether the call is CANCELLED."""
        with self.mutex.lock:
            if not call.done and call.can_cancel:
                self.exclusively(self._cancel, call)
            return call.state is CANCELLED

    def release_dropped(self) -> None:
        """Tell the process which of its kept objects nobody refers to any more."""
        with self.mutex.lock:
            dropped = self.dropped.copy()
            if dropped and self.connection.exit is None and self.connection.ending is None:
                numbers = tuple(each.number for each in dropped)
                self.submit(quiet(Call(self, "release", "", (numbers, {}))))
            for _ in range(min(len(dropped), len(self.dropped))):
                self.referenced.discard(self.dropped.popleft())

    def replace(
        self, reason: Reason, prepare: Prepare | None = None, copy: "Worker | None" = None
    ) -> Replacement:
        """After the commands so far, close the object, and go on with one in a new process."""
        replacement = self._new_replacement(reason, prepare, copy)
        self.exclusively(self._queue_up, replacement)
        return replacement

    def is_leaving(self, connection: Connection) -> bool:
        """Whether a new command would not reach `connection`, because that is or will be closed."""
        if connection is not self.connection or connection.ending:
            return True
        return any(isinstance(entry, Replacement) for entry in list(self.queue))

    def _queue_up(self, entry: Call | Replacement) -> None:
        self.needs_poll = True
        self.queue.append(entry)

    def may_restart(self) -> bool:
        if self._owner.closed:
            return False
        return self.connection.is_loss_expected or self.restarts_in_a_row < self.max_restarts

    def restart_if_lost(self) -> None:
        with self.mutex.lock:
            lost = self.connection
            if lost.exit and self.may_restart() and not self.queue:
                self.poll()
                self.replace(Reason.CRASH)
                in_a_row = None if lost.is_loss_expected else self.restarts_in_a_row
                self.log_restart(lost.explain_loss(), in_a_row)

    def log_restart(self, cause: Exception, in_a_row: int | None) -> None:
        """`in_a_row` is `None` for a restart that does not count towards `max_restarts`."""
        limit = f" of at most {self.max_restarts}" if self.max_restarts < math.inf else ""
        count = "" if in_a_row is None else f" ({in_a_row}{limit} in a row)"
        advice = ""
        if self.unrepeated_calls:
            methods = ", ".join(f"{path}()" for path in sorted(self.unrepeated_calls))
            advice = (
                f"\nEarlier calls of {methods} are not repeated in the new worker. "
                "If one of them is a setting, send it with broadcast(), which is repeated."
            )
        log.warning("restarting a worker%s: %s%s", count, cause, advice)

    def replace_first(self, reason: Reason, prepare: Prepare) -> None:
        """For `on_reply`, when the process has declined that command, and so all later ones."""
        connection = self.connection
        replacement = self._new_replacement(reason, prepare)
        again = [c for c in connection.pending if c.arguments is not None and c.verb != "close"]
        staying = deque(c for c in connection.pending if c.arguments is None or c.verb == "close")
        queue = deque[Call | Replacement]([replacement, *again, *self.queue])
        connection.pending, self.queue, self.needs_poll = staying, queue, True
        for call in again:
            call.state = call.state if call.done else NEW

    def close(self, limits: CloseLimits = USUAL_LIMITS) -> Call:
        """Begin to close the object. The call that is returned is done when its process is gone."""
        return self.exclusively(lambda: self.connection.close(self, limits))  # type: ignore[no-any-return]

    def abandon(self) -> None:
        """`end`, for a user who wants to hear nothing more of its calls."""
        with self.mutex.lock:
            self.exclusively(lambda: [*map(quiet, self.unanswered())])
            self.end()

    def end(self, reason: str = "", kills: bool = True) -> None:
        """Give the process up at once. Every call that is left fails with `ClosedError`."""
        with self.mutex.lock:
            if kills:
                self.connection.kill()
            self.connection.disown(reason)
            self._fail_queue(error := ClosedError(reason or "the worker was closed"))
            if self.balancer:
                self.balancer.fail_backlog(error)

    def exclusively(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with self.mutex.lock:
            if self.mutex.is_busy:
                raise reentry_error()
            if self.before_command:
                self.before_command()
            try:
                self.mutex.is_busy = self.is_remote
                result = action(*arguments)
            finally:
                self.mutex.is_busy = False
            if self.queue:
                self.poll()
            return result

    def _enqueue(self, call: Call) -> bool:
        if pickle_now(call):  # Their owner may change them meanwhile.
            call.encode = Call.encode
            self._queue_up(call)
        return False

    def _cancel(self, call: Call) -> None:
        if call.state is NEW:
            quiet(call).fail(CallCancelled(f"{call} was cancelled"), CANCELLED)
        else:
            self.connection.cancel(call)

    def _new_replacement(
        self, reason: Reason, prepare: Prepare | None, copy: "Worker | None" = None
    ) -> Replacement:
        build, setup = quiet(Call(self, "build")), quiet(Call(self, "setup"))
        build.on_reply = _note_built
        return Replacement(reason, build, setup, prepare or self.prepare, copy)

    def _advance(self) -> None:
        while self.queue and (not self._owner.closed or self._owes_futures()):
            entry = self.queue[0]
            if isinstance(entry, Call):
                if not entry.done and not (entry.connection is self.connection and self.is_remote):
                    self.connection.send(entry)
                self.queue.popleft()
            elif not self._make_way(entry) or (
                self.queue[0] is entry and not self._take_over(entry)
            ):
                return
        if self.queue:
            self._fail_queue(ClosedError(self._owner.closed))

    def _owes_futures(self) -> bool:
        return any(isinstance(c, Call) and c.is_owed() for c in self.queue)

    def _make_way(self, replacement: Replacement) -> bool:
        """Close the former object, whose port or lock the new one may need. Say if it is gone."""
        former = self.connection
        if replacement.reason is Reason.RECYCLE and former.pending and not former.ending:
            if not _is_held_up(replacement, former):
                return False
            former.close(self, CloseLimits(commands=0.0))
        # A copy needs nothing of the former's, but a step could still write where the copy does.
        if former.exit is None and (replacement.copy is None or former.pending):
            former.close(self)
        return former.exit is not None or not former.ending

    def _take_over(self, replacement: Replacement) -> bool:
        reason, copy, former = replacement.reason, replacement.copy, self.connection
        if replacement.prepare:
            replacement.prepare(replacement.setup)
        else:
            replacement.setup.succeed(None)
        if copy:
            former.close(copy)
            new, calls = copy.connection, [replacement.setup]
        else:
            calls = [replacement.build, replacement.setup]
            try:
                new = self._owner.connect(self, replacement.build)
            except Exception as error:  # Such as too many open files. The next command tries again.
                self._fail_queue(error)
                self.queue.append(self._new_replacement(reason, replacement.prepare))
                return False
        queue = deque[Call | Replacement]([*calls, *list(self.queue)[1:]])
        # No call comes between these lines, and so no interrupt.
        self.connection, self.queue = new, queue
        if copy:
            copy.connection, self.origin = former, copy.origin
        self.failed_starts = self.failed_starts + 1 if former.has_failed_to_start else 0
        if reason is Reason.CRASH:
            self.restarts += 1
            if not former.is_loss_expected:
                self.restarts_in_a_row += 1
        elif reason is not Reason.RECYCLE:
            self.restarts_in_a_row = 0
        self._wake_all()  # They are watching the former's pipes.
        return True

    def _fail_queue(self, error: Exception) -> None:
        while self.queue:
            entry = self.queue[0]
            for call in [entry] if isinstance(entry, Call) else [entry.build, entry.setup]:
                if not call.done:
                    quiet(call).fail(error, LOST)
            self.queue.popleft()

    def _wake_all(self) -> None:
        for call in self.unanswered():
            call.wake()


def _is_held_up(replacement: Replacement, former: Connection) -> bool:
    """Whether a command that nobody waits for has had its time to finish, and may be stuck."""
    running = former.pending[0]
    if not (running.is_given_up or running.done):
        return False
    if replacement.held_up_by is not running:
        replacement.held_up_since = monotonic()
        replacement.held_up_by = running
    return monotonic() - replacement.held_up_since > FINISH_SECONDS


def pickle_now(call: Call) -> bool:
    """Copy its arguments, and grant it the loans among them. Return whether that worked."""
    try:
        if type(call.arguments) is not Pickled:
            with collecting_loans() as loans:
                call.arguments = Pickled(call.arguments)
            grant(call, loans)
    except PICKLING_ERRORS as error:
        call.fail(serialization_error(f"pickle the arguments of {call}", error))
    return not call.done


def _note_built(call: Call, built: Built) -> None:
    call.connection.note_built(built.pid, built.class_name)
