"""Everything that a command can ask of a worker, as one table from each verb to its handler.

A command is a verb, a dotted path and arguments: see `protocol.py`. To add a verb:

1. Add its name to `Verb`.
2. Write its function, and add a row to `HANDLERS`.
3. In `_proxy/interface.py`, add a method that sends it and a `_sync` twin, as `hasattr` has.
4. List them in `Proxy`'s docstring and in docs/proxies.md, and run `make reference`.

A verb that acts on an `OBJECT` then also works on a `Ref`, on `pool[i]` and on `batch.envs[i]`. A
whole pool or batch needs a method of its own.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from enum import Enum, auto
from types import CoroutineType, ModuleType
from typing import Any, Literal, NamedTuple, Protocol

from remoteobj._host import live
from remoteobj._host.paths import get_path, has_path, set_path
from remoteobj._host.refs import Kept, RefTable
from remoteobj._wire.serialize import Sealed, unseal

log = logging.getLogger("remoteobj")

Verb = Literal[
    "call", "get", "set", "hasattr", "apply", "ref", "stream",
    "read", "invoke", "invoke_async", "operate", "finish",
    "next", "end",
    "build", "setup", "release", "copy", "resume", "close",
]  # fmt: skip
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Arguments = tuple[Args, Kwargs]


class Subject(Enum):
    """What a verb acts on, which decides how its function is called."""

    # `function(obj, path, args, kwargs)`, for the worker's object, a kept object or an env.
    OBJECT = auto()
    # `function(refs, number)`, for the stream that the `RefTable` keeps under that number.
    STREAM = auto()
    # `function(host, args)`. Such a command cannot be cancelled.
    WORKER = auto()


OBJECT, STREAM, WORKER = Subject  # Hot path: looking up a member of an enum is slow.


class Handler(NamedTuple):
    """How the worker runs the commands of one verb."""

    subject: Subject
    function: Callable[..., Any]
    description: str  # How error messages name such a command. `{}` stands for its path.
    # If the result always stays in the worker: keeps it under a number, and returns the reply.
    keep_result: Callable[[RefTable, int, Any], Kept] | None = None


class WorkerActions(Protocol):
    """What the verbs that act on the `WORKER` need of the `Host`, which documents each method."""

    refs: RefTable

    def build(self, factory: Callable[[], Any]) -> Any: ...

    def set_up(self, steps: Args) -> Any: ...

    def copy(self, order: Args) -> int: ...

    def resume(self) -> int: ...

    def close(self) -> None: ...


def _call(obj: Any, path: str, args: Args, kwargs: Kwargs) -> Any:
    method = get_path(obj, path)
    if not callable(method):
        raise TypeError(
            f"{path} is not callable: it is an attribute of type {type(method).__name__}. "
            "Use get() to read it, or set() to write it"
        )
    return method(*args, **kwargs)


def _get(obj: Any, path: str, args: Args, kwargs: Kwargs) -> Any:
    return get_path(obj, path)


def _set(obj: Any, path: str, args: Args, kwargs: Kwargs) -> None:
    value, create = args
    set_path(obj, path, value, create)


def _hasattr(obj: Any, path: str, args: Args, kwargs: Kwargs) -> bool:
    return has_path(obj, path)


def _apply(obj: Any, path: str, args: Args, kwargs: Kwargs) -> Any:
    function, *other_args = args
    return function(obj, *other_args, **kwargs)


def _build(host: WorkerActions, args: Args) -> Any:
    (factory,) = args
    return host.build(factory)


def _setup(host: WorkerActions, args: Args) -> Any:
    return host.set_up(args)


def _release(host: WorkerActions, args: Args) -> None:
    host.refs.release(args)


def _copy(host: WorkerActions, args: Args) -> int:
    return host.copy(args)


def _resume(host: WorkerActions, args: Args) -> int:
    return host.resume()


def _close(host: WorkerActions, args: Args) -> None:
    host.close()


HANDLERS: dict[Verb, Handler] = {
    # The commands of a proxy or a batch. The result is copied to the caller.
    "call": Handler(OBJECT, _call, "{}()"),
    "get": Handler(OBJECT, _get, "get({})"),
    "set": Handler(OBJECT, _set, "set({})"),
    "hasattr": Handler(OBJECT, _hasattr, "hasattr({})"),
    "apply": Handler(OBJECT, _apply, "apply({})"),
    # Calls whose result stays in the worker: see `refs.py`.
    "ref": Handler(OBJECT, _call, "{}()", keep_result=RefTable.keep),
    "stream": Handler(OBJECT, _call, "{}()", keep_result=RefTable.begin_stream),
    # The commands of a live value. A rule decides what is copied and what stays: see `live.py`.
    "read": Handler(OBJECT, live.read, "get({})"),
    "invoke": Handler(OBJECT, live.invoke, "{}()"),
    "invoke_async": Handler(OBJECT, live.invoke_async, "{}()"),
    "operate": Handler(OBJECT, live.operate, "{}()"),
    "finish": Handler(OBJECT, live.finish, "{}()"),
    # The commands of a stream.
    "next": Handler(STREAM, RefTable.next_item, "the next item of {}()"),
    "end": Handler(STREAM, RefTable.end_stream, "closing the stream of {}()"),
    # The commands that manage the worker.
    "build": Handler(WORKER, _build, "start-up"),
    "setup": Handler(WORKER, _setup, "start-up"),
    "release": Handler(WORKER, _release, "release({})"),
    "copy": Handler(WORKER, _copy, "copying"),
    "resume": Handler(WORKER, _resume, "copying"),
    "close": Handler(WORKER, _close, "{}()"),
}

# The verbs that call the method which their path names.
CALLING = frozenset(["call", "ref", "stream", "invoke", "invoke_async"])
# The verbs of live values.
LIVE_VERBS = frozenset(["read", "invoke", "invoke_async", "operate", "finish"])
# The verbs that prepare a new worker. If one of them fails, the worker is of no use.
STARTUP_VERBS = frozenset(["build", "setup"])


def run(obj: Any, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    """Run a command whose verb acts on an `OBJECT`. A coroutine in its result is not awaited."""
    return HANDLERS[verb].function(obj, path, args, kwargs)


def describe(verb: Verb, path: str) -> str:
    """Return the name by which error messages speak of a command."""
    if verb in LIVE_VERBS and not path:
        return "a call of a live value"
    return HANDLERS[verb].description.format(path)


def close_object(obj: Any) -> Any:
    """Call the object's `close` method if it has one, and return the result: maybe a coroutine."""
    if issubclass(type(obj), (ModuleType, type)):  # A `close` such as `os.close` is no method.
        return None
    if not has_path(obj, "close"):
        return None
    close = get_path(obj, "close")
    if not callable(close):
        return None
    return close()


def repeat_broadcast(obj: Any, broadcast: Sealed) -> Any:
    """A step of "setup": give a pool's new object a call that the pool's other objects have had.

    The call's result is dropped, because it may not be picklable and nobody waits for it.
    """
    try:
        path, args, kwargs = unseal(broadcast)
    except ReferenceError:
        log.warning("a broadcast that held a reference was not repeated after a restart")
        return None
    result = _call(obj, path, args, kwargs)
    if type(result) is CoroutineType:
        return _await_and_drop(result)
    return None


async def _await_and_drop(coroutine: Any) -> None:
    await coroutine
