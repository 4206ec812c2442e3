"""`RemoteConnection`: sends calls to another process, and matches the replies to them by id.

There is no thread behind a connection. Whoever waits calls `poll`, which finishes everybody's
calls. If Ctrl-C interrupts a `poll`, the next one completes it, so each step must be repeatable.

`poll` also moves on the three parts of a connection that have files of their own:

- `TimeLimits` decides when a command has run for too long.
- `Shutdown` ends the process in bounded time, after `close` or a timeout.
- `Loss` explains to the unanswered calls why the process has ended.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from time import monotonic
from typing import Any

from remoteobj._errors import CallCancelled
from remoteobj._host import protocol
from remoteobj._host.protocol import SIDE_ID, Noticed, Skipped
from remoteobj._host.verbs import LIVE_VERBS, STARTUP_VERBS
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Bundle,
    Packet,
    Sealed,
    loads,
    serialization_error,
)
from remoteobj._workers.backend import Transport
from remoteobj._workers.call import CANCELLED, NEW, SENT, BaseCall, quiet
from remoteobj._workers.connection import (
    USUAL_LIMITS,
    CloseLimits,
    Connection,
    Label,
    OpenQuestion,
    State,
)
from remoteobj._workers.hooks import Hooks
from remoteobj._workers.losses import Loss, advice_after
from remoteobj._workers.shutdown import Shutdown
from remoteobj._workers.time_limits import NO_PROGRESS, TimeLimits, soft_timeout_error

# How often a silent worker is checked. If it is dead, a child of its may keep its pipe open.
_CHECK_SECONDS = 0.5
_LOGGING_CHECK_SECONDS = 0.01  # A worker that logs much must wait until its records are read.
_QUIET_SECONDS = 0.001  # A shorter silence is not worth looking into.
_MOST_UNREAD_REPLIES = 32  # Beyond this many, sending reads too: a full pipe stalls the worker.
_KILLING = State.KILLING  # Hot path: looking a member up is slow.


class RemoteConnection(Connection):
    """Leads to a worker process.

    Args:
        label: How error messages speak of the worker.
        transport: Carries the messages.
        hooks: The functions that handle the worker's logs.
        timeout: The seconds that a command may run, unless its call has a `time_limit`.
        slow_start_advice: Returns what to tell the user if building the object times out.
    """

    def __init__(
        self,
        label: Label,
        transport: Transport,
        hooks: Hooks,
        timeout: float,
        slow_start_advice: Callable[[], str],
    ) -> None:
        super().__init__(label)
        self.transport = transport
        self.log_settings: object = None  # Those that the process has got. `None` if in doubt.
        self._current_log_settings = hooks.log_settings
        self._hooks = hooks
        self._slow_start_advice = slow_start_advice
        self._limits = TimeLimits(transport, timeout)
        self._shutdown = Shutdown(transport)
        self._loss = Loss()
        self._checked_at = monotonic()  # When `_check_silence` last ran.
        self._check_seconds = _CHECK_SECONDS  # How soon it is to run again.
        self._last_question = 0  # The number of the latest question.
        self._warning_error: Exception | None = None  # Raised by a filter, for the running call.
        self._crashing_call: weakref.ref[BaseCall] | None = None  # See `was_crashed_by`.

    # Sending.

    def send(self, call: BaseCall) -> bool:
        settings = self._current_log_settings()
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
        transport = self.transport
        pending = self.pending
        call_id = transport.last_sent + 1
        try:
            if not pending:
                self._limits.since = monotonic()
            transport.send(call_id, packet)
            self.log_settings = settings
        finally:
            # Ctrl-C: a command that went out must become pending even if `send` was interrupted,
            # so no call may come before the `append`.
            if transport.last_sent == call_id:
                call.state = SENT
                call.connection = self
                call.id = call_id
                self.counted_calls += call.is_counted
                pending.append(call)
        return bool(transport.backlog) or len(pending) > _MOST_UNREAD_REPLIES

    def send_answer(self, question: OpenQuestion, answer: Sealed) -> None:
        if self.exit is None:
            message = protocol.Answer(question.message.number, answer)
            self.transport.send(SIDE_ID, protocol.pack_side_message(message))
        if self.question is question:
            # Ctrl-C: the clock is restarted first, or the callback's time would count as the
            # command's.
            self._limits.since = monotonic()
            self.question = None

    # Polling.

    def poll(self) -> bool:
        moved = False
        if self.exit is None:
            limits = self._limits
            try:
                moved = self.transport.exchange(self._deliver)
                if moved:
                    limits.since = monotonic()
                elif monotonic() > limits.since + _QUIET_SECONDS:
                    self._check_silence()
                if limits.progress.seconds:  # A command that keeps asking is never silent.
                    limits.enforce(self)
                if self._shutdown.deadline != math.inf:
                    close = self._close_call
                    self._shutdown.advance(self, close is not None and not close.done)
            except EOFError:
                self._record_exit()
        if self.exit is not None:
            self._lose_pending()
        return moved

    def read_replies(self) -> bool:
        """Deliver what has arrived, and check nothing else. Return whether any bytes moved."""
        return self.transport.exchange(self._deliver)

    def next_deadline(self) -> float:
        """Return when `poll` must be called even if the pipes stay silent."""
        if not self.pending:
            return math.inf
        next_check = max(self._limits.since, self._checked_at) + self._check_seconds
        return min(next_check, self._limits.next_deadline(self), self._shutdown.deadline)

    def _check_silence(self) -> None:
        """Find out whether a silent worker is dead, overdue, or waiting for its logs to be read."""
        self._checked_at = monotonic()
        self._check_seconds = min(2 * self._check_seconds, _CHECK_SECONDS)
        if self.transport.has_ended():
            if not self.read_replies():  # Its last reply may have just come.
                raise EOFError
        elif not self._limits.enforce(self):
            self._limits.repeat_signal(self, self._checked_at)
        # This comes last, or a reply that arrives while slow log handlers run would seem late.
        self._replay_logs(self.transport.take_notices())

    # Receiving.

    def _deliver(self, call_id: int, packet: Packet) -> None:
        """Take in one message. After Ctrl-C, the transport may deliver it a second time."""
        pending = self.pending
        if not pending or pending[0].id != call_id or self.state is _KILLING:
            if call_id == SIDE_ID:
                # A worker that sends side messages is not silent, so read its logs here.
                self._replay_logs(self.transport.take_notices())
                self._on_side_message(protocol.unpack_side_message(packet))
            return
        call = pending[0]
        # A cancelled command may have run anyway, and its `on_reply` must hear of the effects.
        if not call.done or call.state is CANCELLED:
            result = self._read_reply(call, packet)
            if result is Skipped:
                self._on_skipped(call)
                return
            if pending is not self.pending:  # `on_reply` has used `Worker.replace_first`.
                return
            if call.warning_error is not None and type(result) is not Failure:
                result = Failure(call.warning_error)
            if not call.done:
                self._finish(call, result)
        limits = self._limits
        if len(pending) > 1:  # The next command begins now.
            limits.since = monotonic()
        # Ctrl-C: the call is removed last, so that a second delivery can finish these steps.
        limits.progress = NO_PROGRESS
        self.question = None
        pending.popleft()

    def _read_reply(self, call: BaseCall, packet: Packet) -> Any:
        """Return the running call's value, or a `Failure`, or `Skipped`."""
        try:
            result = loads(packet)
        except PICKLING_ERRORS as error:
            result = Failure(error, "unpickle the result")
        if type(packet) is Bundle:
            call.reply_bytes = len(packet.data) + sum(map(len, packet.buffers))
        else:
            call.reply_bytes = len(packet)
        if result is Skipped:
            return Skipped
        if type(result) is Noticed:
            self._replay_logs(chain(self.transport.take_notices(), result.notices))
            result = result.result
        if type(result) is Failure:
            self._on_failure(call, result)
        elif call.on_reply:
            result = call.on_reply(call, result)
        progress = self._limits.progress
        if progress.interrupted_at != math.inf and not progress.section_id:
            result = Failure(soft_timeout_error(self, call, result))
        # The call keeps the warning, in case it is delivered again or sent to another process.
        call.warning_error = call.warning_error or self._warning_error
        self._warning_error = None
        return result

    def _on_failure(self, call: BaseCall, failure: Failure) -> None:
        """Add to an error what only the caller knows: the worker's name, and the command."""
        add_note(failure.error, f"Raised by {self.describe()} during {call}.")
        if call.verb in STARTUP_VERBS:
            self._loss.reason = f"its start-up raised {failure.error!r}"
            # A host that could not unpickle the command does not know that it has failed to start.
            if failure.attempt:
                self.transport.interrupt()
        if failure.attempt:  # It was pickling or unpickling that failed.
            self.log_settings = None  # They may have been in the message that failed.
            failure.error = serialization_error(f"{failure.attempt} of {call}", failure.error)
        if failure.attempt == "pickle the result" and call.can_keep_result:
            suggest_references(failure.error, call)

    def _on_side_message(self, message: protocol.SideMessage) -> None:
        if isinstance(message, protocol.ClosingReport):
            self._shutdown.on_closing_report(self)
        elif isinstance(message, protocol.ProcessReport):
            self._limits.record_processes(message.pids, has_sections=bool(self.label.ids))
        elif isinstance(message, protocol.Question):
            self._on_question(message)

    def _on_question(self, message: protocol.Question) -> None:
        """Record a question, and wake a waiter to answer it: see `questions.py`."""
        if message.number > self._last_question:  # Otherwise this is a second delivery.
            progress = self._limits.progress_at_question(message.busy_seconds)
            question = OpenQuestion(self, message)
            # Ctrl-C: no call may come between these lines, or the time would be counted twice.
            self._limits.progress = progress
            self.question = question
            self._last_question = message.number
        # Wake those who wait for the running call, or else the first who wait behind it.
        for call in self.pending:
            if call.wakers:
                call.wake()
                return

    def _replay_logs(self, notices: Iterable[bytes]) -> None:
        """Give the worker's log records and warnings to the caller's handlers."""
        for notice in notices:
            self._check_seconds = _LOGGING_CHECK_SECONDS
            line = self.pending[0].line if self.pending else None
            source = self.label.name if self.label.ids else ""
            try:
                self._hooks.replay_log(notice, source, line)
            except Exception as error:  # The user's filters have made an error of a warning.
                self._warning_error = self._warning_error or error

    # Stopping calls that have been sent. `_host/cancels.py` explains how the worker takes part.

    def cancel(self, call: BaseCall) -> None:
        if self.exit is None and self.ending is None:
            self.transport.cancel(call.id, decide=lambda: self._fail_as_cancelled(call))

    def _fail_as_cancelled(self, call: BaseCall) -> bool:
        """Finish `call` unless its reply has come. Return whether its command is running now."""
        while self.poll():
            pass
        if call.done:
            return False
        self._limits.signalled_at = monotonic()
        quiet(call).fail(CallCancelled(f"{call} was cancelled"), CANCELLED)
        return self.running_call() is call

    def withdraw(self, call: BaseCall) -> None:
        if self.state in (State.STARTING, State.RUNNING) and call in self.pending:
            cancels = self.transport.cancel_writer()
            if cancels and cancels.withdraw(call.id):
                self._take_back(call)

    def _on_skipped(self, call: BaseCall) -> None:
        """The worker reached the call just as it was being withdrawn, and did not run it."""
        if not call.done:
            self._take_back(call)
        self._limits.since = monotonic()
        self.pending.popleft()

    def _take_back(self, call: BaseCall) -> None:
        """Give back a call that the worker skips. A placeholder gets the worker's reply to it."""
        assert call.return_to is not None
        placeholder = BaseCall(call.worker, call.verb, call.path)
        placeholder.succeed(None)
        placeholder.id = call.id
        index = self.pending.index(call)
        self.log_settings = None  # They may have been in the message that is skipped.
        # Ctrl-C: no call may come between these lines, or `call` would be in both places or none.
        self.pending[index] = placeholder
        self.counted_calls -= call.is_counted
        call.return_to[call] = None
        call.state = NEW
        call.connection = None

    # Ending.

    def close(
        self, new_close_call: Callable[[], BaseCall], limits: CloseLimits = USUAL_LIMITS
    ) -> BaseCall:
        ending = super().close(new_close_call)
        self._shutdown.begin(self, limits)
        return ending

    def kill(self) -> None:
        if self.exit is None:
            self.transport.kill()

    def kill_for_timeout(self, call: BaseCall, limit: float) -> None:
        """Kill the process because `call` has run for over `limit` seconds."""
        advice = self._slow_start_advice() if call.verb == "build" else advice_after(self, call)
        self._loss.record_timeout(self, call, limit, advice)
        self._shutdown.abort(self)

    def was_crashed_by(self, call: BaseCall) -> bool:
        return self._crashing_call is not None and self._crashing_call() is call

    def _record_exit(self) -> None:
        """The process has ended. Find out how far it had got, and become GONE."""
        self._replay_logs(self.transport.take_notices())
        loss = self._loss
        call = self.running_call()
        loss.fatal_id = call.id if call else None
        loss.last_begun = self.transport.last_begun()
        if call and call.may_crash and not self.ending:
            has_crashed = loss.has_timed_out(call) or call.id <= loss.last_begun
            # The reference is weak, because the call's error may lead to the user's frames.
            self._crashing_call = weakref.ref(call) if has_crashed else None
            self.is_loss_expected = has_crashed
        # Ctrl-C: until `exit` is set, the next poll repeats this method. No call may come after.
        self.exit = self.transport.exit_info()
        self.state = State.GONE
        self.question = None

    def _lose_pending(self) -> None:
        """Fail the calls that the process did not answer, except those that can run elsewhere."""
        while self.pending:
            call = self.pending[0]
            if call.done or call.connection is not self:
                pass  # It was cancelled, or an interrupted poll has dealt with it.
            elif call.return_to is not None and self._can_run_elsewhere(call):
                # Ctrl-C: no call may come between these lines, or `call` would be in neither place.
                call.state = NEW
                call.connection = None
                call.return_to[call] = None
            else:
                self.lose(call)
            self.pending.popleft()
        self.transport.release()

    def _can_run_elsewhere(self, call: BaseCall) -> bool:
        assert self.exit is not None
        was_closed = self.ending or self.exit.is_intended
        has_begun = call.id <= self._loss.last_begun
        return not (was_closed or has_begun or self._loss.has_timed_out(call))

    def _error_for(self, call: BaseCall) -> Exception:
        if self.exit is not None:
            error = self._loss.error_for(self, self.exit, call)
            if error is not None:
                return error
        return super()._error_for(call)

    def _error_for_lost_close(self) -> Exception | None:
        assert self.exit is not None
        return self._loss.error_for_close(self, self.exit, self._shutdown)


def suggest_references(error: Exception, call: BaseCall) -> None:
    """Add a remedy to the error for a result that cannot be pickled, unless a copy was wanted."""
    advice = "To leave it in the worker, use live, ref() or stream()"
    if call.verb not in LIVE_VERBS and call.path != "deepcopy":
        error.args = (f"{str(error).rstrip('.')}. {advice}",)
