"""Stopping the processes that a command has started, once it has passed its soft timeout.

They get SIGINT, as from Ctrl-C. A shell's background job ignores that, so any that is still there a
moment later is killed. Only Linux can list processes; elsewhere these functions find none.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from remoteobj._wire.system import children, descendants

GRACE_SECONDS = 1.0


def existing_processes() -> list[int]:
    """In a worker: the processes that a command which begins now has not started."""
    adopted = [pid for pid in children(os.getppid()) if pid != os.getpid()]
    return descendants() + adopted


def started_by(worker: int, supervisor: int, spared: Collection[int]) -> set[int]:
    """The worker's processes, apart from the `spared`.

    A background job whose shell has ended is the supervisor's child, in the worker's process group.
    """
    found = set(descendants(worker))
    for pid in set(children(supervisor)).difference(spared, [worker]):
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) == worker:
                found.update([pid, *descendants(pid)])
    return found.difference(spared)


class _Interrupted(NamedTuple):
    pid: int
    start_time: bytes  # Tells the process from a later one that has got its id.
    deadline: float


class Stragglers:
    """Processes that have been interrupted, and are killed unless they end in time."""

    def __init__(self) -> None:
        self._waiting: list[_Interrupted] = []

    def add(self, pids: Iterable[int]) -> None:
        deadline = monotonic() + GRACE_SECONDS
        for pid in pids:
            if start_time := _start_time(pid):
                self._waiting.append(_Interrupted(pid, start_time, deadline))

    def kill_overdue(self) -> None:
        while self._waiting and self._waiting[0].deadline <= monotonic():
            process = self._waiting.pop(0)
            if _start_time(process.pid) == process.start_time:
                for pid in [process.pid, *descendants(process.pid)]:
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)


def _start_time(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields_after_name = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return fields_after_name[19]
