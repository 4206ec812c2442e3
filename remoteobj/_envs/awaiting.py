"""Letting one body of code serve both plain envs and those with `async def` methods.

A function that calls the env returns its value or else a coroutine, and so do the functions above
it. The shard awaits those of all its envs together.
"""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from remoteobj._envs.global_rng import IsolatedStreams
from remoteobj._host.host import Host
from remoteobj._wire.exceptions import Failure


def then(value: Any, function: Callable[[Any], Any]) -> Any:
    """`function(value)`; or, if `value` is a coroutine, a coroutine for that."""
    return _later(value, function) if type(value) is CoroutineType else function(value)


async def _later(coroutine: Any, function: Callable[[Any], Any]) -> Any:
    return await settled(function(await coroutine))


async def settled(value: Any) -> Any:
    return await value if type(value) is CoroutineType else value


def await_all(
    host: Host, waiting: dict[int, Any], errors: dict[int, Failure], streams: IsolatedStreams | None
) -> dict[int, Any]:
    """Await a coroutine for each of some envs. Return the values, and add to `errors`."""
    import asyncio  # Here, because most workers start without it.

    async def gather() -> list[Any]:
        return await asyncio.gather(*(await_one(host, *item, streams) for item in waiting.items()))

    outcomes = dict(zip(waiting, host.awaited(gather()), strict=True))
    errors |= {env: each for env, each in outcomes.items() if type(each) is Failure}
    return {env: each for env, each in outcomes.items() if env not in errors}


async def await_one(host: Host, env: int, coroutine: Any, streams: IsolatedStreams | None) -> Any:
    try:
        return await (streams.awaited_as(env, coroutine) if streams else coroutine)
    except host.interruption:
        raise
    except BaseException as error:
        return Failure(error)
