"""A call: one command to a worker, and its outcome.

    NEW ──> SENT ──> DONE | FAILED | CANCELLED | LOST
     ^────────┘ if it has not begun when its worker is recycled, or its pool finds a better one

Sending a call never raises the call's own error. The error is stored until somebody *collects* it.
So that no error goes unnoticed, its text is also kept among the worker's `unread_errors` until
then, and is logged once nobody can collect it any more, or at the latest when the worker closes.

Connections know a call as a `BaseCall`. All other code uses the subclass `Call` in `worker.py`,
which adds only the full types of `worker` and `connection`.
"""

import logging
import math
import traceback
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NoReturn, Protocol, TypeVar

from remoteobj._errors import ClosedError
from remoteobj._host.verbs import Arguments, Verb, describe
from remoteobj._system.modules import Line
from remoteobj._wire.serialize import Packet, dumps
from remoteobj._workers.options import USUAL, Options

log = logging.getLogger("remoteobj")


class CallState(Enum):
    NEW = auto()  # Not yet sent. It may be waiting in its worker's queue, or in a pool's backlog.
    SENT = auto()
    DONE = auto()
    FAILED = auto()  # The command raised, or could not be pickled.
    CANCELLED = auto()
    LOST = auto()  # Its process ended first, or could not start.


NEW, SENT, DONE, FAILED, CANCELLED, LOST = CallState  # Hot path: looking a member up is slow.
NO_ARGUMENTS: Arguments = (), {}

# The report of each error that nobody has collected yet, under a key that its call has.
UnreadErrors = dict[object, str]


class _Worker(Protocol):
    """What a call itself needs of its worker."""

    unread_errors: UnreadErrors


class _Connection(Protocol):
    """What a call itself needs of its connection."""

    is_loss_known: bool


class Loans(Protocol):
    """The values that are lent to one call. The core only needs to know who lent them."""

    thread: int  # The id of the thread that should run their callbacks.


class BaseCall:
    """One command and its outcome. Whoever makes a call sets its options before submitting it.

    Hot path: the defaults are class attributes, so that making a call stores only four values.
    """

    # What is sent, besides the verb, path and arguments: see `Command` in `_host/protocol.py`.
    target = 0  # The number of a kept object to run the command on, instead of the worker's own.
    keep = 0  # The number under which the worker may keep the result, or 0.
    encode: Callable[[Any], Packet] = staticmethod(dumps)  # Plain arguments allow a faster one.
    loans: Loans | None = None  # They end when the call is done.
    line: Line | None = None  # The user's line that made the call, unless that line is blocking.

    # How the core treats the call.
    options = USUAL
    time_limit: float | None = None  # Overrides the worker's timeout.
    soft_timeout = math.inf
    can_cancel = True
    can_keep_result = True  # Whether the user could have asked to leave the result in the worker.
    logs_if_unread = True
    # Whether the sender expects crashes. If the call ends its process, the process is replaced
    # whatever `max_restarts` says.
    may_crash = False
    is_counted = False  # Whether the call is included in its connection's `counted_calls`.
    # The ordered set that gets the call back if its process never begins it. A call that has one is
    # *movable*. Ctrl-C: this is no callback, so that the call can leave its connection and join
    # the set with no function call in between.
    return_to: dict[Any, None] | None = None

    # Callbacks. Each runs in whichever thread finishes the call.
    # `on_reply(call, reply)` turns the reply into the value, or into a `Failure`. It runs in the
    # order of the commands, whether or not anybody still waits, and again if it is interrupted.
    on_reply: Callable[[Any, Any], Any] | None = None
    on_failure: Callable[[Any], None] | None = None  # Gets the call, once its error is stored.
    wakers: tuple[Callable[[], None], ...] = ()  # Each wakes a thread or task that waits for it.

    # Who wants the outcome.
    has_future = False  # Whether the user was given a future for it.
    is_given_up = False  # A wait for it was interrupted, so `close` does not wait for it either.

    # Where it was sent.
    connection: _Connection | None = None  # The last connection that it was sent on or lost with.
    id = 0  # Its number on that connection.

    # The outcome.
    state = NEW
    done = False  # Whether the state is past SENT.
    value: Any = None
    error: Exception | None = None
    reply_bytes = 0
    # A warning of the command's that the caller's filters have raised. It replaces the value.
    warning_error: Exception | None = None
    _unread_key: object = None

    def __init__(
        self, worker: _Worker, verb: Verb, path: str = "", arguments: Any = NO_ARGUMENTS
    ) -> None:
        self.worker = worker
        self.verb = verb
        self.path = path
        # The sender may set this to `None` once the call is sent, to free the arguments. The call
        # can then not be sent again to another process.
        self.arguments = arguments

    def __str__(self) -> str:
        return describe(self.verb, self.path)

    def use(self, options: Options) -> None:
        """Give the call the limits of the proxy that sends it."""
        self.options = options
        self.time_limit = options.timeout
        self.soft_timeout = options.soft_timeout

    def succeed(self, value: Any) -> None:
        # Ctrl-C: no call may come between these lines. Another thread reads `done` first.
        self.value = value
        self.state = DONE
        self.done = True
        self.loans = None
        if self.wakers:
            self.wake()

    def fail(self, error: Exception, state: CallState = FAILED) -> None:
        if self.logs_if_unread:
            self._record_unread(error)
        # Ctrl-C: no call may come between these lines. Another thread reads `done` first.
        self.error = error
        self.state = state
        self.done = True
        self.loans = None
        if self.on_failure:
            self.on_failure(self)
        self.wake()

    def _record_unread(self, error: Exception) -> None:
        # Only text is kept: a traceback leads to the user's frames, and would keep a proxy alive.
        report = "".join(traceback.format_exception(error)).rstrip()
        if self._unread_key is None:
            self._unread_key = object()
        message = f"{self} failed and nobody collected it:\n{report}"
        self.worker.unread_errors[self._unread_key] = message

    def wake(self) -> None:
        """Have all threads and tasks that wait for this call look at it again."""
        for wake in self.wakers:
            wake()

    def collect(self) -> Any:
        """Return the value of a call that is done, or raise its error."""
        if self.error is None:
            return self.value
        self.mark_read()
        raise self.error

    def raise_once(self) -> NoReturn:
        """Raise the error and clear `self.error`, because the traceback refers to this call."""
        assert self.error is not None
        self.mark_read()
        try:
            raise self.error
        finally:
            self.error = None

    def mark_read(self) -> None:
        """Record that the user has got the outcome, so that it is not reported a second time."""
        self.worker.unread_errors.pop(self._unread_key, None)
        if self.state is LOST and self.connection and not self.is_dropped():
            self.connection.is_loss_known = True

    def abandon(self) -> None:
        """Say that nobody will collect the call, so that a failure is logged once it is known.

        Otherwise a service would pile up unread errors until it closes.
        """
        self.on_failure = BaseCall.abandon
        _log_unread(self.worker.unread_errors, self._unread_key)

    def error_logger(self) -> Callable[[], None]:
        """Return a function that logs the error of this failed call, if it is still unread then.

        The function keeps neither the call nor its error alive, so a finalizer can use it.
        """
        unread_errors = self.worker.unread_errors
        key = self._unread_key
        return lambda: _log_unread(unread_errors, key)

    def is_owed(self) -> bool:
        """Return whether the user still expects the outcome, so that `close` must wait for it."""
        return self.has_future and not (self.done or self.is_given_up)

    def is_dropped(self) -> bool:
        """Return whether closing has kept the call from finishing."""
        return self.state is LOST and isinstance(self.error, ClosedError)


def _log_unread(unread_errors: UnreadErrors, key: object) -> None:
    report = unread_errors.pop(key, None)
    if report:
        log.error("%s", report)


AnyCall = TypeVar("AnyCall", bound=BaseCall)


def quiet(call: AnyCall) -> AnyCall:
    """Return `call`, set not to log its failure: that is raised otherwise, or matters to nobody."""
    call.logs_if_unread = False
    return call
