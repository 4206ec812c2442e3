"""The *transfer file*: one file in memory that the caller, the supervisor and all workers share.

It holds what does not suit a pipe: large messages, and facts that must be readable at any time,
even after the process that wrote them has died. The file is sparse, so only the pages in use take
memory. It is divided into regions of `REGION_BYTES`: one for a table, and three for each worker.

    region 0       ┌────────────────────────────────────────────┐
                   │ the supervisor's clock (see `pauses.py`)   │  Each row of the table
                   │ worker 0: status │ cancel counters         │  has `_ROW_BYTES`.
                   │ worker 1: status │ cancel counters         │
                   │ ...                                        │
    region 3i + 1  ├────────────────────────────────────────────┤
                   │ large messages to worker i                 │
    region 3i + 2  ├────────────────────────────────────────────┤
                   │ large messages from worker i               │
    region 3i + 3  ├────────────────────────────────────────────┤
                   │ the stack of worker i │ ring of cancels    │
                   └────────────────────────────────────────────┘

Here i is the worker's index. The supervisor writes the clock and each `Status`. A worker writes its
Python stack as it dies. `_host/cancels.py` explains the counters and the ring.

Apart from all this content, each worker locks the byte whose offset is its pid: see `claim_pid`.
"""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import struct
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from remoteobj._host import cancels
from remoteobj._wire.shm import OFFSET_UNIT, REGION_BYTES, SharedFile, ShmRegion

CLOCK_OFFSET = 0

_ROW_BYTES = 64
_STATUS = struct.Struct("<iiq")  # The pid, whether there is a code, and the code.
_NUMBER = struct.Struct("Q")  # A cancel counter, or an entry in the ring.
_STACK_BYTES = 16 * 1024
_MOST_CANCELS = 2**20

# Which of a worker's regions is which.
_REGIONS_PER_WORKER = 3
_TO_WORKER = 1
_TO_CALLER = 2
_STACK_AND_CANCELS = 3

# How much of a region for messages stays allocated. The first worker gets more, because a proxy has
# only that worker, whereas a batch may have hundreds.
_FIRST_WORKERS_REUSED_BYTES = 16 * 2**20
_OTHER_WORKERS_REUSED_BYTES = 2**20


class Status(NamedTuple):
    """What the supervisor has reported about one worker.

    pid  code
    0    None  The supervisor has not started the worker yet.
    0    set   The worker could not start, and the code is an `errno`.
    set  None  The worker is running.
    set  set   The worker has ended, with this exit code. A signal gives a negative code.
    """

    pid: int = 0
    code: int | None = None

    def is_reported(self) -> bool:
        return self.pid != 0 or self.code is not None

    def is_running(self) -> bool:
        return self.pid != 0 and self.code is None

    def has_ended(self) -> bool:
        """Also true of a worker that could not start."""
        return self.code is not None


class TransferFile(SharedFile):
    """Reads and writes the parts of the transfer file. Each `index` is that of a worker."""

    def clear_row(self, index: int) -> None:
        """Erase the status and the counters that an earlier worker with this index has left."""
        os.pwrite(self.fd, bytes(_ROW_BYTES), _row_offset(index))

    def write_status(self, index: int, status: Status) -> None:
        data = _STATUS.pack(status.pid, status.code is not None, status.code or 0)
        os.pwrite(self.fd, data, _row_offset(index))

    def read_status(self, index: int) -> Status:
        data = os.pread(self.fd, _STATUS.size, _row_offset(index))
        pid, has_code, code = _STATUS.unpack(data.ljust(_STATUS.size, b"\0"))
        return Status(pid, code if has_code else None)

    def claim_pid(self) -> None:
        """In a worker: take the lock that shows that this pid is a living worker's.

        No fork inherits the lock. It lasts until this process ends, or closes any descriptor for
        this file.
        """
        with suppress(OSError):
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, os.getpid())

    def is_living_worker(self, pid: int) -> bool:
        """Whether `pid` is surely still a worker's, and has not been given to another program."""
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, pid)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, pid)
        return False

    def region_to_worker(self, index: int) -> ShmRegion:
        return self._message_region(index, _TO_WORKER)

    def region_to_caller(self, index: int) -> ShmRegion:
        return self._message_region(index, _TO_CALLER)

    def _message_region(self, index: int, which: int) -> ShmRegion:
        reused_bytes = _FIRST_WORKERS_REUSED_BYTES if index == 0 else _OTHER_WORKERS_REUSED_BYTES
        return ShmRegion(self, _REGIONS_PER_WORKER * index + which, reused_bytes)

    def take_stack(self, index: int) -> str:
        """Read and erase what `faulthandler` wrote as the worker died, without our own frames."""
        offset = stack_offset(index)
        data = os.pread(self.fd, _STACK_BYTES, offset).partition(b"\0")[0]
        if data:
            os.pwrite(self.fd, bytes(len(data)), offset)
        lines = data.decode(errors="replace").partition("Extension modules")[0].splitlines()
        package = os.path.dirname(str(sys.modules["remoteobj"].__file__))
        unhelpful = f'  File "{package}{os.sep}', '  File "<string>"', "Fatal Python error"
        return "\n".join(line for line in lines if line and not line.startswith(unhelpful))

    def cancel_writer(self, index: int) -> cancels.CancelWriter:
        """The caller's access to a worker's counters and ring."""
        write = partial(self._write_number, index)
        read = partial(self._read_number, index)
        return cancels.CancelWriter(write, read, _MOST_CANCELS)

    def cancel_reader(self, index: int) -> cancels.CancelReader:
        """The worker's access to its own. The counters are mapped, for each command uses them."""
        start = _number_offset(index, 0)
        padding = start % OFFSET_UNIT  # A mapping must begin at a multiple of that unit.
        size = padding + cancels.FIRST_ID * _NUMBER.size
        mapping = mmap.mmap(self.fd, size, offset=start - padding)
        counters = memoryview(mapping)[padding:].cast("Q")
        return cancels.CancelReader(counters, partial(self._read_number, index), _MOST_CANCELS)

    def _write_number(self, index: int, place: int, number: int) -> None:
        os.pwrite(self.fd, _NUMBER.pack(number), _number_offset(index, place))

    def _read_number(self, index: int, place: int) -> int:
        data = os.pread(self.fd, _NUMBER.size, _number_offset(index, place))
        number: int = _NUMBER.unpack(data)[0]
        return number


def stack_offset(index: int) -> int:
    """Where worker `index` writes its Python stack as it dies."""
    return (_REGIONS_PER_WORKER * index + _STACK_AND_CANCELS) * REGION_BYTES


def _row_offset(index: int) -> int:
    return _ROW_BYTES * (1 + index)  # The clock has the first row.


def _number_offset(index: int, place: int) -> int:
    """`_host/cancels.py` sees one list of numbers, but its counters and its ring are kept apart."""
    if place < cancels.FIRST_ID:
        return _row_offset(index) + _STATUS.size + place * _NUMBER.size
    return stack_offset(index) + _STACK_BYTES + place * _NUMBER.size
