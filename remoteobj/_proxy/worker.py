"""A `Worker` is the caller's end of one worker, and a `Call` the outcome of one command on it."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._host.host import Command, Host, describe
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import serialization_error

# As text: an error's traceback leads to the user's frames, and would keep their proxy alive.
UnreadErrors = dict[object, str]


@dataclass(frozen=True)
class Role:
    """How error messages speak of a worker."""

    name: str
    ids: tuple[int, ...]
    advice: str


class Call:
    """The outcome of one command, once `done`."""

    worker: "Worker"
    number = 0
    limit: float | None = None  # Overrides the worker's timeout.
    done = False
    lost = False  # The error is the worker's end, not something that the command raised.
    value: Any = None
    error: Exception | None = None
    wakers: tuple[Callable[[], None], ...] = ()
    expects_reader = True
    unread_key: object = None

    def __init__(self, verb: str, path: str) -> None:
        self.verb, self.path = verb, path

    def __str__(self) -> str:
        return describe(self.verb, self.path)

    def accept(self, value: Any) -> None:
        """Take the command's result. Runs in command order, and again if interrupted."""
        self.value = value

    def collect(self) -> Any:
        if self.error is None:
            return self.value
        self.mark_read()
        raise self.error

    def mark_read(self) -> None:
        self.worker.unread_errors.pop(self.unread_key, None)

    def abort(self) -> None:
        """End any wait that includes this reply."""
        with self.worker.lock:
            self.lost = self.done = True
            for wake in self.wakers:
                wake()


class ErrandReply(Call):
    """The reply to a command of our own, which nobody needs to read."""

    expects_reader = False


class Worker(ABC):
    def __init__(self, role: Role, unread_errors: UnreadErrors) -> None:
        self.role = role
        self.unread_errors = unread_errors
        self.pid: int | None = None
        self.lock = threading.RLock()
        self.pending: deque[Call] = deque()
        self.farewell: Call | None = None  # Once closing: done when the worker is gone.
        # Once the worker is gone: makes the error for a command that it will never answer.
        self.fate: Callable[[Call], Exception] | None = None
        self.loss = ""  # The message of the first such error.

    @abstractmethod
    def submit(self, reply: Call, command: Command) -> None:
        """Send `command`. All that goes wrong is reported through `reply`."""

    def poll(self) -> bool:
        """Read once without blocking, and settle what is whole. Return whether anything moved."""
        return False

    def catch_up(self) -> None:
        while self.poll():
            pass

    def interrupt(self) -> None:  # noqa: B027
        """See `Transport.interrupt`."""

    def kill(self) -> None:  # noqa: B027
        """See `Transport.kill`."""

    def disown(self, fate: Callable[[Call], Exception]) -> None:
        """Stop using the worker."""
        with self.lock:
            self.fate = self.fate or fate

    def refuse(self, reply: Call, error: Exception) -> Call:
        """Fail a command that cannot be sent."""
        reply.worker, reply.error = self, error
        self._finish(reply)
        return reply

    def _settle(self, reply: Call, result: Any) -> None:
        if type(result) is not Failure:
            reply.accept(result)
        elif result.attempt:
            reply.error = serialization_error(f"{result.attempt} of {reply}", result.error)
        else:
            reply.error = result.error
        self._finish(reply)

    def _finish(self, reply: Call) -> None:
        if reply.error is not None:
            reply.lost |= reply.verb == "build"
            if reply.expects_reader and not (reply.lost and self.farewell):
                report = "".join(traceback.format_exception(reply.error)).rstrip()
                key = reply.unread_key = reply.unread_key or object()
                self.unread_errors[key] = f"{reply} failed and nobody collected it:\n{report}"
        reply.done = True
        for wake in reply.wakers:
            wake()

    def _lose(self, reply: Call) -> None:
        assert self.fate is not None
        reply.error, reply.lost = self.fate(reply), True
        self.loss = self.loss or str(reply.error)
        self._finish(reply)


class LocalWorker(Worker):
    """Runs each command at once, by reference."""

    def __init__(self, role: Role, unread_errors: UnreadErrors) -> None:
        super().__init__(role, unread_errors)
        self._host = Host(local=True)

    def submit(self, reply: Call, command: Command) -> None:
        reply.worker = self
        with self.lock:
            if self.fate is not None:
                self._lose(reply)
                return
            self._settle(reply, self._host.execute(command))
            if self._host.finished:
                self.disown(closed_before)


def closed_before(reply: Call) -> Exception:
    return ClosedError(f"the worker was closed before {reply} finished")
