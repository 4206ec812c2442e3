"""A worker's line to its caller. Commands come in order, and get their replies in order.

Beside those go *asides*, with the id 0. By one, a command can ask the caller something:

    caller ── command ──> worker
           <─ question ──           later commands, which come meanwhile, wait in `requests`
           ── answer ───>
           <─ reply ─────

By another, the worker says which processes a soft timeout must spare: see `parts.py`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from time import monotonic
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._system.poll import Poller
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Packet,
    are_atoms,
    dumps,
    dumps_atoms,
    loads,
    seal,
    serialization_error,
    unseal,
)

ASIDE = 0
# The kinds of a worker's asides.
CLOSING = 0  # It was interrupted, and is closing its object.
SPARED = 1
QUESTION = 2

CLOSING_PACKET = dumps((CLOSING,))
LOAN_IS_OVER = (
    "this value was lent only for one command, and that has ended. `live` lends files and "
    "iterators without being asked. For the worker to keep a value, build it there, or send a "
    "copy: for a file, its bytes or its path"
)


class _LoanReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a borrowed value. Its own hash must not be a question to the caller."""

    number: int
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class CallerLine:
    def __init__(self, channel: Any, poller: Poller) -> None:
        self.requests: deque[tuple[int, Packet]] = deque()
        self.term: object = None  # Stands for the running command, if it has borrowed anything.
        self.waited_seconds = 0.0  # For answers, in all.
        self._channel, self._poller, self._pid = channel, poller, os.getpid()
        self._lock = threading.RLock()  # Any thread of the command's may ask.
        self._last_id = self._asked = 0
        self._answer: Packet | None = None
        self._busy_since = 0.0
        self._watched: set[_LoanReference] = set()
        self._dropped: deque[_LoanReference] = deque()

    def receive(self, call_id: int, packet: Packet) -> None:
        """A message may come again, after an interrupt."""
        if call_id == ASIDE:
            self._answer = packet
        elif call_id > self._last_id:
            self._last_id = call_id
            self.requests += ((call_id, packet),)

    def send(self, call_id: int, packet: Packet) -> bool:
        """Return whether it had to wait. On Windows, that can swallow the news of a command."""
        channel = self._channel
        channel.send(call_id, packet)
        has_waited = bool(channel.backlog)
        while channel.backlog:  # This cannot deadlock, because the caller never blocks on a write.
            self._poller.wait((), (channel.write_fd,), None)
            channel.flush()
        return has_waited

    def tell_spared(self, pids: list[int]) -> None:
        with self._lock:
            self.send(ASIDE, dumps_atoms((SPARED, pids)))

    def begin_term(self) -> object:
        if self.term is None:
            self.term, self._busy_since = object(), monotonic()
        return self.term

    def end_term(self) -> None:
        with self._lock:
            self.term = None
            self._watched.clear()
            self._dropped.clear()

    def report_when_dropped(self, borrowed: object, number: int) -> None:
        """Once `borrowed` is garbage, the next question tells the caller to let go of its loan."""
        reference = _LoanReference(borrowed, self._dropped.append)
        reference.number = number
        self._watched.add(reference)

    def _take_dropped(self) -> list[int]:
        numbers = []
        while self._dropped:
            reference = self._dropped.popleft()
            self._watched.discard(reference)
            numbers.append(reference.number)
        return numbers

    def ask(self, question: Any, term: object) -> Any:
        """Wait for the answer. The caller's time limits count only the time in between."""
        try:
            is_plain = question[1] is None and are_atoms(question[2:])
            sealed = seal(dumps_atoms(question) if is_plain else dumps(question))
        except PICKLING_ERRORS as error:
            raise serialization_error("pickle the arguments of a callback", error) from error
        if os.getpid() != self._pid:
            raise ClosedError("a lent value works only in its worker, and this is a fork of that")
        with self._lock:
            if term is not self.term:
                raise ClosedError(LOAN_IS_OVER)
            self._asked = number = self._asked + 1
            asked_at = monotonic()
            seconds = asked_at - self._busy_since if term else 0.0
            try:
                dropped = self._take_dropped()
                self.send(ASIDE, dumps_atoms((QUESTION, number, seconds, sealed, dropped)))
                answer = self._wait_for(number)
            except EOFError:
                raise ClosedError("the process that lent this value is gone") from None
            finally:
                self._busy_since = monotonic()
                self.waited_seconds += self._busy_since - asked_at
        try:
            return unseal(answer)
        except PICKLING_ERRORS as error:
            raise serialization_error("unpickle the result of a callback", error) from error

    def _wait_for(self, number: int) -> Any:
        channel = self._channel
        while True:
            self._poller.wait((channel.read_fd,), (), None)
            while channel.exchange(self.receive):
                if (packet := self._answer) is not None:
                    self._answer, (answered, answer) = None, loads(packet)
                    if answered == number:  # Or it is late, for a wait that was cancelled.
                        return answer
