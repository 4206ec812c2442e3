"""Memory that a caller and its workers share: nameless files that the workers inherit.

Nothing here signals. The other side learns of a write from a message in a pipe, which also
orders the two on every processor.
"""

import mmap
import os
from typing import Any, ClassVar, Protocol

import numpy as np

from remoteobj._wire.system import nameless_file

REGION_BYTES = 64 * 1024 * 1024


class Memory(Protocol):
    def map(self, size: int) -> Any:
        """A writable buffer: the same memory for everyone who asks for this size."""


class PrivateMemory:
    """`Memory` within one process."""

    _buffer: Any = None

    def map(self, size: int) -> Any:
        if self._buffer is None or len(self._buffer) != size:
            self._buffer = np.zeros(size, np.uint8)
        return self._buffer


class SharedFile:
    """`Memory` across processes. Sent to a worker, it arrives as the one that it inherited."""

    inherited: ClassVar["SharedFile | None"] = None

    def __init__(self, fd: int | None = None) -> None:
        self.fd = nameless_file() if fd is None else fd

    def map(self, size: int) -> Any:
        if os.fstat(self.fd).st_size < size:
            os.ftruncate(self.fd, size)
        return mmap.mmap(self.fd, size)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (SharedFile, "inherited")


class ShmRegion:
    """A stretch of a shared file that carries large messages one way."""

    def __init__(self, file: SharedFile, index: int) -> None:
        self._file = file
        self._start = index * REGION_BYTES
        self._used = 0
        self._last_number = 0

    def write(self, pieces: list[Any], size: int, number: int, peer_has_read: int) -> int | None:
        """Store message `number` and return its offset, or `None` if there is no room."""
        offset = 0 if peer_has_read >= self._last_number else self._used
        if offset + size > REGION_BYTES:
            return None
        self._last_number, self._used = number, offset + size
        position = self._start + offset
        try:
            for piece in filter(len, pieces):
                if os.pwrite(self._file.fd, piece, position) != len(piece):
                    return None
                position += len(piece)
        except OSError:  # Out of space, or past `ulimit -f`: the pipe still works.
            return None
        return offset

    def read(self, offset: int, size: int) -> memoryview:
        """Copy a message out, into memory that its arrays can keep."""
        body = np.empty(size, np.uint8).data
        if os.preadv(self._file.fd, [body], self._start + offset) != size:
            raise EOFError("shared memory was cut short")
        return body
