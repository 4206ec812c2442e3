"""Makes exact copies of files and folders, and puts a copied file under an existing memory map.

`shutil` is not exact enough. It would fill the holes of a sparse file, and would turn the hard
links of one file into separate files.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from remoteobj._system.proc import Map

CHUNK_BYTES = 2**20  # How much is copied at a time.

_MAP_FIXED = 0x10
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


def copy_tree(source: str, target: str) -> None:
    """Copy the folder `source` to the new path `target`, with owners, modes and times.

    No link is followed. The file of a socket is left out, because nobody would listen at its copy.
    """
    first_copies: dict[int, str] = {}  # By inode, the copy of each file that has several names.
    made: list[tuple[str, os.stat_result]] = []  # Each new path, with the status of its original.
    remaining = [(source, target)]
    while remaining:
        old, new = remaining.pop()
        status = os.lstat(old)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(new, 0o700)
            remaining += [(f"{old}/{name}", f"{new}/{name}") for name in os.listdir(old)]
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(old), new)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(new)
        elif stat.S_ISREG(status.st_mode):
            _copy_or_link(old, new, status, first_copies)
        else:
            continue
        made.append((new, status))
    # Only now, and each folder after its contents, because a folder may be read-only.
    for new, status in reversed(made):
        _apply_status(new, status)


def _copy_or_link(old: str, new: str, status: os.stat_result, first_copies: dict[int, str]) -> None:
    """Copy a regular file, or link to its copy if it has been copied under another name."""
    if status.st_nlink > 1:
        if status.st_ino in first_copies:
            os.link(first_copies[status.st_ino], new)
            return
        first_copies[status.st_ino] = new
    with open(old, "rb", buffering=0) as reader, open(new, "xb", buffering=0) as writer:
        copy_data(reader.fileno(), writer.fileno(), status.st_size)


def _apply_status(path: str, status: os.stat_result) -> None:
    """Give `path` the owner, the mode and the times in `status`."""
    if status.st_uid != os.geteuid() or status.st_gid != os.getegid():
        with suppress(OSError):  # Most users may not give a file away.
            os.lchown(path, status.st_uid, status.st_gid)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(path, stat.S_IMODE(status.st_mode))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def copy_data(old_fd: int, new_fd: int, size: int) -> None:
    """Copy a file of `size` bytes into an empty file. This may move the position of `old_fd`."""
    if size <= CHUNK_BYTES:
        write_all(new_fd, os.pread(old_fd, size, 0), 0)
        return
    os.ftruncate(new_fd, size)
    for start, end in _ranges_with_data(old_fd):
        for offset in range(start, end, CHUNK_BYTES):
            data = os.pread(old_fd, min(CHUNK_BYTES, end - offset), offset)
            write_all(new_fd, data, offset)


def write_all(fd: int, data: bytes, offset: int) -> None:
    """Write all of `data` at `offset`, of which a single write may take only a part."""
    written = 0
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def _ranges_with_data(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each range between a file's holes. A large file may be mostly holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # There is no more data.
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def map_over(old: Map, fd: int) -> None:
    """Replace a shared map by a map of the file `fd`, at the same address so pointers stay good."""
    # Python's `mmap` cannot choose an address.
    c_mmap = ctypes.CDLL(None, use_errno=True).mmap
    c_mmap.restype = ctypes.c_void_p
    protection = sum(flag for letter, flag in _PROTECTIONS.items() if letter in old.modes)
    address = c_mmap(
        ctypes.c_void_p(old.start),
        ctypes.c_size_t(old.end - old.start),
        protection,
        mmap.MAP_SHARED | _MAP_FIXED,
        fd,
        ctypes.c_long(old.offset),
    )
    if address != old.start:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), old.name)
