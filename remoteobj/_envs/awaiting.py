"""Lets one body of code serve both plain envs and envs with `async def` methods.

A function that calls the env returns either its value or a coroutine for that value, and so does
each function above it. `then` chains such functions. At the top, the shard awaits the coroutines of
all its envs together, so that they wait at the same time.
"""

from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from inspect import iscoroutinefunction
from types import CoroutineType, coroutine
from typing import Any

from remoteobj._host.host import Host
from remoteobj._wire.exceptions import Failure

# It is called with an env's id each time that the env's coroutine is about to run.
Enter = Callable[[int], None]

_METHODS = "load", "reset", "step", "close"


def has_async_methods(env: Any) -> bool:
    return any(iscoroutinefunction(getattr(type(env), name, None)) for name in _METHODS)


def then(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return `function(value)`. If `value` is a coroutine, return one that awaits it first."""
    if type(value) is CoroutineType:
        return _await_then(value, function)
    return function(value)


async def _await_then(pending: Any, function: Callable[[Any], Any]) -> Any:
    value = await pending
    return await await_if_needed(function(value))


async def await_if_needed(value: Any) -> Any:
    if type(value) is CoroutineType:
        return await value
    return value


def await_all(host: Host, waiting: dict[int, tuple[Context, Any]], enter: Enter) -> dict[int, Any]:
    """Await a coroutine for each of some envs, in that env's context.

    Return each env's value, or else its `Failure`.
    """
    work = [(context, _as_env(env, inner, enter)) for env, (context, inner) in waiting.items()]
    outcomes = {}
    for env, run in zip(waiting, host.await_all(work)):
        outcomes[env] = run.value if run.error is None else Failure(run.error)
    return outcomes


async def _as_env(env: int, inner: Coroutine[Any, Any, Any], enter: Enter) -> Any:
    """`_drive`, as a real coroutine, which is what the host awaits."""
    return await _drive(env, inner, enter)


@coroutine
def _drive(env: int, inner: Coroutine[Any, Any, Any], enter: Enter) -> Generator[Any, Any, Any]:
    """Do what `await inner` does. Other envs run whenever it waits, so `enter` it again after."""
    resume: Callable[[Any], Any] = inner.send
    value = None
    while True:
        enter(env)
        try:
            waits_for = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            value = yield waits_for
            resume = inner.send
        except BaseException as error:
            value = error
            resume = inner.throw
