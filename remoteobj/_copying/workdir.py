"""Gives a copy its own duplicate of the private working folder, at the same path as its source's.

The new copy duplicates the folder, and mounts the duplicate in place of the original. Its current
folder, its descriptors and its maps still lead to the source's files then, so it opens each of them
again by its path. `folders.py` describes where the folders are.
"""

from __future__ import annotations

import errno
import os

from remoteobj._copying import mounts
from remoteobj._copying.disk_files import is_sqlite_database, reopen
from remoteobj._copying.file_copies import copy_tree, map_over
from remoteobj._copying.folders import Folders
from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, hook_remedy, refuse
from remoteobj._system import orphans, proc, processes
from remoteobj._system.proc import Map, OpenFile


class Workdir(Resource):
    """The working folder of this worker. Without `folders` it has none, and this does nothing."""

    def __init__(self, folders: Folders | None) -> None:
        self._folders = folders
        # A copy inherits this path, with the pid of the worker that was built.
        self._path = f"{folders.work}/{os.getpid()}" if folders else ""
        self._files: list[OpenFile] = []  # The open files in the folder.
        self._maps: list[Map] = []  # The shared maps of files in the folder.

    def contains(self, path: str) -> bool:
        """Whether `path` is the working folder or is inside it. It must have no links in it."""
        return self._folders is not None and f"{path}/".startswith(f"{self._path}/")

    def check(self, ownership: Ownership) -> None:
        if self._folders is None:
            return
        jobs = [pid for pid in orphans.of_this_worker() if processes.is_running(pid)]
        if jobs:
            refuse(
                f"background processes (pids {jobs})",
                hook_remedy("End them", "start them again"),
                harm="only the source would have them",
            )
        self._files = []
        for file in proc.open_files():
            if self.contains(file.name):
                self._check_file(file, ownership)
        self._maps = self._shared_maps()

    def _check_file(self, file: OpenFile, ownership: Ownership) -> None:
        """Record an open file that a copy must open again by its path, or refuse if it cannot."""
        remedy = hook_remedy("Close it", "open it again")
        if not os.path.lexists(file.name):
            if os.fstat(file.fd).st_nlink > 0:  # We cannot tell where its other hard link is.
                refuse(f"a file open that now has another name ({file.name})", remedy)
            return  # It has no name at all, so `nameless.py` copies it.
        if is_sqlite_database(file, ownership):
            refuse(
                f"an SQLite database open in its working folder ({file.name})",
                remedy,
                harm="SQLite would take the copy's file for a moved one",
            )
        self._files.append(file)

    def set_up_copy(self) -> None:
        if self._folders is None:
            return
        current_folder = os.readlink("/proc/self/cwd")
        # A library's fork hook may have closed some of the files and maps.
        self._files = [file for file in self._files if file.is_open()]
        if self._maps:
            self._maps = self._shared_maps()

        # The copy reads the files, because closing one in the source would drop its locks there.
        own_folder = f"{self._folders.copies}/{os.getpid()}"
        self._duplicate_into(own_folder)
        _show(own_folder, self._folders.mount)

        if self.contains(current_folder):
            still_exists = os.path.isdir(current_folder)
            os.chdir(current_folder if still_exists else self._path)
        reopen(self._files, path_of=lambda file: file.name)
        for old_map in self._maps:
            mode = "r+b" if old_map.writes_through() else "rb"
            with open(old_map.name, mode) as new_file:
                map_over(old_map, new_file.fileno())

    def _shared_maps(self) -> list[Map]:
        maps = proc.maps(containing=f"{self._path}/")
        return [each for each in maps if each.is_shared() and os.path.lexists(each.name)]

    def _duplicate_into(self, parent: str) -> None:
        try:
            os.mkdir(parent, 0o700)
            copy_tree(self._path, f"{parent}/{os.path.basename(self._path)}")
        except OSError as error:
            message = f"copying its working folder failed ({error})"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                message += ". Close snapshots, or point TMPDIR at a larger disk"
            raise OSError(message) from None


def _show(folder: str, mount: mounts.PrivateMount) -> None:
    try:
        mount.show(folder)
    except OSError as error:
        raise OSError(
            f"this system denies a copy its own view of the working folder ({error}). "
            f"{mounts.explain_denial()}; or replay the actions in another env instead"
        ) from None
