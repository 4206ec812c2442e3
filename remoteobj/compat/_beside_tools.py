"""What `trl.isolated` runs in workers. Kept apart so that those import none of the caller's side.

These use plain `getattr`: a path would also find what the env wraps, which TRL does not see.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from remoteobj._errors import RemoteObjError
from remoteobj._host.describing import Routine, describe_routine


class Method(NamedTuple):
    own_name: str  # The model calls it by this, also if the class has it under another.
    module: str
    routine: Routine


class EnvClass(NamedTuple):
    module: str
    name: str
    doc: str | None
    methods: dict[str, Method]


def describe_env(env: Any) -> EnvClass:
    """With the methods that TRL finds: those that are public, but no class methods."""
    kind, methods = type(env), {}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            method = getattr(env, name)
            own_name = getattr(method, "__name__", name)
            methods[name] = Method(own_name, function.__module__, describe_routine(method))
    return EnvClass(kind.__module__, kind.__name__, kind.__doc__, methods)


class Uncalled(NamedTuple):
    """The reply in place of a method, which would arrive bound to a copy of its env."""

    is_async: bool


def read(env: Any, name: str) -> Any:
    value = getattr(env, name)
    if callable(value) and not isinstance(value, type):
        return Uncalled(inspect.iscoroutinefunction(value))
    return value


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(env, name)(*args, **kwargs)


def use_tool(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Not `async def`, because a plain tool may run an event loop of its own."""
    with _as_ordinary_errors():
        result = call(env, name, *args, **kwargs)
    return _awaited(result) if inspect.iscoroutine(result) else _for_the_model(result)


async def _awaited(result: Awaitable[Any]) -> Any:
    with _as_ordinary_errors():
        return _for_the_model(await result)


@contextmanager
def _as_ordinary_errors() -> Iterator[None]:
    try:
        yield
    except RemoteObjError as error:  # From a proxy that the env has, so not about this worker.
        raise RuntimeError(str(error)) from error
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


def _for_the_model(result: Any) -> Any:
    """TRL takes a list as it is, and shows the rest as text, so that need not be picklable."""
    return result if isinstance(result, list) or _is_plain(result) else str(result)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes)
