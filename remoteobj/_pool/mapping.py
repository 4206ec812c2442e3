"""A pool's `map` and `amap`, which give results in order and use bounded memory.

The items may be endless, so only a *window* of them is in progress. An item enters the window when
it is submitted, and leaves when its result is given to the user.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from remoteobj._proxy.stream import collect_in_loop
from remoteobj._workers import aio
from remoteobj._workers.call import LOST
from remoteobj._workers.wait import block
from remoteobj._workers.worker import Call

_MOST_UNANSWERED_PER_REPLICA = 2  # One is running, and one is ready to follow it.
_MOST_IN_WINDOW_PER_REPLICA = 4  # This also counts the results that wait for an earlier result.


class Window:
    """The state of one map.

    Args:
        submit: Makes and sends the call for an item.
        replicas: The size of the pool.
        return_exceptions: Whether an item's error is given in place of its result, or raised.
    """

    def __init__(
        self, submit: Callable[[Any], Call], replicas: int, return_exceptions: bool
    ) -> None:
        self._submit = submit
        self._replicas = replicas
        self._return_exceptions = return_exceptions
        self._calls: deque[Call] = deque()  # One for each item in the window, in order.
        self._has_more_items = True
        # What the iterator of items has raised. It is raised again after the earlier results.
        self._items_error: Exception | None = None

    def __del__(self) -> None:
        """If the user's loop was left early, nobody will collect the remaining calls."""
        for call in self._calls:
            call.abandon()

    def results(self, items: Iterator[Any]) -> Iterator[Any]:
        while self._calls or self._has_more_items:
            if self._can_take_item():
                try:
                    item = next(items)
                except Exception as error:
                    self._end_items(error)
                else:
                    self._calls.append(self._submit(item))
            else:
                waiting = self._calls_to_wait_for()
                block(waiting, min(1, len(waiting)), math.inf)
            yield from self._ready_results()

    async def async_results(self, items: Iterator[Any] | AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            while self._calls or self._has_more_items:
                if self._can_take_item():
                    try:
                        item = next(items) if isinstance(items, Iterator) else await anext(items)
                    except Exception as error:
                        self._end_items(error)
                    else:
                        self._calls.append(self._submit(item))
                else:
                    waiting = self._calls_to_wait_for()
                    await aio.block(waiting, min(1, len(waiting)), math.inf)
                for result in self._ready_results():
                    yield result
        except asyncio.CancelledError:
            for call in self._calls:
                if call.options.cancel_with_task:
                    call.worker.cancel(call)
            raise

    def _unanswered(self) -> list[Call]:
        return [call for call in self._calls if not call.done]

    def _can_take_item(self) -> bool:
        return (
            self._has_more_items
            and len(self._calls) < _MOST_IN_WINDOW_PER_REPLICA * self._replicas
            and len(self._unanswered()) < _MOST_UNANSWERED_PER_REPLICA * self._replicas
        )

    def _calls_to_wait_for(self) -> list[Call]:
        """Return the calls of which one must finish next. None must, if a result is ready."""
        unanswered = self._unanswered()
        return [] if self._calls[0].done else unanswered

    def _end_items(self, error: Exception) -> None:
        if type(error) not in (StopIteration, StopAsyncIteration):
            self._items_error = error
        self._has_more_items = False

    def _ready_results(self) -> Iterator[Any]:
        while self._calls and self._calls[0].done:
            yield self._outcome(self._calls.popleft())
        if self._items_error and not self._calls:
            raise self._items_error

    def _outcome(self, call: Call) -> Any:
        """Return an item's result. Return its error if the user has asked for that, or raise it."""
        if call.error is None or not self._return_exceptions or not _is_fault_of_item(call):
            return collect_in_loop(call)
        call.mark_read()
        return call.error


def _is_fault_of_item(call: Call) -> bool:
    """Return False for a failure of the pool's, which must not pass for a verdict on the item."""
    if call.state is not LOST:
        return True
    return call.connection is not None and call.connection.was_crashed_by(call)
