"""The functions that `trl.isolated` runs in a worker, to describe an env and to call its methods.

They have a module of their own so that workers import none of the caller's code. They use plain
`getattr`, because a dotted path would also find the attributes of what the env wraps, and TRL does
not see those.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from remoteobj._errors import RemoteObjError
from remoteobj._host.describing import Routine, describe_routine
from remoteobj.compat._trl.attribute_copies import Copy, NoCopy, copy_value


class CheckedParameter(NamedTuple):
    """As much of a parameter as Python needs to accept or refuse the arguments of a call."""

    name: str
    kind: Any  # As in `inspect.Parameter`.
    has_default: bool


class MethodDescription(NamedTuple):
    """What the caller needs to make a method that TRL cannot tell from the env's."""

    # The function's `__name__`. The model calls the tool by this name, even if the class has the
    # function under another name.
    function_name: str
    qualified_name: str  # Python's errors about wrong arguments use this name.
    module: str  # The module in which the method's quoted type hints are resolved.
    routine: Routine  # The docstring and the signature, from which TRL makes the tool's schema.
    # The parameters that Python checks a call against, beginning with the env. For a decorated
    # method these are the wrapper's, while `routine` has those of the wrapped function.
    checked_parameters: list[CheckedParameter]


class EnvDescription(NamedTuple):
    """Describes the env's class, which the caller may not have imported."""

    module: str
    name: str
    doc: str | None
    methods: dict[str, MethodDescription]  # By the name under which the class has each.


class ToolResult(NamedTuple):
    """What a tool returned, in a form that always arrives in the caller."""

    value: Copy | NoCopy
    text: str | None  # What TRL would show to the model. It is used if `value` cannot be loaded.


def describe_env(env: Any) -> EnvDescription:
    """Describe the methods that TRL finds: the public methods, except for class methods."""
    cls = type(env)
    methods = {}
    for name, function in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            methods[name] = _describe_method(name, function, getattr(env, name))
    return EnvDescription(
        module=cls.__module__, name=cls.__name__, doc=cls.__doc__, methods=methods
    )


def _describe_method(name: str, function: Any, method: Any) -> MethodDescription:
    """Describe the attribute `name`, which is `function` on the class and `method` on the env."""
    parameters = []
    if inspect.ismethod(method):
        function = method.__func__
    else:
        # A static method does not take the env, but the caller's stand-in for it does.
        parameters.append(CheckedParameter("_env", inspect.Parameter.POSITIONAL_ONLY, False))

    signature = inspect.signature(function, follow_wrapped=False)
    for parameter in signature.parameters.values():
        has_default = parameter.default is not parameter.empty
        parameters.append(CheckedParameter(parameter.name, parameter.kind, has_default))
    return MethodDescription(
        function_name=getattr(method, "__name__", name),
        qualified_name=getattr(method, "__qualname__", name),
        module=function.__module__,
        routine=describe_routine(method),
        checked_parameters=parameters,
    )


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(env, name)(*args, **kwargs)


def use_tool(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a tool. Return a `ToolResult`, or a coroutine for one, which the worker then awaits.

    This is not an `async def`, because a plain tool may run an event loop of its own.
    """
    with _as_ordinary_errors():
        result = call(env, name, *args, **kwargs)
    if inspect.iscoroutine(result):
        return _await_tool(result)
    return _pack_result(result)


async def _await_tool(coroutine: Awaitable[Any]) -> ToolResult:
    with _as_ordinary_errors():
        result = await coroutine
        return _pack_result(result)


@contextmanager
def _as_ordinary_errors() -> Iterator[None]:
    """Raise a `RuntimeError` in place of a tool's error that the caller would misread."""
    try:
        yield
    except RemoteObjError as error:  # From a proxy that the env has, so not about this worker.
        raise RuntimeError(str(error)) from error
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


def _pack_result(result: Any) -> ToolResult:
    text = None
    # TRL uses a list as it is, and a string always arrives. So neither needs a text.
    if not isinstance(result, list) and type(result) is not str:
        with suppress(Exception):  # A reward function can use a result whose `str` fails.
            text = str(result)
    return ToolResult(value=copy_value(result), text=text)
