"""Removes the `SharedMemory` blocks that workers have made, so that none is leaked.

That is usually done by `multiprocessing`'s *resource tracker*, a process that removes the blocks
registered with it when its program ends. Workers use the caller's tracker if there is one. A
tracker of a worker's own would not do: it would be killed with the worker, and it would also remove
the blocks that the worker had only attached to.

So without a tracker, workers record the blocks that they create in one nameless file, the *block
list*. On closing, the caller hands the blocks that are left to a tracker, which removes them when
the program exits. If the caller dies first, the supervisor removes them.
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
# An entry in the block list is one of these signs, a block's name, and a null character.
_CREATED = "+"
_RELEASED = "-"

_uses_block_list = False  # True in a worker that has no tracker.


def tracker_fd() -> int | None:
    """The pipe to this process's resource tracker, if it has one."""
    module = sys.modules.get(_TRACKER_MODULE)
    if module is None or _uses_block_list:
        return None
    fd: int | None = module._resource_tracker._fd
    return fd


def new_block_list() -> FileIO:
    """In the caller: make an empty block list, to which many workers can append at once."""
    block_list = FileIO(nameless_file(), "r+")
    fcntl.fcntl(block_list, fcntl.F_SETFL, os.O_APPEND)
    return block_list


def track(tracker: int | None, block_list: int) -> None:
    """In a worker: register blocks with the caller's `tracker`, or else in the `block_list`."""
    global _uses_block_list
    _uses_block_list = tracker is None

    def register(name: str, kind: str) -> None:
        # `SharedMemory.__init__` registers a block even if it has only attached to it.
        if kind == _KIND and sys._getframe(1).f_locals.get("create", True):
            os.write(block_list, os.fsencode(f"{_CREATED}{name}\0"))

    def unregister(name: str, kind: str) -> None:
        if kind == _KIND:
            os.write(block_list, os.fsencode(f"{_RELEASED}{name}\0"))

    def set_up(module: Any) -> None:
        module._resource_tracker._pid = None
        if tracker is None:
            # With a descriptor to write to, the module does not start a tracker.
            module._resource_tracker._fd = os.open(os.devnull, os.O_WRONLY)
            module.register = register
            module.unregister = unregister
        else:
            module._resource_tracker._fd = tracker

    after_import(_TRACKER_MODULE, set_up)


def hand_to_tracker(block_list: int) -> None:
    """In the caller: leave the blocks to a tracker, because the program may go on using them."""
    for name in _listed(block_list):
        if _exists(name):
            importlib.import_module(_TRACKER_MODULE).register(name, _KIND)
    os.ftruncate(block_list, 0)


def remove(block_list: int) -> None:
    """In the supervisor: remove the listed blocks, once the workers are gone."""
    for name in _listed(block_list):
        with suppress(OSError):
            importlib.import_module("_posixshmem").shm_unlink(name)


def _listed(block_list: int) -> set[str]:
    """The names of the blocks that have been created, and not released since."""
    data = os.pread(block_list, os.fstat(block_list).st_size, 0)
    names = set()
    for entry in os.fsdecode(data).split("\0"):
        if entry.startswith(_CREATED):
            names.add(entry[1:])
        else:
            names.discard(entry[1:])
    return names


def _exists(name: str) -> bool:
    try:
        fd = importlib.import_module("_posixshmem").shm_open(name, os.O_RDONLY)
    except FileNotFoundError:
        return False
    os.close(fd)
    return True
