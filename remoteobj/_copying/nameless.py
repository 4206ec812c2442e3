"""Gives each copy its own duplicate of the object's files that have no name.

These are deleted files, such as a `tempfile.TemporaryFile`; memfds; and shared memory whose name
has been removed. Nobody else can open such a file, so it is part of the object's state. A fork
would share it. So the copy makes a new file with the same contents, and puts the new file under the
same descriptors and at the same addresses.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import stat
from typing import NamedTuple

from remoteobj._copying.disk_files import is_writable, reopen
from remoteobj._copying.file_copies import CHUNK_BYTES, copy_data, map_over, write_all
from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, hook_remedy, refuse
from remoteobj._system import proc
from remoteobj._system.proc import FileId, Map, OpenFile

# A Python that was built for an old system lacks these, and `os.memfd_create` too.
# A seal is a lasting restriction on a memfd, such as that it cannot be written.
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_WRITE = 8

# The kernel's own files, by the start of their paths, and what an error calls them. They are made
# to be shared, and a file on disk could not stand in for all of them.
_REFUSED = {
    "/dev/zero": "anonymous shared memory",
    "/anon_hugepage": "anonymous shared memory",
    "/SYSV": "System V shared memory",
    "/[": "memory that it shares with the kernel",
}


class _NamelessFile(NamedTuple):
    """One file, with all the descriptors and shared maps that the process has of it."""

    path: str  # The path that it had before it was deleted.
    descriptors: list[OpenFile]
    maps: list[Map]


class Nameless(Resource):
    def __init__(self) -> None:
        self._ids: set[FileId] = set()  # The files that a copy must duplicate.

    def check(self, ownership: Ownership) -> None:
        # A file that nobody can write may stay shared.
        maps = proc.deleted_maps()
        written = {each.id for each in maps if each.writes_through()}
        for file in ownership.files:
            if _has_no_name(file) and _can_be_written(file):
                written.add(file.id)
        self._ids = ownership.exclude_callers(written)
        for file_id in self._ids:
            _check_can_duplicate(file_id, maps)

    def set_up_copy(self) -> None:
        if not self._ids:
            return
        # List them again, because a library's fork hook may have closed some.
        open_files = proc.open_files()
        shared_maps = [each for each in proc.deleted_maps() if each.is_shared()]
        new_ids = set()
        for file_id in self._ids:
            descriptors = [each for each in open_files if each.id == file_id]
            maps = [each for each in shared_maps if each.id == file_id]
            if descriptors or maps:
                new_id = _replace_by_duplicate(_NamelessFile(file_id.path, descriptors, maps))
                new_ids.add(new_id)
        self._ids = new_ids  # If this copy is a snapshot, its own copies duplicate the new files.


def _has_no_name(file: OpenFile) -> bool:
    """Whether the file has been deleted, and has no other hard link either."""
    if not file.is_deleted():
        return False
    status = os.fstat(file.fd)
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 0


def _can_be_written(file: OpenFile) -> bool:
    return is_writable(file) and not _seals(file) & _F_SEAL_WRITE


def _seals(file: OpenFile) -> int:
    if not file.name.startswith(proc.MEMFD_PREFIX):
        return 0
    return fcntl.fcntl(file.fd, _F_GET_SEALS)


def _check_can_duplicate(file_id: FileId, maps: list[Map]) -> None:
    remedy = hook_remedy("close it", "open it again")
    for prefix, finding in _REFUSED.items():
        if file_id.path.startswith(prefix):
            refuse(finding, f"Use an mmap with flags=mmap.MAP_PRIVATE, or {remedy}")
    # The unchanged pages of a private map follow the source's file. That does no harm if the file
    # is a loaded library, which the source could not write without breaking its own code.
    private_maps = [each for each in maps if each.id == file_id and not each.is_shared()]
    is_library = any(each.is_code() for each in private_maps)
    if private_maps and not is_library:
        finding = f"a private map of a deleted file that it can still write ({file_id.path})"
        refuse(finding, f"Close the file, or read it and {remedy}")


def _replace_by_duplicate(old: _NamelessFile) -> FileId:
    """Put a new file with the same contents in the place of `old`. Return the new file's id."""
    seals = _seals(old.descriptors[0]) if old.descriptors else 0
    if old.path.startswith(proc.MEMFD_PREFIX):
        new_fd = _new_memfd(old.path.removeprefix(proc.MEMFD_PREFIX))
    else:
        new_fd = _new_file(os.path.dirname(old.path))
    _copy_contents(old, new_fd)
    reopen(old.descriptors, path_of=lambda _: proc.fd_path(new_fd))
    for old_map in old.maps:
        map_over(old_map, new_fd)
    if seals:  # Last, because a seal may forbid new maps.
        fcntl.fcntl(new_fd, _F_ADD_SEALS, seals)
    new_id = proc.open_file(new_fd).id
    os.close(new_fd)
    return new_id


def _new_memfd(name: str) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.memfd_create(os.fsencode(name), _MFD_ALLOW_SEALING)
    if fd < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), name)
    return fd


def _new_file(folder: str) -> int:
    """Open a file with no name. Prefer `folder`, which the user chose for its room or its speed."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:
        import tempfile  # Here, because most workers start without it.

        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def _copy_contents(old: _NamelessFile, new_fd: int) -> None:
    if old.descriptors:
        # Open it again: the descriptor may be only for writing, and its position is the source's.
        old_fd = os.open(proc.fd_path(old.descriptors[0].fd), os.O_RDONLY)
        copy_data(old_fd, new_fd, os.fstat(old_fd).st_size)
        os.close(old_fd)
        return
    # With no descriptor, the mapped parts are all that the object can reach of the file.
    for old_map in old.maps:
        for address in range(old_map.start, old_map.end, CHUNK_BYTES):
            size = min(CHUNK_BYTES, old_map.end - address)
            offset = old_map.offset + address - old_map.start
            write_all(new_fd, proc.read_memory(address, size), offset)
