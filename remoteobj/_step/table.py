"""The shared memory through which a whole batch steps without a message.

    caller   writes the actions and the slot, publishes the next turn, and rings the doorbell
    worker   steps its envs, writes their rows and its mail, and publishes that turn as its mark;
             the last to do so rings back
    caller   copies the rows out, and reads the mail of those workers that left any

Each worker has a seat: a mark, a mailbox, and the number of the process that may use them. Mail is
what its rows carry, marshalled. For anything else it asks the caller to `collect` by message.
"""

from __future__ import annotations

import marshal
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.frozen import Frozen, thaw
from remoteobj._step.rows import ROW
from remoteobj._system.doorbell import Doorbell
from remoteobj._wire.shm import OFFSET_UNIT, Memory

ASK = -1  # In place of a size of mail.
TURNS = 256
_LEAST_BYTES, _BYTES_FOR_AN_ENV, _NOTE_BYTES = 64 * 1024, 1024, 1024
_SLOT, _NOTE_NUMBER, _NOTE_SIZE = range(3)
_NO_ARRAY = np.empty((0, 0), object)


class Table:
    """Sent to a worker, it arrives as a view of the same memory."""

    def __init__(self, memory: Memory, envs: int, seats: int) -> None:
        self._arguments = memory, envs, seats
        self._mail_bytes = max(_LEAST_BYTES, _BYTES_FOR_AN_ENV * -(-envs // seats))
        sizes = [
            *(1, 3 * 8, seats, 4 * seats, 4 * seats, ROW.size * envs),
            _NOTE_BYTES + max(_LEAST_BYTES, _BYTES_FOR_AN_ENV * envs),
            self._mail_bytes * seats,
        ]
        # Each part begins a cache line.
        starts = np.cumsum([0, *(size + -size % 64 for size in sizes)]).tolist()
        self.end = starts[-1] + -starts[-1] % OFFSET_UNIT
        data = memoryview(memory.map(0, self.end))
        parts = (data[start : start + size] for start, size in zip(starts, sizes))
        self.turn, head, self.marks, mail_sizes, owners, self.rows, self._note, self._mail = parts
        self._head = head.cast("q")  # With 64 bits, the note's number never comes round again.
        self.mail_sizes = mail_sizes.cast("i")
        self.owners = owners.cast("i")
        # The note is a list of frozen actions, or else says how to read the array that follows it.
        self._note_number, self._array = 0, _NO_ARRAY

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, self._arguments

    def write_order(self, actions: Any, slot: int) -> bool:
        """Return whether they fit: an array of numbers, or a list of frozen actions."""
        self._head[_SLOT], array = slot, self._array
        if type(actions) is list:
            return self._write_note(actions)
        if actions.dtype is not array.dtype or actions.shape != array.shape:
            if actions.nbytes > len(self._note) - _NOTE_BYTES:
                return False
            self._write_note((actions.dtype.char, actions.shape))
            self._array = array = self._view(actions.dtype.char, actions.shape)
        array[...] = actions
        return True

    def read_order(self, envs: slice) -> tuple[Any, int]:
        """The actions of `envs`, which are always the same ones, and the slot."""
        head = self._head
        if head[_NOTE_NUMBER] != self._note_number:
            note = marshal.loads(self._note[: head[_NOTE_SIZE]])
            if type(note) is list:
                return thaw(note[envs]), head[_SLOT]
            self._note_number, self._array = head[_NOTE_NUMBER], self._view(*note)[envs]
        # An env may keep its action. A number is a copy anyway, but a row is not.
        return self._array if self._array.ndim == 1 else self._array.copy(), head[_SLOT]

    def write_mail(self, seat: int, mail: Frozen) -> int:
        """Return what belongs in `mail_sizes`."""
        data, start = _marshalled(mail, self._mail_bytes), seat * self._mail_bytes
        if data is None:
            return ASK
        self._mail[start : start + len(data)] = data
        return len(data)

    def read_mail(self, seat: int, size: int) -> Frozen:
        start = seat * self._mail_bytes
        return marshal.loads(self._mail[start : start + size])

    def _write_note(self, note: Any) -> bool:
        if (data := _marshalled(note, len(self._note))) is None:
            return False
        head, self._array = self._head, _NO_ARRAY
        self._note[: len(data)] = data
        head[_NOTE_SIZE] = len(data)
        head[_NOTE_NUMBER] += 1
        return True

    def _view(self, code: str, shape: tuple[int, ...]) -> Any:
        return np.ndarray(shape, code, self._note, _NOTE_BYTES)


class Invitation(NamedTuple):
    """What a worker needs in order to take its seat."""

    table: Table
    doorbell: Doorbell
    spin_seconds: float
    seat: int
    owner: int = 0


def _marshalled(value: Frozen, most_bytes: int) -> bytes | None:
    try:
        data = marshal.dumps(value)
    except (ValueError, MemoryError):  # It stops at 2 GiB, or when there is no room for a copy.
        return None
    return data if len(data) <= most_bytes else None
