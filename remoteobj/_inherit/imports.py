"""Importing in a worker as the caller did."""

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

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MANY_MODULES = 100


class Unshared(NamedTuple):
    """Why the workers of a group import some modules each for itself: see `posix/preload.py`."""

    reason: str
    modules: int  # How many.


unshared: list[Unshared] = []


def log_unshared() -> None:
    for reason, modules in unshared:
        log.log(
            logging.WARNING if modules >= _MANY_MODULES else logging.INFO,
            "each worker imports %d module(s) for itself, which takes more time and memory, "
            "because %s. Do that in the factory instead, or use fewer workers.",
            *(modules, reason),
        )


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, not Python's or an installed package's."""
    if not file.endswith(".py") or file.startswith(_library_folders(tuple(map(str, sys.path)))):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(os.path.realpath(file).split(os.sep))


def is_installed(name: str) -> bool:
    """Whether a module is imported, and is not the user's own."""
    return bool((module := imported(name)) and not is_users(file_of(module)))


@cache
def _library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    found = [_OURS, *(folder + os.sep for folder in folders)]
    for folder in search_path:
        if os.path.basename(folder) in ("site-packages", "dist-packages"):
            found.append(folder + os.sep)
        elif folder not in folders:
            found += _installed_in(os.path.abspath(folder))
    return tuple(found)


def _installed_in(folder: str) -> set[str]:
    """How the paths of packages begin, as after `pip install --target`. Other code may be there."""
    found = set()
    for record in glob(os.path.join(escape(folder), "*.dist-info", "RECORD")):
        for line in Path(record).read_text("utf-8", "replace").splitlines():
            name, slash, _ = line.partition(",")[0].partition("/")
            found.add(os.path.join(folder, name) + (slash and os.sep))
    return found - {os.path.join(folder, "")}


def module_files() -> dict[str, str | None]:
    """Where the user's own modules are; `None` for the packages above them."""
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        if name not in MAIN_NAMES and is_users(file := file_of(module)):
            files[name] = file
            while name := name.rpartition(".")[0]:
                files.setdefault(name, None)
    return files


class FinderOfLastResort:
    """Finds modules that the caller loaded by file name, as pytest and plug-in systems do."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)
