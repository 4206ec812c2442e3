"""Which of a worker's descriptors and maps are its object's, and not ours or the caller's."""

from __future__ import annotations

import gc
import socket
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from io import FileIO
from types import FunctionType, ModuleType

from remoteobj._backends.posix import control
from remoteobj._system import proc
from remoteobj._system.proc import FileId, OpenFile

# A fork of the caller also has the shared memory of the caller's other batches.
_OUR_MEMORY = f"{proc.MEMFD_PREFIX}remoteobj"


class Inheritance:
    """What the worker had before its object was built. A fork of the caller has all of that's."""

    def __init__(self, group: control.GroupInfo) -> None:
        self.files = proc.open_files()
        self.mapped = {each.id for each in proc.deleted_maps()}
        self.worker_fds = {0, 1, 2, *group.fds()}
        # Every worker is meant to share these, by any descriptor or map.
        self.common = {file.id for file in self.files if file.fd in self.worker_fds}
        self.memory = {file.id for file in self.files if file.fd in (group.transfer, group.memory)}


class Holdings:
    """What the object holds at one moment."""

    def __init__(self, obj: object, inheritance: Inheritance, worker_fds: Collection[int]) -> None:
        self._obj, self._inheritance = obj, inheritance
        ours = inheritance.worker_fds.union(worker_fds)
        files = (file for file in proc.open_files() if file.fd not in ours)
        files = (file for file in files if not file.name.startswith(_OUR_MEMORY))
        self._files = {file for file in files if file.id not in inheritance.memory}

    @property
    def files(self) -> set[OpenFile]:
        """Some checks fork, and then a library's fork hook may close a file."""
        return {file for file in self._files if file.is_open()}

    def is_common(self, file: OpenFile) -> bool:
        """Whether every worker is meant to share it, like the standard output."""
        return file.id in self._inheritance.common

    def in_use(self, files: Iterable[OpenFile]) -> set[OpenFile]:
        """Without those inherited ones that are nothing to do with the object."""
        inherited = self._inheritance.files
        return {file for file in files if file not in inherited or file.fd in self._reachable}

    def is_pythons(self, file: OpenFile) -> bool:
        """Whether the object holds it as a file object, and not by way of compiled code."""
        return file.fd in self._reachable

    def own(self, ids: set[FileId]) -> set[FileId]:
        """Without the files that the object shares with the caller."""
        ids = ids - self._inheritance.common
        inherited = {file for file in self._inheritance.files if file.id in ids}
        callers = self._inheritance.mapped | {file.id for file in inherited}
        return (ids - callers) | {file.id for file in self.in_use(inherited)}

    @cached_property
    def _reachable(self) -> set[int]:
        """Each descriptor of a socket, file or `Connection` that it holds, however indirectly."""
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", FileIO)
        found, seen, level = set(), set[int](), [self._obj]
        while level:
            new = {id(each): each for each in level if id(each) not in seen and gc.is_tracked(each)}
            seen.update(new)
            level = []
            for each in new.values():
                if issubclass(kind := type(each), (socket.socket, FileIO, connection)):
                    with suppress(OSError, ValueError):
                        found.add(each.fileno())  # type: ignore[attr-defined]
                elif kind is FunctionType:
                    level += each.__closure__ or ()  # type: ignore[attr-defined]
                elif not issubclass(kind, (type, ModuleType)) and not _is_plumbing(kind):
                    level += gc.get_referents(each)
        return found


def _is_plumbing(kind: type) -> bool:
    """These lead to everything else in the process."""
    return kind.__name__ == "frame" or kind.__module__ in ("logging", "remoteobj._host.host")
