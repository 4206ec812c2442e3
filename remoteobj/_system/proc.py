"""What this process holds beyond its memory, as /proc tells it. Linux only."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from typing import NamedTuple

_STATELESS_DEVICES = "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty"
_DELETED = " (deleted)"
MEMFD_PREFIX = "/memfd:"


class FileId(NamedTuple):
    """Not by device, which some file systems give differently for a descriptor and a map."""

    path: str
    inode: int


class OpenFile(NamedTuple):
    fd: int
    name: str
    inode: int
    is_on_disk: bool  # A file or a folder. A memfd counts, as a file that has been deleted.

    @property
    def id(self) -> FileId:
        return FileId(self.name.removesuffix(_DELETED), self.inode)

    def has_shared_state(self) -> bool:
        """Whether it is a socket, a pipe or the like, whose other end two readers would confuse."""
        return not self.is_on_disk and self.name not in _STATELESS_DEVICES

    def is_open(self) -> bool:
        """Whether the descriptor still stands for it, which a library's fork hook may change.

        A file that was renamed keeps its inode, and one in a copied working folder keeps its name.
        """
        try:
            has_inode = os.fstat(self.fd).st_ino == self.inode
            return has_inode or os.readlink(f"/proc/self/fd/{self.fd}") == self.name
        except OSError:
            return False

    def is_deleted(self) -> bool:
        return self.is_on_disk and self.name.endswith(_DELETED)


class Map(NamedTuple):
    start: int
    end: int
    modes: str  # Such as "rw-s".
    offset: int
    inode: int
    name: str

    @property
    def id(self) -> FileId:
        return FileId(self.name.removesuffix(_DELETED), self.inode)

    def is_shared(self) -> bool:
        return self.modes.endswith("s")

    def writes_through(self) -> bool:
        return self.is_shared() and "w" in self.modes


def open_file(fd: int) -> OpenFile:
    name = os.readlink(f"/proc/self/fd/{fd}")
    status = os.fstat(fd)
    is_on_disk = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    return OpenFile(fd, name, status.st_ino, is_on_disk and name.startswith("/"))


def open_files() -> set[OpenFile]:
    files = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # That of the listing itself.
            files.add(open_file(fd))
    return files


def maps(containing: str = "") -> list[Map]:
    """In order of address. There may be thousands, so only lines `containing` a text are parsed."""
    with open("/proc/self/maps", "rb") as file:
        lines = os.fsdecode(file.read()).split("\n")[:-1]
    found = []
    for line in (each for each in lines if containing in each):
        span, modes, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Map(start, end, modes, int(offset, 16), int(inode), "".join(name)))
    return found


def deleted_maps() -> list[Map]:
    """Those of deleted files. All shared memory that has no name is listed as such."""
    return maps(_DELETED)


def read_memory(address: int, size: int) -> bytes:
    """As much as there is, where a direct read past the end of a map would be a crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory, suppress(OSError, OverflowError):
        return os.pread(memory.fileno(), size, address)
    return b""
