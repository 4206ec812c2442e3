"""Each `tempfile.TemporaryDirectory` is removed by the last copy that lets go of it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from remoteobj._copying.family import Family
from remoteobj._copying.holdings import Holdings
from remoteobj._copying.resources import Resource
from remoteobj._system.modules import imported


class TemporaryFolders(Resource):
    """A folder gets a family at the first copy after it was made. Until then it has one owner."""

    def __init__(self, is_in_workdir: Callable[[str], bool]) -> None:
        self._is_in_workdir = is_in_workdir
        self._families: dict[str, Family] = {}  # By the folder's name.
        self._is_guarding = False

    def fds(self) -> list[int]:
        return [fd for family in self._families.values() for fd in family.fds()]

    def check(self, holdings: Holdings) -> None:
        for name, family in list(self._families.items()):
            # While the folder exists, a second `cleanup()` must still find that it is not ours.
            if family.has_left() and not os.path.exists(name):
                del self._families[name]
        for folder in _live_folders():
            is_private = self._is_in_workdir(os.path.realpath(folder.name))
            if not is_private and folder.name not in self._families:
                self._guard_removal()
                self._families[folder.name] = Family()

    def release(self) -> None:
        """Let go of all, in a copy that ends without running its exit hooks."""
        for folder in _live_folders():
            if getattr(folder, "_delete", True):  # Python 3.12 added `delete=False`.
                with suppress(OSError):
                    folder.cleanup()

    def _guard_removal(self) -> None:
        """`cleanup()`, garbage collection and the exit hook all remove a folder by `_rmtree`."""
        if self._is_guarding:
            return
        kind = imported("tempfile").TemporaryDirectory
        remove = kind._rmtree.__func__

        def remove_if_last(cls: type, name: str, *args: Any, **kwargs: Any) -> None:
            family = self._families.get(name)
            if family is None or family.leave():
                remove(cls, name, *args, **kwargs)

        kind._rmtree = classmethod(remove_if_last)
        self._is_guarding = True


def _live_folders() -> list[Any]:
    """Each has a finalizer, so there is no need to search all objects."""
    tempfile = imported("tempfile")
    if not tempfile:
        return []
    folders = []
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        details = finalizer.peek()
        if not details or not finalizer.atexit:  # It is off for those of a forked caller.
            continue
        if issubclass(type(details[0]), tempfile.TemporaryDirectory):
            folders.append(details[0])
    return folders
