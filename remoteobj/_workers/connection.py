"""`Connection`: the caller's link to one process, which answers calls in the order sent.

                    ┌── close ──> FINISHING ── 2 s ──> INTERRUPTED ── 3 s ───┐
                    │                 └── its commands end ──┬──┘            v
    STARTING ──> RUNNING                                  CLOSING ─ 60 s ─> KILLING ──> GONE
                    └── a command passes its time limit ─────────────────────┘

A process that ends by itself is GONE from any state. A connection is never reused: a restarted
worker gets a new one. It may be changed only under the lock of its `Worker`.

This file has what all connections share, and `LocalConnection`, for an object in the caller's own
process. The connection to another process is in `remote.py`.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import Any, NamedTuple

from remoteobj._errors import ClosedError, WorkerDied
from remoteobj._host.host import Host
from remoteobj._host.protocol import Question
from remoteobj._host.running import running
from remoteobj._host.verbs import STARTUP_VERBS
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import Sealed
from remoteobj._workers.backend import ExitInfo
from remoteobj._workers.call import FAILED, LOST, BaseCall, quiet


class State(Enum):
    STARTING = auto()  # The object is not built yet.
    RUNNING = auto()
    FINISHING = auto()  # Told to close, behind commands that it has yet to finish.
    INTERRUPTED = auto()  # Those commands took too long, so it was told to drop them.
    CLOSING = auto()  # In the object's own `close`, or exiting.
    KILLING = auto()  # Sent a fatal signal, but not yet seen to be dead.
    GONE = auto()


@dataclass(frozen=True)
class Label:
    """How error messages speak of a worker."""

    name: str  # Such as "env 3" or "replica 0".
    ids: Sequence[int]  # The ids of its envs, if it belongs to a batch.
    advice: str  # A sentence on what the user can do when the worker is lost.


class CloseLimits(NamedTuple):
    """How many seconds each stage of closing may take. `None` is the usual limit."""

    commands: float | None = None  # For the commands that are unanswered.
    close: float | None = None  # For the object's own `close`, and the exit.


USUAL_LIMITS = CloseLimits()
FINISH_SECONDS = 2.0  # How long a command that nobody waits for may delay closing.


class OpenQuestion:
    """A question that a process has asked, and how far its answer has got: see `questions.py`."""

    def __init__(self, connection: "Connection", message: Question) -> None:
        self.connection = connection
        self.message = message
        self.asked_at = monotonic()
        self.is_running = False  # Whether a waiter is answering it at this moment.
        self.has_run = False  # Whether its callback was started. That must not happen twice.
        self.answer: Sealed | None = None

    def call(self) -> BaseCall | None:
        """Return the call whose command has asked."""
        return self.connection.running_call()


# The questions whose callbacks the current thread or task is inside of, outermost first.
answering: ContextVar[tuple[OpenQuestion, ...]] = ContextVar("answering", default=())


class Connection(ABC):
    """Sends calls to one process and finishes them."""

    def __init__(self, label: Label) -> None:
        self.label = label
        self.state = State.STARTING
        self.pid: int | None = None  # Known once the object is built.
        self.class_name = ""  # The name of the object's class, once the object is built.
        # The calls that were sent and have no reply yet, oldest first. The first is the running
        # call. A call that is done early, as by a cancel, stays here until its reply comes.
        self.pending: deque[BaseCall] = deque()
        self.question: OpenQuestion | None = None  # The process waits for the answer to this.
        self.counted_calls = 0  # Calls with `is_counted` that were sent, and not taken back.
        self.live_registry: Any = None  # For the use of `_proxy/live_registry.py`.

        # Set when the process is told to close. This call is done when the process is GONE.
        self.ending: BaseCall | None = None
        self._close_call: BaseCall | None = None  # Kept until its outcome has been reported.

        self.exit: ExitInfo | None = None  # Set when the process is GONE.
        self.first_loss: Exception | None = None  # Equals the error of the first call to be LOST.
        self.is_loss_known = False  # Whether the user has been told that the process is gone.
        self.is_loss_expected = False  # Whether it ended during a call that has `may_crash`.
        self.has_failed_to_start = False

    @abstractmethod
    def send(self, call: BaseCall) -> bool:
        """Send a call, and return whether to poll now. Any failure is stored in the call."""

    def poll(self) -> bool:
        """Read once without blocking, and finish calls. Return whether any bytes moved."""
        return False

    def cancel(self, call: BaseCall) -> None:
        """Make a pending call CANCELLED, if it is not too late."""

    def withdraw(self, call: BaseCall) -> None:
        """Give a pending call back to its `return_to`, if the process has not begun it."""

    def send_answer(self, question: OpenQuestion, answer: Sealed) -> None:
        """Let the process go on with the command that has asked `question`."""

    def kill(self) -> None:
        """End the process, and the processes that it has started."""

    def running_call(self) -> BaseCall | None:
        """Return the oldest pending call. A signal handler may read its reply at any moment."""
        return self.pending[0] if self.pending else None

    def describe(self) -> str:
        """Return how an error message names the process."""
        return f"{self.label.name} (pid {self.pid})" if self.pid else self.label.name

    def record_built(self, pid: int, class_name: str) -> None:
        self.pid = pid
        self.class_name = class_name
        if self.state is State.STARTING:
            self.state = State.RUNNING

    def close(
        self, new_close_call: Callable[[], BaseCall], limits: CloseLimits = USUAL_LIMITS
    ) -> BaseCall:
        """Begin to close the object and end the process, unless that has begun. Return `ending`."""
        if self.ending is None:
            while self.poll():  # If the process is already dead, its calls must fail for that.
                pass
            close = new_close_call()
            close.logs_if_unread = self.exit is None
            # A closed host answers nothing more, so this one is done when the process is gone.
            ending = quiet(new_close_call())
            self.send(close)
            self.send(ending)
            self._close_call = close
            self.ending = ending
        return self.ending

    def take_close_problem(self) -> Exception | None:
        """Once the process is GONE, return what kept its object from closing, but only once."""
        close = self._close_call
        self._close_call = None
        if close is None or close.error is None:
            return None
        problem = close.error if close.state is FAILED else self._error_for_lost_close()
        close.mark_read()
        return problem

    def disown(self, reason: str = "") -> None:
        """Stop using the process. Its unanswered and future calls fail with `ClosedError`."""
        if self.exit is None:
            self.exit = ExitInfo("was closed", reason=reason, is_intended=True)
        self.state = State.GONE
        self.poll()

    def lose(self, call: BaseCall) -> None:
        """Fail a call because the process is GONE."""
        error = self._error_for(call)
        if self.first_loss is None:
            # A second instance, because the traceback of `error` will keep the user's frames alive.
            self.first_loss = self._error_for(call)
        if self.ending is not None:
            call.logs_if_unread = False
        call.connection = self
        if call.verb in STARTUP_VERBS:
            self.has_failed_to_start = True
        call.fail(error, LOST)

    def explain_loss(self) -> Exception:
        """Return why the process is GONE, even if no call was lost. The user must then be told."""
        assert self.exit is not None
        self.is_loss_known = True
        if self.first_loss is None:
            message = f"{self.label.name} {self.exit.event} while idle"
            self.first_loss = WorkerDied(message, self.exit.exitcode, self.label.ids)
        return self.first_loss

    def was_crashed_by(self, call: BaseCall) -> bool:
        """Return whether `call` has `may_crash`, and was running when the process ended."""
        return False

    def _finish(self, call: BaseCall, result: Any) -> None:
        if type(result) is not Failure:
            call.succeed(result)
        elif call.verb in STARTUP_VERBS:  # The process is of no use, so this counts as its loss.
            self.has_failed_to_start = True
            call.fail(result.error, LOST)
        else:
            call.fail(result.error)

    def _error_for(self, call: BaseCall) -> Exception:
        """Return a new error for a call that is LOST."""
        if self.exit and self.exit.is_intended and self.exit.reason:
            return ClosedError(self.exit.reason)
        return ClosedError(f"the worker was closed before {call} finished")

    def _error_for_lost_close(self) -> Exception | None:
        """Return the error to report, if any, when the process ended before `close` returned."""
        return None


class LocalConnection(Connection):
    """Leads to an object in this process. It runs each command at once, and pickles nothing."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.host = Host()
        self.awaiting_thread: ThreadPoolExecutor | None = None  # See `_proxy/local_awaits.py`.

    def disown(self, reason: str = "") -> None:
        super().disown(reason)
        self.awaiting_thread = None  # The thread ends once its executor is garbage.

    def send(self, call: BaseCall) -> bool:
        if self.exit is not None:
            self.lose(call)
            return False
        host = self.host
        args, kwargs = call.arguments
        # The command may have been sent from inside another one, of this host or of another.
        outer_host = running.host
        depth = host.depth
        try:
            running.host = host
            host.depth = depth + 1
            result = host.execute(call.verb, call.path, args, kwargs, call.target, call.keep)
            self.deliver(call, result)
        finally:
            result = None  # An error's traceback leads to this frame, which would make a cycle.
            running.host = outer_host
            host.depth = depth
        if host.finished:
            self.disown()
        return False

    def deliver(self, call: BaseCall, result: Any) -> None:
        """Finish a call with what the host has returned for it."""
        call.connection = self
        if call.on_reply and type(result) is not Failure:
            result = call.on_reply(call, result)
        self._finish(call, result)
