"""A worker in another process: matches replies to calls by id, and keeps their time limits.

There is no thread behind it. Whoever waits calls `poll`, which finishes everybody's calls.
An interrupted `poll` is completed by the next one, so each step of it can be repeated.
"""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from remoteobj._backends.base import ExitInfo, Transport
from remoteobj._errors import CallCancelled, CallTimeout, WorkerDied
from remoteobj._host.host import CLOSING_ID
from remoteobj._host.log_capture import LoggerSettings, Noticed
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import PICKLING_ERRORS, Packet, dumps, loads, serialization_error
from remoteobj._workers.log_replay import logger_settings, replay, settings_cache
from remoteobj._workers.worker import Call, Encode, UnreadErrors, Worker, WorkerLabel

_KILL_SECONDS = 1.0  # How long a killed worker may take to be reported dead.
_CHECK_SECONDS = 0.5  # A dead worker's pipe stays open if an orphan of its holds it.
_QUIET_SECONDS = 0.001  # A shorter silence is not worth looking into.
_UNREAD_REPLIES = 32  # Beyond this many, sending reads too: a full pipe stalls the worker.


class Guard(threading.local):
    """Whether this thread is sending or reading for a group. A signal handler can find it so."""

    is_busy = False


def reentry_error() -> RuntimeError:
    return RuntimeError(
        "this proxy or batch was used from a signal or log handler while it was sending or reading "
        "a message; the handler's command was not run. Set a flag there, and act on it afterwards"
    )


def suggest_references(error: Exception, call: Call) -> None:
    ways = "loop over a method of obj" if call.verb == "next" else "use ref(), stream() or obj"
    advice = f"To leave it in the worker, {ways}"
    error.args = (f"{str(error).rstrip('.')}. {advice}",)


class RemoteWorker(Worker):
    def __init__(
        self,
        label: WorkerLabel,
        unread_errors: UnreadErrors,
        transport: Transport,
        timeout: float,
        slow_start_advice: Callable[[], str],
        guard: Guard,
    ) -> None:
        super().__init__(label, unread_errors)
        self.transport = transport
        self.poller = transport.poller
        self.needs_poll = False  # An interrupted poll left work that no pipe will announce.
        self.contended = False  # Threads have been seen to read each other's replies.
        self._timeout, self._slow_start_advice = timeout, slow_start_advice
        # The oldest command has been running since then at the latest. The clock restarts
        # whenever bytes move, so time that the caller spends elsewhere is never held against it.
        self._since = self._checked = self._signalled = monotonic()
        self._overdue = ""  # Once killed for passing a time limit: the message for that call.
        self._reason = ""  # Why the worker is ending, if we know better than its transport.
        self._fatal_id: int | None = None  # The call during which it ended.
        self._guard = guard
        self._logger_settings: LoggerSettings = {}  # As the worker knows them.
        self._warning_error: Exception | None = None  # Raised by a filter, for the running call.
        self._is_interrupted = False

    def submit(
        self, call: Call, verb: Verb, path: str, args: Args, kwargs: Kwargs, encode: Encode = dumps
    ) -> None:
        if (guard := self._guard).is_busy:
            raise reentry_error()
        if self.dropped and verb != "release":
            self.release_dropped()
        is_current = self._logger_settings is settings_cache.get("settings")
        settings = None if is_current else logger_settings()
        try:
            packet = encode((verb, path, args, kwargs, settings, call.target, call.keep))
        except PICKLING_ERRORS as error:
            self.fail(call, serialization_error(f"pickle the arguments of {call}", error))
            return
        transport, pending = self.transport, self.pending
        with self.lock:
            if self.exit is not None:
                self._lose(call)
                return
            call.id = call_id = transport.last_sent + 1
            try:
                guard.is_busy = True
                if not pending:
                    self._since = monotonic()
                transport.send(call_id, packet)
                self._logger_settings = settings or self._logger_settings
            finally:
                guard.is_busy = False
                if transport.last_sent == call_id:
                    pending.append(call)
            if transport.backlog or len(pending) > _UNREAD_REPLIES:
                self.poll()

    def poll(self) -> bool:
        if (guard := self._guard).is_busy:
            raise reentry_error()
        moved = False
        with self.lock:
            try:
                self.needs_poll = guard.is_busy = True
                if self.exit is None:
                    try:
                        if moved := self.transport.exchange(self._deliver):
                            self._since = monotonic()
                        elif monotonic() > self._since + _QUIET_SECONDS:
                            self._check_silence()
                    except EOFError:
                        self._note_exit()
                if self.exit is not None:
                    self._lose_pending()
                self.needs_poll = guard.is_busy = False
            except BaseException:
                guard.is_busy = False
                for call in self.pending:  # Other waiters must take over.
                    for wake in call.wakers:
                        wake()
                raise
        return moved

    def catch_up(self) -> None:
        if not self._guard.is_busy:
            super().catch_up()

    def cancel(self, call: Call) -> bool:
        with self.lock:
            if not call.done and call.can_cancel and self.exit is None and not self.closing:
                if self._guard.is_busy:
                    raise reentry_error()
                self.transport.cancel(call.id, partial(self._mark_cancelled, call))
            return call.done and type(call.error) is CallCancelled

    def _mark_cancelled(self, call: Call) -> bool:
        """Finish `call` unless its reply has come. It stays pending until the worker is past it."""
        self.catch_up()
        if call.done:
            return False
        call.logs_if_unread, self._signalled = False, monotonic()
        self.fail(call, CallCancelled(f"{call} was cancelled"))
        return self.pending[0] is call

    def has_begun_closing(self) -> bool:
        with self.lock:
            return self._is_interrupted or not self.pending or self.pending[0].verb == "close"

    def next_deadline(self) -> float:
        """When `poll` must be called even if the pipes stay silent."""
        with self.lock:
            if self.needs_poll and self.exit is not None:
                return 0.0
            if not self.pending:
                return math.inf
            check = max(self._since, self._checked) + _CHECK_SECONDS
            return min(self._time_limit_ends(), check, monotonic() + self._timeout)

    def interrupt(self) -> None:
        with self.lock:
            if self.exit is None:
                self.transport.interrupt()

    def kill(self) -> None:
        with self.lock:
            if self.exit is None:
                self.transport.kill()

    def _deliver(self, call_id: int, packet: Packet) -> None:
        pending = self.pending
        if self._overdue or not pending or pending[0].id != call_id:
            self._is_interrupted |= call_id == CLOSING_ID
            return
        call = pending[0]
        if not call.done or type(call.error) is CallCancelled:  # It may have had effects.
            try:
                result = loads(packet)
            except PICKLING_ERRORS as error:
                result = Failure(error, "unpickle the result")
            if type(result) is Noticed:
                self._replay([*self.transport.take_notices(), *result.notices])
                result = result.result
            if type(result) is Failure:
                self._explain(call, result)
            elif call.on_value:
                result = call.on_value(call, result)
            if self._warning_error is not None:
                result = result if type(result) is Failure else Failure(self._warning_error)
                self._warning_error = None
            if call.done:
                pass
            elif type(result) is Failure:
                self.fail(call, result.error)
            else:
                call.value, call.done = result, True
                for wake in call.wakers:
                    wake()
        if len(pending) > 1:
            self._since = monotonic()
        pending.popleft()

    def _replay(self, notices: Iterable[bytes]) -> None:
        for notice in notices:
            try:
                replay(notice, self.label.name if self.label.ids else "")
            except Exception as error:
                self._warning_error = self._warning_error or error

    def _explain(self, call: Call, failure: Failure) -> None:
        add_note(failure.error, f"Raised by {self._name()} during {call}.")
        if call.verb == "build":
            self._reason = f"its start-up raised {failure.error!r}"
        if failure.attempt:
            self._logger_settings = {}  # They may have been in the message that failed.
            failure.error = serialization_error(f"{failure.attempt} of {call}", failure.error)
        if failure.attempt == "pickle the result":
            suggest_references(failure.error, call)

    def _time_limit_ends(self) -> float:
        limit = _KILL_SECONDS if self._overdue else self.pending[0].time_limit or self._timeout
        return self._since + limit

    def _check_silence(self) -> None:
        self._checked = monotonic()
        self._replay(self.transport.take_notices())
        if self.transport.has_ended():
            if not self.transport.exchange(self._deliver):  # Its last reply may have just come.
                raise EOFError
        elif self.pending and self._checked >= self._time_limit_ends():
            self._since += self.transport.paused_seconds(self._since)
            if self._checked >= self._time_limit_ends():
                self._time_out()
        elif (
            self.pending
            and self.pending[0].done
            and self._checked > self._signalled + _CHECK_SECONDS
        ):
            # A signal that comes just before a blocking system call does not interrupt that call.
            self._signalled = self._checked
            self.transport.cancel(
                self.pending[0].id, lambda: not self.transport.exchange(self._deliver)
            )

    def _time_out(self) -> None:
        if self._overdue:
            self.transport.kill()
            self._note_exit()
            return
        call = self.pending[0]
        advice = self._slow_start_advice() if call.verb == "build" else self.label.advice
        limit = call.time_limit or self._timeout
        message = f"{self._name()} did not finish {call} within {limit:g} s and was killed."
        self._reason = f"{call} had passed its time limit"
        self._since, self._overdue = monotonic(), f"{message} {advice}".rstrip()
        self.transport.abort()

    def _note_exit(self) -> None:
        self._replay(self.transport.take_notices())
        self._fatal_id = self.pending[0].id if self.pending else None
        self.exit = self.transport.exit_info()

    def _lose_pending(self) -> None:
        while self.pending:
            if not self.pending[0].done:
                self._lose(self.pending[0])
            self.pending.popleft()
        self.transport.release()

    def _error_for(self, call: Call, exit: ExitInfo) -> Exception:
        was_running = call.id == self._fatal_id
        stack = f"\nIts Python stack was:\n{exit.stack}" if exit.stack else ""
        if self._overdue and was_running:
            return CallTimeout(self._overdue + stack)
        if self.closing or exit.is_intended:
            return super()._error_for(call, exit)
        when, reason = "during" if was_running else "before", self._reason or exit.reason
        message = f"{self._name()} {exit.event} {when} {call}{reason and '; '}{reason}."
        message = f"{message} {self.label.advice}".rstrip() + stack
        return WorkerDied(message, exit.exitcode, self.label.ids)

    def _name(self) -> str:
        return f"{self.label.name} (pid {self.pid})" if self.pid else self.label.name
