"""`Connection`: the line to one process, which answers calls in the order sent.

                    ┌── close ──> FINISHING ── 2 s ──> INTERRUPTED ── 3 s ───┐
                    │                 └── its commands end ──┬──┘            v
    STARTING ──> RUNNING                                  CLOSING ─ 60 s ─> KILLING ──> GONE
                    └── a command passes its time limit ─────────────────────┘

A process that ends by itself is GONE from any state. Only a `Worker` uses this, under its lock.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from remoteobj._errors import ClosedError, WorkerDied
from remoteobj._host.host import Host
from remoteobj._host.running import running
from remoteobj._wire.exceptions import Failure
from remoteobj._workers.backend import ExitInfo
from remoteobj._workers.call import FAILED, LOST, Call, quiet
from remoteobj._workers.loans import Question


class State(Enum):
    STARTING = auto()
    RUNNING = auto()
    FINISHING = auto()  # Told to close, behind commands that it has yet to finish.
    INTERRUPTED = auto()
    CLOSING = auto()  # In the object's own `close`, or exiting.
    KILLING = auto()
    GONE = auto()


@dataclass(frozen=True)
class Label:
    """How error messages speak of a worker."""

    name: str
    ids: Sequence[int]
    advice: str


class CloseLimits(NamedTuple):
    """In seconds. `None` is the usual limit."""

    commands: float | None = None  # Those that are unanswered.
    close: float | None = None  # The object's own `close`, and the exit.


USUAL_LIMITS = CloseLimits()
FINISH_SECONDS = 2.0  # How long a command that nobody waits for may hold up a closing.


class Connection(ABC):
    def __init__(self, label: Label) -> None:
        self.label, self.state = label, State.STARTING
        self.pid: int | None = None
        self.class_name = ""  # Its object's, once that is built.
        self.pending: deque[Call] = deque()
        self.ending: Call | None = None  # Once told to close: done when it is GONE.
        self.exit: ExitInfo | None = None  # Once it is GONE.
        self.first_loss: Exception | None = None  # As for the first call that was lost with it.
        self.is_loss_known = False  # The user has been told that the process is gone.
        self.has_failed_to_start = False
        self.is_loss_expected = False  # It ended during a call that `may_crash`.
        self.pool_calls = 0  # How many of a pool's calls it was sent, less those taken back.
        self._close_call: Call | None = None  # Until its outcome has been reported.
        self.question: Question | None = None  # Which it is waiting to have answered.
        self.live_registry: Any = None  # The stand-ins for its objects: see `live_commands.py`.

    @abstractmethod
    def send(self, call: Call) -> bool:
        """Return whether it should be polled now. All that goes wrong is reported by `call`."""

    def poll(self) -> bool:
        """Read once without blocking, and finish calls. Return whether anything moved."""
        return False

    def cancel(self, call: Call) -> None:
        """Make a pending call CANCELLED, if it is not too late."""

    def withdraw(self, call: Call) -> None:
        """Put a pending call back in its `backlog`, if the worker has not begun it."""

    def close(self, worker: Any, limits: CloseLimits = USUAL_LIMITS) -> Call:
        """Have the object closed and the process ended, and return `ending`."""
        if self.ending is None:
            while self.poll():  # A process that is already dead fails its commands as such.
                pass
            close, ending = Call(worker, "close", "close"), quiet(Call(worker, "close", "close"))
            close.logs_if_unread = self.exit is None
            # A closed host answers nothing more, so the second is done when the process is gone.
            self.send(close)
            self.send(ending)
            self._close_call = close
            self.ending = ending
        return self.ending

    def take_close_problem(self) -> Exception | None:
        """Once it is GONE: what kept its object from being closed, if nobody has been told."""
        close = self._close_call
        self._close_call = None
        if close is None or close.error is None:
            return None
        problem = close.error if close.state is FAILED else self._explain_lost_close()
        close.mark_read()
        return problem

    def _explain_lost_close(self) -> Exception | None:
        return None

    def kill(self) -> None:
        """See `Transport.kill`."""

    def disown(self, reason: str = "") -> None:
        """Stop using the process. Its unanswered and future calls fail with `ClosedError`."""
        self.exit = self.exit or ExitInfo("was closed", reason=reason, is_intended=True)
        self.state = State.GONE
        self.poll()

    def note_built(self, pid: int, class_name: str) -> None:
        self.pid, self.class_name = pid, class_name
        if self.state is State.STARTING:
            self.state = State.RUNNING

    def lose(self, call: Call) -> None:
        # Not the call's own error, whose traceback will keep the user's frames alive.
        self.first_loss, error = self.first_loss or self._error_for(call), self._error_for(call)
        call.logs_if_unread &= self.ending is None
        call.connection = self
        if call.verb in ("build", "setup"):
            self.has_failed_to_start = True
        call.fail(error, LOST)

    def explain_loss(self) -> Exception:
        """Once it is GONE: why, even if no call was lost with it. The user is to be told."""
        assert self.exit is not None
        self.is_loss_known = True
        if self.first_loss is None:
            message = f"{self.label.name} {self.exit.event} while idle"
            self.first_loss = WorkerDied(message, self.exit.exitcode, self.label.ids)
        return self.first_loss

    def _finish(self, call: Call, result: Any) -> None:
        if type(result) is not Failure:
            call.succeed(result)
        elif call.verb in ("build", "setup"):
            self.has_failed_to_start = True
            call.fail(result.error, LOST)
        else:
            call.fail(result.error)

    def _error_for(self, call: Call) -> Exception:
        reason = self.exit.reason if self.exit and self.exit.is_intended else ""
        return ClosedError(reason or f"the worker was closed before {call} finished")


class LocalConnection(Connection):
    """To the caller's own process: runs each command at once, by reference."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.host = Host()
        self.awaiting_thread: ThreadPoolExecutor | None = None  # See `local_awaits.py`.

    def disown(self, reason: str = "") -> None:
        super().disown(reason)
        self.awaiting_thread = None  # Its thread ends once it is garbage.

    def send(self, call: Call) -> bool:
        if self.exit is not None:
            self.lose(call)
            return False
        host, (args, kwargs) = self.host, call.arguments
        outer, depth = running.host, host.depth
        try:
            running.host, host.depth = host, depth + 1
            self.deliver(
                call, host.execute(call.verb, call.path, args, kwargs, call.target, call.keep)
            )
        finally:
            running.host, host.depth = outer, depth
        if host.finished:
            self.disown()
        return False

    def deliver(self, call: Call, result: Any) -> None:
        call.connection = self
        if call.on_reply and type(result) is not Failure:
            result = call.on_reply(call, result)
        self._finish(call, result)
