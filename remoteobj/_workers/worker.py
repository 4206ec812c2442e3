"""`Worker`: one place in a proxy, pool or batch, which outlives the processes that fill it.

Calls normally go straight to the worker's connection. To get a new process, a `Replacement` is put
in the worker's queue, and later calls wait behind it, so that none can overtake it. Whoever waits
for any of them moves the queue on, by `poll`. A replacement has three steps:

1. `_make_way` closes the former object, and waits until its process is gone.
2. `_take_over` starts a new process, and puts two calls at the front of the queue: "build", which
   runs the factory, and "setup", which repeats the settings.
3. `_advance` sends those two, and then the calls that have waited.

A worker's very first process is started in the same way.
"""

import logging
import math
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import Any, Protocol, TypeVar, cast

from remoteobj._errors import CallCancelled, ClosedError
from remoteobj._host.protocol import Built
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._workers.call import CANCELLED, LOST, NEW, BaseCall, UnreadErrors, quiet
from remoteobj._workers.connection import (
    FINISH_SECONDS,
    USUAL_LIMITS,
    CloseLimits,
    Connection,
    answering,
)
from remoteobj._workers.hooks import Hooks

log = logging.getLogger("remoteobj")

T = TypeVar("T")


class Call(BaseCall):
    """One command to a worker, and its outcome. `call.py` has all its fields and methods.

    This subclass only narrows two types. A worker and its connection hold calls, so `call.py`
    cannot import them in turn.
    """

    worker: "Worker"
    connection: Connection | None


# Fills in the "setup" call of a new object. It runs just as the new process takes over, which is
# after every reply of the former object, and again if it is interrupted.
Prepare = Callable[[Call], None]


class Mutex:
    """Keeps other threads, and handlers in the same thread, out of a half-done exchange.

    The lock is re-entrant, so it does not stop a signal or log handler that sends a command while
    its thread is sending or reading a message. `is_busy` detects that.
    """

    def __init__(self) -> None:
        self.lock = new_reentrant_lock()
        self.is_busy = False  # Whether a message is being sent or read.


def reentry_error() -> RuntimeError:
    """Return the error for a command that finds its `Mutex` busy."""
    return RuntimeError(
        "this proxy or batch was used from a signal or log handler while it was sending or reading "
        "a message; the handler's command was not run. Set a flag there, and act on it afterwards"
    )


class Owner(Protocol):
    """What a worker needs of its `WorkerGroup`."""

    closed: str | None
    unread_errors: UnreadErrors
    hooks: Hooks

    def connect(self, worker: "Worker", build: Call) -> Connection:
        """Start an empty process, and fill in the call that builds its object."""


class Dispatcher(Protocol):
    """Has calls that no worker has got yet, and hands them out while somebody waits.

    This is how a pool plugs in: see `_pool/balancer.py`. Each method is called under the lock.
    """

    due: float  # A waiter polls by this time, even if the pipes stay silent.

    def after_poll(self, worker: "Worker") -> None:
        """Hand out or move calls, if it is time to. This may change a call's `worker`."""

    def check_can_wait(self, calls: Sequence[Call], is_blocking: bool) -> None:
        """Raise an error if an unlimited wait for `calls` could never end."""

    def unsent(self) -> list[Call]:
        """Return the calls that no worker has got yet."""

    def fail_unsent(self, error: Exception) -> None:
        """Fail those calls, because the workers are being ended."""


class Reason(Enum):
    """Why a worker gets a new process."""

    START = auto()
    CRASH = auto()
    RESTART = auto()  # Commands that are still running are interrupted, as by `close`.
    RECYCLE = auto()  # Running commands may take their time, unless nobody waits for them any more.
    RESTORE = auto()


@dataclass
class Replacement:
    """An entry in a worker's queue: close the object, and go on with a new process."""

    reason: Reason
    build: Call  # Not sent if there is a `copy`, which has its object already.
    setup: Call
    prepare: Prepare | None
    # For a restore: the worker whose process takes over. It gets the former process in return.
    copy: "Worker | None"
    # For a recycling: the running call that nobody waits for, and when that was first seen.
    delayed_by: BaseCall | None = None
    delayed_since: float = 0.0


class DroppedRef(weakref.ref[Any]):
    """A weak reference to the caller's handle on an object that is kept in the worker.

    Ctrl-C: its callback is `Worker.dropped.append`, which runs no Python code, and so cannot
    swallow a KeyboardInterrupt.
    """

    number: int  # The number under which the worker keeps the object.


class Worker:
    """Sends calls to its present process, and replaces that process when asked to.

    Args:
        owner: The group that the worker belongs to.
        connection: The first connection. It may be one that is GONE, to be replaced at once.
        mutex: The worker's lock, which other workers of the group may share.
        is_remote: False if the object lives in the caller's own process.
        origin: The index of the worker's factory in its group.
    """

    def __init__(
        self, owner: Owner, connection: Connection, mutex: Mutex, is_remote: bool, origin: int = 0
    ) -> None:
        self._owner = owner
        self.hooks = owner.hooks
        self.unread_errors = owner.unread_errors
        self.connection = connection
        self.mutex = mutex
        self.is_remote = is_remote
        self.origin = origin  # A restore changes it to that of the copy.
        self.queue: deque[Call | Replacement] = deque()  # Empty, unless a replacement is under way.
        self.needs_poll = False  # Whether there is work that no pipe will announce.
        self.contended = False  # Whether threads have been seen to read each other's replies.

        # The callbacks that a pool or a batch may set.
        self.prepare: Prepare | None = None  # For each replacement that does not bring its own.
        self.before_command: Callable[[], None] | None = None  # Runs before anything is sent.
        self.dispatcher: Dispatcher | None = None

        self.max_restarts: float = 0
        self.restarts = 0
        self.restarts_in_a_row = 0  # The proxy or batch clears this when the new object does well.
        self.failed_starts = 0  # How many processes in a row, before this one, failed to start.
        # The methods that were called with arguments, but are not repeated for a new object. The
        # warning about a restart lists them.
        self.unrepeated_calls: set[str] = set()

        # A weak reference calls back only while it is itself alive, so `referenced` holds them all.
        self.referenced: set[DroppedRef] = set()
        self.dropped: deque[DroppedRef] = deque()  # Those that the process has yet to hear of.

    # Sending and reading.

    def submit(self, call: Call) -> Call:
        """Send or queue a call, and return it. Any failure of the command is stored in the call."""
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
            must_poll = False
            try:
                # A local command runs inside `send`, and is allowed to send further commands.
                mutex.is_busy = self.is_remote
                if self.queue:
                    self._enqueue_call(call)
                else:
                    must_poll = self.connection.send(call)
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
                # Ctrl-C: if this is cut short, `needs_poll` stays set, so the next waiter goes on.
                self.needs_poll = True
                mutex.is_busy = True
                moved = self.connection.poll()
                if self.queue:
                    self._advance()
                self.needs_poll = False
                mutex.is_busy = False
            except BaseException as error:
                mutex.is_busy = False
                traceback.clear_frames(error.__traceback__)  # They may hold a half-started process.
                self._wake_all()  # Other waiters must take over.
                raise
            if self.dispatcher:
                self.dispatcher.after_poll(self)
        return moved

    def catch_up(self) -> None:
        """Read all that has arrived. In a handler that has interrupted a read, do nothing."""
        if self.is_remote:
            with self.mutex.lock:
                while not self.mutex.is_busy and self.poll():
                    pass

    def exclusively(self, action: Callable[..., T], *arguments: Any) -> T:
        """Return `action(*arguments)`, run with the same protection as the sending of a call."""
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

    def unanswered(self) -> list[Call]:
        """Return the pending calls, and then the queued ones. A replacement counts as its setup."""
        with self.mutex.lock:
            # The queue is read first, because a signal handler may send its calls meanwhile.
            queued = [each.setup if isinstance(each, Replacement) else each for each in self.queue]
            return self._pending() + queued

    def cancel(self, call: Call) -> bool:
        """Drop or interrupt a call if it is not too late. Return whether it is CANCELLED."""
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
            # Meanwhile the garbage collector may have added entries, or a handler removed some.
            for _ in range(min(len(dropped), len(self.dropped))):
                self.referenced.discard(self.dropped.popleft())

    def _pending(self) -> list[Call]:
        """Return the connection's pending calls, without the placeholders for withdrawn calls."""
        return [call for call in list(self.connection.pending) if isinstance(call, Call)]

    def _cancel(self, call: Call) -> None:
        if call.state is NEW:
            quiet(call).fail(CallCancelled(f"{call} was cancelled"), CANCELLED)
        else:
            self.connection.cancel(call)

    def _wake_all(self) -> None:
        for call in self.unanswered():
            call.wake()

    # Asking for a new process.

    def replace(
        self, reason: Reason, prepare: Prepare | None = None, copy: "Worker | None" = None
    ) -> Replacement:
        """After the commands so far, close the object, and go on with one in a new process."""
        replacement = self._new_replacement(reason, prepare, copy)
        self.exclusively(self._enqueue, replacement)
        return replacement

    def replace_first(self, reason: Reason, prepare: Prepare) -> None:
        """Replace the process ahead of its pending calls, which are then sent to the new process.

        This is for `on_reply`, when the process has declined that command and so all later ones.
        """
        connection = self.connection
        replacement = self._new_replacement(reason, prepare)
        moving = [call for call in self._pending() if _can_be_sent_again(call)]
        staying = deque(call for call in connection.pending if not _can_be_sent_again(call))
        queue = deque[Call | Replacement]([replacement, *moving, *self.queue])
        # Ctrl-C: no call may come between these lines, or calls would be in both places or none.
        connection.pending = staying
        self.queue = queue
        self.needs_poll = True
        for call in moving:
            if not call.done:
                call.state = NEW

    def is_leaving(self, connection: Connection) -> bool:
        """Return whether a new command would miss `connection`, which is or will be closed."""
        if connection is not self.connection or connection.ending:
            return True
        # The queue is copied, because another thread may change it.
        return any(isinstance(entry, Replacement) for entry in list(self.queue))

    def may_restart(self) -> bool:
        """Return whether the process, if it is lost, is replaced without the user's asking."""
        if self._owner.closed:
            return False
        return self.connection.is_loss_expected or self.restarts_in_a_row < self.max_restarts

    def restart_if_lost(self) -> None:
        """Replace a process that is known to be gone, if that is allowed, and log a warning."""
        with self.mutex.lock:
            lost = self.connection
            if lost.exit and self.may_restart() and not self.queue:
                self.poll()
                self.replace(Reason.CRASH)
                in_a_row = None if lost.is_loss_expected else self.restarts_in_a_row
                self.log_restart(lost.explain_loss(), in_a_row)

    def log_restart(self, cause: Exception, in_a_row: int | None) -> None:
        """Warn of a restart. `in_a_row` is `None` if it does not count towards `max_restarts`."""
        if in_a_row is None:
            count = ""
        elif self.max_restarts < math.inf:
            count = f" ({in_a_row} of at most {self.max_restarts} in a row)"
        else:
            count = f" ({in_a_row} in a row)"
        advice = ""
        if self.unrepeated_calls:
            methods = ", ".join(f"{path}()" for path in sorted(self.unrepeated_calls))
            advice = (
                f"\nEarlier calls of {methods} are not repeated in the new worker. "
                "If one of them is a setting, send it with broadcast(), which is repeated."
            )
        log.warning("restarting a worker%s: %s%s", count, cause, advice)

    def _new_replacement(
        self, reason: Reason, prepare: Prepare | None, copy: "Worker | None" = None
    ) -> Replacement:
        build = quiet(Call(self, "build"))
        build.on_reply = _on_built
        setup = quiet(Call(self, "setup"))
        return Replacement(reason, build, setup, prepare or self.prepare, copy)

    # The queue.

    def _enqueue(self, entry: Call | Replacement) -> None:
        self.needs_poll = True
        self.queue.append(entry)

    def _enqueue_call(self, call: Call) -> None:
        # The arguments are copied now, because the user may change them while the call waits.
        if self.hooks.pickle_arguments(call):
            call.encode = Call.encode  # The faster encoders cannot take pickled arguments.
            self._enqueue(call)

    def _advance(self) -> None:
        """Work through the queue, as far as that is possible without waiting."""
        while self.queue and (not self._owner.closed or self._owes_queued_calls()):
            entry = self.queue[0]
            if isinstance(entry, Replacement):
                if not self._make_way(entry):
                    return
                # Making way reads replies, whose `on_reply` may have put another replacement first.
                if self.queue[0] is entry and not self._take_over(entry):
                    return
            else:
                # Ctrl-C: the call is removed after it is sent, so it may have been sent already.
                was_sent = self.is_remote and entry.connection is self.connection
                if not entry.done and not was_sent:
                    self.connection.send(entry)
                self.queue.popleft()
        if self.queue:
            self._fail_queue(ClosedError(self._owner.closed))

    def _owes_queued_calls(self) -> bool:
        """Return whether the queue must go on for the user's futures, even in a closed group."""
        return any(isinstance(entry, Call) and entry.is_owed() for entry in self.queue)

    def _make_way(self, replacement: Replacement) -> bool:
        """Close the former object, whose port or lock the new one may need.

        Return whether the new process can take over now.
        """
        former = self.connection
        if replacement.reason is Reason.RECYCLE and former.pending and not former.ending:
            if not _has_waited_enough(replacement, former.pending[0]):
                return False
            self._close_connection(former, CloseLimits(commands=0.0))
        # A copy needs nothing that the former object has, so it waits only for pending calls. One
        # of those may be a step, which would write to the same shared memory as the copy.
        if former.exit is None and (replacement.copy is None or former.pending):
            self._close_connection(former)
        return former.exit is not None or not former.ending

    def _take_over(self, replacement: Replacement) -> bool:
        """Switch to the new process. Return False if it could not be started."""
        reason = replacement.reason
        copy = replacement.copy
        former = self.connection
        if replacement.prepare:
            replacement.prepare(replacement.setup)
        else:
            replacement.setup.succeed(None)
        if copy:
            copy._close_connection(former)
            new = copy.connection
            first_calls = [replacement.setup]
        else:
            first_calls = [replacement.build, replacement.setup]
            try:
                new = self._owner.connect(self, replacement.build)
            except Exception as error:  # Such as too many open files. The next command tries again.
                self._fail_queue(error)
                self.queue.append(self._new_replacement(reason, replacement.prepare))
                return False
        later_entries = list(self.queue)[1:]
        queue = deque[Call | Replacement]([*first_calls, *later_entries])

        # Ctrl-C: no call may come between here and `_wake_all`, so that the switch happens whole.
        self.connection = new
        self.queue = queue
        if copy:
            copy.connection = former
            self.origin = copy.origin
        if former.has_failed_to_start:
            self.failed_starts += 1
        else:
            self.failed_starts = 0
        if reason is Reason.CRASH:
            self.restarts += 1
            if not former.is_loss_expected:
                self.restarts_in_a_row += 1
        elif reason is not Reason.RECYCLE:
            self.restarts_in_a_row = 0
        self._wake_all()  # The waiters are watching the pipes of the former process.
        return True

    def _fail_queue(self, error: Exception) -> None:
        while self.queue:
            entry = self.queue[0]
            calls = [entry.build, entry.setup] if isinstance(entry, Replacement) else [entry]
            for call in calls:
                if not call.done:
                    quiet(call).fail(error, LOST)
            self.queue.popleft()

    # Ending.

    def close(self, limits: CloseLimits = USUAL_LIMITS) -> Call:
        """Begin to close the object. The call that is returned is done when its process is gone."""
        # The lambda reads `self.connection` under the lock.
        return self.exclusively(lambda: self._close_connection(self.connection, limits))

    def end(self, reason: str = "", kills: bool = True) -> None:
        """Give the process up at once. Every call that is left fails with `ClosedError`."""
        with self.mutex.lock:
            if kills:
                self.connection.kill()
            self.connection.disown(reason)
            error = ClosedError(reason or "the worker was closed")
            self._fail_queue(error)
            if self.dispatcher:
                self.dispatcher.fail_unsent(error)

    def abandon(self) -> None:
        """Like `end`, for a user who wants to hear nothing more of the worker's calls."""
        with self.mutex.lock:
            self.exclusively(self._silence_unanswered)
            self.end()

    def _silence_unanswered(self) -> None:
        for call in self.unanswered():
            quiet(call)

    def _close_connection(self, connection: Connection, limits: CloseLimits = USUAL_LIMITS) -> Call:
        """Begin to close a connection that this worker has, or is about to get."""
        ending = connection.close(lambda: Call(self, "close", "close"), limits)
        return cast(Call, ending)


def _on_built(call: Call, built: Built) -> None:
    assert call.connection is not None
    call.connection.record_built(built.pid, built.class_name)


def _can_be_sent_again(call: BaseCall) -> bool:
    return call.arguments is not None and call.verb != "close"


def _has_waited_enough(recycling: Replacement, running: BaseCall) -> bool:
    """Return whether nobody waits for the running call, and it has had its time to finish."""
    if not (running.is_given_up or running.done):
        return False
    if recycling.delayed_by is not running:
        recycling.delayed_since = monotonic()
        recycling.delayed_by = running
    return monotonic() - recycling.delayed_since > FINISH_SECONDS


def is_in_callback(workers: Sequence[Worker]) -> bool:
    """Return whether the running code is a callback that one of `workers` is waiting for."""
    connections = [worker.connection for worker in workers]
    return any(each.is_running and each.connection in connections for each in answering.get())


def check_not_in_callback(workers: Sequence[Worker]) -> None:
    """Refuse a command from a callback of one of `workers`, because it would deadlock."""
    if answering.get() and is_in_callback(workers):
        raise RuntimeError(
            "a callback cannot use the proxy, pool or batch that called it, because that is "
            "waiting for the callback. Pass the callback what it needs, or act after the command"
        )
