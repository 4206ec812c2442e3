"""The private working folders of one supervisor's workers. All are under a root:

    work/PID            that of a worker which was built
    copies/PID/NAME     that of a copy, which sees `copies/PID` in place of `work`: see `workdir.py`
    trash/              what is being removed

So a copy has the path of its source's folder, and that can be removed without it.

The path of a socket may have only about 100 bytes. So if the root's path is long, workers are told
of their folders by way of a short link to `work`, which is in /tmp.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from remoteobj._copying.mounts import Overlay
from remoteobj._system.modules import imported

# With a pid after it, this leaves 40 bytes for a socket's name. `multiprocessing` needs 32.
_LONGEST_WORK_PATH = 55


class Folders:
    def __init__(self, root: str) -> None:
        self._root = root
        self.work, self.copies, self._trash = (f"{root}/{n}" for n in ("work", "copies", "trash"))
        self.overlay = Overlay(self.work)
        self._link = f"/tmp/{os.path.basename(root)}"

    def create(self) -> None:
        if len(os.fsencode(self.work)) > _LONGEST_WORK_PATH:
            with suppress(OSError):  # Without a /tmp to write in, the long path must do.
                os.symlink(self.work, self._link)
        for folder in self._root, self.work, self.copies, self._trash:
            os.mkdir(folder, 0o700)

    def enter(self) -> None:
        """In a new worker."""
        parent = self._link if self._has_link() else self.work
        folder = f"{parent}/{os.getpid()}"
        os.mkdir(folder, 0o700)
        os.chdir(folder)
        os.environ.update(dict.fromkeys(["PWD", "TMPDIR", "TEMP", "TMP"], folder))
        if tempfile := imported("tempfile"):
            tempfile.tempdir = None

    def _has_link(self) -> bool:
        with suppress(OSError):
            is_ours = os.lstat(self._link).st_uid == os.geteuid()
            return is_ours and os.readlink(self._link) == self.work
        return False

    def discard(self, pid: int) -> bool:
        """Make a process's folder vanish, and say if it had one. `sweeping` frees its space."""
        paths = list(filter(os.path.lexists, [f"{self.work}/{pid}", f"{self.copies}/{pid}"]))
        for path in paths:
            self._discard(path)
        return bool(paths)

    def sweeping(self) -> Iterator[bool]:
        """Empty the trash, a file for each turn. No link is followed, and no path gets long."""
        tried: set[str] = set()
        while new := {*_list(self._trash)} - tried:
            tried |= new
            for folder in new:
                for path in _list(folder):
                    self._discard(path)
                    yield True
                with suppress(OSError):
                    os.rmdir(folder)

    def remove(self) -> None:
        for path in *_list(self.work), *_list(self.copies):
            self._discard(path)
        self._remove_if_empty()

    def leave(self) -> None:
        """Remove this process's own folder; and the root, if all the others are gone."""
        self.overlay.hide()
        self.discard(os.getpid())
        self._remove_if_empty()

    def _remove_if_empty(self) -> None:
        all(self.sweeping())
        if not _list(self.copies):  # Or a copy would lose its view of `work`.
            with suppress(OSError):
                for folder in self.work, self.copies, self._trash, self._root:
                    with suppress(FileNotFoundError):  # Another is leaving too.
                        os.rmdir(folder)
            if self._has_link() and not os.path.exists(self.work):
                with suppress(OSError):
                    os.unlink(self._link)

    def _discard(self, path: str) -> None:
        with suppress(OSError):  # As for a mount point, whose contents are not ours.
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                return os.unlink(path)
            if status.st_mode & 0o700 != 0o700 and not os.path.ismount(path):
                os.chmod(path, 0o700)
            os.rename(path, f"{self._trash}/{status.st_ino}")


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    return []
