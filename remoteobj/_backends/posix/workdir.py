"""A copy's own working folder, at the path of its source's: see `folders.py`."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from remoteobj._backends.posix import disk_files, orphans, proc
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
        if jobs := list(filter(proc.is_running, orphans.own())):
            remedy = by_hooks("End them", "start them again")
            refuse(f"background processes (pids {jobs})", remedy, "only the source would have them")
        inside = [file for file in proc.open_files() if self._is_inside(file.name)]
        self._files = [file for file in inside if os.path.lexists(file.name)]
        maps = (each for each in proc.maps(f"{self._path}/") if each.is_shared())
        self._maps = [each for each in maps if os.path.lexists(each.name)]
        reconnect = by_hooks("Close it", "open it again")
        for file in inside:
            if file not in self._files and os.fstat(file.fd).st_nlink:
                refuse(f"a file open that now has another name ({file.name})", reconnect)
            if file in self._files and _may_be_database(file) and not holdings.is_pythons(file):
                finding = f"an SQLite database open in its working folder ({file.name})"
                refuse(finding, reconnect, "SQLite would take the copy's file for a moved one")

    def adopt(self) -> None:
        """The copy reads the files, since closing one would drop the source's locks on it."""
        own, here = f"{self._folders.copies}/{os.getpid()}", os.readlink("/proc/self/cwd")
        self._copy_files(own)
        self._show(own)
        if self._is_inside(here):
            os.chdir(here if os.path.isdir(here) else self._path)
        disk_files.reopen(self._files, lambda file: file.name)
        for each in self._maps:
            with open(each.name, "r+b" if each.writes_through() else "rb") as opened:
                map_over(each, opened.fileno())

    def _copy_files(self, own: str) -> None:
        try:
            os.mkdir(own, 0o700)
            copy_tree(self._path, f"{own}/{os.path.basename(self._path)}")
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = ". Close snapshots, or point TMPDIR at a larger disk" if is_full else ""
            raise OSError(f"copying its working folder failed ({error}){remedy}") from None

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
        return f"{path}/".startswith(f"{self._path}/")


def _may_be_database(file: OpenFile) -> bool:
    """One that can be written. A new one is still empty."""
    with suppress(OSError):
        if disk_files.access(file) == os.O_RDWR:
            start = os.pread(file.fd, len(_SQLITE_HEADER), 0)
            return start == _SQLITE_HEADER or bool(not start and imported("sqlite3"))
    return False
