"""Lists this process's open files and memory maps, as /proc shows them. Linux only.

They are what a fork would share with its parent, so they are examined before a worker is copied,
and before a supervisor that has imported the user's modules is forked.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

MEMFD_PREFIX = "/memfd:"  # /proc shows a memfd as a deleted file whose path begins so.

_DELETED_SUFFIX = " (deleted)"  # What /proc adds to the path of a file that has been deleted.
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")


class FileId(NamedTuple):
    """Identifies a file, whether it is reached by a descriptor or by a map.

    It has the path in place of the device, which some file systems report differently for the two.
    """

    path: str
    inode: int


class OpenFile(NamedTuple):
    """One descriptor, as it was when it was listed."""

    fd: int
    name: str  # A path, or a description such as "socket:[1234]".
    inode: int
    is_on_disk: bool  # A file or a folder. A memfd counts, as a file that has been deleted.

    @property
    def id(self) -> FileId:
        return FileId(self.name.removesuffix(_DELETED_SUFFIX), self.inode)

    def has_shared_state(self) -> bool:
        """Whether it is a socket, a pipe or the like, whose other end two users would confuse."""
        return not self.is_on_disk and self.name not in _STATELESS_DEVICES

    def is_open(self) -> bool:
        """Whether the descriptor still stands for this file. A library's fork hook may close it."""
        try:
            # A file that has been renamed keeps its inode.
            if os.fstat(self.fd).st_ino == self.inode:
                return True
            # A file in a working folder that has been copied keeps its name.
            return os.readlink(fd_path(self.fd)) == self.name
        except OSError:
            return False

    def is_deleted(self) -> bool:
        return self.is_on_disk and self.name.endswith(_DELETED_SUFFIX)


class Map(NamedTuple):
    """One range of this process's memory: a line of /proc/self/maps."""

    start: int
    end: int
    modes: str  # Such as "rw-s": it can be read and written but not executed, and it is shared.
    offset: int  # Where the range begins within its file.
    inode: int
    name: str  # The file's path. For other memory it is empty, or a description such as "[heap]".

    @property
    def id(self) -> FileId:
        return FileId(self.name.removesuffix(_DELETED_SUFFIX), self.inode)

    def is_shared(self) -> bool:
        return self.modes.endswith("s")

    def is_code(self) -> bool:
        return "x" in self.modes

    def writes_through(self) -> bool:
        """Whether writing to this memory changes the file, which other processes would see."""
        return self.is_shared() and "w" in self.modes


def fd_path(fd: int) -> str:
    """A path by which a descriptor's file can be opened again, even if it has been deleted."""
    return f"/proc/self/fd/{fd}"


def open_file(fd: int) -> OpenFile:
    """Describe one open descriptor."""
    name = os.readlink(fd_path(fd))
    status = os.fstat(fd)
    is_file_or_folder = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    has_path = name.startswith("/")  # Some of the kernel's own objects claim to be files.
    return OpenFile(fd, name, status.st_ino, is_on_disk=is_file_or_folder and has_path)


def open_files() -> set[OpenFile]:
    """Describe all the open descriptors."""
    files = set()
    for entry in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # The listing includes its own descriptor, which is closed by now.
            files.add(open_file(int(entry)))
    return files


def join_names(files: Iterable[OpenFile]) -> str:
    """The files' names for a message: sorted, and each only once."""
    return ", ".join(sorted({file.name for file in files}))


def maps(containing: str = "") -> list[Map]:
    """The memory maps, in the order of their addresses.

    There may be thousands, so only the lines that have the text `containing` in them are parsed.
    """
    with open("/proc/self/maps", "rb") as file:
        lines = os.fsdecode(file.read()).split("\n")
    return [_parse_map(line) for line in lines if line and containing in line]


def _parse_map(line: str) -> Map:
    addresses, modes, offset, _device, inode, *name = line.split(maxsplit=5)
    start, end = addresses.split("-")
    return Map(int(start, 16), int(end, 16), modes, int(offset, 16), int(inode), "".join(name))


def deleted_maps() -> list[Map]:
    """The maps of deleted files. All shared memory that has no name is listed as such."""
    return maps(containing=_DELETED_SUFFIX)


def read_memory(address: int, size: int) -> bytes:
    """Read up to `size` bytes of this process's memory. A direct read past a map would crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory, suppress(OSError, OverflowError):
        return os.pread(memory.fileno(), size, address)
    return b""
