"""The files on disk that an object has open: their buffers, positions and locks in a copy."""

from __future__ import annotations

import ctypes
import fcntl
import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from remoteobj._copying.holdings import Holdings
from remoteobj._copying.resources import Resource, refuse
from remoteobj._system import buffers
from remoteobj._system.modules import imported
from remoteobj._system.proc import OpenFile

_SQLITE_HEADER = b"SQLite format 3\0"


class _Lock(NamedTuple):
    file: OpenFile
    is_exclusive: bool
    is_of_process: bool  # By `fcntl` or `lockf`. The other kinds go with the open file.
    start: int
    length: int  # 0 is up to the end, wherever that is.


def _locks_on(file: OpenFile) -> list[_Lock]:
    with open(f"/proc/self/fdinfo/{file.fd}") as lines:
        held = [line.split() for line in lines if line.startswith("lock:")]
    locks = []
    for *words, first, last in held:
        length = 0 if last == "EOF" else int(last) - int(first) + 1
        locks.append(_Lock(file, "WRITE" in words, "POSIX" in words, int(first), length))
    return locks


class DiskFiles(Resource):
    def __init__(self) -> None:
        self._known = WeakSet[io.IOBase]()  # The buffers, as last searched for.

    def check(self, holdings: Holdings) -> None:
        self._files = [file for file in holdings.files if file.is_on_disk]
        locks = [lock for file in self._files for lock in _locks_on(file)]
        if locked := holdings.in_use(lock.file for lock in locks if lock.is_exclusive):
            refuse(
                f"an exclusive lock on {', '.join(sorted({file.name for file in locked}))}",
                "Release it first, as by committing a database's transaction. To do that before "
                "each copy, use remoteobj.register_at_copy",
                "a copy would write as if it had that too",
            )
        self._locks = [lock for lock in locks if lock.is_of_process]
        self.flush(self._files)

    def adopt(self) -> None:
        self._files = [file for file in self._files if file.is_open()]
        self._locks = [lock for lock in self._locks if lock.file in self._files]
        readable = (file for file in self._files if access(file) != os.O_WRONLY)
        reopen(readable, lambda file: f"/proc/self/fd/{file.fd}")
        # Without the locks, SQLite's next visitor would delete a log that we use. They come last,
        # for closing any descriptor of a file gives them up.
        for lock in self._locks:
            fcntl.lockf(lock.file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, lock.length, lock.start)

    def is_known_as_text(self, file: OpenFile) -> bool:
        """Whether the latest `flush` found a plain text file on that descriptor."""
        return file.fd in map(_fd_if_text, self._known)

    def flush(self, files: Iterable[OpenFile]) -> None:
        """What is still in a buffer would be written once by each copy, or by none."""
        ctypes.CDLL(None).fflush(None)
        written = {file.fd for file in files if file.is_on_disk and access(file) != os.O_RDONLY}
        # The search touches every object, which unshares most of a fork's memory. Only a text file
        # is taken as known: one for bytes may since have been wrapped in another buffer.
        if written.difference(map(_fd_if_text, self._known)):
            self._known = WeakSet(buffers.buffered_files())
        buffers.flush_files(self._known if written else ())


def _fd_if_text(file: io.IOBase) -> int | None:
    raw = getattr(getattr(file, "buffer", None), "raw", None)
    return raw.fileno() if type(raw) is io.FileIO and not raw.closed else None


def _flags(file: OpenFile) -> int:
    return fcntl.fcntl(file.fd, fcntl.F_GETFL)


def access(file: OpenFile) -> int:
    return _flags(file) & os.O_ACCMODE


def appends(file: OpenFile) -> bool:
    return bool(_flags(file) & os.O_APPEND)


def is_held_by_sqlite(file: OpenFile, holdings: Holdings) -> bool:
    """Whether it seems to be a database that can be written. A new one is still empty."""
    with suppress(OSError):
        if access(file) == os.O_RDWR:
            start = os.pread(file.fd, len(_SQLITE_HEADER), 0)
            if start == _SQLITE_HEADER or (not start and imported("sqlite3")):
                return not holdings.is_pythons(file)
    return False


def reopen(files: Iterable[OpenFile], path_of: Callable[[OpenFile], str]) -> None:
    """Make each descriptor one for its new path, with a position that is now this process's."""
    left = list(files)
    while left:
        file = left.pop()
        twins = [each for each in left if each.inode == file.inode and _are_twins(file, each)]
        new = os.open(path_of(file), _flags(file) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK))
        with suppress(OSError):  # One that only names a path has no position.
            os.lseek(new, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
        for each in file, *twins:
            os.dup2(new, each.fd, os.get_inheritable(each.fd))
        os.close(new)
        left = [each for each in left if each not in twins]


def _are_twins(first: OpenFile, second: OpenFile) -> bool:
    """Whether one was made by `dup` of the other. A file ignores the flag that shows it."""
    with suppress(OSError):
        before, flags = _flags(second), _flags(first)
        fcntl.fcntl(first.fd, fcntl.F_SETFL, flags ^ os.O_NONBLOCK)
        after = _flags(second)
        fcntl.fcntl(first.fd, fcntl.F_SETFL, flags)
        return after != before
    return False
