"""A `Worker` is all that a proxy or batch knows of a process; a `Call` is one command to it."""

import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from remoteobj._backends.base import ExitInfo
from remoteobj._errors import ClosedError
from remoteobj._host.host import Host, running
from remoteobj._host.verbs import Args, Kwargs, Verb, describe
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import Packet, dumps

# As text: an error's traceback leads to the user's frames, and would keep their proxy alive.
UnreadErrors = dict[object, str]
Encode = Callable[[Any], Packet]


@dataclass(frozen=True)
class WorkerLabel:
    """How error messages speak of a worker."""

    name: str
    ids: Sequence[int]
    advice: str


class DroppedRef(weakref.ref[Any]):
    """Its callback queues it. That runs no Python code, so it cannot swallow a Ctrl-C."""

    number: int


class Call:
    """The outcome of one command, once `done`. Only its worker writes that."""

    id = 0  # From 1 up, once it has been sent.
    time_limit: float | None = None  # Overrides the worker's timeout.
    # Turns the reply into the value, or into a `Failure`. Runs in command order as replies arrive,
    # whether or not anybody still waits, and again if it is interrupted.
    on_value: Callable[[Any, Any], Any] | None = None
    target = 0  # The number of a kept object to run it on, in place of the worker's own.
    keep = 0  # The number by which its result is kept in the worker, if it is.
    can_cancel = True
    logs_if_unread = True
    done = False
    lost = False  # The error is the worker's end, not something that the command raised.
    value: Any = None
    error: Exception | None = None
    wakers: tuple[Callable[[], None], ...] = ()
    unread_key: object = None

    def __init__(self, worker: "Worker", verb: Verb, path: str) -> None:
        self.worker, self.verb, self.path = worker, verb, path

    def __str__(self) -> str:
        return describe(self.verb, self.path)

    def collect(self) -> Any:
        if self.error is None:
            return self.value
        self.mark_read()
        raise self.error

    def mark_read(self) -> None:
        self.worker.unread_errors.pop(self.unread_key, None)

    def abort(self) -> None:
        """End any wait that includes this call, which must not have been sent."""
        with self.worker.lock:
            self.lost = self.done = True
            for wake in self.wakers:
                wake()


class Worker(ABC):
    def __init__(self, label: WorkerLabel, unread_errors: UnreadErrors) -> None:
        self.label, self.unread_errors = label, unread_errors
        self.pid: int | None = None
        self.class_name = ""  # Its object's, once that is built.
        self.dropped: deque[DroppedRef] = deque()  # Kept objects that it has yet to let go of.
        self.referenced: set[DroppedRef] = set()
        self.lock = threading.RLock()
        self.pending: deque[Call] = deque()
        self.closing: Call | None = None  # Once told to close: done when the worker is gone.
        self.exit: ExitInfo | None = None  # Once it is gone.
        self.first_loss = ""  # The error message of the first call that was lost with it.

    @abstractmethod
    def submit(
        self, call: Call, verb: Verb, path: str, args: Args, kwargs: Kwargs, encode: Encode = dumps
    ) -> None:
        """Send a command. All that goes wrong is reported through `call`."""

    def poll(self) -> bool:
        """Read once without blocking, and finish calls. Return whether anything moved."""
        return False

    def catch_up(self) -> None:
        while self.poll():
            pass

    def cancel(self, call: Call) -> bool:
        """Return whether the call's outcome is `CallCancelled`."""
        return False

    def release_dropped(self) -> None:
        """Tell the worker which of its kept objects nobody refers to any more."""
        with self.lock:
            dropped = self.dropped.copy()
            if dropped and self.exit is None and not self.closing:
                call = Call(self, "release", "")
                call.logs_if_unread = False
                self.submit(call, "release", "", tuple(each.number for each in dropped), {})
            for _ in range(min(len(dropped), len(self.dropped))):
                self.referenced.discard(self.dropped.popleft())

    def has_begun_closing(self) -> bool:
        """Whether a worker that was told to close is past all its other commands."""
        return True

    def interrupt(self) -> None:
        """See `Transport.interrupt`."""

    def kill(self) -> None:
        """See `Transport.kill`."""

    def disown(self, reason: str = "") -> None:
        """Stop using the worker. Its unanswered and future calls fail with `ClosedError`."""
        with self.lock:
            self.exit = self.exit or ExitInfo("was closed", reason=reason, is_intended=True)
        self.poll()

    def fail(self, call: Call, error: Exception) -> Call:
        call.error = error
        call.lost |= call.verb == "build"
        if call.logs_if_unread and not (call.lost and self.closing):
            report = "".join(traceback.format_exception(error)).rstrip()
            key = call.unread_key = call.unread_key or object()
            self.unread_errors[key] = f"{call} failed and nobody collected it:\n{report}"
        call.done = True
        for wake in call.wakers:
            wake()
        return call

    def _lose(self, call: Call) -> None:
        assert self.exit is not None
        error, call.lost = self._error_for(call, self.exit), True
        self.first_loss = self.first_loss or str(error)
        self.fail(call, error)

    def _error_for(self, call: Call, exit: ExitInfo) -> Exception:
        reason = exit.reason if exit.is_intended else ""
        return ClosedError(reason or f"the worker was closed before {call} finished")


class LocalWorker(Worker):
    """In the caller's own process: runs each command at once, by reference."""

    def __init__(self, label: WorkerLabel, unread_errors: UnreadErrors) -> None:
        super().__init__(label, unread_errors)
        self.host = Host()

    def submit(
        self, call: Call, verb: Verb, path: str, args: Args, kwargs: Kwargs, encode: Encode = dumps
    ) -> None:
        with self.lock:
            if self.exit is not None:
                self._lose(call)
                return
            if self.dropped and verb != "release":
                self.release_dropped()
            outer = running.host
            try:
                running.host = self.host
                result = self.host.execute(verb, path, args, kwargs, call.target, call.keep)
            finally:
                running.host = outer
            if call.on_value and type(result) is not Failure:
                result = call.on_value(call, result)
            if type(result) is Failure:
                self.fail(call, result.error)
            else:
                call.value, call.done = result, True
            if self.host.finished:
                self.disown()
