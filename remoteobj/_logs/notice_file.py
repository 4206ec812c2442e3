"""Carries notices from local workers to their caller through a shared file, ahead of any reply.

Each worker appends its notices to its own region of the file, where they survive a crash. A socket
would not do, because some systems give it room for only a few short records. The caller empties the
region whenever it polls the worker.

    │ heartbeat │ region of worker 0                            │ region of worker 1 │ ...
                │ `_Header` │ size, notice │ size, notice │ ... │

A worker whose region is full waits for the caller, so a caller that is waiting for a reply loses
nothing. If the caller shows no sign of reading, the worker gives up and goes on with its command.
The *heartbeat* is such a sign: a number that the caller changes while it is busy in log handlers.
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

# The file is sparse, so a region can be large enough for one very long notice. The heartbeat has
# the first region to itself.
_REGION_BYTES = 2**30
_HEARTBEAT_OFFSET = 0
_FULL_BYTES = 4 * 2**20  # A running command adds nothing to a region that holds this much.
_FULL_AT_END_BYTES = 64 * 2**20  # The same for a command that is ending.
_KEPT_BYTES = 64 * 1024  # After reading more than this at once, the caller frees those pages.

_PATIENCE_SECONDS = 1.5  # A caller that waits polls at least every 0.5 s.
_HEARTBEAT_SECONDS = 0.05
_RETRY_SECONDS = 0.001

_NUMBER = struct.Struct("<Q")
_HEADER = struct.Struct("<QQQQ")
_ROOM_BYTES = _REGION_BYTES - _HEADER.size


class _Header(NamedTuple):
    """The start of a region.

    A *position* counts all the bytes that the worker has ever written. Whenever the caller has read
    everything, the worker begins again just behind the header, and moves `start` to match.
    """

    serial: int  # The worker that owns the region. A fork of an earlier owner may still be alive.
    read: int  # The position up to which the caller has read. Only the caller changes it.
    start: int  # The position of the first byte behind the header.
    end: int  # The position up to which notices are complete.


class _Region:
    """What both ends need to know of the region of the worker with this index and serial number."""

    def __init__(self, file: SharedFile, index: int, serial: int) -> None:
        self._file = file
        self._offset = (index + 1) * _REGION_BYTES
        self._serial = serial

    def _read_header(self) -> _Header:
        """Read the header until two readings agree, because the other side may be writing it."""
        previous = None
        while True:
            data = os.pread(self._file.fd, _HEADER.size, self._offset)
            if data == previous:
                break
            previous = data
        if len(data) == _HEADER.size:
            header = _Header(*_HEADER.unpack(data))
            if header.serial == self._serial:
                return header
        raise OSError("this worker has no region for its notices")

    def _write_fields(self, first_field: str, *values: int) -> None:
        """Set neighbouring fields of the header in one write, beginning with `first_field`."""
        offset = self._offset + _Header._fields.index(first_field) * _NUMBER.size
        data = b"".join([_NUMBER.pack(value) for value in values])
        os.pwrite(self._file.fd, data, offset)

    def _offset_of(self, position: int, start: int) -> int:
        """Where `position` is in the file, given the header's `start`."""
        return self._offset + _HEADER.size + position - start


class NoticeWriter(_Region):
    """The worker's end. Any process that the user's code forks from the worker uses it too."""

    # The caller's progress when we last gave up waiting. Until that changes, we do not wait again.
    _gave_up_at: tuple[int, bytes] | None = None

    def send(self, notice: bytes, is_ending: bool) -> bool:
        """Return whether the notice was stored. If it was not, it must go with a reply.

        A command that `is_ending` does not wait, and may fill the region further. So the notices
        that it has kept back stay ahead of those of the next command.
        """
        try:
            if is_ending:
                return self._append(notice, _FULL_AT_END_BYTES)
            return self._append(notice) or self._append_when_read(notice)
        except OSError:  # Out of memory, or past `ulimit -f`.
            return False

    def _append_when_read(self, notice: bytes) -> bool:
        """Keep trying to append for as long as the caller shows signs of reading."""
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
        """A value that changes whenever the caller reads this region or sends a heartbeat."""
        position = self._read_header().read
        heartbeat = os.pread(self._file.fd, _NUMBER.size, _HEARTBEAT_OFFSET)
        return position, heartbeat

    def _append(self, notice: bytes, most_bytes: int = _FULL_BYTES) -> bool:
        """Append a notice. Return False if the region is full, or if a fork is writing to it."""
        fd = self._file.fd
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset)
            header = self._read_header()
            start = header.start
            if header.read == header.end:  # All has been read, so the room can be used again.
                start = header.end
            if header.end - start >= most_bytes:
                return False
            entry = _NUMBER.pack(len(notice)) + notice
            end = header.end + len(entry)
            offset = self._offset_of(header.end, start)
            if end - start > _ROOM_BYTES:
                raise OSError("this notice is too large for its region")
            written = os.pwrite(fd, entry, offset)
            if written < len(entry):
                raise OSError("there is no room for this notice")
            # This comes last, so that the caller never reads half of a notice.
            self._write_fields("start", start, end)
            return True
        except (BlockingIOError, PermissionError):  # A refused lock raises either.
            return False
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, self._offset)


class NoticeReader(_Region):
    """The caller's end. It clears the region, so it must be made before the worker starts."""

    def __init__(self, file: SharedFile, index: int, serial: int) -> None:
        super().__init__(file, index, serial)
        with suppress(OSError):
            self._write_fields("serial", serial, 0, 0, 0)

    def take(self) -> Iterator[bytes]:
        """Yield only the notices that are there now, so that a flood cannot trap the caller."""
        try:
            entries = self._take_entries()
        except OSError:
            return
        position = 0
        next_heartbeat = monotonic() + _HEARTBEAT_SECONDS
        while position < len(entries):
            (size,) = _NUMBER.unpack_from(entries, position)
            # Ctrl-C: an earlier `_take_entries` may have freed these pages, and been interrupted
            # before it recorded that. They then read as zeros.
            if not size:
                return
            start = position + _NUMBER.size
            position = start + size
            yield entries[start:position]
            if monotonic() > next_heartbeat:
                _send_heartbeat()
                next_heartbeat = monotonic() + _HEARTBEAT_SECONDS

    def _take_entries(self) -> bytes:
        """Copy all that is unread out of the region, and record that it has been read."""
        header = self._read_header()
        size = header.end - header.read
        if not size:
            return b""
        offset = self._offset_of(header.read, header.start)
        entries = os.pread(self._file.fd, size, offset)
        if size > _KEPT_BYTES:  # This must come before the worker may use those pages again.
            punch_hole(self._file.fd, offset, size)
        self._write_fields("read", header.end)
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


_open_files: set[NoticeFile] = set()  # The files of all the caller's groups.


def _send_heartbeat() -> None:
    """Tell all workers that the caller is busy in its log handlers, and will go on reading."""
    for file in list(_open_files):
        with suppress(OSError, ValueError):
            file.heartbeat.seek(_HEARTBEAT_OFFSET)
            file.heartbeat.write(_NUMBER.pack(monotonic_ns()))
