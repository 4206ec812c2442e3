"""Ending what a worker started outside its process group, which only Linux lets us find.

The supervisor adopts its orphaned descendants, so each becomes its own child, safe to kill by id.
An inherited environment variable tells which worker one came from.
"""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Container
from contextlib import suppress
from time import monotonic, sleep

from remoteobj._system.syscalls import on_linux

_PR_SET_CHILD_SUBREAPER = 36
_MARK = "_REMOTEOBJ_WORKER"
_LONGEST_SECONDS = 0.5


def adopt() -> None:
    if on_linux():
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def mark_descendants() -> None:
    os.environ[_MARK] = str(os.getpid())


def end(of_worker: int | None, spare: Container[int]) -> None:
    """Kill and reap the orphans of one worker, or all of them."""
    deadline = monotonic() + _LONGEST_SECONDS
    doomed: set[int] = set()
    # Each death hands us that process's own children, so go round until there are none.
    while on_linux() and monotonic() < deadline:
        doomed |= {pid for pid in children() if pid not in spare and _came_from(pid, of_worker)}
        if not doomed:
            return
        for pid in list(doomed):
            with suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
            if os.waitpid(pid, os.WNOHANG)[0]:
                doomed.remove(pid)
        sleep(0.001)


def children(parent: int = 0) -> list[int]:
    """Those of the main thread, of this process by default."""
    parent = parent or os.getpid()
    try:
        with open(f"/proc/{parent}/task/{parent}/children") as file:
            return list(map(int, file.read().split()))
    except OSError:
        return []


def own() -> list[int]:
    """In a worker: what it has left running in the background."""
    worker = os.getpid()
    return [pid for pid in children(os.getppid()) if pid != worker and _came_from(pid, worker)]


def _came_from(pid: int, worker: int | None) -> bool:
    try:
        if worker is None or os.getpgid(pid) == worker:
            return True
        with open(f"/proc/{pid}/environ", "rb") as file:
            environ = file.read().split(b"\0")
    except OSError:
        return False
    return f"{_MARK}={worker}".encode() in environ
