"""Recognising and pickling the objects of `multiprocessing`, which needs its private parts.

Nothing here imports `multiprocessing`: if the program has not imported it, no such object exists.
`tests/wire/test_private_parts.py` fails when a private part moves.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

CONNECTION_CLASS = "multiprocessing.connection._ConnectionBase"  # The base of a `Pipe`'s ends.


def is_raw_shared_value(value: Any) -> bool:
    """Whether a value is a `RawArray` or a `RawValue`: a ctypes object over a shared heap."""
    return hasattr(type(value), "_b_base_") and hasattr(value, "_wrapper")


def registered_reducer(cls: type) -> Callable[[Any], Any] | None:
    """Return the reducer that `multiprocessing` has for a class, in addition to pickle's."""
    reduction = sys.modules.get("multiprocessing.reduction")
    if not reduction:
        return None
    reducer: Callable[[Any], Any] | None = reduction.ForkingPickler._extra_reducers.get(cls)
    return reducer


class InheritedFd:
    """A descriptor in a pickle. `multiprocessing` calls `detach` on it when it is unpickled."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return os.dup(self._fd)  # Each unpickled object may close the descriptor that it gets.


class SharedFds:
    """Collects the descriptors that workers must inherit, while their factories are pickled.

    `DupFd` and `duplicate_for_child` are what `multiprocessing` expects of its own `Popen` class.
    """

    DupFd = InheritedFd

    def __init__(self) -> None:
        # Our duplicate of each descriptor. A worker may be started after the original is closed.
        self.by_original: dict[int, int] = {}

    def duplicate_for_child(self, fd: int) -> int:
        """Return the number that `fd` will have in the workers."""
        if fd in self.by_original.values():
            return fd
        if fd not in self.by_original:
            self.by_original[fd] = os.dup(fd)
        return self.by_original[fd]

    def close(self) -> None:
        while self.by_original:
            _, duplicate = self.by_original.popitem()
            os.close(duplicate)


@contextmanager
def spawning(fds: SharedFds | None) -> Iterator[None]:
    """Make `multiprocessing` believe that it is spawning a child, which will inherit `fds`.

    At any other time it refuses to pickle its locks, queues and shared arrays.
    """
    context = sys.modules.get("multiprocessing.context")
    if context is None or fds is None:
        yield
        return
    context.set_spawning_popen(fds)
    try:
        yield
    finally:
        context.set_spawning_popen(None)


def is_connection(value: object) -> bool:
    """Whether a value is an end of a `multiprocessing.Pipe`."""
    module = sys.modules.get("multiprocessing.connection")
    return module is not None and issubclass(type(value), module._ConnectionBase)


def reduce_connection(end: Any) -> Any:
    """Reduce an end of a `Pipe` so that it works only in a process that has the same pipe.

    Plain pickle sends the descriptor's number, which in another process means another file.
    """
    if end.closed:
        return NotImplemented
    fd = end.fileno()
    return _reopen_connection, (type(end), fd, _file_identity(fd), end.readable, end.writable)


class ForeignConnection:
    """Takes the place of an end of a `Pipe` that this process does not have.

    It fails only when it is used, because it may have come along inside some other value.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"cannot {name}: this end of a multiprocessing Pipe belongs to another process. Only a "
            "factory can bring a Pipe to its worker, and not on Ray or Windows"
        )


def _reopen_connection(cls: type, fd: int, identity: object, readable: bool, writable: bool) -> Any:
    if identity is None or identity != _file_identity(fd):
        return ForeignConnection()
    return cls(os.dup(fd), readable, writable)


def _file_identity(fd: int) -> tuple[int, int] | None:
    """Return the device and inode of an open file, which are the same in a fork that has it."""
    if sys.platform == "win32":  # There, the number is a handle and not a descriptor.
        return None
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino
