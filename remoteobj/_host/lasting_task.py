"""The one task in which all of an object's coroutines run, in turn.

What a command enters, such as an anyio scope, may only be left by the task that entered it.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from typing import Any


@dataclass
class Job:
    """One coroutine, and its outcome."""

    coroutine: Coroutine[Any, Any, Any]
    value: Any = None
    error: BaseException | None = None
    is_running: bool = False
    is_cancelled: bool = False


class LastingTask:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, context: Context, on_end: Callable[[Job], None]
    ) -> None:
        self.job: Job | None = None
        self._loop, self._on_end, self._is_closed, self._cancels = loop, on_end, False, 0
        self._next_job: asyncio.Future[None] = loop.create_future()
        self.task = _create_task(loop, self._serve(), context)
        self.task.add_done_callback(lambda _: self._end_job())
        # A fork of the caller drops it, as does a worker whose copies go on.
        self.task._log_destroy_pending = False  # type: ignore[attr-defined]

    def start(self, job: Job) -> None:
        self.job = job
        asyncio._register_task(self.task)
        if not self._next_job.done():
            self._next_job.set_result(None)

    def cancel(self) -> None:
        """Only its present job."""
        if job := self.job:
            job.is_cancelled = True
            if job.is_running:
                self._cancels += 1
                self.task.cancel()

    def close(self) -> None:
        self._is_closed = True
        self.task.cancel()

    async def _serve(self) -> None:
        while not self._is_closed:
            if (job := self.job) is None:
                await self._wait_for_job()
                continue
            if not job.is_cancelled:
                try:
                    job.is_running = True
                    job.value = await job.coroutine
                except BaseException as error:
                    job.error = error
                while self._cancels:
                    self._cancels -= 1
                    if sys.version_info >= (3, 11):
                        self.task.uncancel()
            self._end_job()
            del job  # Its value may be large.

    async def _wait_for_job(self) -> None:
        self._next_job = self._loop.create_future()
        try:
            await self._next_job
        except asyncio.CancelledError as cancel:
            # Where it cannot be hidden from code that cancels all tasks and waits, it must end.
            if not cancel.args and self.job is None and self.task in asyncio.all_tasks():
                raise
            # Otherwise a scope has failed, which it must live to leave. anyio cancels it again at
            # every turn of the loop until then, so the loop must rest.
            self._loop.stop()

    def _end_job(self) -> None:
        if job := self.job:
            if not job.is_running:
                job.coroutine.close()
                job.error = asyncio.CancelledError()
            self.job, job.is_running = None, False
            # Or code that waits for all tasks would wait for ever.
            asyncio._unregister_task(self.task)
            self._on_end(job)


def _create_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], context: Context
) -> asyncio.Task[None]:
    """One that runs in `context` itself, which the object's plain methods share."""
    if sys.version_info >= (3, 11):
        return loop.create_task(coroutine, context=context)
    return loop.create_task(_StepsIn(context, coroutine))


class _StepsIn(Coroutine[Any, Any, Any]):
    """Before Python 3.11 a task has a context of its own. This enters another for each step."""

    def __init__(self, context: Context, inner: Coroutine[Any, Any, Any]) -> None:
        self._context, self._inner = context, inner

    def send(self, value: Any) -> Any:
        return self._context.run(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._context.run(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Any:
        raise TypeError("only its task may run this")
