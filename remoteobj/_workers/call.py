"""`Call`: one command to a worker, and its outcome.

NEW ──> SENT ──> DONE | FAILED | CANCELLED | LOST
 ^────────┘ if it has not begun when its worker is recycled, or its pool finds a better one
"""

import logging
import math
import traceback
import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn

from remoteobj._errors import ClosedError
from remoteobj._host.verbs import Arguments, Verb, describe
from remoteobj._logs.replay import Line
from remoteobj._wire.serialize import Packet, dumps
from remoteobj._workers.options import USUAL, Options

if TYPE_CHECKING:
    from remoteobj._workers.worker import Worker

log = logging.getLogger("remoteobj")


class CallState(Enum):
    NEW = auto()  # Not yet sent: it may be waiting in the worker's queue.
    SENT = auto()
    DONE = auto()
    FAILED = auto()  # The command raised, or could not be pickled.
    CANCELLED = auto()
    LOST = auto()  # Its worker ended first, or could not start.


NEW, SENT, DONE, FAILED, CANCELLED, LOST = CallState  # Looking a member up is slow.
NO_ARGUMENTS: Arguments = (), {}


class Call:
    state = NEW
    done = False  # It is past SENT.
    value: Any = None
    error: Exception | None = None
    warning_error: Exception | None = None  # A filter raised it, so it takes the value's place.

    connection: Any = None  # The last that it was sent on,
    id = 0  # and its number there.
    target = 0  # The number of a kept object to run it on, in place of the worker's own.
    keep = 0  # The number by which its result is kept in the worker, if it is.
    time_limit: float | None = None  # Overrides the worker's timeout.
    soft_timeout = math.inf
    encode: Callable[[Any], Packet] = staticmethod(dumps)
    # Turns the reply into the value, or into a `Failure`. Runs in command order as replies arrive,
    # whether or not anybody still waits, and again if it is interrupted.
    on_reply: Callable[[Any, Any], Any] | None = None
    can_cancel = True
    future: Callable[[], Any] | None = None  # A weak reference to its future, if it has had one.
    is_given_up = False  # A wait for it was interrupted, so `close` does not wait for it either.
    sent_at = 0.0  # For these three, see `_proxy/uncollected.py`.
    reply_bytes = 0
    is_let_go = False
    logs_if_unread = True
    _logs_when_unwanted = False
    _is_abandoned = False  # Nobody will collect it any more.
    options = USUAL
    loans: dict[int, Any] | None = None  # By number, until it is done: see `loans.py`.
    thread = 0  # That which is to run its callbacks.
    backlog: dict["Call", None] | None = None  # Its pool's, to go back to if it has not begun.
    is_pool_call = False  # Any replica may take it, and it counts towards `recycle_after`.
    may_crash = False  # Its caller expects crashes, so a worker that it ends is always replaced.
    has_crashed = False  # It may crash, and was running when its worker died or was killed.
    line: Line | None = None  # The user's, unless they block for the reply on that very line.
    wakers: tuple[Callable[[], None], ...] = ()
    _unread_key: object = None

    def __init__(
        self, worker: "Worker", verb: Verb, path: str = "", arguments: Any = NO_ARGUMENTS
    ) -> None:
        """Whoever clears `arguments` once it is sent gives up sending it to another process."""
        self.worker, self.verb, self.path, self.arguments = worker, verb, path, arguments

    def __str__(self) -> str:
        return describe(self.verb, self.path)

    def succeed(self, value: Any) -> None:
        self.value, self.state, self.done, self.loans = value, DONE, True, None
        if self.wakers:
            self.wake()

    def fail(self, error: Exception, state: CallState = FAILED) -> None:
        if self.logs_if_unread:
            # As text: a traceback leads to the user's frames, and would keep their proxy alive.
            report = "".join(traceback.format_exception(error)).rstrip()
            key = self._unread_key = self._unread_key or object()
            self.worker.unread_errors[key] = f"{self} failed and nobody collected it:\n{report}"
        self.error, self.state, self.done, self.loans = error, state, True, None
        if self._is_abandoned:
            self.abandon()
        elif self._logs_when_unwanted:
            self._abandon_with_future()
        self.wake()

    def wake(self) -> None:
        for wake in self.wakers:
            wake()

    def collect(self) -> Any:
        if self.error is None:
            return self.value
        self.mark_read()
        raise self.error

    def raise_once(self) -> NoReturn:
        """Raise its error, and forget it. The traceback leads here, which would make a cycle."""
        assert self.error is not None
        self.mark_read()
        try:
            raise self.error
        finally:
            self.error = None

    def abandon(self) -> None:
        """Log its failure as soon as that is known, or a service would hoard them."""
        self._is_abandoned = True
        _log_unread(self.worker.unread_errors, self._unread_key)

    def log_when_unwanted(self) -> None:
        """From now on only its future counts: once that is dropped, its failure is logged."""
        if not self._logs_when_unwanted:
            self._logs_when_unwanted = True
            if self.error is not None:
                self._abandon_with_future()

    def _abandon_with_future(self) -> None:
        future = self.future and self.future()
        if future is None:
            self.abandon()
        else:
            # Only text is held: the error's traceback may come to lead to the future.
            unread = self.worker.unread_errors, self._unread_key
            weakref.finalize(future, _log_unread, *unread).atexit = False

    def is_owed(self) -> bool:
        """Whether `close` must let it finish."""
        return self.future is not None and not (self.done or self.is_given_up)

    def is_dropped(self) -> bool:
        """Whether closing has kept it from finishing."""
        return self.state is LOST and isinstance(self.error, ClosedError)

    def use(self, options: Options) -> None:
        self.options = options
        self.time_limit, self.soft_timeout = options.timeout, options.soft_timeout

    def mark_read(self) -> None:
        self.worker.unread_errors.pop(self._unread_key, None)
        if self.state is LOST and self.connection and not self.is_dropped():
            self.connection.is_loss_known = True


def _log_unread(unread_errors: dict[object, str], key: object) -> None:
    if report := unread_errors.pop(key, None):
        log.error("%s", report)


def quiet(call: Call) -> Call:
    """`call`, whose failure is not logged: it is raised by other means, or matters to nobody."""
    call.logs_if_unread = False
    return call
