"""State that has no name: deleted files, such as temporary ones, memfds and shared memory.

Nobody else can open it, so it is part of the object, and each copy gets its own.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import stat
from typing import NamedTuple

from remoteobj._copying import disk_files
from remoteobj._copying.file_copies import CHUNK_BYTES, copy_data, write_all
from remoteobj._copying.holdings import Holdings
from remoteobj._copying.resources import Resource, by_hooks, refuse
from remoteobj._system import proc
from remoteobj._system.proc import FileId, Map, OpenFile

_MAP_FIXED = 0x10
# A Python that was built for an old system lacks these, and `os.memfd_create` too.
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_WRITE = 8
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
# The kernel's own files. They are made to be shared, and a file on disk could not stand for all.
_REFUSED = {
    "/dev/zero": "anonymous shared memory",
    "/anon_hugepage": "anonymous shared memory",
    "/SYSV": "System V shared memory",
    "/[": "memory that it shares with the kernel",
}


class _Deleted(NamedTuple):
    """One file, and all the ways in which the process holds it."""

    path: str
    files: list[OpenFile]
    maps: list[Map]


class Nameless(Resource):
    def check(self, holdings: Holdings) -> None:
        files, maps = [file for file in holdings.files if _has_no_name(file)], proc.deleted_maps()
        written = {file.id for file in files if _can_be_written(file)}
        written.update(each.id for each in maps if each.writes_through())
        self._ids = holdings.own(written)
        for each in self._ids:
            _check_can_copy(each, maps)

    def adopt(self) -> None:
        if not self._ids:
            return
        # They are listed again, because a library's fork hook may have closed some.
        files = proc.open_files()
        maps = [each for each in proc.deleted_maps() if each.is_shared()]
        held = [_gather(each, files, maps) for each in self._ids]
        self._ids = {_make_own(deleted) for deleted in held if deleted.files or deleted.maps}


def _make_own(deleted: _Deleted) -> FileId:
    """Put a copy in its place, and return the id of the copy."""
    seals = _seals(deleted.files[0]) if deleted.files else 0
    if deleted.path.startswith(proc.MEMFD_PREFIX):
        new = _new_memfd(deleted.path.removeprefix(proc.MEMFD_PREFIX))
    else:
        new = _new_file(os.path.dirname(deleted.path))
    _fill(new, deleted)
    disk_files.reopen(deleted.files, lambda _: f"/proc/self/fd/{new}")
    for each in deleted.maps:
        map_over(each, new)
    if seals:  # Last, for a seal may forbid new maps.
        fcntl.fcntl(new, _F_ADD_SEALS, seals)
    copy = proc.open_file(new)
    os.close(new)
    return copy.id


def _can_be_written(file: OpenFile) -> bool:
    return disk_files.access(file) != os.O_RDONLY and not _seals(file) & _F_SEAL_WRITE


def _seals(file: OpenFile) -> int:
    return fcntl.fcntl(file.fd, _F_GET_SEALS) if file.name.startswith(proc.MEMFD_PREFIX) else 0


def _has_no_name(file: OpenFile) -> bool:
    if not file.is_deleted():
        return False
    status = os.fstat(file.fd)
    return stat.S_ISREG(status.st_mode) and not status.st_nlink


def _check_can_copy(wanted: FileId, maps: list[Map]) -> None:
    remedy = by_hooks("close it", "open it again")
    for prefix, finding in _REFUSED.items():
        if wanted.path.startswith(prefix):
            refuse(finding, f"Use an mmap with flags=mmap.MAP_PRIVATE, or {remedy}")
    # The unchanged pages of a private map follow the source's file. That does no harm if the file
    # is a loaded library, which the source could not write without breaking its own code.
    private = [each for each in maps if each.id == wanted and not each.is_shared()]
    is_library = any("x" in each.modes for each in private)
    if private and not is_library:
        finding = f"a private map of a deleted file that it can still write ({wanted.path})"
        refuse(finding, f"Close the file, or read it and {remedy}")


def _gather(wanted: FileId, files: set[OpenFile], maps: list[Map]) -> _Deleted:
    its_files = [file for file in files if file.id == wanted]
    its_maps = [each for each in maps if each.id == wanted]
    return _Deleted(wanted.path, its_files, its_maps)


def _new_memfd(name: str) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.memfd_create(os.fsencode(name), _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return fd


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
