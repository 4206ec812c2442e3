"""The one event loop on which a host awaits its object's coroutines."""

import asyncio
import contextvars
import warnings
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from remoteobj._wire.system import renew_epoll

T = TypeVar("T")

_PAUSE_SECONDS = 0.001


class EventLoop:
    """The loop is the process's own, unless it is `in_caller`."""

    def __init__(self, in_caller: bool, on_start: Callable[[], None]) -> None:
        self._loop = _beside_any_loop(asyncio.new_event_loop) if in_caller else _loop_of_process()
        self._context = contextvars.copy_context()  # Shared, as by an object's plain methods.
        self.task: asyncio.Task[Any] | None = None  # That of the command.
        self._earlier_tasks: set[asyncio.Task[Any]] = set()
        self._on_start, self._ran_at = on_start, 0.0

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return _beside_any_loop(lambda: self._run(coroutine))

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        self._earlier_tasks = asyncio.all_tasks(self._loop)
        self._loop.call_soon(self._on_start)
        task = self.task = self._loop.create_task(coroutine, context=self._context)
        try:
            return self._loop.run_until_complete(task)
        finally:
            self.task = None
            if task.cancel():  # It was interrupted, and must not go on beside the next command.
                self._loop.run_until_complete(asyncio.wait([task]))

    def cancel_if_waiting(self) -> bool:
        """For a signal handler. Return False if the command is busy in code that does not await."""
        if self.task is None:
            return False
        if (busy := asyncio.current_task(self._loop)) and busy not in self._earlier_tasks:
            return False
        self._loop.call_soon_threadsafe(self.task.cancel)
        return True

    def wake(self) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # It is closed.
            self._loop.call_soon_threadsafe(lambda: None)

    def run_while_idle(self, watch: Callable[..., Callable[[], None]]) -> float | None:
        """Let the object's own tasks go on, until `watch` tells of the next command.

        That takes longer than a small command does. So a loop that has just run and has nothing
        ready sits out. Return for how long the worker may wait before it calls this again.
        """
        if self._loop.is_closed():
            return None
        if getattr(self._loop, "_ready", True) or monotonic() > self._ran_at + _PAUSE_SECONDS:
            unwatch = watch(self._loop, callback=self._loop.stop)
            try:
                self._loop.run_forever()
            finally:
                unwatch()
            self._ran_at = monotonic()
        return _PAUSE_SECONDS

    def descriptors(self) -> list[int]:
        """Those of the loop itself: its epoll, and the sockets by which it is woken."""
        parts = (getattr(self._loop, name, None) for name in ("_selector", "_ssock", "_csock"))
        return [part.fileno() for part in parts if part and hasattr(part, "fileno")]

    def leave_to_source(self) -> None:
        """In a copy of the worker: put new ones under the same numbers."""
        asyncio.set_event_loop(self._loop)
        if len(fds := self.descriptors()) == 3:
            renew_epoll(*fds)

    def close(self) -> None:
        if not self._loop.is_closed():
            try:
                self.run(self._end_tasks())
            finally:
                _beside_any_loop(self._loop.close)

    async def _end_tasks(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


def _beside_any_loop(function: Callable[[], T]) -> T:
    """Call it on another thread if this one is running a loop, for a thread can run only one.

    On Windows, even making or closing a second would leave the first deaf to Ctrl-C.
    """
    if asyncio._get_running_loop() is None:
        return function()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _loop_of_process() -> asyncio.AbstractEventLoop:
    """A plain `__init__` may have tied its connections to that loop already."""
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        if not (loop := asyncio.get_event_loop()).is_closed() and not loop.is_running():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
