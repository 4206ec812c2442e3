"""Makes and removes the private working folders of `ProcessBackend(workdir=...)`.

The folders of one supervisor's workers are all under one root:

    work/PID                the folder of a worker whose object was built by its factory
    copies/PID/BUILT_PID    the folder of a copy that descends from the worker BUILT_PID
    trash/                  what is being removed

An object may have stored the absolute path of its folder, so a copy must find its own files at that
same path. For this the copy mounts `copies/PID` in place of `work`: see `workdir.py`. The source's
folder can then be removed without harm to the copy.

The path of a socket may have only about 100 bytes. So if the root's path is long, workers are told
of their folders by way of a short link to `work`, which is in /tmp.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from remoteobj._copying.mounts import PrivateMount
from remoteobj._system.modules import imported

# With a pid after it, this leaves 40 bytes for a socket's name. `multiprocessing` needs 32.
_LONGEST_WORK_PATH = 55
_OWNER_ONLY = 0o700
_FOLDER_VARIABLES = ("PWD", "TMPDIR", "TEMP", "TMP")


class Folders:
    """The folders under one root. The caller, the supervisor and each worker make one of these."""

    def __init__(self, root: str) -> None:
        self.work = f"{root}/work"
        self.copies = f"{root}/copies"
        self.mount = PrivateMount(self.work)  # Only a copy uses it.
        self._root = root
        self._trash = f"{root}/trash"
        self._short_link = f"/tmp/{os.path.basename(root)}"

    def create(self) -> None:
        """In the supervisor: make the root, before any worker starts."""
        if len(os.fsencode(self.work)) > _LONGEST_WORK_PATH:
            with suppress(OSError):  # Without a /tmp to write in, the long path must do.
                os.symlink(self.work, self._short_link)
        for folder in self._root, self.work, self.copies, self._trash:
            os.mkdir(folder, _OWNER_ONLY)

    def enter(self) -> None:
        """In a new worker: make its folder, and use that as its current and temporary folder."""
        parent = self._short_link if self._has_short_link() else self.work
        folder = f"{parent}/{os.getpid()}"
        os.mkdir(folder, _OWNER_ONLY)
        os.chdir(folder)
        for variable in _FOLDER_VARIABLES:
            os.environ[variable] = folder
        tempfile = imported("tempfile")
        if tempfile:
            tempfile.tempdir = None  # It may have cached the former folder.

    def discard(self, pid: int) -> bool:
        """Move a process's folder to the trash, and return whether it had one.

        This is quick. `sweeping` does the slow work of freeing the space.
        """
        had_folder = False
        for path in f"{self.work}/{pid}", f"{self.copies}/{pid}":
            if os.path.lexists(path):
                self._unlink_or_trash(path)
                had_folder = True
        return had_folder

    def sweeping(self) -> Iterator[bool]:
        """Empty the trash. Yield true after each file, so the supervisor can do other work.

        Each subfolder is moved up into the trash before it is emptied. So no link is followed, and
        no path gets too long, however deep the tree is.
        """
        tried: set[str] = set()  # A folder that cannot be removed is tried only once.
        while True:
            folders = set(_paths_in(self._trash)) - tried
            if not folders:
                return
            tried |= folders
            for folder in folders:
                for path in _paths_in(folder):
                    self._unlink_or_trash(path)
                    yield True
                with suppress(OSError):
                    os.rmdir(folder)

    def remove(self) -> None:
        """Remove the root with everything in it, once the workers have ended."""
        for path in _paths_in(self.work) + _paths_in(self.copies):
            self._unlink_or_trash(path)
        self._remove_root_if_empty()

    def leave(self) -> None:
        """In a worker that cannot rely on its supervisor: remove this process's own folder.

        The last worker to leave removes the root too.
        """
        self.mount.hide()
        self.discard(os.getpid())
        self._remove_root_if_empty()

    def _remove_root_if_empty(self) -> None:
        for _ in self.sweeping():
            pass
        if _paths_in(self.copies):  # Removing `work` would take a copy's mount with it.
            return
        with suppress(OSError):  # Stop at the first folder that is not empty.
            for folder in self.work, self.copies, self._trash, self._root:
                with suppress(FileNotFoundError):  # Another worker is leaving too.
                    os.rmdir(folder)
        if self._has_short_link() and not os.path.exists(self.work):
            with suppress(OSError):
                os.unlink(self._short_link)

    def _has_short_link(self) -> bool:
        """Whether the link exists and is ours. Any user could have put a link in /tmp."""
        with suppress(OSError):
            is_ours = os.lstat(self._short_link).st_uid == os.geteuid()
            return is_ours and os.readlink(self._short_link) == self.work
        return False

    def _unlink_or_trash(self, path: str) -> None:
        """Remove a file at once, or move a folder to the trash."""
        with suppress(OSError):  # It fails for a mount point, whose contents are not ours.
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                os.unlink(path)
                return
            has_access = status.st_mode & _OWNER_ONLY == _OWNER_ONLY
            if not has_access and not os.path.ismount(path):
                os.chmod(path, _OWNER_ONLY)
            os.rename(path, f"{self._trash}/{status.st_ino}")  # The inode is a unique name.


def _paths_in(folder: str) -> list[str]:
    """The paths of a folder's entries. There are none if it cannot be read."""
    with suppress(OSError):
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    return []
