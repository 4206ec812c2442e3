"""State that has no name: deleted files, such as temporary ones, and shared memory.

Nobody else can open it, so it is part of the object, and each copy gets its own.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
from typing import NamedTuple

from remoteobj._backends.posix import disk_files, proc
from remoteobj._backends.posix.file_copies import CHUNK_BYTES, copy_data, write_all
from remoteobj._backends.posix.holdings import Holdings
from remoteobj._backends.posix.proc import FileId, Map, OpenFile
from remoteobj._backends.posix.resources import Resource, by_hooks, refuse

_MAP_FIXED = 0x10
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
# The kernel's own files. They are made to be shared, and a file on disk could not stand for all.
_REFUSED = {
    "/dev/zero": "anonymous shared memory",
    "/memfd:": "anonymous shared memory",
    "/anon_hugepage": "anonymous shared memory",
    "/SYSV": "System V shared memory",
    "/[": "memory that it shares with the kernel",
}


class _Deleted(NamedTuple):
    """One file, and all the ways in which the process holds it."""

    folder: str
    files: list[OpenFile]
    maps: list[Map]


class Nameless(Resource):
    def check(self, holdings: Holdings) -> None:
        files, maps = [file for file in holdings.files if _has_no_name(file)], proc.deleted_maps()
        written = {file.id for file in files if disk_files.access(file) != os.O_RDONLY}
        written.update(each.id for each in maps if each.writes_through())
        self._deleted = [_gather(each, files, maps) for each in holdings.own(written)]

    def adopt(self) -> None:
        for deleted in self._deleted:
            _make_own(deleted)


def _make_own(deleted: _Deleted) -> None:
    _fill(new := _new_file(deleted.folder), deleted)
    disk_files.reopen(deleted.files, lambda _: f"/proc/self/fd/{new}")
    for each in deleted.maps:
        map_over(each, new)
    os.close(new)


def _has_no_name(file: OpenFile) -> bool:
    if not file.is_deleted():
        return False
    status = os.fstat(file.fd)
    return stat.S_ISREG(status.st_mode) and not status.st_nlink


def _gather(wanted: FileId, files: list[OpenFile], maps: list[Map]) -> _Deleted:
    remedy = by_hooks("close it", "open it again")
    for prefix, finding in _REFUSED.items():
        if wanted.path.startswith(prefix):
            refuse(finding, f"Use an mmap with flags=mmap.MAP_PRIVATE, or {remedy}")
    maps = [each for each in maps if each.id == wanted]
    if not all(each.is_shared() for each in maps):  # Its unchanged pages follow the source's file.
        finding = f"a private map of a deleted file that it can still write ({wanted.path})"
        refuse(finding, f"Close the file, or read it and {remedy}")
    files = [file for file in files if file.id == wanted]
    return _Deleted(os.path.dirname(wanted.path), files, maps)


def _new_file(folder: str) -> int:
    """If possible where the first one is, for that was chosen for its room or its speed."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:
        import tempfile

        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def _fill(new: int, deleted: _Deleted) -> None:
    if deleted.files:
        old = os.open(f"/proc/self/fd/{deleted.files[0].fd}", os.O_RDONLY)
        copy_data(old, new, os.fstat(old).st_size)
        os.close(old)
        return
    for each in deleted.maps:  # Then they are all that can be reached of it.
        for at in range(each.start, each.end, CHUNK_BYTES):
            data = proc.read_memory(at, min(CHUNK_BYTES, each.end - at))
            write_all(new, data, each.offset + at - each.start)


def map_over(old: Map, fd: int) -> None:
    """At the same address, so that every pointer into it stays good."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    place = ctypes.c_void_p(old.start), ctypes.c_size_t(old.end - old.start)
    protection = sum(_PROTECTIONS.get(mode, 0) for mode in old.modes)
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if call(*place, protection, flags, fd, ctypes.c_long(old.offset)) != old.start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), old.name)
