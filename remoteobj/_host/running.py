"""Lets code find the `Host` that is running a command in this thread.

Some code needs the host but cannot be given it as an argument. For example, pickle calls `resolve`
while it reads the arguments of a command, and a user calls `breakpoint()` from anywhere.
"""

from __future__ import annotations

import os
import threading
from typing import Any, Protocol

from remoteobj._host.refs import RefTable


class RunningHost(Protocol):
    """The part of `Host` that is for the modules which `host.py` itself imports.

    Other modules can check that the running host is a `Host`, and then use all of it.
    """

    obj: Any
    refs: RefTable
    in_caller: bool


class _Running(threading.local):
    """Not a `ContextVar`: Python 3.11 crashes if a finalizer sets one while it is being set."""

    # In a worker, this is set for good in the thread that runs commands. In the caller, it is set
    # for the length of each command to an object in that process.
    host: RunningHost | None = None


running = _Running()


def resolve(number: int) -> Any:
    """Return the object that a reference stands for. A reference unpickles as a call of this.

    The number of the worker's own object is the worker's pid, negated.
    """
    host = running.host
    if host is None:
        raise TypeError("a reference can only be an argument of a command to its own worker")
    if number == -os.getpid():
        return host.obj
    return host.refs[number]
