"""The caller's end of one worker: sends commands, and matches replies to them by number.

There is no thread behind a link. Whoever waits calls `pump`, which settles everybody's replies.
An interrupted `pump` is finished by the next one, so each step of it can be repeated.
"""

import math
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from remoteobj._errors import CallTimeout, ClosedError, WorkerDied
from remoteobj._proxy.backend import Transport
from remoteobj._proxy.host import Command, Host, describe
from remoteobj._wire.failure import Failure, add_note
from remoteobj._wire.pickling import PICKLING_ERRORS, Packet, dumps, loads, serialization_error
from remoteobj._wire.spin import Spinner

_KILL_SECONDS = 1.0  # How long a killed worker may take to be reported dead.
_CHECK_UP_SECONDS = 0.5  # A dead worker's pipe stays open if a stray process of its holds it.
_UNREAD_REPLIES = 32  # Beyond this many, sending reads too: a full pipe stalls the worker.

# As text: an error's traceback leads to the user's frames, and would keep their proxy alive.
UnreadErrors = dict[object, str]


@dataclass(frozen=True)
class Role:
    """How error messages speak of a worker."""

    name: str
    ids: tuple[int, ...]
    advice: str


class Reply:
    """The outcome of one command, once `done`."""

    link: "Link"
    number = 0
    limit: float | None = None  # Overrides the link's timeout.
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
        self.link.unread_errors.pop(self.unread_key, None)

    def abort(self) -> None:
        """End any wait that includes this reply."""
        with self.link.lock:
            self.lost = self.done = True
            for wake in self.wakers:
                wake()


class ErrandReply(Reply):
    """The reply to a command of our own, which nobody needs to read."""

    expects_reader = False


class Link(ABC):
    def __init__(self, role: Role, unread_errors: UnreadErrors) -> None:
        self.role = role
        self.unread_errors = unread_errors
        self.pid: int | None = None
        self.lock = threading.RLock()
        self.pending: deque[Reply] = deque()
        self.farewell: Reply | None = None  # Once closing: done when the worker is gone.
        # Once the worker is gone: makes the error for a command that it will never answer.
        self.fate: Callable[[Reply], Exception] | None = None
        self.loss = ""  # The message of the first such error.

    @abstractmethod
    def submit(self, reply: Reply, command: Command) -> None:
        """Send `command`. All that goes wrong is reported through `reply`."""

    def pump(self) -> bool:
        """Read once without blocking, and settle what is whole. Return whether anything moved."""
        return False

    def catch_up(self) -> None:
        while self.pump():
            pass

    def interrupt(self) -> None:  # noqa: B027
        """See `Transport.interrupt`."""

    def kill(self) -> None:  # noqa: B027
        """See `Transport.kill`."""

    def disown(self, fate: Callable[[Reply], Exception]) -> None:
        """Stop using the worker."""
        with self.lock:
            self.fate = self.fate or fate

    def refuse(self, reply: Reply, error: Exception) -> Reply:
        """Fail a command that cannot be sent."""
        reply.link, reply.error = self, error
        self._finish(reply)
        return reply

    def _settle(self, reply: Reply, result: Any) -> None:
        if type(result) is not Failure:
            reply.accept(result)
        elif result.attempt:
            reply.error = serialization_error(f"{result.attempt} of {reply}", result.error)
        else:
            reply.error = result.error
        self._finish(reply)

    def _finish(self, reply: Reply) -> None:
        if reply.error is not None:
            reply.lost |= reply.verb == "build"
            if reply.expects_reader and not (reply.lost and self.farewell):
                report = "".join(traceback.format_exception(reply.error)).rstrip()
                key = reply.unread_key = reply.unread_key or object()
                self.unread_errors[key] = f"{reply} failed and nobody collected it:\n{report}"
        reply.done = True
        for wake in reply.wakers:
            wake()

    def _lose(self, reply: Reply) -> None:
        assert self.fate is not None
        reply.error, reply.lost = self.fate(reply), True
        self.loss = self.loss or str(reply.error)
        self._finish(reply)


class LocalLink(Link):
    """Runs each command at once, by reference."""

    def __init__(self, role: Role, unread_errors: UnreadErrors) -> None:
        super().__init__(role, unread_errors)
        self._host = Host(local=True)

    def submit(self, reply: Reply, command: Command) -> None:
        reply.link = self
        with self.lock:
            if self.fate is not None:
                self._lose(reply)
                return
            self._settle(reply, self._host.execute(command))
            if self._host.finished:
                self.disown(closed_before)


class RemoteLink(Link):
    def __init__(
        self,
        role: Role,
        unread_errors: UnreadErrors,
        transport: Transport,
        timeout: float,
        slow_start_advice: Callable[[], str],
    ) -> None:
        super().__init__(role, unread_errors)
        self.transport = transport
        self.spinner = Spinner(transport.rewards_spinning)
        self.needs_pump = False  # An interrupted pump left work that no pipe will not announce.
        self.contended = False  # Threads have been seen to read each other's replies.
        self._timeout = timeout
        self._slow_start_advice = slow_start_advice
        # The oldest command has been running since then at the latest. The clock restarts
        # whenever bytes move, so time that the caller spends elsewhere is never held against it.
        self._since = self._checked = monotonic()
        self._overdue = ""  # The message for the command that has passed its limit.
        self._reason = ""  # Why the worker is ending, if we know better than its transport.

    def submit(self, reply: Reply, command: Command) -> None:
        reply.link = self
        try:
            packet = dumps(command)
        except PICKLING_ERRORS as error:
            self.refuse(reply, serialization_error(f"pickle the arguments of {reply}", error))
            return
        transport, pending = self.transport, self.pending
        with self.lock:
            if self.fate is not None:
                self._lose(reply)
                return
            reply.number = number = transport.last_sent + 1
            if not pending:
                self._since = monotonic()
            try:
                transport.send(number, packet)
            finally:
                if transport.last_sent == number:
                    pending.append(reply)
            if transport.backlog or len(pending) > _UNREAD_REPLIES:
                self.pump()

    def pump(self) -> bool:
        moved = False
        with self.lock:
            self.needs_pump = True
            try:
                if self.fate is None:
                    try:
                        if moved := self.transport.exchange(self._deliver):
                            self._since = monotonic()
                        else:
                            self._look_into_silence()
                    except EOFError:
                        self._bury()
                if self.fate is not None:
                    self._wind_up()
            except BaseException:
                for reply in self.pending:  # Other waiters must take over.
                    for wake in reply.wakers:
                        wake()
                raise
            self.needs_pump = False
        return moved

    def patience(self) -> float:
        """Seconds until `pump` must be called even if the pipes stay silent."""
        with self.lock:
            if self.needs_pump and self.fate is not None:
                return 0.0
            if not self.pending:
                return math.inf
            check_up = max(self._since, self._checked) + _CHECK_UP_SECONDS
            return min(min(self._deadline(), check_up) - monotonic(), self._timeout)

    def interrupt(self) -> None:
        with self.lock:
            if self.fate is None:
                self.transport.interrupt()

    def kill(self) -> None:
        with self.lock:
            if self.fate is None:
                self.transport.kill()

    def disown(self, fate: Callable[[Reply], Exception]) -> None:
        super().disown(fate)
        self.pump()

    def _deliver(self, number: int, packet: Packet) -> None:
        if self._overdue or not self.pending or self.pending[0].number != number:
            return
        reply = self.pending[0]
        if not reply.done:
            try:
                result = loads(packet)
            except PICKLING_ERRORS as error:
                result = Failure(error, "unpickle the result")
            if type(result) is Failure:
                add_note(result.error, f"Raised by {self._who()} during {reply}.")
                if reply.verb == "build":
                    self._reason = f"its start-up raised {result.error!r}"
            self._settle(reply, result)
        if len(self.pending) > 1:
            self._since = monotonic()
        self.pending.popleft()

    def _deadline(self) -> float:
        limit = _KILL_SECONDS if self._overdue else self.pending[0].limit or self._timeout
        return self._since + limit

    def _look_into_silence(self) -> None:
        self._checked = monotonic()
        if self.transport.has_ended():
            if not self.transport.exchange(self._deliver):  # Its last words may have just come.
                raise EOFError
        elif self.pending and self._checked >= self._deadline():
            self._time_out()

    def _time_out(self) -> None:
        if self._overdue:
            self.transport.kill()  # In case an interrupt got in the way of the first.
            self._bury()
            return
        reply = self.pending[0]
        advice = self._slow_start_advice() if reply.verb == "build" else self.role.advice
        limit = reply.limit or self._timeout
        message = (
            f"{self._who()} did not finish {reply} within {limit:g} s and was killed. {advice}"
        )
        self._reason = f"{reply} had passed its time limit"
        self._since, self._overdue = monotonic(), message.rstrip()
        self.transport.kill()

    def _bury(self) -> None:
        exitcode, event, reason = self.transport.obituary()
        running = self.pending[0].number if self.pending else None
        reason = self._reason or reason

        def fate(reply: Reply) -> Exception:
            if self._overdue and reply.number == running:
                return CallTimeout(self._overdue)
            if self.farewell:
                return closed_before(reply)
            when = f"during {reply}" if reply.number == running else f"before {reply}"
            message = f"{self._who()} {event} {when}{reason and '; '}{reason}. {self.role.advice}"
            return WorkerDied(message.rstrip(), exitcode, self.role.ids)

        self.fate = fate

    def _wind_up(self) -> None:
        while self.pending:
            if not self.pending[0].done:
                self._lose(self.pending[0])
            self.pending.popleft()
        self.transport.release()

    def _who(self) -> str:
        return f"{self.role.name} (pid {self.pid})" if self.pid else self.role.name


def closed_before(reply: Reply) -> Exception:
    return ClosedError(f"the worker was closed before {reply} finished")
