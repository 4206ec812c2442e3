"""`LastingTask`: the one asyncio task in which all of an object's coroutines run, one at a time.

A new task for each command would be simpler. But what one command enters, such as an anyio cancel
scope, may only be left by the task that entered it, and the command that leaves it comes later.

Between commands the task is hidden from `asyncio.all_tasks`. Otherwise code that waits for all
tasks would wait for ever.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from typing import Any


@dataclass
class CoroutineRun:
    """One coroutine that a `LastingTask` is to await, and its outcome."""

    coroutine: Coroutine[Any, Any, Any]
    value: Any = None
    error: BaseException | None = None
    is_running: bool = False
    is_cancelled: bool = False


class LastingTask:
    """Awaits each run that is given to `start`, in `context`, and then passes it to `on_end`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: Context,
        on_end: Callable[[CoroutineRun], None],
    ) -> None:
        self.run: CoroutineRun | None = None  # From `start` until the run has ended.
        self._loop = loop
        self._on_end = on_end
        self._is_closed = False
        self._cancel_count = 0  # How often `cancel` has cancelled the task during this run.
        self._wake_up: asyncio.Future[None] = loop.create_future()
        self.task = _create_task(loop, self._serve(), context)
        self.task.add_done_callback(lambda _: self._end_run())
        # A fork of the caller drops the pending task, as does a worker whose copies go on.
        self.task._log_destroy_pending = False  # type: ignore[attr-defined]

    def start(self, run: CoroutineRun) -> None:
        """Have the task await `run` as soon as the loop runs."""
        self.run = run
        asyncio._register_task(self.task)
        if not self._wake_up.done():
            self._wake_up.set_result(None)

    def cancel(self) -> None:
        """Cancel the present run. The task lives on."""
        run = self.run
        if run is None:
            return
        run.is_cancelled = True
        if run.is_running:
            self._cancel_count += 1
            self.task.cancel()

    def close(self) -> None:
        """Have the task end."""
        self._is_closed = True
        self.task.cancel()

    async def _serve(self) -> None:
        while not self._is_closed:
            run = self.run
            if run is None:
                await self._wait_for_run()
                continue
            if not run.is_cancelled:
                try:
                    run.is_running = True
                    run.value = await run.coroutine
                except BaseException as error:
                    run.error = error
                self._undo_cancels()
            self._end_run()
            del run  # Its value may be large.

    def _undo_cancels(self) -> None:
        """Keep the next run from finding its task cancelled, as `asyncio.timeout` would."""
        while self._cancel_count:
            self._cancel_count -= 1
            if sys.version_info >= (3, 11):
                self.task.uncancel()

    async def _wait_for_run(self) -> None:
        self._wake_up = self._loop.create_future()
        try:
            await self._wake_up
        except asyncio.CancelledError as cancel:
            # Some Pythons cannot hide the task. Then it must end if code cancels all tasks,
            # because that code goes on to wait for them.
            if not cancel.args and self.run is None and self.task in asyncio.all_tasks():
                raise
            # Otherwise a cancel scope has failed, and the task must live to leave that scope. Until
            # then anyio cancels it again in each iteration of the loop, so the loop must rest.
            self._loop.stop()

    def _end_run(self) -> None:
        run = self.run
        if run is None:
            return
        if not run.is_running:  # It was cancelled before it began.
            run.coroutine.close()
            run.error = asyncio.CancelledError()
        # Ctrl-C: no call may come between these lines.
        self.run = None
        run.is_running = False
        asyncio._unregister_task(self.task)
        self._on_end(run)


def _create_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], context: Context
) -> asyncio.Task[None]:
    """Make a task that runs in `context` itself, which the object's plain methods share."""
    if sys.version_info >= (3, 11):
        return loop.create_task(coroutine, context=context)
    return loop.create_task(_InContext(context, coroutine))


class _InContext(Coroutine[Any, Any, Any]):
    """Runs each step of a coroutine in a context. Before Python 3.11, a task always has a copy."""

    def __init__(self, context: Context, inner: Coroutine[Any, Any, Any]) -> None:
        self._context = context
        self._inner = inner

    def send(self, value: Any) -> Any:
        return self._context.run(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._context.run(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Any:
        raise TypeError("this coroutine can only be run by its task, and cannot be awaited")
