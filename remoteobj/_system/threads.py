"""Lists this process's native threads, and stops those that can be stopped without harm.

A fork keeps only the thread that made it. So the supervisor, and a worker that is to be copied,
must know whether they have other threads. Listing them needs Linux.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic, sleep
from typing import TypeVar

from remoteobj._system import processes

T = TypeVar("T")

_POLL_SECONDS = 0.001
_OPENMP_SOFT_PAUSE = 1  # It keeps the settings, and threads start again when they are needed.


def other_thread_ids() -> set[int]:
    """The kernel's ids of all of this process's threads but the main thread."""
    ids = {int(name) for name in os.listdir("/proc/self/task")}
    return ids - {os.getpid()}


def wait_for_ending_threads(list_threads: Callable[[], Collection[T]], seconds: float) -> list[T]:
    """Wait up to `seconds` until `list_threads` finds no threads. Return those that remain.

    A thread that has been told to stop, or has even been joined, is listed a little longer.
    """
    deadline = monotonic() + seconds
    while True:
        remaining = list_threads()
        if not remaining or monotonic() >= deadline:
            return list(remaining)
        sleep(_POLL_SECONDS)


def stop_fork_aware_pools() -> None:
    """Make a fork that exits at once. Some thread pools, such as OpenBLAS's, stop for any fork."""
    pid = processes.fork()
    if pid == 0:
        os._exit(0)
    processes.reap(pid)


def openmp_pause(library: str) -> Callable[[], object] | None:
    """A function that ends the idle OpenMP threads of a loaded library, given by its path.

    It is `None` if the library uses no OpenMP, or a version that cannot do this.
    """
    import ctypes  # Here, because most callers start without it.

    pause = getattr(ctypes.CDLL(library), "omp_pause_resource_all", None)
    if pause is None:
        return None
    return partial(pause, _OPENMP_SOFT_PAUSE)
