"""What `trl.isolated` runs in workers. Kept apart so that those import none of the caller's side.

These use plain `getattr`: a path would also find what the env wraps, which TRL does not see.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from remoteobj._errors import RemoteObjError
from remoteobj._host.describing import Routine, describe_routine
from remoteobj.compat._trl.attribute_copies import Copy, NoCopy, copy_value


class Parameter(NamedTuple):
    name: str
    kind: Any
    has_default: bool


class Method(NamedTuple):
    own_name: str  # The model calls it by this, also if the class has it under another.
    qualified_name: str  # Python's errors about wrong arguments use this.
    module: str
    routine: Routine
    # What Python checks a call against, the env first. For a decorated method, the wrapper's.
    checked_parameters: list[Parameter]


class EnvClass(NamedTuple):
    module: str
    name: str
    doc: str | None
    methods: dict[str, Method]


class ToolResult(NamedTuple):
    value: Copy | NoCopy
    text: str | None  # What TRL would show to the model, in case the value does not arrive.


def describe_env(env: Any) -> EnvClass:
    """Describe the methods that TRL finds: those that are public, but no class methods."""
    kind = type(env)
    methods = {}
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            methods[name] = _describe_method(name, function, getattr(env, name))
    return EnvClass(kind.__module__, kind.__name__, kind.__doc__, methods)


def _describe_method(name: str, function: Any, method: Any) -> Method:
    parameters = []
    if inspect.ismethod(method):
        function = method.__func__
    else:  # A static method does not take the env, but the caller's stand-in for it does.
        parameters.append(Parameter("_env", inspect.Parameter.POSITIONAL_ONLY, False))
    for each in inspect.signature(function, follow_wrapped=False).parameters.values():
        parameters.append(Parameter(each.name, each.kind, each.default is not each.empty))
    return Method(
        own_name=getattr(method, "__name__", name),
        qualified_name=getattr(method, "__qualname__", name),
        module=function.__module__,
        routine=describe_routine(method),
        checked_parameters=parameters,
    )


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(env, name)(*args, **kwargs)


def use_tool(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Not `async def`, because a plain tool may run an event loop of its own."""
    with _as_ordinary_errors():
        result = call(env, name, *args, **kwargs)
    if inspect.iscoroutine(result):
        return _await_tool(result)
    return _pack_result(result)


async def _await_tool(result: Awaitable[Any]) -> ToolResult:
    with _as_ordinary_errors():
        return _pack_result(await result)


@contextmanager
def _as_ordinary_errors() -> Iterator[None]:
    try:
        yield
    except RemoteObjError as error:  # From a proxy that the env has, so not about this worker.
        raise RuntimeError(str(error)) from error
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


def _pack_result(result: Any) -> ToolResult:
    text = None
    # TRL takes a list as it is, and a string always arrives.
    if not isinstance(result, list) and type(result) is not str:
        with suppress(Exception):  # A reward function has no need of the text.
            text = str(result)
    return ToolResult(copy_value(result), text)
