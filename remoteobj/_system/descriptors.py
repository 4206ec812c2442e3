"""Opens and adjusts file descriptors: pipes, eventfds, and files that live in memory.

A Python that was built for an old C library, as conda's are, lacks some functions of `os` on every
kernel. These wrappers then call the C library or the kernel directly. They import what they need
only when they are called, because most workers start without it, and Windows lacks some of it.
"""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from io import FileIO
from itertools import chain, starmap

from remoteobj._system.platform import on_linux

MEMORY_FILE_NAME = "remoteobj"  # What /proc calls each file from `nameless_file`.

_LAST_STANDARD_FD = 2
_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE, and the FALLOC_FL_KEEP_SIZE that it needs.
_MEMFD_CLOEXEC = 0x1
_MEMFD_SYSCALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # For a glibc before 2.27.


def fill_standard_fds() -> None:
    """Put the null device on each of the descriptors 0, 1 and 2 that is closed.

    Otherwise the next file that we open would take that number, and prints would land in it.
    """
    while True:
        fd = os.open(os.devnull, os.O_RDWR)
        if fd > _LAST_STANDARD_FD:
            os.close(fd)
            return
        os.set_inheritable(fd, True)


def nameless_file() -> int:
    """Open a file that vanishes with its last descriptor, so that it cannot leak."""
    if on_linux():
        with suppress(NotImplementedError):
            return _memory_file()
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _memory_file() -> int:
    """Call `memfd_create` through Python, or else the C library, or else by its number."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(MEMORY_FILE_NAME)
    name = MEMORY_FILE_NAME.encode()
    with suppress(NotImplementedError):
        return _call_libc("memfd_create", name, _MEMFD_CLOEXEC)
    syscall_number = _MEMFD_SYSCALLS.get(os.uname().machine)
    is_32_bit = sys.maxsize < 2**32  # Such a Python has other numbers than its kernel's machine.
    if syscall_number is None or is_32_bit:
        raise NotImplementedError("memfd_create")
    return _call_libc("syscall", syscall_number, name, _MEMFD_CLOEXEC)


def event_fd() -> int:
    """Open an eventfd that never blocks. Linux only."""
    flags = os.O_NONBLOCK | os.O_CLOEXEC  # The EFD_ flags have the same values.
    if hasattr(os, "eventfd"):
        return os.eventfd(0, flags)
    return _call_libc("eventfd", 0, flags)


def _call_libc(name: str, *arguments: int | bytes) -> int:
    """Call a C function. Raise NotImplementedError if the C library or the kernel lacks it."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    function = getattr(libc, name, None)
    if function is None:
        raise NotImplementedError(name)
    result: int = function(*arguments)
    if result >= 0:
        return result
    error_number = ctypes.get_errno()
    if error_number == errno.ENOSYS:
        raise NotImplementedError(name)
    raise OSError(error_number, os.strerror(error_number))


def read_into(fd: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from `offset` in a file, and return how many bytes were read."""
    if hasattr(os, "preadv"):  # A Python that was built for macOS 10 lacks it.
        return os.preadv(fd, [buffer], offset)
    data = os.pread(fd, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Give the pages of a part of a file back to the system. A refusal only costs memory."""
    # This avoids `mmap.madvise`. A map has a descriptor of its own, and closing that descriptor
    # would drop this process's locks on the file.
    if on_linux():
        import ctypes

        libc = ctypes.CDLL(None)
        libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


def pipe() -> tuple[FileIO, FileIO]:
    """Open a pipe. Return its reading end and its writing end, as files."""
    # Ctrl-C: these iterators call `os.pipe` and wrap both ends within one operation. With plain
    # calls, an interrupt could come before the descriptors have owners, and they would leak.
    reader, writer = map(FileIO, chain.from_iterable(starmap(os.pipe, [()])), "rw")
    return reader, writer


def resize_pipe(fd: int, size: int) -> None:
    """Ask for a pipe that holds `size` bytes. A refusal only costs speed."""
    if on_linux():
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def renew_epoll(epoll: int, reader: int, writer: int) -> None:
    """Give an idle event loop in a fork new descriptors, under the same numbers.

    The old ones are shared with the parent, so each process would take the other's events.

    Args:
        epoll: The loop's epoll, which must watch nothing but `reader`.
        reader: One of the pair of sockets by which the loop wakes itself.
        writer: The other socket of that pair.
    """
    import select
    import socket

    for new_socket, fd in zip(socket.socketpair(), (reader, writer)):
        with new_socket:
            new_socket.setblocking(False)
            os.dup2(new_socket.fileno(), fd, inheritable=False)
    with select.epoll() as new_epoll:
        new_epoll.register(reader, select.EPOLLIN)
        os.dup2(new_epoll.fileno(), epoll, inheritable=False)
