"""Forks, lists and signals processes.

Only Linux can list processes, through /proc. Elsewhere the functions that need /proc find nothing.
"""

from __future__ import annotations

import os
import signal
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

# Positions in /proc/PID/stat, among the fields that follow the process's name.
_STATE_FIELD = 0
_START_TIME_FIELD = 19
_ZOMBIE = b"Z"


def after_fork(callback: Callable[[], object]) -> None:
    """Have `callback` run in each fork of this process, on a system that has forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def fork() -> int:
    """`os.fork` without Python's warning about other threads, for code that has checked them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def reap(pid: int) -> None:
    """Wait for a child process to end."""
    with suppress(ChildProcessError):  # The kernel reaps it if the user's code ignores SIGCHLD.
        os.waitpid(pid, 0)


def interrupt(pids: Iterable[int]) -> None:
    """Send SIGINT to each process, as Ctrl-C would."""
    _send_signal(pids, signal.SIGINT)


def kill(pids: Iterable[int]) -> None:
    """Send SIGKILL to each process."""
    _send_signal(pids, signal.SIGKILL)


def _send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def children(pid: int | str = "self") -> list[int]:
    """The child processes of all the threads of a process, which by default is this process."""
    found = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/children"
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                found += [int(word) for word in file.read().split()]
    return found


def descendants(pid: int | str = "self") -> list[int]:
    """The children of a process, their children, and so on."""
    found = []
    for child in children(pid):
        found.append(child)
        found += descendants(child)
    return found


def is_running(pid: int) -> bool:
    """Whether a process exists, and is not a zombie that only waits to be reaped."""
    state = _stat_field(pid, _STATE_FIELD)
    return state is not None and state != _ZOMBIE


def start_time(pid: int) -> bytes | None:
    """A value that tells a process from a later one with the same id. `None` if it is gone."""
    return _stat_field(pid, _START_TIME_FIELD)


def _stat_field(pid: int, position: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            line = file.read()
    except OSError:
        return None
    _, _, after_name = line.rpartition(b")")  # The name may contain spaces and brackets.
    return after_name.split()[position]
