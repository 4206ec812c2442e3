"""Exact copies of files and folders. `shutil` would fill holes and part hard links."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

CHUNK_BYTES = 2**20


def copy_tree(source: str, target: str) -> None:
    """No link is followed. A socket's file is left out, for nobody would listen at its copy."""
    linked: dict[int, str] = {}  # By inode, the first copy of each file that has several names.
    made, left, ours = [], [(source, target)], (os.geteuid(), os.getegid())
    while left:
        old, new = left.pop()
        mode = (status := os.lstat(old)).st_mode
        if stat.S_ISDIR(mode):
            os.mkdir(new, 0o700)
            left += ((f"{old}/{name}", f"{new}/{name}") for name in os.listdir(old))
        elif stat.S_ISLNK(mode):
            os.symlink(os.readlink(old), new)
        elif stat.S_ISFIFO(mode):
            os.mkfifo(new)
        elif not stat.S_ISREG(mode):
            continue
        elif status.st_nlink > 1 and linked.setdefault(status.st_ino, new) != new:
            os.link(linked[status.st_ino], new)
        else:
            with open(old, "rb", 0) as reader, open(new, "xb", 0) as writer:
                copy_data(reader.fileno(), writer.fileno(), status.st_size)
        made.append((new, status))
    for new, status in reversed(made):  # Only now, for a folder may be read-only.
        if (owner := (status.st_uid, status.st_gid)) != ours:
            with suppress(OSError):
                os.lchown(new, *owner)
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(new, stat.S_IMODE(status.st_mode))
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def copy_data(old: int, new: int, size: int) -> None:
    """It may move the position of `old`."""
    if size <= CHUNK_BYTES:
        return write_all(new, os.pread(old, size, 0), 0)
    os.ftruncate(new, size)
    for start, end in _stretches_with_data(old):
        for at in range(start, end, CHUNK_BYTES):
            write_all(new, os.pread(old, min(CHUNK_BYTES, end - at), at), at)


def write_all(fd: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def _stretches_with_data(fd: int) -> Iterator[tuple[int, int]]:
    """A large file may be mostly holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end
