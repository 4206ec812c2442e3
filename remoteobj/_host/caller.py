"""`CallerLine`: a worker's end of the channel to its caller.

It queues the commands that arrive, sends their replies, and lets the running command ask the caller
a question and wait for the answer. `protocol.py` describes those messages.

A question uses a value that the caller has lent, and a loan lasts for only one command. So a
command that borrows anything gets a *loan scope*, which is a unique token. Each stand-in for a lent
value remembers the token, and its questions are refused once the line no longer has that token.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from time import monotonic
from typing import Any, cast

from remoteobj._errors import ClosedError
from remoteobj._host.protocol import (
    SIDE_ID,
    Answer,
    ProcessReport,
    Question,
    pack_side_message,
    unpack_side_message,
)
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._system.poll import Poller
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Packet,
    Sealed,
    are_atoms,
    dumps,
    dumps_atoms,
    seal,
    serialization_error,
    unseal,
)

LOAN_IS_OVER = (
    "this value was lent only for one command, and that has ended. `live` lends files and "
    "iterators without being asked. For the worker to keep a value, build it there, or send a "
    "copy: for a file, its bytes or its path"
)


class _LoanReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to the stand-in for a lent value.

    It compares by identity. A plain weak reference would hash the stand-in, which asks the caller.
    """

    number: int  # That of the loan.
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class CallerLine:
    """Any thread of the running command may ask a question. They ask one at a time."""

    def __init__(self, channel: Any, poller: Poller) -> None:
        self.commands: deque[tuple[int, Packet]] = deque()  # Those yet to run, with their ids.
        self.loan_scope: object = None  # That of the running command, if it has borrowed anything.
        self.waited_seconds = 0.0  # For all answers together.
        self._channel = channel
        self._poller = poller
        self._pid = os.getpid()
        self._lock = new_reentrant_lock()
        self._last_command_id = 0
        self._last_question = 0
        self._answer: Packet | None = None  # It has arrived, and is yet to be read.
        self._busy_since = 0.0  # When the loan scope was opened, or the last answer came.
        self._watched: set[_LoanReference] = set()  # A weak reference calls back only while alive.
        self._dropped: deque[_LoanReference] = deque()

    def receive(self, call_id: int, packet: Packet) -> None:
        """Take a message from the channel, which may deliver it again after an interrupt."""
        if call_id == SIDE_ID:
            self._answer = packet
        elif call_id > self._last_command_id:
            # Ctrl-C: `append` would be a call, and none may come between these lines.
            self._last_command_id = call_id
            self.commands += ((call_id, packet),)

    def send(self, call_id: int, packet: Packet) -> bool:
        """Send a message in full, and return whether that needed a wait.

        On Windows, such a wait can consume the event which says that a command has arrived.
        """
        channel = self._channel
        channel.send(call_id, packet)
        has_waited = bool(channel.backlog)
        while channel.backlog:  # This cannot deadlock, because the caller never blocks on a write.
            self._poller.wait((), (channel.write_fd,), None)
            channel.flush()
        return has_waited

    def report_processes(self, pids: list[int]) -> None:
        """Tell the caller which processes a soft timeout must leave alone."""
        with self._lock:
            self.send(SIDE_ID, pack_side_message(ProcessReport(pids)))

    def open_loan_scope(self) -> object:
        """Return the loan scope of the running command. The first loan opens it."""
        if self.loan_scope is None:
            self._busy_since = monotonic()
            self.loan_scope = object()
        return self.loan_scope

    def close_loan_scope(self) -> None:
        """End the loans of the command that has just finished."""
        with self._lock:
            self.loan_scope = None
            self._watched.clear()
            self._dropped.clear()

    def report_when_dropped(self, stand_in: object, number: int) -> None:
        """Once `stand_in` is garbage, have the next question tell the caller to end its loan."""
        # Ctrl-C: the callback is a built-in method, so no interrupt can be lost inside it.
        reference = _LoanReference(stand_in, self._dropped.append)
        reference.number = number
        self._watched.add(reference)

    def _take_dropped_loans(self) -> list[int]:
        numbers = []
        while self._dropped:
            reference = self._dropped.popleft()
            self._watched.discard(reference)
            numbers.append(reference.number)
        return numbers

    def ask(self, scope: object, loan: int, function: Any, args: Any, kwargs: Any) -> Any:
        """Have the caller use a lent value, and return the content of its answer.

        `borrowed.py` describes the arguments and the answer. `scope` is the loan's scope.
        """
        content = _seal_question(loan, function, args, kwargs)
        if os.getpid() != self._pid:
            raise ClosedError("a lent value works only in its worker, and this is a fork of that")
        with self._lock:
            if scope is not self.loan_scope:
                raise ClosedError(LOAN_IS_OVER)
            answer = self._send_and_wait(content)
        try:
            return unseal(answer)
        except PICKLING_ERRORS as error:
            raise serialization_error("unpickle the result of a callback", error) from error

    def _send_and_wait(self, content: Sealed) -> Sealed:
        """Send a question, and return its answer. Time limits do not count the wait."""
        self._last_question += 1
        number = self._last_question
        asked_at = monotonic()
        busy_seconds = 0.0
        if self.loan_scope:  # A debugger asks without one.
            busy_seconds = asked_at - self._busy_since
        try:
            question = Question(number, busy_seconds, content, self._take_dropped_loans())
            self.send(SIDE_ID, pack_side_message(question))
            return self._wait_for_answer(number)
        except EOFError:
            raise ClosedError("the process that lent this value is gone") from None
        finally:
            self._busy_since = monotonic()
            self.waited_seconds += self._busy_since - asked_at

    def _wait_for_answer(self, number: int) -> Sealed:
        channel = self._channel
        while True:
            self._poller.wait((channel.read_fd,), (), None)
            while channel.exchange(self.receive):
                if self._answer is None:
                    continue
                answer = cast(Answer, unpack_side_message(self._answer))
                self._answer = None
                if answer.number == number:  # Otherwise it is for a wait that was cancelled.
                    return answer.content


def _seal_question(loan: int, function: Any, args: Any, kwargs: Any) -> Sealed:
    content = loan, function, args, kwargs
    try:
        if function is None and are_atoms((args, kwargs)):
            return seal(dumps_atoms(content))
        return seal(dumps(content))
    except PICKLING_ERRORS as error:
        raise serialization_error("pickle the arguments of a callback", error) from error
