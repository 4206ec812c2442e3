"""Memory that a caller and its workers share, for large messages and for a batch's table.

It is in files that have no name, so it cannot outlive the processes. The workers inherit their
descriptors. Nothing here signals the other side. That side learns of a write from a message in a
pipe, which also makes the write visible to it on every kind of processor.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any, ClassVar, Protocol

from remoteobj._system.descriptors import fill_standard_fds, nameless_file, punch_hole, read_into

OFFSET_UNIT = mmap.ALLOCATIONGRANULARITY
REGION_BYTES = 64 * 1024 * 1024  # The size of each `ShmRegion`. Only pages in use take memory.


class Memory(Protocol):
    """Where a batch keeps its table and observations, whether or not its envs are in workers."""

    def map(self, offset: int, size: int) -> Any:
        """Return a writable buffer. `offset` must be a multiple of `OFFSET_UNIT`."""


class PrivateMemory:
    """`Memory` within one process. Each call of `map` gives a new buffer."""

    def map(self, offset: int, size: int) -> Any:
        return allocate(size)


class SharedFile:
    """`Memory` across processes. In a worker it unpickles as the file that the worker inherited."""

    inherited: ClassVar[SharedFile | None] = None  # A worker sets this when it starts.

    def __init__(self, fd: int | None = None) -> None:
        self.fd = nameless_file() if fd is None else fd

    def map(self, offset: int, size: int) -> Any:
        fill_standard_fds()  # A mapping opens a descriptor, which must not become stdin or stdout.
        if os.fstat(self.fd).st_size < offset + size:
            os.ftruncate(self.fd, offset + size)
        return mmap.mmap(self.fd, size, offset=offset)

    def close(self) -> None:
        fd = self.fd
        # Ctrl-C: the number is forgotten first, or a second `close` could close another file.
        self.fd = -1
        if fd >= 0:
            os.close(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (SharedFile, "inherited")


class ShmRegion:
    """A range of a shared file that carries large messages in one direction.

    The writer and the reader each have an instance. The writer puts each message after the last,
    and starts again from the beginning once the reader has read them all.

    The first `reused_bytes` stay allocated, because new pages cost more than the copy does. A
    region that uses more is *oversized*. Its pages are given back to the system by the reader after
    a single large message, and by the writer when a series of them has ended.
    """

    def __init__(self, file: SharedFile, index: int, reused_bytes: int) -> None:
        self._file = file
        self._start = index * REGION_BYTES
        self._reused_bytes = reused_bytes
        self.is_oversized = False
        # Only the writer uses these.
        self._last_id = 0  # The call id of the last message that was written.
        self._used = 0  # Where the next message goes, unless the reader has caught up.
        self._most_used = 0  # The furthest that a message has reached since the last `shrink`.

    def write(self, pieces: list[Any], size: int, call_id: int, peer_has_read: int) -> int | None:
        """Store a message and return its offset, or return `None` if there is no room."""
        offset = 0 if peer_has_read >= self._last_id else self._used
        end = offset + size
        if end > REGION_BYTES:
            return None
        # Ctrl-C: no call may come between these lines, or a later message could overwrite one
        # that has not been read.
        self._last_id = call_id
        self._used = end + -size % OFFSET_UNIT
        self._most_used = max(self._most_used, end)
        self.is_oversized = self._most_used > self._reused_bytes
        position = self._start + offset
        try:
            for piece in pieces:
                if os.pwrite(self._file.fd, piece, position) != len(piece):
                    return None
                position += len(piece)
        except OSError:  # There is no space, or `ulimit -f` forbids it. The pipe still works.
            return None
        return offset

    def read(self, offset: int, size: int) -> memoryview:
        """Copy a message out, into memory that its arrays can keep."""
        body = allocate(size)
        if read_into(self._file.fd, body, self._start + offset) != size:
            raise EOFError("a message in shared memory is shorter than its header says")
        return body

    def discard(self, offset: int, size: int) -> None:
        """For the reader: give back an oversized message's pages, unless the last was one too.

        This must come before the writer is told that it may use those pages again.
        """
        was_oversized = self.is_oversized
        self.is_oversized = offset + size > self._reused_bytes
        if self.is_oversized and not was_oversized:
            self._give_back(offset, size)

    def shrink(self, peer_has_read: int) -> None:
        """For the writer: give back the pages of a series of large messages that has ended."""
        if peer_has_read >= self._last_id:
            self._give_back(0, self._most_used)
            self.is_oversized = False
            self._most_used = 0

    def _give_back(self, offset: int, size: int) -> None:
        punch_hole(self._file.fd, self._start + offset, size)


def allocate(size: int) -> memoryview:
    """Return private memory. It is NumPy's if NumPy is imported, because that gets huge pages."""
    numpy = sys.modules.get("numpy")
    return memoryview(numpy.empty(size, "B") if numpy else bytearray(size))
