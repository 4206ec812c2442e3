"""Stopping the processes that a command has started, once it has passed its soft timeout.

They get SIGINT, as from Ctrl-C. A shell's background job ignores that, so any that is still there a
moment later is killed. Only Linux can list processes; elsewhere these functions find none.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from io import FileIO
from time import monotonic
from typing import NamedTuple

from remoteobj._system.syscalls import children, descendants, on_linux

GRACE_SECONDS = 1.0


class ProcessList:
    """A worker's processes. Listing them is slow, so that is done only once any process is new."""

    def __init__(self) -> None:
        self.existing: list[int] = []
        # By child process, the env that started it. `None` is for a task or thread, or no env.
        self.owners: dict[int, int | None] = {}
        self._last_pid: bytes | None = None
        self._last_pid_file: FileIO | None = None

    def update(self, env: int | None) -> None:
        """The children that are new are `env`'s."""
        if not on_linux():
            return
        last_pid = self._read_last_pid()
        if last_pid is not None and last_pid == self._last_pid:
            return
        own = children()
        adopted = [pid for pid in children(os.getppid()) if pid != os.getpid()]
        self.existing = [*own, *(each for pid in own for each in descendants(pid)), *adopted]
        self.owners = {pid: self.owners.get(pid, env) for pid in own}
        self._last_pid = last_pid

    def _read_last_pid(self) -> bytes | None:
        """The id of the newest process or thread in this container, if the system tells."""
        try:
            self._last_pid_file = self._last_pid_file or FileIO("/proc/sys/kernel/ns_last_pid")
            return os.pread(self._last_pid_file.fileno(), 16, 0)
        except OSError:
            return None

    def descriptors(self) -> list[int]:
        return [self._last_pid_file.fileno()] if self._last_pid_file else []

    def close(self) -> None:
        if self._last_pid_file:
            self._last_pid_file.close()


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
