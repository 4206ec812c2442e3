"""What this operating system offers. Every Linux-only call is guarded by `on_linux`."""

from __future__ import annotations

import errno
import math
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

from remoteobj._system.cgroups import cpu_quota

_PUNCH_HOLE = 0x3  # FALLOC_FL_PUNCH_HOLE, and the FALLOC_FL_KEEP_SIZE that it needs.
_MEMFD_CLOEXEC = 0x1
_MEMFD_SYSCALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # For a glibc before 2.27.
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
    """How many cores this process can keep busy. A quota for part of a core counts as one."""
    if not on_linux():
        return os.cpu_count() or 1
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


def is_limited_by_quota() -> bool:
    return on_linux() and cpu_quota() < len(os.sched_getaffinity(0))


def fill_standard_fds() -> None:
    """Put the null device on any that is closed, or prints would land in whatever we open next."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def nameless_file() -> int:
    """Open a file that vanishes with its last descriptor, so that it cannot leak."""
    if on_linux():
        with suppress(NotImplementedError):
            return _memory_file()
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _memory_file() -> int:
    # A Python that was built for an old glibc, as conda's are, lacks this on every kernel.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("remoteobj")
    with suppress(NotImplementedError):
        return _call_libc("memfd_create", b"remoteobj", _MEMFD_CLOEXEC)
    number = _MEMFD_SYSCALLS.get(os.uname().machine)
    if number is None or sys.maxsize < 2**32:
        raise NotImplementedError("memfd_create")
    return _call_libc("syscall", number, b"remoteobj", _MEMFD_CLOEXEC)


def event_fd() -> int:
    """Open an eventfd that never blocks. Linux only."""
    flags = os.O_NONBLOCK | os.O_CLOEXEC  # The EFD_ flags have the same values.
    if hasattr(os, "eventfd"):
        return os.eventfd(0, flags)
    return _call_libc("eventfd", 0, flags)


def _call_libc(name: str, *arguments: int | bytes) -> int:
    """Raises NotImplementedError if the C library or the kernel lacks the function."""
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        raise NotImplementedError(name)
    result: int = function(*arguments)
    if result >= 0:
        return result
    number = ctypes.get_errno()
    if number == errno.ENOSYS:
        raise NotImplementedError(name)
    raise OSError(number, os.strerror(number))


def read_into(fd: int, buffer: memoryview, offset: int) -> int:
    """Return how many bytes were read."""
    if hasattr(os, "preadv"):  # A Python that was built for macOS 10 lacks it.
        return os.preadv(fd, [buffer], offset)
    data = os.pread(fd, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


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
