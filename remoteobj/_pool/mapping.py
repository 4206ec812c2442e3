"""A pool's `map` and `amap`."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from remoteobj._proxy.stream import collect_in_loop
from remoteobj._workers import aio
from remoteobj._workers.call import LOST, Call
from remoteobj._workers.wait import block

# For each replica, this many items are unanswered, and this many not yet handed out.
_QUEUED, _AHEAD = 2, 4


class Window:
    """The calls for the items that have been taken, and whose results have not been given."""

    def __init__(
        self, submit: Callable[[Any], Call], replicas: int, return_exceptions: bool
    ) -> None:
        self._submit = submit
        self._replicas = replicas
        self._return_exceptions = return_exceptions
        self._calls: deque[Call] = deque()
        self._has_more = True
        self._failure: Exception | None = None  # Raised in its turn, after the earlier results.

    def __del__(self) -> None:
        """The loop was left early, and nobody will collect the rest."""
        for call in self._calls:
            call.abandon()

    def results(self, items: Iterator[Any]) -> Iterator[Any]:
        while self._calls or self._has_more:
            if (waiting := self._to_wait_for()) is not None:
                block(waiting, min(1, len(waiting)), math.inf)
            else:
                try:
                    item = next(items)
                except Exception as error:
                    self._end(error)
                else:
                    self._calls.append(self._submit(item))
            yield from self._ready()

    async def async_results(self, items: Iterator[Any] | AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            while self._calls or self._has_more:
                if (waiting := self._to_wait_for()) is not None:
                    await aio.block(waiting, min(1, len(waiting)), math.inf)
                else:
                    try:
                        item = next(items) if isinstance(items, Iterator) else await anext(items)
                    except Exception as error:
                        self._end(error)
                    else:
                        self._calls.append(self._submit(item))
                for result in self._ready():
                    yield result
        except asyncio.CancelledError:
            for call in self._calls:
                if call.options.cancel_with_task:
                    call.worker.cancel(call)
            raise

    def _to_wait_for(self) -> list[Call] | None:
        """`None` if there is room for another item."""
        waiting = [call for call in self._calls if not call.done]
        is_full = (
            len(self._calls) >= _AHEAD * self._replicas or len(waiting) >= _QUEUED * self._replicas
        )
        if self._has_more and not is_full:
            return None
        return [] if self._calls[0].done else waiting

    def _end(self, error: Exception) -> None:
        is_end = type(error) in (StopIteration, StopAsyncIteration)
        self._has_more, self._failure = False, None if is_end else error

    def _ready(self) -> Iterator[Any]:
        while self._calls and self._calls[0].done:
            yield self._outcome(self._calls.popleft())
        if self._failure and not self._calls:
            raise self._failure

    def _outcome(self, call: Call) -> Any:
        """The pool's own failure is always raised, or it would pass for a verdict on the item."""
        is_pools_failure = call.state is LOST and not call.has_crashed
        if call.error is None or is_pools_failure or not self._return_exceptions:
            return collect_in_loop(call)
        call.mark_read()
        return call.error
