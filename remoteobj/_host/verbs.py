"""What each command does to an object. A command is a verb, a dotted path, and arguments."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

from remoteobj._host.live import Itself, as_result
from remoteobj._host.paths import get_path, has_path, set_path
from remoteobj._wire.exceptions import Failure

Verb = Literal[
    "call", "get", "set", "hasattr", "apply",
    "ref", "stream",  # Like "call", but the result stays in the worker.
    "invoke",  # For `live`: "call", of the object itself if the path is empty.
    "iterate", "lookup",  # For `obj`: "stream" over the object itself, and "get".
    "next", "end", "release",  # On what has stayed.
    "build", "setup", "copy", "close",
]  # fmt: skip
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Arguments = tuple[Args, Kwargs]

CALLING = frozenset(["call", "ref", "stream", "invoke"])
_DESCRIPTIONS = {
    "build": "start-up",
    "setup": "start-up",
    "copy": "copying",
    "lookup": "get({})",
    "iterate": "iter()",
    "next": "the next item of {}()",
    "end": "closing the stream of {}()",
    **dict.fromkeys([*CALLING, "close"], "{}()"),
}


class Method(NamedTuple):
    """The reply to a "lookup" of something that is to be called where it is."""

    is_of_class: bool  # So it will still be a method next time.


def run(obj: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    if verb == "invoke":
        function = get_path(obj, path) if path else obj
        return as_result(obj, function, function(*args, **kwargs))
    if verb in CALLING:
        return get_path(obj, path)(*args, **kwargs)
    if verb == "get":
        return get_path(obj, path)
    if verb == "set":
        return set_path(obj, path, *args)
    if verb == "hasattr":
        return has_path(obj, path)
    if verb == "lookup":
        return _look_up(obj, path)
    if verb == "iterate":
        return obj
    function, *others = args
    return function(obj, *others, **kwargs)


def describe(verb: Verb, path: str) -> str:
    """A command as error messages name it."""
    if verb == "invoke" and not path:
        return "a call of a live value"
    return _DESCRIPTIONS.get(verb, verb + "({})").format(path)


def _look_up(obj: Any, name: str) -> Any:
    import inspect  # Here, because most workers start without it.

    value = get_path(obj, name)
    is_wrapper = callable(value) and hasattr(value, "__wrapped__") and not isinstance(value, type)
    if not (inspect.isroutine(value) or is_wrapper or isinstance(value, functools.partial)):
        return value
    return Method(callable(getattr(type(obj), name, None)))


def call_itself(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`operator.call`, which Python 3.9 lacks."""
    return function(*args, **kwargs)


def close_object(obj: Any) -> Any:
    if has_path(obj, "close") and callable(close := get_path(obj, "close")):
        return close()
    return None


def as_array(obj: Any, dtype: Any = None, copy: Any = None) -> Any:
    import numpy as np

    return np.asarray(obj, dtype)


def enter(obj: Any) -> Any:
    if hasattr(type(obj), "__enter__"):
        value = obj.__enter__()
        return Itself if value is obj else value
    if hasattr(type(obj), "__aenter__"):
        return _enter_async(obj)
    raise TypeError(f"a {type(obj).__name__} is no context manager")


async def _enter_async(obj: Any) -> Any:
    value = await obj.__aenter__()
    return Itself if value is obj else value


def leave(obj: Any, failure: Failure | None) -> Any:
    if hasattr(type(obj), "__enter__"):
        return obj.__exit__(*_exception_of(failure))
    return leave_async(obj, failure)


async def leave_async(obj: Any, failure: Failure | None) -> Any:
    return await obj.__aexit__(*_exception_of(failure))


def _exception_of(failure: Failure | None) -> tuple[Any, Any, Any]:
    if failure is None:
        return None, None, None
    return type(failure.error), failure.error, failure.error.__traceback__
