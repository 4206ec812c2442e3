"""Ends of a `multiprocessing.Pipe`. They pickle as a number, which elsewhere is another file."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, NoReturn


class ForeignConnection:
    """Fails only when it is used, for it may have come along inside something else."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"cannot {name}: this end of a multiprocessing Pipe belongs to another process. Only a "
            "factory can bring one to its worker, and not on Ray or Windows"
        )


def is_connection(value: object) -> bool:
    module = sys.modules.get("multiprocessing.connection")
    return module is not None and issubclass(type(value), module._ConnectionBase)


def reduce_connection(end: Any) -> Any:
    if end.closed:
        return NotImplemented
    return _reopen, (type(end), end.fileno(), _identity(end.fileno()), end.readable, end.writable)


def _reopen(kind: type, fd: int, identity: object, readable: bool, writable: bool) -> Any:
    if identity is None or identity != _identity(fd):
        return ForeignConnection()
    return kind(os.dup(fd), readable, writable)


def _identity(fd: int) -> tuple[int, int] | None:
    """The same in a fork that has inherited it. On Windows the number is no descriptor."""
    if sys.platform != "win32":
        with suppress(OSError):
            return (status := os.fstat(fd)).st_dev, status.st_ino
    return None
