"""The step table: shared memory through which a whole batch steps without a message.

A message to each worker and a reply from each would cost more than a cheap env's step. So the
caller and all its workers map one table, and a step goes like this:

    caller   writes the actions and the slot, publishes the next sequence number, and wakes the
             workers
    worker   steps its envs, writes their rows and its payload, and publishes that sequence number
             as its ack; the last worker to do so wakes the caller
    caller   copies the rows out, and reads the payloads

The *sequence number* counts steps, and a worker's *ack* is the number of the last step that it has
finished. A worker's *payload* is whatever its rows have no room for, such as infos. A worker that
has more to tell, such as an error, asks the caller to `collect` the step by message instead.

The caller's side is `_batch/lockstep.py`, and the worker's is `_envs/table_listener.py`.
"""

from __future__ import annotations

import marshal
import math
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.frozen import Frozen, thaw
from remoteobj._step.layout import round_up
from remoteobj._step.rows import ROW_BYTES
from remoteobj._system.doorbell import Doorbell
from remoteobj._wire.shm import OFFSET_UNIT, Memory

NEEDS_MESSAGE = -1  # In place of a payload's size: the caller must `collect` this step.
SEQUENCE_MODULUS = 256  # A sequence number is one byte.

_CACHE_LINE_BYTES = 64
# The room for the actions, and for each payload. What is larger travels by message.
_LEAST_BYTES = 64 * 1024
_BYTES_FOR_AN_ENV = 1024
_ARRAY_OFFSET = 1024  # Where an array of actions begins, after its description.

# The 64-bit fields of the header.
_SLOT = 0  # The slot that the step writes its observations to.
_DESCRIPTION_VERSION = 1  # It goes up with each new description, and never comes round again.
_DESCRIPTION_SIZE = 2
_HEADER_BYTES = 3 * 8

_NO_ARRAY = np.empty((0, 0), object)  # No array of actions has this dtype.


class Table:
    """One process's view of the table. Sent to a worker, it arrives as a view of the same memory.

    The actions begin with a marshalled *description*. This is either the list of frozen actions
    itself, or the dtype and shape of an array that follows. Most steps have an array like the last
    one, so its description is neither written nor read again.
    """

    def __init__(self, memory: Memory, envs: int, workers: int) -> None:
        self._arguments = memory, envs, workers
        self._payload_bytes = _room_for(math.ceil(envs / workers))
        sizes = {
            "sequence": 1,
            "header": _HEADER_BYTES,
            "acks": workers,
            "payload_sizes": 4 * workers,
            "generations": 4 * workers,
            "rows": ROW_BYTES * envs,
            "actions": _ARRAY_OFFSET + _room_for(envs),
            "payloads": self._payload_bytes * workers,
        }
        regions = {}
        start = 0
        for name, size in sizes.items():
            regions[name] = slice(start, start + size)
            start += round_up(size, _CACHE_LINE_BYTES)
        self.end = round_up(start, OFFSET_UNIT)  # Where other users of `memory` may begin.
        data = memoryview(memory.map(0, self.end))

        # The caller writes these.
        self.sequence = data[regions["sequence"]]
        self.generations = data[regions["generations"]].cast("i")  # See `TableAccess`.
        self._header = data[regions["header"]].cast("q")
        self._actions = data[regions["actions"]]

        # Each worker writes its own share of these.
        self.acks = data[regions["acks"]]
        self.rows = data[regions["rows"]]
        self.payload_sizes = data[regions["payload_sizes"]].cast("i")
        self._payloads = data[regions["payloads"]]

        # This process's view of the array of actions, and in a worker the version that it is for.
        self._array = _NO_ARRAY
        self._array_version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, self._arguments

    def write_actions(self, actions: Any, slot: int) -> bool:
        """Write an array of numbers, or a list of frozen actions. Return whether they fit."""
        self._header[_SLOT] = slot
        if type(actions) is list:
            return self._write_description(actions)
        array = self._array
        if actions.dtype is not array.dtype or actions.shape != array.shape:
            if actions.nbytes > len(self._actions) - _ARRAY_OFFSET:
                return False
            self._write_description((actions.dtype.char, actions.shape))
            array = self._view_of_array(actions.dtype.char, actions.shape)
            self._array = array
        array[...] = actions
        return True

    def read_actions(self, envs: slice) -> tuple[Any, int]:
        """Return the actions of `envs`, and the slot. A worker always passes the same `envs`."""
        header = self._header
        if header[_DESCRIPTION_VERSION] != self._array_version:
            description = marshal.loads(self._actions[: header[_DESCRIPTION_SIZE]])
            if type(description) is list:
                return thaw(description[envs]), header[_SLOT]
            self._array = self._view_of_array(*description)[envs]
            self._array_version = header[_DESCRIPTION_VERSION]
        # An env may keep its action. A number taken from an array is a copy, but a row is not.
        if self._array.ndim == 1:
            return self._array, header[_SLOT]
        return self._array.copy(), header[_SLOT]

    def write_payload(self, worker: int, payload: Frozen) -> int:
        """Return the payload's size, or `NEEDS_MESSAGE` if it does not fit."""
        data = _marshal_if_small(payload, self._payload_bytes)
        if data is None:
            return NEEDS_MESSAGE
        start = worker * self._payload_bytes
        self._payloads[start : start + len(data)] = data
        return len(data)

    def read_payload(self, worker: int, size: int) -> Frozen:
        start = worker * self._payload_bytes
        return marshal.loads(self._payloads[start : start + size])

    def _write_description(self, description: Any) -> bool:
        data = _marshal_if_small(description, len(self._actions))
        if data is None:
            return False
        # Ctrl-C: the array is forgotten first, so that the next step describes its array again.
        self._array = _NO_ARRAY
        self._actions[: len(data)] = data
        self._header[_DESCRIPTION_SIZE] = len(data)
        self._header[_DESCRIPTION_VERSION] += 1
        return True

    def _view_of_array(self, dtype_code: str, shape: tuple[int, ...]) -> Any:
        return np.ndarray(shape, dtype_code, self._actions, _ARRAY_OFFSET)


class TableAccess(NamedTuple):
    """What a worker needs in order to step by the table."""

    table: Table
    doorbell: Doorbell
    spin_seconds: float
    worker_index: int  # Which ack, payload and generation are this worker's.
    # This goes up when the worker's process is replaced. The former process may live on for a
    # while, and ignores the table once `table.generations` has another number.
    generation: int = 0


def _room_for(envs: int) -> int:
    return max(_LEAST_BYTES, _BYTES_FOR_AN_ENV * envs)


def _marshal_if_small(value: Frozen, most_bytes: int) -> bytes | None:
    try:
        data = marshal.dumps(value)
    except (ValueError, MemoryError):  # It stops at 2 GiB, or when there is no room for a copy.
        return None
    return data if len(data) <= most_bytes else None
