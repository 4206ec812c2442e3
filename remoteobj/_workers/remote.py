"""A connection to another process: matches replies to calls by id, and keeps their time limits.

There is no thread behind it. Whoever waits calls `poll`, which finishes everybody's calls.
An interrupted `poll` is completed by the next one, so each step of it can be repeated.
"""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, cast

from remoteobj._errors import CallCancelled, CallTimeout, WorkerDied
from remoteobj._host import protocol
from remoteobj._host.protocol import SIDE_ID, Noticed, Skipped
from remoteobj._host.verbs import LIVE_VERBS
from remoteobj._logs.capture import NO_SETTINGS
from remoteobj._logs.replay import log_settings, replay
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Bundle,
    Packet,
    Sealed,
    loads,
    serialization_error,
)
from remoteobj._workers.backend import ExitInfo, Transport
from remoteobj._workers.call import CANCELLED, NEW, SENT, Call, quiet
from remoteobj._workers.connection import (
    FINISH_SECONDS,
    USUAL_LIMITS,
    CloseLimits,
    Connection,
    Label,
    State,
)
from remoteobj._workers.loans import Question
from remoteobj._workers.run import NOT_BEGUN, Run

log = logging.getLogger("remoteobj")

# How long each state of a closing may last: see `connection.py`.
_INTERRUPT_SECONDS = 3.0
_CLOSE_SECONDS = 60.0
_KILL_SECONDS = 1.0
_CHECK_SECONDS = 0.5  # A dead worker's pipe stays open if an orphan of its holds it.
_LOGGING_CHECK_SECONDS = 0.01  # A worker that logs much must wait until its records are read.
_SECTION_CHECK_SECONDS = 0.01  # How late the clock of an env's soft timeout may start.
_QUIET_SECONDS = 0.001  # A shorter silence is not worth looking into.
_UNWIND_SECONDS = 1.0
_UNREAD_REPLIES = 32  # Beyond this many, sending reads too: a full pipe stalls the worker.
_KILLING = State.KILLING


def suggest_references(error: Exception, call: Call) -> None:
    advice = "To leave it in the worker, use live, ref() or stream()"
    if call.verb not in LIVE_VERBS and call.path != "deepcopy":
        error.args = (f"{str(error).rstrip('.')}. {advice}",)


def _stack_of(exit: ExitInfo) -> str:
    return f"\nIts Python stack was:\n{exit.stack}" if exit.stack else ""


class RemoteConnection(Connection):
    def __init__(
        self,
        label: Label,
        transport: Transport,
        timeout: float,
        slow_start_advice: Callable[[], str],
    ) -> None:
        super().__init__(label)
        self.transport = transport
        self.log_settings = NO_SETTINGS  # As the process knows them.
        self._timeout, self._slow_start_advice = timeout, slow_start_advice
        # The oldest command has been running since then at the latest. The clock restarts
        # whenever bytes move, so time that the caller spends elsewhere is never held against it.
        self._since = self._checked = self._signalled = monotonic()
        self._state_ends, self._close_seconds = math.inf, _CLOSE_SECONDS
        self._overdue = ""  # Once killed for passing a time limit: the message for that call.
        self._reason = ""  # Why the process is ending, if we know better than its transport.
        self._fatal_id: int | None = None  # The call during which it ended.
        self._warning_error: Exception | None = None  # Raised by a filter, for the running call.
        self._last_begun = 0  # No call with a higher id has begun, once the process is gone.
        self._was_interrupted = False  # For holding up its closing.
        self._was_slow_to_close = False
        self._last_question = 0
        self._check_seconds = _CHECK_SECONDS
        self._run = NOT_BEGUN
        self._spared: list[int] = []  # By a soft timeout.
        self._section_check_due = math.inf  # Until the worker shows that it has soft timeouts.

    def send(self, call: Call) -> bool:
        settings = log_settings()
        changed = None if settings is self.log_settings else tuple(settings)
        try:
            is_soft = call.soft_timeout != math.inf
            # Hot path: these are the fields of a `protocol.Command`, sent as a bare tuple.
            command = call.verb, call.path, call.arguments, changed, call.target, call.keep, is_soft
            packet = call.encode(command)
        except PICKLING_ERRORS as error:
            call.fail(serialization_error(f"pickle the arguments of {call}", error))
            return False
        if self.exit is not None:
            self.lose(call)
            return False
        transport, pending = self.transport, self.pending
        call_id = transport.last_sent + 1
        try:
            if not pending:
                self._since = monotonic()
            transport.send(call_id, packet)
            self.log_settings = settings
        finally:
            if transport.last_sent == call_id:
                call.state, call.connection, call.id = SENT, self, call_id
                self.pool_calls += call.is_pool_call
                pending.append(call)
        return bool(transport.backlog) or len(pending) > _UNREAD_REPLIES

    def poll(self) -> bool:
        moved = False
        if self.exit is None:
            try:
                if moved := self.transport.exchange(self._deliver):
                    self._since = monotonic()
                elif monotonic() > self._since + _QUIET_SECONDS:
                    self._check_silence()
                if self._run.seconds:  # One that keeps asking is never silent.
                    self._check_limits()
                if self._state_ends != math.inf:
                    self._check_state()
            except EOFError:
                self._note_exit()
        if self.exit is not None:
            self._lose_pending()
        return moved

    def next_deadline(self) -> float:
        """When `poll` must be called even if the pipes stay silent."""
        if not self.pending:
            return math.inf
        check = max(self._since, self._checked) + self._check_seconds
        limits = self._time_limit_ends(), self._soft_limit_ends(), self._state_ends
        check = min(check, self._section_check_due)
        return min(*limits, check, monotonic() + self._timeout)

    def cancel(self, call: Call) -> None:
        if self.exit is None and self.ending is None:
            self.transport.cancel(call.id, partial(self._mark_cancelled, call))

    def withdraw(self, call: Call) -> None:
        if self.state in (State.STARTING, State.RUNNING) and call in self.pending:
            cancels = self.transport.cancel_writer()
            if cancels and cancels.withdraw(call.id):
                self._take_back(call)

    def _take_back(self, call: Call) -> None:
        """Return a call that the worker skips to its pool. A stand-in gets the worker's reply."""
        assert call.backlog is not None
        stand_in = Call(call.worker, call.verb, call.path)
        stand_in.succeed(None)
        stand_in.id = call.id
        index = self.pending.index(call)
        self.log_settings = NO_SETTINGS  # They may have been in the message that is skipped.
        # No function is called between these lines, so Ctrl-C cannot separate them.
        self.pending[index] = stand_in
        self.pool_calls -= call.is_pool_call
        call.backlog[call] = None
        call.state = NEW
        call.connection = None

    def send_answer(self, question: Question, answer: Sealed) -> None:
        if self.exit is None:
            message = protocol.Answer(question.number, answer)
            self.transport.send(SIDE_ID, protocol.pack_side_message(message))
        if self.question is question:
            self.question, self._since = None, monotonic()

    def close(self, worker: Any, limits: CloseLimits = USUAL_LIMITS) -> Call:
        ending = super().close(worker)
        if limits.close is not None:
            self._close_seconds = limits.close
            if self.state is State.CLOSING:
                self._state_ends = monotonic() + limits.close
        if self.state in (State.STARTING, State.RUNNING):
            seconds = FINISH_SECONDS if limits.commands is None else limits.commands
            self._enter(State.FINISHING, seconds)
            self._note_if_closing()
        return ending

    def kill(self) -> None:
        if self.exit is None:
            self.transport.kill()

    def _mark_cancelled(self, call: Call) -> bool:
        """Finish `call` unless its reply has come. It stays pending until the worker is past it."""
        while self.poll():
            pass
        if call.done:
            return False
        self._signalled = monotonic()
        quiet(call).fail(CallCancelled(f"{call} was cancelled"), CANCELLED)
        return bool(self.pending) and self.pending[0] is call

    def _deliver(self, call_id: int, packet: Packet) -> None:
        pending = self.pending
        if not pending or pending[0].id != call_id or self.state is _KILLING:
            if call_id == SIDE_ID:
                self._replay(self.transport.take_notices())  # Such a command is never silent.
                self._on_side_message(protocol.unpack_side_message(packet))
            return
        call = pending[0]
        if not call.done or call.state is CANCELLED:  # It may have had effects.
            try:
                result = loads(packet)
            except PICKLING_ERRORS as error:
                result = Failure(error, "unpickle the result")
            if type(packet) is Bundle:
                call.reply_bytes = len(packet.data) + sum(map(len, packet.buffers))
            else:
                call.reply_bytes = len(packet)
            if result is Skipped:
                return self._note_skipped(call)
            if type(result) is Noticed:
                self._replay(chain(self.transport.take_notices(), result.notices))
                result = result.result
            if type(result) is Failure:
                self._explain(call, result)
            elif call.on_reply:
                result = call.on_reply(call, result)
            if self._run.interrupted_at != math.inf and not self._run.section_id:
                result = Failure(self._soft_timeout_error(call, result))
            call.warning_error = call.warning_error or self._warning_error
            self._warning_error = None
            if pending is not self.pending:  # The worker has taken its calls back.
                return
            if call.warning_error is not None and type(result) is not Failure:
                result = Failure(call.warning_error)
            if not call.done:
                self._finish(call, result)
        if len(pending) > 1:
            self._since = monotonic()
        self._run, self.question = NOT_BEGUN, None
        pending.popleft()

    def _note_skipped(self, call: Call) -> None:
        """The worker reached the call just as it was being withdrawn."""
        if not call.done:
            self._take_back(call)
        self._since = monotonic()
        self.pending.popleft()

    def _on_side_message(self, message: protocol.SideMessage) -> None:
        if isinstance(message, protocol.ClosingReport):
            if self.state is State.INTERRUPTED:
                self._enter(State.CLOSING, self._close_seconds)
        elif isinstance(message, protocol.ProcessReport):
            self._spared = message.pids
            if self.label.ids:
                self._section_check_due = monotonic() + _SECTION_CHECK_SECONDS
        elif isinstance(message, protocol.Question):
            if self._run is NOT_BEGUN:
                self._run = Run(began_at=self._since)
            number, seconds, sealed, dropped = message
            if number > self._last_question:  # Or an interrupt has had it delivered again.
                run = self._run.after(seconds)
                question = Question(self, number, sealed, dropped)
                self._run, self.question, self._last_question = run, question, number
            for call in self.pending:
                if call.wakers:  # Those who wait for it; or else the first who wait behind it.
                    return call.wake()

    def _replay(self, notices: Iterable[bytes]) -> None:
        for notice in notices:
            self._check_seconds = _LOGGING_CHECK_SECONDS
            line = self.pending[0].line if self.pending else None
            try:
                replay(notice, self.label.name if self.label.ids else "", line)
            except Exception as error:
                self._warning_error = self._warning_error or error

    def _explain(self, call: Call, failure: Failure) -> None:
        add_note(failure.error, f"Raised by {self._name()} during {call}.")
        if call.verb in ("build", "setup"):
            self._reason = f"its start-up raised {failure.error!r}"
            if failure.attempt:  # The host cannot know which command that was.
                self.transport.interrupt()
        if failure.attempt:
            self.log_settings = NO_SETTINGS  # They may have been in the message that failed.
            failure.error = serialization_error(f"{failure.attempt} of {call}", failure.error)
        if failure.attempt == "pickle the result":
            suggest_references(failure.error, call)

    def _enter(self, state: State, seconds: float) -> None:
        self.state, self._state_ends = state, monotonic() + seconds

    def _note_if_closing(self) -> None:
        is_past_commands = not self.pending or self.pending[0].verb == "close"
        if is_past_commands and self.state in (State.FINISHING, State.INTERRUPTED):
            self._enter(State.CLOSING, self._close_seconds)

    def _check_state(self) -> None:
        self._note_if_closing()
        is_starting = self.state is State.FINISHING and self.pending[0].verb in ("build", "setup")
        if is_starting and any(call.is_owed() for call in self.pending):
            self._enter(State.FINISHING, FINISH_SECONDS)  # Their time has not begun yet.
        if monotonic() < self._state_ends:
            return
        if self.state is State.FINISHING:
            self._was_interrupted = True
            self.transport.interrupt()
            self._enter(State.INTERRUPTED, _INTERRUPT_SECONDS)
        elif self.state is State.KILLING:
            self.transport.kill()
            raise EOFError
        elif not self.transport.has_ended():
            is_in_close = self._close_call is not None and not self._close_call.done
            self._was_slow_to_close = is_in_close and not self._was_interrupted
            if not self._was_slow_to_close:  # Which `close` raises.
                log.warning("%s did not close in time and was killed", self.label.name)
            self.transport.kill()
            self._enter(State.KILLING, _KILL_SECONDS)

    def _explain_lost_close(self) -> Exception | None:
        exit = cast(ExitInfo, self.exit)
        if self._was_slow_to_close:
            return CallTimeout(
                f"{self._name()} did not close in time and was killed: the object's close() had "
                f"{self._close_seconds:g} s. Pass a longer close(timeout=)"
            )
        had_object = self.pid is not None and not self.has_failed_to_start
        if self.is_loss_known or self._was_interrupted or exit.is_intended or not had_object:
            return None
        reason = self._reason or exit.reason
        message = f"{self._name()} {exit.event} before its object was closed"
        message += f"; {reason}." if reason else "."
        return WorkerDied(message + _stack_of(exit), exit.exitcode, self.label.ids)

    def _running(self) -> Call | None:
        """There may be none at any moment, for a signal handler may have read its reply."""
        return self.pending[0] if self.pending else None

    def _time_limit_ends(self) -> float:
        if (call := self._running()) is None or call.verb == "close" or self.state is _KILLING:
            return math.inf
        return self._limit_ends(call.time_limit or self._timeout)

    def _soft_limit_ends(self) -> float:
        call, run = self._running(), self._run
        if call is None or call.done or self.state is not State.RUNNING:
            return math.inf
        if run.interrupted_at == math.inf:
            return self._limit_ends(run.section_limit if run.section_id else call.soft_timeout)
        # With no `timeout` to end it, a command that does not stop is left behind.
        is_endless = (call.time_limit or self._timeout) == math.inf and not run.section_id
        return run.interrupted_at + _UNWIND_SECONDS if is_endless else math.inf

    def _limit_ends(self, limit: float) -> float:
        left = limit - self._run.seconds
        return math.inf if self.question and left > 0 else self._since + left

    def _check_silence(self) -> None:
        self._checked = monotonic()
        self._check_seconds = min(2 * self._check_seconds, _CHECK_SECONDS)
        if self.transport.has_ended():
            if not self.transport.exchange(self._deliver):  # Its last reply may have just come.
                raise EOFError
        elif not self._check_limits() and (call := self._running()):
            run, is_cancelled = self._run, call.state is CANCELLED
            is_due = self._checked > self._signalled + _CHECK_SECONDS
            if is_due and (is_cancelled or run.interrupted_at != math.inf):
                # A signal that comes just before a blocking system call does not interrupt that.
                self._signalled = self._checked
                stuck = call.id if is_cancelled else run.section_id or call.id
                self.transport.cancel(stuck, lambda: not self.transport.exchange(self._deliver))
        # Last, or a reply that comes while slow handlers run would seem to be late.
        self._replay(self.transport.take_notices())

    def _check_limits(self) -> bool:
        """Return whether one has been passed."""
        now = monotonic()
        if now >= self._section_check_due and self.pending:
            self._check_section(now)
        if now < min(self._time_limit_ends(), self._soft_limit_ends()):
            return False
        self._discount_pauses()
        call = self.pending[0]
        if now >= self._time_limit_ends():
            self._time_out(call)
        elif now >= self._soft_limit_ends() and self._run.interrupted_at != math.inf:
            if call.may_crash:  # It has ignored the interrupt, and would hold up the later items.
                self._time_out(call)
            else:
                call.fail(self._soft_timeout_error(call, None))
        elif now >= self._soft_limit_ends():
            section_id = self._run.section_id
            self.transport.cancel(section_id or call.id, partial(self._interrupt, call, section_id))
        return True

    def _check_section(self, now: float) -> None:
        """An env's section gets its time from when it is first seen to be running."""
        self._section_check_due = now + _SECTION_CHECK_SECONDS
        section_id, limit = self._running_section()
        if section_id != self._run.section_id:
            self._discount_pauses()
            unreported = 0.0 if self.question else monotonic() - self._since
            self._run = self._run.entering(section_id, unreported + limit)

    def _running_section(self) -> tuple[int, float]:
        cancels = self.transport.cancel_writer()
        return cancels.running_section() if cancels else (0, math.inf)

    def _discount_pauses(self) -> None:
        """Take a suspension off the command's time, where the worker's reports will count it."""
        if not self._run.began_at:
            self._run = self._run._replace(began_at=self._since)
        self._run = self._run.after(-self.transport.paused_seconds(self._run.began_at))

    def _interrupt(self, call: Call, section_id: int) -> bool:
        """Return whether it is still running. Meanwhile the worker cannot begin anything else."""
        while not call.done and self.transport.exchange(self._deliver):
            self._since = monotonic()
        if call.done or self._running_section()[0] != section_id:
            self._run = self._run.entering(0, math.inf) if section_id else self._run
            return False
        self._signalled = now = monotonic()
        self._run = self._run._replace(interrupted_at=now)
        self.transport.interrupt_processes(self._spared)
        return True

    def _soft_timeout_error(self, call: Call, outcome: Any) -> CallTimeout:
        error = CallTimeout(
            f"{self._name()} did not finish {call} within its soft_timeout of "
            f"{call.soft_timeout:g} s, and was interrupted. The object lives on.",
            killed=False,
        )
        error.__cause__ = outcome.error.__cause__ if type(outcome) is Failure else None
        return error

    def _time_out(self, call: Call) -> None:
        """Kill the worker, but never in a later command. If it has begun one, this call is done."""
        cancels = self.transport.cancel_writer()
        if cancels is None:
            return self._kill_for(call)
        with cancels.halting(call.id + 1, stands=lambda: self.state is _KILLING):
            if cancels.last_begun() <= call.id:
                self._kill_for(call)

    def _kill_for(self, call: Call) -> None:
        advice = self._slow_start_advice() if call.verb == "build" else self._advice_after(call)
        limit = call.time_limit or self._timeout
        if limit == math.inf:
            limit = call.soft_timeout
        message = f"{self._name()} did not finish {call} within {limit:g} s and was killed."
        self._reason = f"{call} had passed its time limit"
        self._overdue = f"{message} {advice}".rstrip()
        self._enter(State.KILLING, _KILL_SECONDS)
        self.transport.abort()

    def _note_exit(self) -> None:
        self._replay(self.transport.take_notices())
        self._fatal_id = self.pending[0].id if self.pending else None
        self._last_begun = self.transport.last_begun()
        call = self._running()
        if call and call.may_crash and not self.ending:
            call.has_crashed = bool(self._overdue) or call.id <= self._last_begun
            self.is_loss_expected = call.has_crashed
        self.exit, self.state, self.question = self.transport.exit_info(), State.GONE, None

    def _lose_pending(self) -> None:
        exit = cast(ExitInfo, self.exit)
        is_closed = self.ending or exit.is_intended
        while self.pending:
            call = self.pending[0]
            is_overdue = self._overdue and call.id == self._fatal_id
            may_move = call.id > self._last_begun and not (is_closed or is_overdue)
            if call.done or call.connection is not self:
                pass
            elif may_move and call.backlog is not None:
                # One statement, so that Ctrl-C cannot leave the call in neither place.
                call.state, call.connection, call.backlog[call] = NEW, None, None
            else:
                self.lose(call)
            self.pending.popleft()
        self.transport.release()

    def _error_for(self, call: Call) -> Exception:
        if (exit := self.exit) is None:
            return super()._error_for(call)
        is_ours = call.connection is self
        is_fatal = is_ours and call.id == self._fatal_id
        stack = _stack_of(exit)
        if self._overdue and is_fatal:
            return CallTimeout(self._overdue + stack)
        if self.ending or exit.is_intended:
            return super()._error_for(call)
        reason = self._reason or exit.reason
        when = "before"
        if is_fatal or (is_ours and call.id <= self._last_begun):
            when = "before or during" if exit.loses_replies and not is_fatal else "during"
        message = f"{self._name()} {exit.event} {when} {call}{reason and '; '}{reason}."
        message = f"{message} {self._advice_after(call)}".rstrip() + stack
        return WorkerDied(message, exit.exitcode, self.label.ids)

    def _advice_after(self, call: Call) -> str:
        """What to do about the lost worker. There is nothing to do if it is replaced anyway."""
        if self.is_loss_expected or (call.may_crash and self.exit is None):
            return ""
        return self.label.advice

    def _name(self) -> str:
        return f"{self.label.name} (pid {self.pid})" if self.pid else self.label.name
