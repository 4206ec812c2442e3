"""Ends the processes that a worker has left behind, even outside its process group. Linux only.

An orphan is a process whose parent has ended. The supervisor adopts the orphans among its
descendants. Each is then its child, and is safe to kill by id: the id cannot be reused until the
supervisor has reaped the process. An inherited environment variable tells from which worker an
orphan came.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Container
from time import monotonic, sleep

from remoteobj._system.platform import on_linux
from remoteobj._system.processes import children, kill

_PR_SET_CHILD_SUBREAPER = 36
_WORKER_VARIABLE = "_REMOTEOBJ_WORKER"
_LONGEST_WAIT_SECONDS = 0.5
_POLL_SECONDS = 0.001


def adopt() -> None:
    """In the supervisor: become the parent of each descendant that is orphaned from now on."""
    if on_linux():
        enable = ctypes.c_ulong(1)
        unused = ctypes.c_ulong(0)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, enable, unused, unused, unused)


def mark_descendants() -> None:
    """In a worker: put its pid in the environment, which each process that it starts inherits."""
    os.environ[_WORKER_VARIABLE] = str(os.getpid())


def of_this_worker() -> list[int]:
    """In a worker: the processes that it has left in the background, now the supervisor's."""
    worker = os.getpid()
    siblings = [pid for pid in children(os.getppid()) if pid != worker]
    return [pid for pid in siblings if _came_from(pid, worker)]


def end(of_worker: int | None, spare: Container[int]) -> None:
    """In the supervisor: kill and reap orphans.

    Args:
        of_worker: The pid of the worker whose orphans are to end, or `None` for all children.
        spare: The pids of children to leave alone, such as the other workers.
    """
    if not on_linux():
        return
    deadline = monotonic() + _LONGEST_WAIT_SECONDS
    dying: set[int] = set()
    # Each death hands us that process's own children, so go round until there are none.
    while monotonic() < deadline:
        for pid in children():
            if pid not in spare and (of_worker is None or _came_from(pid, of_worker)):
                dying.add(pid)
        if not dying:
            return
        kill(dying)
        dying = {pid for pid in dying if not _try_to_reap(pid)}
        sleep(_POLL_SECONDS)


def _try_to_reap(pid: int) -> bool:
    """Reap a child if it has ended, and return whether it is gone."""
    try:
        reaped, _ = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # A thread that a preloaded module started has waited for it.
        return True
    return reaped != 0


def _came_from(pid: int, worker: int) -> bool:
    """Whether a process is in the worker's process group, or has inherited its environment."""
    try:
        if os.getpgid(pid) == worker:
            return True
        with open(f"/proc/{pid}/environ", "rb") as file:
            environ = file.read().split(b"\0")
    except OSError:
        return False
    return f"{_WORKER_VARIABLE}={worker}".encode() in environ
