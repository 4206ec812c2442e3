"""Gives a copy its own buffers, positions and locks for the files on disk that the object has open.

A fork duplicates each file's buffer, shares each file's position, and gets none of its parent's
`fcntl` locks. So:

- The source flushes its buffers before the fork.
- The copy opens each readable file again, and so has a position of its own. A file that is open
  only for writing keeps the shared position, so that copies add to a log and do not overwrite it.
- The copy takes the source's shared locks too. An exclusive lock is refused.

The files' contents stay shared here. `named_files.py`, `nameless.py` and `workdir.py` deal with
those, and use the functions at the end of this module.
"""

from __future__ import annotations

import ctypes
import fcntl
import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, refuse
from remoteobj._system import buffers, proc
from remoteobj._system.modules import imported
from remoteobj._system.proc import OpenFile

_SQLITE_HEADER = b"SQLite format 3\0"
_FLAGS_TO_KEEP = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK  # When a file is opened again.


class _Lock(NamedTuple):
    file: OpenFile
    is_exclusive: bool
    # A lock from `fcntl` or `lockf` belongs to the process, and a fork lacks it. The other kinds
    # belong to the open file.
    is_of_process: bool
    start: int
    length: int  # 0 means up to the end of the file, wherever that is.


class DiskFiles(Resource):
    def __init__(self) -> None:
        self._files: list[OpenFile] = []
        self._locks: list[_Lock] = []  # The shared locks that a copy must take again.
        self._file_objects = WeakSet[io.IOBase]()  # The buffered files that the last search found.

    def check(self, ownership: Ownership) -> None:
        self._files = [file for file in ownership.files if file.is_on_disk]
        locks = []
        for file in self._files:
            locks += _locks_on(file)
        locked = ownership.in_use(lock.file for lock in locks if lock.is_exclusive)
        if locked:
            refuse(
                f"an exclusive lock on {proc.join_names(locked)}",
                "Release it first, as by committing a database's transaction. To do that before "
                "each copy, use remoteobj.register_at_copy",
                harm="a copy would write as if it had that lock too",
            )
        self._locks = [lock for lock in locks if lock.is_of_process]
        self._flush(self._files)

    def set_up_copy(self) -> None:
        # A library's fork hook may have closed some of the files.
        self._files = [file for file in self._files if file.is_open()]
        self._locks = [lock for lock in self._locks if lock.file in self._files]
        readable = [file for file in self._files if _access_mode(file) != os.O_WRONLY]
        reopen(readable, path_of=lambda file: proc.fd_path(file.fd))
        # Without the locks, the next process to use an SQLite database would delete a log that we
        # use. They come last, because closing any descriptor of a file gives up its locks.
        for lock in self._locks:
            fcntl.lockf(lock.file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, lock.length, lock.start)

    def finish(self, ownership: Ownership) -> None:
        self._flush(ownership.files)

    def is_known_as_text(self, file: OpenFile) -> bool:
        """Whether the last search for buffers found a plain text file on the file's descriptor."""
        return file.fd in self._text_fds()

    def _flush(self, files: Iterable[OpenFile]) -> None:
        """Empty the buffers, whose contents would be written once by each copy, or by none."""
        ctypes.CDLL(None).fflush(None)  # All the buffers of the C library.
        written_fds = {file.fd for file in files if file.is_on_disk and is_writable(file)}
        if not written_fds:
            buffers.flush_output()
            return
        # The search touches every object, which unshares most of a fork's memory. So it is done
        # only for a descriptor that is not known. Only a text file counts as known, because a
        # binary file may since have been wrapped in another buffer.
        if written_fds - self._text_fds():
            self._file_objects = WeakSet(buffers.buffered_files())
        buffers.flush_files(self._file_objects)

    def _text_fds(self) -> set[int]:
        """The descriptors to which a known text file writes directly, as with no compressor."""
        fds = set()
        for file in self._file_objects:
            buffer = getattr(file, "buffer", None)
            raw = getattr(buffer, "raw", None)
            if type(raw) is io.FileIO and not raw.closed:
                fds.add(raw.fileno())
        return fds


def _locks_on(file: OpenFile) -> list[_Lock]:
    """Parse the lines such as "lock: 1: POSIX ADVISORY READ 99 08:01:12 0 EOF" from /proc."""
    locks = []
    with open(f"/proc/self/fdinfo/{file.fd}") as lines:
        for line in lines:
            if not line.startswith("lock:"):
                continue
            *words, first_byte, last_byte = line.split()
            start = int(first_byte)
            length = 0 if last_byte == "EOF" else int(last_byte) - start + 1
            lock = _Lock(
                file,
                is_exclusive="WRITE" in words,
                is_of_process="POSIX" in words,
                start=start,
                length=length,
            )
            locks.append(lock)
    return locks


def _flags(file: OpenFile) -> int:
    return fcntl.fcntl(file.fd, fcntl.F_GETFL)


def _access_mode(file: OpenFile) -> int:
    return _flags(file) & os.O_ACCMODE


def is_writable(file: OpenFile) -> bool:
    return _access_mode(file) != os.O_RDONLY


def is_open_for_update(file: OpenFile) -> bool:
    """Whether the file is open as by "r+" or "w+", so each copy would write at its own position."""
    return _access_mode(file) == os.O_RDWR and not _flags(file) & os.O_APPEND


def is_sqlite_database(file: OpenFile, ownership: Ownership) -> bool:
    """Whether SQLite seems to have the file open, as a database that it can write."""
    try:
        if _access_mode(file) != os.O_RDWR:
            return False
        header = os.pread(file.fd, len(_SQLITE_HEADER), 0)
    except OSError:
        return False
    may_be_new_database = not header and imported("sqlite3")  # A new database is still empty.
    if header != _SQLITE_HEADER and not may_be_new_database:
        return False
    return not ownership.has_file_object(file)


def reopen(files: Iterable[OpenFile], path_of: Callable[[OpenFile], str]) -> None:
    """Open `path_of(file)` for each file, and put it in place under the file's descriptor.

    The new file starts at the old file's position, but no longer shares it with another process.
    Descriptors that shared one position within this process still do.
    """
    remaining = list(files)
    while remaining:
        file = remaining.pop()
        duplicates = [other for other in remaining if _are_duplicates(file, other)]
        new_fd = os.open(path_of(file), _flags(file) & _FLAGS_TO_KEEP)
        with suppress(OSError):  # A descriptor that was opened with O_PATH has no position.
            position = os.lseek(file.fd, 0, os.SEEK_CUR)
            os.lseek(new_fd, position, os.SEEK_SET)
        for old in file, *duplicates:
            os.dup2(new_fd, old.fd, inheritable=os.get_inheritable(old.fd))
        os.close(new_fd)
        remaining = [other for other in remaining if other not in duplicates]


def _are_duplicates(first: OpenFile, second: OpenFile) -> bool:
    """Whether one descriptor was made by `dup` of the other.

    Duplicates share their flags. So this toggles a flag of the first, and looks at the second. The
    flag is O_NONBLOCK, which has no effect on a file on disk.
    """
    if first.inode != second.inode:
        return False
    with suppress(OSError):
        first_flags = _flags(first)
        second_before = _flags(second)
        fcntl.fcntl(first.fd, fcntl.F_SETFL, first_flags ^ os.O_NONBLOCK)
        second_after = _flags(second)
        fcntl.fcntl(first.fd, fcntl.F_SETFL, first_flags)
        return second_after != second_before
    return False
