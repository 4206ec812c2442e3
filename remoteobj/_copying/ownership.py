"""Tells which of a worker's open files and memory maps belong to its object.

Only the object's files need to be copied or refused. A worker also has files of ours, such as its
pipes. And a worker that descends from a fork of the caller has all the files that the caller had.
Such an inherited file counts as the object's only if the object refers to it.
"""

from __future__ import annotations

import gc
import socket
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from io import FileIO
from types import FunctionType, ModuleType
from typing import Any

from remoteobj._host.host import Host
from remoteobj._system import proc
from remoteobj._system.descriptors import MEMORY_FILE_NAME
from remoteobj._system.proc import FileId, OpenFile

_STANDARD_FDS = {0, 1, 2}
# A fork of the caller also has the shared memory of the caller's other batches.
_OUR_MEMORY = proc.MEMFD_PREFIX + MEMORY_FILE_NAME


class Baseline:
    """What the worker had open before its object was built.

    Args:
        backend_fds: The descriptors that the backend gives to every worker.
        memory_fds: Those of them that are memory which is shared with the caller.
    """

    def __init__(self, backend_fds: Collection[int], memory_fds: Collection[int]) -> None:
        self.files = proc.open_files()
        self.mapped_ids = {each.id for each in proc.deleted_maps()}
        self.common_fds = _STANDARD_FDS.union(backend_fds)
        # Every worker is meant to share these files, by any descriptor or map.
        self.common_ids = {file.id for file in self.files if file.fd in self.common_fds}
        self.memory_ids = {file.id for file in self.files if file.fd in memory_fds}


class Ownership:
    """Which files are the object's, at the moment when this is made.

    Args:
        obj: The worker's object.
        baseline: What the worker had before the object was built.
        our_fds: The descriptors that this library has opened since then.
    """

    def __init__(self, obj: object, baseline: Baseline, our_fds: Collection[int]) -> None:
        self._obj = obj
        self._baseline = baseline
        self._files: set[OpenFile] = set()
        for file in proc.open_files():
            is_ours = file.fd in our_fds or file.fd in baseline.common_fds
            is_our_memory = file.name.startswith(_OUR_MEMORY) or file.id in baseline.memory_ids
            if not is_ours and not is_our_memory:
                self._files.add(file)

    @property
    def files(self) -> set[OpenFile]:
        """The open files that are not ours. `in_use` narrows them down to the object's."""
        # Some checks fork, and a library's fork hook may then close a file.
        return {file for file in self._files if file.is_open()}

    def in_use(self, files: Iterable[OpenFile]) -> set[OpenFile]:
        """Those of `files` that the object has opened, or has inherited and refers to.

        An inherited file causes a search of the object, so pass only the files that matter.
        """
        inherited = self._baseline.files
        return {file for file in files if file not in inherited or file.fd in self._reachable_fds}

    def is_common(self, file: OpenFile) -> bool:
        """Whether every worker is meant to share the file, as with the standard output."""
        return file.id in self._baseline.common_ids

    def has_file_object(self, file: OpenFile) -> bool:
        """Whether the object has a Python file object for the file, which C code would not."""
        return file.fd in self._reachable_fds

    def exclude_callers(self, ids: set[FileId]) -> set[FileId]:
        """`ids` without the files of the caller's that every copy is to go on sharing.

        Those are the common files, and the inherited files and maps, unless the object refers to an
        inherited descriptor of the file.
        """
        ids = ids - self._baseline.common_ids
        inherited = {file for file in self._baseline.files if file.id in ids}
        callers_ids = self._baseline.mapped_ids | {file.id for file in inherited}
        used_ids = {file.id for file in self.in_use(inherited)}
        return (ids - callers_ids) | used_ids

    @cached_property
    def _reachable_fds(self) -> set[int]:
        return _find_fds(self._obj)


def _find_fds(root: object) -> set[int]:
    """The descriptor of each socket, file or `Connection` that `root` refers to, at any depth."""
    file_classes: tuple[type, ...] = (socket.socket, FileIO)
    connection_class = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
    if connection_class is not None:
        file_classes += (connection_class,)

    fds = set()
    seen_ids = set()
    unvisited: list[Any] = [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen_ids or not gc.is_tracked(value):
            continue
        seen_ids.add(id(value))
        kind = type(value)  # Not `isinstance`, which would run the `__class__` of a lazy object.
        if issubclass(kind, file_classes):
            with suppress(OSError, ValueError):  # It may be closed.
                fds.add(value.fileno())
        elif kind is FunctionType:  # Its globals are its module's, so follow only its closure.
            unvisited += value.__closure__ or ()
        elif not _leads_everywhere(kind):
            unvisited += gc.get_referents(value)
    return fds


def _leads_everywhere(kind: type) -> bool:
    """Whether an instance refers to most of the process, so that the search must stop there."""
    if issubclass(kind, (type, ModuleType)) or kind.__name__ == "frame":
        return True
    return kind.__module__ in ("logging", Host.__module__)
