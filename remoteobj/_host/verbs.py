"""What each command does to an object. A command is a verb, a dotted path, and arguments."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Literal

from remoteobj._host import live
from remoteobj._host.paths import get_path, has_path, set_path

Verb = Literal[
    "call", "get", "set", "hasattr", "apply",
    "ref", "stream",  # Like "call", but the result stays in the worker.
    "read", "invoke", "invoke_async", "operate", "finish",  # See `live.py`.
    "next", "end", "release",  # On what has stayed.
    "build", "setup", "copy", "close",
]  # fmt: skip
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Arguments = tuple[Args, Kwargs]

_PLAIN_CALLING = frozenset(["call", "ref", "stream"])
CALLING = _PLAIN_CALLING | {"invoke", "invoke_async"}
_DESCRIPTIONS = {
    "build": "start-up",
    "setup": "start-up",
    "copy": "copying",
    "read": "get({})",
    "next": "the next item of {}()",
    "end": "closing the stream of {}()",
    **dict.fromkeys([*CALLING, "operate", "finish", "close"], "{}()"),
}


def run(obj: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    if verb in _PLAIN_CALLING:
        return get_path(obj, path)(*args, **kwargs)
    if verb == "get":
        return get_path(obj, path)
    if verb in live.LIVE_VERBS:
        return live.run(obj, verb, path, args, kwargs)
    if verb == "set":
        return set_path(obj, path, *args)
    if verb == "hasattr":
        return has_path(obj, path)
    function, *others = args
    return function(obj, *others, **kwargs)


def describe(verb: Verb, path: str) -> str:
    """A command as error messages name it."""
    if verb in live.LIVE_VERBS and not path:
        return "a call of a live value"
    return _DESCRIPTIONS.get(verb, verb + "({})").format(path)


def call_itself(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`operator.call`, which Python 3.9 lacks."""
    return function(*args, **kwargs)


def close_object(obj: Any) -> Any:
    if issubclass(type(obj), (ModuleType, type)):  # A `close` such as `os.close` is no method.
        return None
    if has_path(obj, "close") and callable(close := get_path(obj, "close")):
        return close()
    return None
