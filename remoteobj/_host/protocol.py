"""The messages that a caller and its worker exchange.

Each message is an id and a packet. The id travels outside the packet, so a packet that cannot be
unpickled fails only its own command, and a late reply is never taken for that of another command.

Commands and replies
--------------------

The caller sends each `Command` under a higher id than the last, and need not wait for the reply
before it sends the next. The worker runs the commands in order, and sends one reply to each, under
the same id. `verbs.py` has the table of all that a command can ask for.

    caller                              worker
      ── build(factory) ──────────────>         always the first command
      <─ Built ────────────────────────
      ── setup(settings) ─────────────>         only if it replaces an earlier worker
      ── call, get, set, ... ─────────>
      <─ the result, or a Failure ─────
      ── close ───────────────────────>         the worker replies, and then exits

A reply is one of these, and its type says which:

- `Skipped`, if the caller has withdrawn the command and the worker has not run it.
- A `Failure` (see `_wire/exceptions.py`), if the command raised.
- `Noticed`, which wraps the result or the `Failure`, if the command logged or warned.
- Anything else is the result itself. Some verbs have results of their own: `Built` here, `Kept` and
  `EndOfStream` in `refs.py`, and `Reply` in `live.py`.

Side messages
-------------

While a command runs, the two sides can exchange *side messages*, which have the id `SIDE_ID`. The
worker sends a `ClosingReport`, a `ProcessReport` or a `Question`. The caller sends an `Answer`.

      ── Command ─────────────────────>
      <─ Question ─────────────────────         commands that arrive meanwhile have to wait
      ── Answer ──────────────────────>
      <─ the result ───────────────────

What is not a message
---------------------

A busy worker reads no messages. So the caller cancels a command through shared memory and a signal:
see `cancels.py`. The steps of a batch usually go through shared memory too: see `_step/`.

An object in the caller's own process needs no messages. The caller calls `Host.execute` directly.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Union

from remoteobj._host.verbs import Arguments, Verb
from remoteobj._wire.serialize import Packet, Sealed, dumps_atoms, loads

SIDE_ID = 0  # The ids of commands start at 1.


class Command(NamedTuple):
    """What the caller asks of the worker.

    Hot path: this class defines the fields, but the message is a bare tuple of them, because
    pickling a named tuple would slow every call. `RemoteConnection.send` builds the tuple and
    `Host.answer` unpacks it, so a new field is added in these three places.
    """

    verb: Verb
    path: str  # The dotted name of an attribute. A verb that needs none may give a name for errors.
    arguments: Arguments
    log_settings: tuple[Any, ...] | None  # The caller's, if they have changed since last sent.
    target: int  # The number of the kept object to act on, or 0 for the worker's own object.
    keep: int  # The number under which the worker may keep the result, or 0: see `refs.py`.
    has_soft_timeout: bool  # If so, the worker first reports its processes.


class Built(NamedTuple):
    """The result of "build"."""

    pid: int
    class_name: str


class Skipped:
    """The reply to a command that was withdrawn before it began. The class itself is sent."""


class Noticed(NamedTuple):
    """The reply to a command that logged or warned: see `_logs/capture.py`."""

    notices: list[bytes]  # The log records and warnings that could not be sent ahead of the reply.
    result: Any


class ClosingReport(NamedTuple):
    """The worker was interrupted. It has dropped its command, and is closing its object."""


class ProcessReport(NamedTuple):
    """The processes that a soft timeout must leave alone: see `timed_sections.py`."""

    pids: list[int]


class Question(NamedTuple):
    """The running command uses a value that the caller has lent, and waits for the `Answer`."""

    number: int  # Counts the questions of this worker, from 1.
    busy_seconds: float  # How long the command has run since its last answer. Time limits count it.
    content: Sealed  # See `borrowed.py`.
    dropped_loans: list[int]  # The numbers of loans that the worker no longer refers to.


class Answer(NamedTuple):
    """The caller's answer to the `Question` that has the same number."""

    number: int
    content: Sealed  # See `borrowed.py`.


SideMessage = Union[ClosingReport, ProcessReport, Question, Answer]

# A side message travels as a bare tuple: the index of its class in this list, and then its fields.
_SIDE_MESSAGES: list[Any] = [ClosingReport, ProcessReport, Question, Answer]


def pack_side_message(message: SideMessage) -> Packet:
    kind = _SIDE_MESSAGES.index(type(message))
    return dumps_atoms((kind, *message))


def unpack_side_message(packet: Packet) -> SideMessage:
    kind, *fields = loads(packet)
    message: SideMessage = _SIDE_MESSAGES[kind](*fields)
    return message


CLOSING_PACKET = pack_side_message(ClosingReport())
