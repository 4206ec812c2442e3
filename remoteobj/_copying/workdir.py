"""A copy's own working folder, at the path of its source's: see `folders.py`."""

from __future__ import annotations

import errno
import os

from remoteobj._copying import disk_files, mounts
from remoteobj._copying.file_copies import copy_tree
from remoteobj._copying.folders import Folders
from remoteobj._copying.holdings import Holdings
from remoteobj._copying.nameless import map_over
from remoteobj._copying.resources import Resource, by_hooks, refuse
from remoteobj._system import orphans, proc, processes
from remoteobj._system.proc import Map


class Workdir(Resource):
    def __init__(self, folders: Folders) -> None:
        self._folders, self._path = folders, f"{folders.work}/{os.getpid()}"

    def check(self, holdings: Holdings) -> None:
        if jobs := list(filter(processes.is_running, orphans.of_this_worker())):
            remedy = by_hooks("End them", "start them again")
            refuse(f"background processes (pids {jobs})", remedy, "only the source would have them")
        inside = [file for file in proc.open_files() if self.is_inside(file.name)]
        self._files = [file for file in inside if os.path.lexists(file.name)]
        self._maps = self._shared_maps()
        reconnect = by_hooks("Close it", "open it again")
        for file in inside:
            if file not in self._files and os.fstat(file.fd).st_nlink:
                refuse(f"a file open that now has another name ({file.name})", reconnect)
            if file in self._files and disk_files.is_held_by_sqlite(file, holdings):
                finding = f"an SQLite database open in its working folder ({file.name})"
                refuse(finding, reconnect, "SQLite would take the copy's file for a moved one")

    def adopt(self) -> None:
        """The copy reads the files, since closing one would drop the source's locks on it."""
        own, here = f"{self._folders.copies}/{os.getpid()}", os.readlink("/proc/self/cwd")
        # A library's fork hook may have closed some of these.
        self._files = [file for file in self._files if file.is_open()]
        if self._maps:
            self._maps = self._shared_maps()
        self._copy_files(own)
        self._show(own)
        if self.is_inside(here):
            os.chdir(here if os.path.isdir(here) else self._path)
        disk_files.reopen(self._files, lambda file: file.name)
        for each in self._maps:
            with open(each.name, "r+b" if each.writes_through() else "rb") as opened:
                map_over(each, opened.fileno())

    def _shared_maps(self) -> list[Map]:
        maps = (each for each in proc.maps(f"{self._path}/") if each.is_shared())
        return [each for each in maps if os.path.lexists(each.name)]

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
                f"this system denies a copy its own view of the working folder ({error}). "
                f"{mounts.explain_denial()}; or replay the actions in another env instead"
            ) from None

    def is_inside(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._path}/")
