"""A copy's own working folder, at the path of its source's: see `folders.py`."""

from __future__ import annotations

import os
from contextlib import suppress

from remoteobj._backends.posix import disk_files, proc
from remoteobj._backends.posix.file_copies import copy_tree
from remoteobj._backends.posix.folders import Folders
from remoteobj._backends.posix.holdings import Holdings
from remoteobj._backends.posix.nameless import map_over
from remoteobj._backends.posix.proc import OpenFile
from remoteobj._backends.posix.resources import Resource, by_hooks, refuse
from remoteobj._wire.modules import imported

_SQLITE_HEADER = b"SQLite format 3\0"


class Workdir(Resource):
    def __init__(self, folders: Folders) -> None:
        self._folders, self._path = folders, f"{folders.work}/{os.getpid()}"

    def check(self, holdings: Holdings) -> None:
        self._files = [file for file in holdings.files if self._is_inside(file.name)]
        self._maps = [m for m in proc.maps(self._path) if m.is_shared() and self._is_inside(m.name)]
        for file in filter(_may_be_database, self._files):
            if not holdings.is_pythons(file):
                finding = f"an SQLite database open in its working folder ({file.name})"
                remedy = by_hooks("Close the connection", "connect again")
                refuse(finding, remedy, "SQLite would take the copy's file for a moved one")

    def adopt(self) -> None:
        """The copy reads the files, since closing one would drop the source's locks on it."""
        own, here = f"{self._folders.copies}/{os.getpid()}", os.readlink("/proc/self/cwd")
        try:
            self._copy_files(own)
            self._show(own)
        except OSError:
            self._folders.discard(os.getpid())
            all(self._folders.sweeping())  # The source may need the room at once.
            raise
        if self._is_inside(here):
            os.chdir(here)
        for file in self._files:
            disk_files.reopen(file, file.name)
        for each in self._maps:
            with open(each.name, "r+b" if each.writes_through() else "rb") as opened:
                map_over(each, opened.fileno())

    def _copy_files(self, own: str) -> None:
        try:
            os.mkdir(own, 0o700)
            copy_tree(self._path, f"{own}/{os.path.basename(self._path)}")
        except OSError as error:
            remedy = "Close snapshots, or point TMPDIR at a disk with more room"
            remedy = "Keep its files readable" if isinstance(error, PermissionError) else remedy
            raise OSError(f"copying its working folder failed ({error}). {remedy}") from None

    def _show(self, own: str) -> None:
        try:
            self._folders.overlay.show(own)
        except OSError as error:
            raise OSError(
                f"this system denies a copy its own view of the working folder ({error}). Allow "
                "user namespaces, as Docker does with --security-opt seccomp=unconfined "
                "--security-opt apparmor=unconfined; or replay the actions in another env instead"
            ) from None

    def _is_inside(self, path: str) -> bool:
        """A deleted file is not, although it had its name there."""
        return f"{path}/".startswith(f"{self._path}/") and os.path.lexists(path)


def _may_be_database(file: OpenFile) -> bool:
    """One that can be written. A new one is still empty."""
    with suppress(OSError):
        if disk_files.access(file) == os.O_RDWR:
            start = os.pread(file.fd, len(_SQLITE_HEADER), 0)
            return start == _SQLITE_HEADER or bool(not start and imported("sqlite3"))
    return False
