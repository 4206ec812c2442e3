"""The worker to a worker elsewhere: matches replies to commands by number, and keeps the time.

There is no thread behind it. Whoever waits calls `poll`, which settles everybody's replies.
An interrupted `poll` is finished by the next one, so each step of it can be repeated.
"""

import math
from collections.abc import Callable
from time import monotonic

from remoteobj._backends.base import Transport
from remoteobj._errors import CallTimeout, WorkerDied
from remoteobj._host.host import Command
from remoteobj._proxy.worker import Call, Role, UnreadErrors, Worker, closed_before
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.poll import Spinner
from remoteobj._wire.serialize import PICKLING_ERRORS, Packet, dumps, loads, serialization_error

_KILL_SECONDS = 1.0  # How long a killed worker may take to be reported dead.
_CHECK_UP_SECONDS = 0.5  # A dead worker's pipe stays open if a stray process of its holds it.
_UNREAD_REPLIES = 32  # Beyond this many, sending reads too: a full pipe stalls the worker.


class RemoteWorker(Worker):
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
        self.needs_poll = False  # An interrupted poll left work that no pipe will not announce.
        self.contended = False  # Threads have been seen to read each other's replies.
        self._timeout = timeout
        self._slow_start_advice = slow_start_advice
        # The oldest command has been running since then at the latest. The clock restarts
        # whenever bytes move, so time that the caller spends elsewhere is never held against it.
        self._since = self._checked = monotonic()
        self._overdue = ""  # The message for the command that has passed its limit.
        self._reason = ""  # Why the worker is ending, if we know better than its transport.

    def submit(self, reply: Call, command: Command) -> None:
        reply.worker = self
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
                self.poll()

    def poll(self) -> bool:
        moved = False
        with self.lock:
            self.needs_poll = True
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
            self.needs_poll = False
        return moved

    def patience(self) -> float:
        """Seconds until `poll` must be called even if the pipes stay silent."""
        with self.lock:
            if self.needs_poll and self.fate is not None:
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

    def disown(self, fate: Callable[[Call], Exception]) -> None:
        super().disown(fate)
        self.poll()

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

        def fate(reply: Call) -> Exception:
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
