"""What this operating system offers. Every Linux-only call is guarded by `on_linux`."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from itertools import chain, starmap
from types import FrameType

_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE, and the FALLOC_FL_KEEP_SIZE that it needs.
_OPENMP_SOFT_PAUSE = 1  # It keeps the settings, and threads start again when they are needed.


def on_linux() -> bool:
    # The variable lets the tests run the portable fallbacks, in the workers too.
    return sys.platform == "linux" and "_REMOTEOBJ_PORTABLE" not in os.environ


def require_posix() -> None:
    if not hasattr(os, "fork"):
        raise NotImplementedError(
            f"remoteobj's workers need Windows or a POSIX system, and this is {sys.platform}. "
            "Elsewhere, use Linux or WSL; LocalProxy and SyncBatch need no workers."
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if on_linux() else os.cpu_count() or 1


def fill_standard_fds() -> None:
    """Put the null device on any that is closed, or prints would land in whatever we open next."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def nameless_file() -> int:
    """Open a file that vanishes with its last descriptor, so that it cannot leak."""
    if on_linux() and hasattr(os, "memfd_create"):
        return os.memfd_create("remoteobj")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Give back the pages of part of a file. A refusal only costs memory."""
    # Not through a mapping: closing one's descriptor would drop this process's locks on the file.
    if on_linux():
        import ctypes

        ctypes.CDLL(None).fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


def pipe() -> tuple[FileIO, FileIO]:
    """The reading and the writing end."""
    # Lazily, so that Ctrl-C cannot come between making the descriptors and giving them owners.
    reader, writer = map(FileIO, chain.from_iterable(starmap(os.pipe, [()])), "rw")
    return reader, writer


def resize_pipe(fd: int, size: int) -> None:
    """Ask for a pipe that holds `size` bytes. A refusal only costs speed."""
    if on_linux():
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def renew_epoll(epoll: int, reader: int, writer: int) -> None:
    """Replace an epoll that watches only `reader`, and the pair of sockets, by unshared ones."""
    import select
    import socket

    for new, fd in zip(socket.socketpair(), (reader, writer)):
        with new:
            new.setblocking(False)
            os.dup2(new.fileno(), fd, inheritable=False)
    with select.epoll() as watcher:
        watcher.register(reader, select.EPOLLIN)
        os.dup2(watcher.fileno(), epoll, inheritable=False)


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def openmp_pause(library: str) -> Callable[[], object] | None:
    """A function that ends the idle threads of the OpenMP which a loaded `library` uses, if any."""
    import ctypes

    pause = getattr(ctypes.CDLL(library), "omp_pause_resource_all", None)
    return partial(pause, _OPENMP_SOFT_PAUSE) if pause else None


def children(pid: int | str = "self") -> list[int]:
    """Only Linux tells."""
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
                found += map(int, file.read().split())
    return found


def descendants(pid: int | str = "self") -> list[int]:
    return [each for child in children(pid) for each in (child, *descendants(child))]


def interrupt(pids: Iterable[int]) -> None:
    """As Ctrl-C would."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGINT)


@contextmanager
def deferring_ctrl_c(defer: Callable[[BaseException, FrameType | None], bool]) -> Iterator[None]:
    """What the program's handler raises meanwhile is dropped, if `defer` takes care of it."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            if not defer(error, frame):
                raise

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, previous)
