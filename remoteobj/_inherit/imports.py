"""Telling the user's own modules from installed ones, and letting a worker import them.

A module is *the user's* if its source file belongs neither to Python nor to an installed package.
Workers inherit the values in such modules, and find them even if they are not on `sys.path`.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import site
import sys
import sysconfig
from functools import cache
from glob import escape, glob
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from remoteobj._system.modules import file_of, imported
from remoteobj._wire.script import MAIN_NAMES

log = logging.getLogger("remoteobj")

_REMOTEOBJ_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PACKAGE_FOLDER_NAMES = frozenset({"site-packages", "dist-packages"})
_MANY_MODULES = 100  # If each worker must import this many for itself, that is worth a warning.


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not Python's or an installed package's."""
    if not file.endswith(".py"):
        return False
    search_path = tuple(map(str, sys.path))
    if file.startswith(_installed_prefixes(search_path)):
        return False
    return _PACKAGE_FOLDER_NAMES.isdisjoint(os.path.realpath(file).split(os.sep))


def is_installed(name: str) -> bool:
    """Whether a module is imported, and is not the user's own."""
    module = imported(name)
    return module is not None and not is_users(file_of(module))


@cache
def _installed_prefixes(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return how the paths of Python's own files and of installed packages begin."""
    standard = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    prefixes = [_REMOTEOBJ_FOLDER]
    prefixes += [folder + os.sep for folder in standard]
    for folder in search_path:
        if os.path.basename(folder) in _PACKAGE_FOLDER_NAMES:
            prefixes.append(folder + os.sep)
        elif folder not in standard:
            prefixes += _recorded_prefixes(os.path.abspath(folder))
    return tuple(prefixes)


def _recorded_prefixes(folder: str) -> set[str]:
    """Return how the paths begin of the packages that `pip install --target` put in a folder.

    The user's own code may be in the same folder, so only what pip has recorded counts.
    """
    prefixes = set()
    for record in glob(os.path.join(escape(folder), "*.dist-info", "RECORD")):
        for line in Path(record).read_text("utf-8", "replace").splitlines():
            relative_path = line.partition(",")[0]
            top_name, slash, _ = relative_path.partition("/")
            prefix = os.path.join(folder, top_name)
            if slash:
                prefix += os.sep
            prefixes.add(prefix)
    prefixes.discard(os.path.join(folder, ""))  # An empty line would claim the whole folder.
    return prefixes


def module_files() -> dict[str, str | None]:
    """Return the file of each of the user's imported modules, by the module's name.

    A package above such a module is listed with `None` if it has no file of the user's.
    """
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        file = file_of(module)
        if name in MAIN_NAMES or not is_users(file):
            continue
        files[name] = file
        package = name.rpartition(".")[0]
        while package:
            files.setdefault(package, None)
            package = package.rpartition(".")[0]
    return files


class FinderOfLastResort:
    """Finds modules that the caller loaded by file name, as pytest and plug-in systems do.

    It is the last entry of a worker's `sys.meta_path`. `files` is the caller's `module_files()`.
    """

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = self._files[name]
        if file is None:
            return ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)


class Unshared(NamedTuple):
    """Why some modules could not be imported once for a whole group: see `posix/preload.py`."""

    reason: str
    modules: int  # How many modules each worker has to import for itself.


# The supervisor fills this list before it forks the workers. It cannot log to the caller itself.
unshared: list[Unshared] = []


def log_unshared() -> None:
    """In a worker, tell the user why the workers could not share their imports."""
    for reason, modules in unshared:
        level = logging.WARNING if modules >= _MANY_MODULES else logging.INFO
        log.log(
            level,
            "each worker imports %d module(s) for itself, which takes more time and memory, "
            "because %s. Do that in the factory instead, or use fewer workers.",
            modules,
            reason,
        )
