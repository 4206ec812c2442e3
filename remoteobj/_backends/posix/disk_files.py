"""The files on disk that an object has open: their buffers, positions and locks in a copy."""

from __future__ import annotations

import ctypes
import fcntl
import io
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from remoteobj._backends import serving
from remoteobj._backends.posix.resources import OpenFile


class Lock(NamedTuple):
    """One by `fcntl` or `lockf`, which a fork does not inherit."""

    file: OpenFile
    is_exclusive: bool
    start: int
    length: int  # 0 is up to the end, wherever that is.


def locks_on(files: Iterable[OpenFile]) -> list[Lock]:
    locks = []
    for file in (each for each in files if each.is_on_disk):
        with open(f"/proc/self/fdinfo/{file.fd}") as lines:
            held = [line.split() for line in lines if line.startswith("lock:")]
        for *words, first, last in (each for each in held if "POSIX" in each):
            length = 0 if last == "EOF" else int(last) - int(first) + 1
            locks.append(Lock(file, "WRITE" in words, int(first), length))
    return locks


def make_own(files: Iterable[OpenFile], shared_locks: Iterable[Lock]) -> None:
    """In a new copy. Without the locks, SQLite's next visitor would delete a log that we use."""
    for file in files:
        if file.is_on_disk and _access(file) != os.O_WRONLY:
            _reopen(file)
    for lock in shared_locks:  # Last, for closing any descriptor of a file gives up its locks.
        fcntl.lockf(lock.file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, lock.length, lock.start)


class Buffers:
    """What is still in one would be written once by each copy, or by none."""

    def __init__(self) -> None:
        self._known = WeakSet[io.IOBase]()

    def flush(self, files: Iterable[OpenFile]) -> None:
        ctypes.CDLL(None).fflush(None)
        written = {file.fd for file in files if file.is_on_disk and _access(file) != os.O_RDONLY}
        # The search touches every object, which unshares most of a fork's memory. Only a text file
        # is taken as known: one for bytes may since have been wrapped in another buffer.
        if written.difference(map(_fd_if_text, self._known)):
            self._known = WeakSet(serving.buffered_files())
        serving.flush_files(self._known if written else ())


def _fd_if_text(file: io.IOBase) -> int | None:
    raw = getattr(getattr(file, "buffer", None), "raw", None)
    return raw.fileno() if type(raw) is io.FileIO and not raw.closed else None


def _flags(file: OpenFile) -> int:
    return fcntl.fcntl(file.fd, fcntl.F_GETFL)


def _access(file: OpenFile) -> int:
    return _flags(file) & os.O_ACCMODE


def _reopen(file: OpenFile) -> None:
    """Give this process a position of its own in the file."""
    flags = _flags(file) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
    new = os.open(f"/proc/self/fd/{file.fd}", flags)
    with suppress(OSError):  # One that only names a path has no position.
        os.lseek(new, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(new, file.fd, os.get_inheritable(file.fd))
    os.close(new)
