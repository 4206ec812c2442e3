"""Has each `tempfile.TemporaryDirectory` removed by the last copy that uses it.

All the copies share such a folder, and each has its own object that would remove it. So each folder
gets a `Family`, and `TemporaryDirectory` is patched to remove a folder only in its last member.

The patch relies on private names of `tempfile`.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from remoteobj._copying.family import Family
from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource
from remoteobj._copying.workdir import Workdir
from remoteobj._system import exiting
from remoteobj._system.modules import imported


class TemporaryFolders(Resource):
    """A folder gets its family at the first copy after it was made. Until then it has one owner."""

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self._families: dict[str, Family] = {}  # By the folder's path.
        self._has_patched = False

    def check(self, ownership: Ownership) -> None:
        for path, family in list(self._families.items()):
            # While the folder exists, a second `cleanup()` must still find that it is not ours.
            if family.has_left() and not os.path.exists(path):
                del self._families[path]
        for folder in _live_folders():
            is_private = self._workdir.contains(os.path.realpath(folder.name))
            if not is_private and folder.name not in self._families:
                self._patch_removal()
                self._families[folder.name] = Family()

    def finish(self, ownership: Ownership) -> None:
        """Clean up each folder, as the exit hooks would."""
        for folder in _live_folders():
            if getattr(folder, "_delete", True):  # Python 3.12 added `delete=False`.
                with suppress(OSError):
                    folder.cleanup()

    def own_fds(self) -> list[int]:
        fds = []
        for family in self._families.values():
            fds += family.fds()
        return fds

    def _patch_removal(self) -> None:
        """Wrap `_rmtree`, by which `cleanup()`, garbage collection and the exit hook all remove."""
        if self._has_patched:
            return
        folder_class = imported("tempfile").TemporaryDirectory
        remove = folder_class._rmtree.__func__

        def remove_if_last(cls: type, name: str, *args: Any, **kwargs: Any) -> None:
            family = self._families.get(name)
            if family is None or family.leave():
                remove(cls, name, *args, **kwargs)

        folder_class._rmtree = classmethod(remove_if_last)
        self._has_patched = True


def _live_folders() -> list[Any]:
    """Each `TemporaryDirectory` that this process has yet to clean up."""
    tempfile = imported("tempfile")
    if not tempfile:
        return []
    folders = []
    # Each has a finalizer, so there is no need to search all objects.
    for finalizer in exiting.pending_finalizers():
        details = finalizer.peek()
        # `atexit` has been switched off for the finalizers that came from a fork of the caller.
        if not details or not finalizer.atexit:
            continue
        owner = details[0]
        if issubclass(type(owner), tempfile.TemporaryDirectory):
            folders.append(owner)
    return folders
