"""Looks at the program around this library: the modules that it has imported, and its stack.

The library adapts to NumPy, torch and many others, but never imports one just to find out whether
it is in use. That would be slow, and the module may not be installed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NamedTuple

# The modules whose frames can come between the user's line and `users_line`.
_NOT_THE_USERS = "remoteobj.", "asyncio.", "contextlib"


def imported(name: str) -> Any:
    """The module of that name, or `None` if the program has not imported it.

    The result is also `None` if the program has blocked the module, or put a mock in its place.
    """
    module = sys.modules.get(name)
    if issubclass(type(module), ModuleType) and file_of(module):
        return module
    return None


def file_of(module: object) -> str:
    """A module's `__file__`, or an empty string if it has none."""
    with suppress(AttributeError, KeyError):
        # This avoids `getattr`, which would make a lazy module import everything.
        return str(object.__getattribute__(module, "__dict__")["__file__"])
    return ""


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with a module now, or else if and when something imports it."""
    module = imported(name)
    if module:
        callback(module)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher:
    """A finder for `sys.meta_path` that calls back once one module has been executed.

    It leaves the finding to the finders after it, and then wraps the loader that they chose.
    """

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target)
            if spec:
                if spec.loader:
                    self._wrap(spec.loader)
                return spec
        return None

    def _wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name:  # A loader may serve other modules too.
                self._callback(module)

        loader.exec_module = execute_and_call_back


def frames() -> Iterator[FrameType]:
    """The frames of this thread's stack, from the one that iterates to the outermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class Line(NamedTuple):
    """A line of the user's program."""

    filename: str
    lineno: int
    module: str | None


def users_line() -> Line:
    """The line from which the user's code has called this library."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
