"""Carries log records and warnings from workers to their caller, ahead of any reply.

Each worker appends them to its own region of a shared file, where they outlast a crash. A socket
would not do, for some systems give it room for only a few short records. The caller empties the
region whenever it polls the worker.

A worker whose region is full waits for the caller, so a caller that waits loses nothing. If the
caller shows no sign of reading, the worker gives up and goes on with its command.
"""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from time import monotonic, monotonic_ns, sleep
from typing import NamedTuple

from remoteobj._system.descriptors import punch_hole
from remoteobj._wire.shm import SharedFile

# The file begins with the caller's heartbeat. A region follows for each worker. The file is sparse,
# so a region can be large enough for one very long notice.
_REGION_BYTES = 2**30
_FULL_BYTES = 4 * 2**20  # A running command adds nothing to a region that holds this much.
_LAST_BYTES = 64 * 2**20  # The same for a command that is ending.
_KEPT_BYTES = 64 * 1024  # The pages of a longer stretch are given back once it has been read.

_PATIENCE_SECONDS = 1.5  # A caller that waits polls at least every 0.5 s.
_HEARTBEAT_SECONDS = 0.05
_RETRY_SECONDS = 0.001

_NUMBER = struct.Struct("<Q")
_HEADER = struct.Struct("<QQQQ")
_ROOM = _REGION_BYTES - _HEADER.size


class _Header(NamedTuple):
    """The start of a region. A position counts the bytes that the worker has ever written."""

    serial: int  # Whose region it is. A fork of an earlier worker may still be alive.
    read: int  # The position up to which the caller has read. Only the caller changes it.
    start: int  # The position of the first byte behind the header.
    end: int  # The position up to which notices are complete.


class _Region:
    def __init__(self, file: SharedFile, index: int, serial: int) -> None:
        self._file = file
        self._offset = (index + 1) * _REGION_BYTES
        self._ticket = serial

    def _read_header(self) -> _Header:
        """Read it until two readings agree, because the other side may be writing it."""
        previous = None
        while True:
            data = os.pread(self._file.fd, _HEADER.size, self._offset)
            if data == previous:
                break
            previous = data
        if len(data) < _HEADER.size or _NUMBER.unpack_from(data)[0] != self._ticket:
            raise OSError("this worker has no region for its notices")
        return _Header(*_HEADER.unpack(data))

    def _write_field(self, name: str, *values: int) -> None:
        """Further values go to the fields that follow, in the same write."""
        offset = self._offset + _Header._fields.index(name) * _NUMBER.size
        os.pwrite(self._file.fd, b"".join(map(_NUMBER.pack, values)), offset)

    def _offset_of(self, position: int, start: int) -> int:
        return self._offset + _HEADER.size + position - start


class NoticeWriter(_Region):
    """The worker's end, which the forks that its object makes use too."""

    _gave_up_at: tuple[int, bytes] | None = None  # The caller's progress at that moment.

    def send(self, notice: bytes, is_ending: bool) -> bool:
        """Return whether the notice was stored. If it was not, it must go with a reply.

        A command that `is_ending` stores what it has held back, to stay ahead of the next one's.
        """
        try:
            if is_ending:
                return self._append(notice, _LAST_BYTES)
            return self._append(notice) or self._append_when_read(notice)
        except OSError:  # Out of memory, or past `ulimit -f`.
            return False

    def _append_when_read(self, notice: bytes) -> bool:
        progress = self._callers_progress()
        if progress == self._gave_up_at:
            return False
        give_up = monotonic() + _PATIENCE_SECONDS
        while not self._append(notice):
            latest = self._callers_progress()
            if latest != progress:
                progress = latest
                give_up = monotonic() + _PATIENCE_SECONDS
            elif monotonic() > give_up:
                self._gave_up_at = progress
                return False
            sleep(_RETRY_SECONDS)
        return True

    def _callers_progress(self) -> tuple[int, bytes]:
        return self._read_header().read, os.pread(self._file.fd, _NUMBER.size, 0)

    def _append(self, notice: bytes, most_bytes: int = _FULL_BYTES) -> bool:
        """Return `False` if the region is full, or if a fork is writing to it."""
        fd = self._file.fd
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset)
            header = self._read_header()
            start = header.end if header.read == header.end else header.start
            if header.end - start >= most_bytes:
                return False
            entry = _NUMBER.pack(len(notice)) + notice
            end = header.end + len(entry)
            offset = self._offset_of(header.end, start)
            if end - start > _ROOM or os.pwrite(fd, entry, offset) < len(entry):
                raise OSError("there is no room for this notice")
            self._write_field("start", start, end)
            return True
        except (BlockingIOError, PermissionError):  # A refused lock raises either.
            return False
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, self._offset)


class NoticeReader(_Region):
    """The caller's end. Making it clears the region, so that must precede the worker's start."""

    def __init__(self, file: SharedFile, index: int, serial: int) -> None:
        super().__init__(file, index, serial)
        with suppress(OSError):
            self._write_field("serial", serial, 0, 0, 0)

    def take(self) -> Iterator[bytes]:
        """Yield the notices that are there now, so that a flood cannot keep the caller here."""
        try:
            entries = self._take_entries()
        except OSError:
            return
        position = 0
        next_heartbeat = monotonic() + _HEARTBEAT_SECONDS
        while position < len(entries):
            (size,) = _NUMBER.unpack_from(entries, position)
            if not size:  # Ctrl-C came between giving these pages back and saying so.
                return
            position += _NUMBER.size + size
            yield entries[position - size : position]
            if monotonic() > next_heartbeat:
                _send_heartbeat()
                next_heartbeat = monotonic() + _HEARTBEAT_SECONDS

    def _take_entries(self) -> bytes:
        header = self._read_header()
        size = header.end - header.read
        if not size:
            return b""
        offset = self._offset_of(header.read, header.start)
        entries = os.pread(self._file.fd, size, offset)
        if size > _KEPT_BYTES:  # Before the worker may use those pages again.
            punch_hole(self._file.fd, offset, size)
        self._write_field("read", header.end)
        return entries


class NoticeFile(SharedFile):
    """The caller's handle on the file of one group of workers."""

    def __init__(self) -> None:
        super().__init__()
        # A file object raises once it is closed, where a bare number might have been reused.
        self.heartbeat = FileIO(self.fd, "r+", closefd=False)
        _open_files.add(self)

    def close(self) -> None:
        _open_files.discard(self)
        self.heartbeat.close()
        super().close()


_open_files: set[NoticeFile] = set()


def _send_heartbeat() -> None:
    """Tell all workers that the caller is held up in its log handlers, and will read on."""
    for file in list(_open_files):
        with suppress(OSError, ValueError):
            file.heartbeat.seek(0)
            file.heartbeat.write(_NUMBER.pack(monotonic_ns()))
