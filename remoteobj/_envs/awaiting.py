"""Letting one body of code serve both plain envs and those with `async def` methods.

A function that calls the env returns its value or else a coroutine, and so do the functions above
it. The shard awaits those of all its envs together.
"""

from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from inspect import iscoroutinefunction
from types import CoroutineType, coroutine
from typing import Any

from remoteobj._host.host import Host
from remoteobj._wire.exceptions import Failure

Enter = Callable[[int], None]

_METHODS = "load", "reset", "step", "close"


def has_async_methods(env: Any) -> bool:
    return any(iscoroutinefunction(getattr(type(env), name, None)) for name in _METHODS)


def then(value: Any, function: Callable[[Any], Any]) -> Any:
    """`function(value)`; or, if `value` is a coroutine, a coroutine for that."""
    return _later(value, function) if type(value) is CoroutineType else function(value)


async def _later(pending: Any, function: Callable[[Any], Any]) -> Any:
    return await settled(function(await pending))


async def settled(value: Any) -> Any:
    return await value if type(value) is CoroutineType else value


def await_all(host: Host, waiting: dict[int, tuple[Context, Any]], enter: Enter) -> dict[int, Any]:
    """Await a coroutine for each of some envs. Return each one's value, or its `Failure`."""
    work = [(context, _as_env(env, each, enter)) for env, (context, each) in waiting.items()]
    runs = zip(waiting, host.await_all(work))
    return {env: run.value if run.error is None else Failure(run.error) for env, run in runs}


async def _as_env(env: int, inner: Coroutine[Any, Any, Any], enter: Enter) -> Any:
    return await _entering(env, inner, enter)


@coroutine
def _entering(env: int, inner: Coroutine[Any, Any, Any], enter: Enter) -> Generator[Any, Any, Any]:
    """Other envs run whenever `inner` waits, so `enter` is told each time that it goes on."""
    resume, value = inner.send, None
    while True:
        enter(env)
        try:
            waits_for = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = inner.send, (yield waits_for)
        except BaseException as error:
            resume, value = inner.throw, error
