"""Memory that a caller and its workers share: nameless files that the workers inherit.

Nothing here signals. The other side learns of a write from a message in a pipe, which also
orders the two on every processor.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any, ClassVar, Protocol

from remoteobj._system.descriptors import fill_standard_fds, nameless_file, punch_hole, read_into

OFFSET_UNIT = mmap.ALLOCATIONGRANULARITY
REGION_BYTES = 64 * 1024 * 1024


class Memory(Protocol):
    def map(self, offset: int, size: int) -> Any:
        """A writable buffer. `offset` is a multiple of `OFFSET_UNIT`."""


class PrivateMemory:
    """`Memory` within one process."""

    def map(self, offset: int, size: int) -> Any:
        return allocate(size)


class SharedFile:
    """`Memory` across processes. Sent to a worker, it arrives as the one that it inherited."""

    inherited: ClassVar[SharedFile | None] = None

    def __init__(self, fd: int | None = None) -> None:
        self.fd = nameless_file() if fd is None else fd

    def map(self, offset: int, size: int) -> Any:
        fill_standard_fds()  # A mapping keeps a descriptor of its own.
        if os.fstat(self.fd).st_size < offset + size:
            os.ftruncate(self.fd, offset + size)
        return mmap.mmap(self.fd, size, offset=offset)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (SharedFile, "inherited")


class ShmRegion:
    """A stretch of a shared file that carries large messages one way.

    Its first `reused_bytes` stay allocated, because new pages cost more than the copy does.
    """

    def __init__(self, file: SharedFile, index: int, reused_bytes: int) -> None:
        self._file, self._reused_bytes = file, reused_bytes
        self._start = index * REGION_BYTES
        self.is_oversized = False  # Whether more than that has been used of late.
        self._used = self._most_used = 0
        self._last_id = 0

    def write(self, pieces: list[Any], size: int, call_id: int, peer_has_read: int) -> int | None:
        """Store a message and return its offset, or `None` if there is no room."""
        offset = 0 if peer_has_read >= self._last_id else self._used
        if offset + size > REGION_BYTES:
            return None
        self._last_id, self._used = call_id, offset + size + -size % OFFSET_UNIT
        self._most_used = max(self._most_used, offset + size)
        self.is_oversized = self._most_used > self._reused_bytes
        position = self._start + offset
        try:
            for piece in pieces:
                if os.pwrite(self._file.fd, piece, position) != len(piece):
                    return None
                position += len(piece)
        except OSError:  # Out of space, or past `ulimit -f`: the pipe still works.
            return None
        return offset

    def read(self, offset: int, size: int) -> memoryview:
        """Copy a message out, into memory that its arrays can keep."""
        body = allocate(size)
        if read_into(self._file.fd, body, self._start + offset) != size:
            raise EOFError("shared memory was cut short")
        return body

    def discard(self, offset: int, size: int) -> None:
        """For the reader: give back a message's pages, unless it is one of a run of such.

        This must come before the writer is told that it may use them again.
        """
        was_oversized, self.is_oversized = self.is_oversized, offset + size > self._reused_bytes
        if self.is_oversized and not was_oversized:
            self._give_back(offset, size)

    def shrink(self, peer_has_read: int) -> None:
        """For the writer: give back what a run of large messages took, now that it has ended."""
        if peer_has_read >= self._last_id:
            self._give_back(0, self._most_used)
            self.is_oversized, self._most_used = False, 0

    def _give_back(self, offset: int, size: int) -> None:
        punch_hole(self._file.fd, self._start + offset, size)


def allocate(size: int) -> memoryview:
    """Memory from NumPy if that is loaded: unlike a bytearray, it gets huge pages."""
    numpy = sys.modules.get("numpy")
    return memoryview(numpy.empty(size, "B") if numpy else bytearray(size))
