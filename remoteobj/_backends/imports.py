"""Importing in a worker as the caller did."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@cache
def _library_folders() -> tuple[str, ...]:
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return ours, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, not Python's or an installed package's."""
    return file.endswith(".py") and not file.startswith(_library_folders())


def file_of(module: object) -> str:
    with suppress(AttributeError, KeyError):
        # Not getattr, which would make a lazy module import everything.
        return str(object.__getattribute__(module, "__dict__")["__file__"])
    return ""


def module_files() -> dict[str, str | None]:
    """Where the user's own modules are; `None` for the packages above them."""
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        if is_users(file := file_of(module)) and name != "__main__":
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


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with a module now, or else if and when something imports it."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._callback(module)

            spec.loader.exec_module = execute_and_call
        return spec  # type: ignore[no-any-return]
