"""Which results of `live` stay in the worker. These functions return the replies."""

from __future__ import annotations

import sys
from collections.abc import Callable, MappingView
from enum import Enum
from types import CoroutineType
from typing import Any

from remoteobj._wire.serialize import ATOMS

_CO_COROUTINE = 0x80
# By module, for a value can be of these only if that is imported.
_UNCHANGING = {
    "builtins": ("int", "float", "complex", "str", "bytes", "range"),
    "datetime": ("date", "time", "timedelta", "tzinfo"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "numpy": ("number", "bool_", "datetime64", "dtype"),
    "pathlib": ("PurePath",),
    "uuid": ("UUID",),
}


class Itself:
    """This class is the reply in place of the object that the command was for."""


class Stay:
    """Has the host keep `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value


def cannot_change(value: Any) -> bool:
    if (kind := type(value)) in ATOMS or issubclass(kind, Enum):
        return True
    if issubclass(kind, type):
        return issubclass(value, BaseException)
    if issubclass(kind, (tuple, frozenset)):
        return not getattr(value, "__dict__", None) and all(map(cannot_change, value))
    return any(
        issubclass(kind, getattr(sys.modules[module], name))
        and not (module == "builtins" and hasattr(value, "__dict__"))
        for module, names in _UNCHANGING.items()
        if sys.modules.get(module)
        for name in names
    )


def is_async(value: Any) -> bool:
    """Whether it is an `async def` function or method, without importing `inspect`."""
    is_routine = type(value).__name__ in ("function", "method")
    return is_routine and bool(getattr(value, "__code__", _NO_CODE).co_flags & _CO_COROUTINE)


_NO_CODE = is_async.__code__


def begin_async_loop(obj: Any) -> Any:
    """`aiter`, which Python 3.9 lacks."""
    return type(obj).__aiter__(obj)


def itself(obj: Any) -> Any:
    return obj


def read(obj: Any, function: Callable[..., Any], /, *args: Any) -> Any:
    """For `function(obj, *args)`, which gives a part of the object."""
    return _as_read(obj, function(obj, *args))


def read_awaited(obj: Any, name: str, /, *args: Any) -> Any:
    async def read() -> Any:
        return _as_read(obj, await getattr(obj, name)(*args))

    return read()


def _as_read(obj: Any, value: Any) -> Any:
    return value if cannot_change(value) else Itself if value is obj else Stay(value)


def operate(obj: Any, function: Callable[..., Any], /, *args: Any) -> Any:
    return as_result(obj, function, function(obj, *args))


def operate_reflected(obj: Any, function: Callable[..., Any], other: Any) -> Any:
    return as_result(obj, function, function(other, obj))


def as_result(obj: Any, function: Any, value: Any) -> Any:
    """For what a call of `function` has returned."""
    if (kind := type(value)) in ATOMS:
        return value
    if value is obj:
        return Itself
    if kind is CoroutineType:
        return _as_awaited_result(obj, function, value)
    stays = (
        issubclass(type(function), type)
        or issubclass(kind, MappingView)  # Only cloudpickle can copy one, and with all its values.
        or any(
            getattr(function, "__self__", None) is cls for cls in kind.__mro__
        )  # A class method.
        or any(hasattr(kind, name) for name in ("__enter__", "__aenter__", "__next__", "__anext__"))
    )
    return Stay(value) if stays and not cannot_change(value) else value


async def _as_awaited_result(obj: Any, function: Any, coroutine: Any) -> Any:
    return as_result(obj, function, await coroutine)
