"""Stops the processes that a command has started, once the command has passed its soft timeout.

The worker keeps a `ProcessList` of the processes that it had before the command, which must be
spared. `started_by` finds the others, and they get SIGINT, as from Ctrl-C. A shell's background job
ignores SIGINT, so `Stragglers` kills any process that is still there a moment later.

Only Linux can list processes. Elsewhere this module finds none.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from io import FileIO
from time import monotonic
from typing import NamedTuple

from remoteobj._system.platform import on_linux
from remoteobj._system.processes import children, descendants, kill, start_time

GRACE_SECONDS = 1.0  # How long an interrupted process has to end, before it is killed.

_LAST_PID_PATH = "/proc/sys/kernel/ns_last_pid"
_LAST_PID_BYTES = 16


class ProcessList:
    """The processes of the worker in which this runs.

    Listing processes is slow. So `update` first reads the newest process id on the system, and
    keeps the old list if that id has not changed.
    """

    def __init__(self) -> None:
        # The worker's descendants, and the supervisor's other children, as of the last update.
        self.existing: list[int] = []
        # For each child process, the env that started it. It is `None` if a task or a thread
        # started the process, or if the worker has no envs.
        self.owners: dict[int, int | None] = {}
        self._last_pid: bytes | None = None
        self._last_pid_file: FileIO | None = None

    def update(self, env: int | None) -> None:
        """List the processes again, and record `env` as the owner of each new child."""
        if not on_linux():
            return
        last_pid = self._read_last_pid()
        if last_pid is not None and last_pid == self._last_pid:
            return
        own_children = children()
        existing = own_children.copy()
        for pid in own_children:
            existing += descendants(pid)
        # The supervisor adopts a background job whose shell has ended.
        existing += [pid for pid in children(os.getppid()) if pid != os.getpid()]
        self.existing = existing
        self.owners = {pid: self.owners.get(pid, env) for pid in own_children}
        # Ctrl-C: this comes last, so that an interrupted update is repeated.
        self._last_pid = last_pid

    def _read_last_pid(self) -> bytes | None:
        """The id of the newest process or thread in this container, if the system tells."""
        try:
            if self._last_pid_file is None:
                self._last_pid_file = FileIO(_LAST_PID_PATH)
            return os.pread(self._last_pid_file.fileno(), _LAST_PID_BYTES, 0)
        except OSError:
            return None

    def descriptors(self) -> list[int]:
        """The descriptors that this list keeps open, which are not the user's object's."""
        if self._last_pid_file is None:
            return []
        return [self._last_pid_file.fileno()]

    def close(self) -> None:
        if self._last_pid_file is not None:
            self._last_pid_file.close()


def started_by(worker: int, supervisor: int, spared: Collection[int]) -> set[int]:
    """The processes that a worker has started, apart from those in `spared`. All are pids."""
    found = set(descendants(worker))
    # A background job whose shell has ended is the supervisor's child, but it is still in the
    # worker's process group.
    adopted = set(children(supervisor)).difference(spared, [worker])
    for pid in adopted:
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) == worker:
                found.add(pid)
                found.update(descendants(pid))
    return found.difference(spared)


class _Straggler(NamedTuple):
    pid: int
    start_time: bytes  # Tells the process from a later one that has got its id.
    deadline: float


class Stragglers:
    """Processes that have been interrupted, and are killed unless they end in time."""

    def __init__(self) -> None:
        self._waiting: list[_Straggler] = []  # In the order of their deadlines.

    def add(self, pids: Iterable[int]) -> None:
        """Give each process `GRACE_SECONDS` from now to end."""
        deadline = monotonic() + GRACE_SECONDS
        for pid in pids:
            started = start_time(pid)
            if started is not None:
                self._waiting.append(_Straggler(pid, started, deadline))

    def kill_overdue(self) -> None:
        """Kill each process that has outlived its deadline, together with its descendants."""
        while self._waiting and self._waiting[0].deadline <= monotonic():
            process = self._waiting.pop(0)
            if start_time(process.pid) == process.start_time:
                kill([process.pid, *descendants(process.pid)])
