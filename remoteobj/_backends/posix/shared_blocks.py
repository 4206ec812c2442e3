"""Removing the `SharedMemory` blocks that workers have made, if the caller has no resource tracker.

A tracker of the worker's own would be killed with it, and would also remove the blocks that the
worker had only attached to. So workers list the blocks that they create in one nameless file, the
*ledger*. On closing, the caller hands what is left to a tracker, which removes it when the program
exits. If the caller dies first, the supervisor removes it.
"""

from __future__ import annotations

import fcntl
import importlib
import os
import sys
from contextlib import suppress
from io import FileIO
from typing import Any

from remoteobj._system.descriptors import nameless_file
from remoteobj._system.modules import after_import

_TRACKER_MODULE = "multiprocessing.resource_tracker"
_KIND = "shared_memory"
_CREATED = "+"
_RELEASED = "-"

_uses_ledger = False


def tracker_fd() -> int | None:
    """The pipe to this process's resource tracker, if it has one."""
    module = sys.modules.get(_TRACKER_MODULE)
    if module is None or _uses_ledger:
        return None
    fd: int | None = module._resource_tracker._fd
    return fd


def new_ledger() -> FileIO:
    ledger = FileIO(nameless_file(), "r+")
    fcntl.fcntl(ledger, fcntl.F_SETFL, os.O_APPEND)
    return ledger


def track(tracker: int | None, ledger: int) -> None:
    """In a worker: use the caller's `tracker`, or else the `ledger`."""
    global _uses_ledger
    _uses_ledger = tracker is None

    def register(name: str, kind: str) -> None:
        # `SharedMemory.__init__` registers a block even if it has only attached to it.
        if kind == _KIND and sys._getframe(1).f_locals.get("create", True):
            os.write(ledger, os.fsencode(f"{_CREATED}{name}\0"))

    def unregister(name: str, kind: str) -> None:
        if kind == _KIND:
            os.write(ledger, os.fsencode(f"{_RELEASED}{name}\0"))

    def set_up(module: Any) -> None:
        module._resource_tracker._pid = None
        if tracker is None:
            module._resource_tracker._fd = os.open(os.devnull, os.O_WRONLY)  # So that none starts.
            module.register = register
            module.unregister = unregister
        else:
            module._resource_tracker._fd = tracker

    after_import(_TRACKER_MODULE, set_up)


def hand_to_tracker(ledger: int) -> None:
    """In the caller, whose program may go on using the blocks."""
    for name in filter(_exists, _listed(ledger)):
        importlib.import_module(_TRACKER_MODULE).register(name, _KIND)
    os.ftruncate(ledger, 0)


def remove(ledger: int) -> None:
    """In the supervisor, once the workers are gone."""
    for name in _listed(ledger):
        with suppress(OSError):
            importlib.import_module("_posixshmem").shm_unlink(name)


def _listed(ledger: int) -> set[str]:
    names = set()
    for entry in os.fsdecode(os.pread(ledger, os.fstat(ledger).st_size, 0)).split("\0"):
        if entry.startswith(_CREATED):
            names.add(entry[1:])
        else:
            names.discard(entry[1:])
    return names


def _exists(name: str) -> bool:
    try:
        os.close(importlib.import_module("_posixshmem").shm_open(name, os.O_RDONLY))
    except FileNotFoundError:
        return False
    return True
