"""The program around us: the modules that it has imported, and its frames."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any


def imported(name: str) -> Any:
    """`None` also if the program has blocked the module, or put a mock in its place."""
    module = sys.modules.get(name)
    return module if issubclass(type(module), ModuleType) and file_of(module) else None


def file_of(module: object) -> str:
    with suppress(AttributeError, KeyError):
        # Not getattr, which would make a lazy module import everything.
        return str(object.__getattribute__(module, "__dict__")["__file__"])
    return ""


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with a module now, or else if and when something imports it."""
    if module := imported(name):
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


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
