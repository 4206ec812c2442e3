"""The one event loop on which a host awaits its object's coroutines."""

import asyncio
import warnings
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar

from remoteobj._host.lasting_task import Job, LastingTask
from remoteobj._wire.system import renew_epoll

T = TypeVar("T")

_PAUSE_SECONDS = 0.001


class EventLoop:
    """The loop is the process's own, unless it is `in_caller`.

    Once a coroutine raises an `interruption`, the others are cancelled and that is raised.
    """

    def __init__(
        self, in_caller: bool, interruption: type[BaseException], on_start: Callable[[], None]
    ) -> None:
        self._loop = _beside_any_loop(asyncio.new_event_loop) if in_caller else _loop_of_process()
        self._tasks: dict[int, LastingTask] = {}  # By the id of their context.
        self.busy: list[LastingTask] = []  # Those of the command.
        self._earlier_tasks: set[asyncio.Task[Any]] = set()
        self._interruption, self._on_start, self._ran_at = interruption, on_start, 0.0
        self._jobs_left = 0
        self._interrupted_by: BaseException | None = None

    def run(self, work: Sequence[tuple[Context, Coroutine[Any, Any, Any]]]) -> list[Job]:
        """Await each coroutine in the task of its context, and all of them together."""
        return _beside_any_loop(lambda: self._run(work))

    def _run(self, work: Sequence[tuple[Context, Coroutine[Any, Any, Any]]]) -> list[Job]:
        tasks, jobs = [self._task_of(context) for context, _ in work], [Job(c) for _, c in work]
        self._earlier_tasks = asyncio.all_tasks(self._loop)
        self._loop.call_soon(self._on_start)
        try:
            self.busy, self._jobs_left, self._interrupted_by = tasks, len(jobs), None
            for task, job in zip(tasks, jobs, strict=True):
                task.start(job)
            while self._jobs_left:
                self._loop.run_forever()
                if self._interrupted_by:
                    raise self._interrupted_by
            return jobs
        finally:
            self._cancel()  # If it was interrupted, it must not go on beside the next command.
            while left := sum(task.job is not None for task in tasks):
                self._jobs_left = left
                self._loop.run_forever()
            self.busy, self._interrupted_by = [], None

    def _task_of(self, context: Context) -> LastingTask:
        found = self._tasks.get(id(context))
        if found is None or found.task.done():
            found = self._tasks[id(context)] = LastingTask(self._loop, context, self._note_end)
        return found

    def _note_end(self, job: Job) -> None:
        self._jobs_left -= 1
        if isinstance(job.error, self._interruption):
            self._interrupted_by = job.error
        if self._interrupted_by or not self._jobs_left:
            self._loop.call_soon(self._loop.stop)  # After the first step of the tasks that it made.

    def _cancel(self) -> None:
        for task in self.busy:
            task.cancel()

    def is_cancelling(self) -> bool:
        return any(task.job and task.job.is_cancelled for task in self.busy)

    def cancel_if_waiting(self) -> bool:
        """For a signal handler. Return False if the command is busy in code that does not await."""
        if not (busy := self.busy):
            return False
        if (running := asyncio.current_task(self._loop)) and self._is_commands(running):
            return False
        # Unless the next command has begun by then.
        self._loop.call_soon_threadsafe(lambda: self._cancel() if self.busy is busy else None)
        return True

    def _is_commands(self, task: asyncio.Task[Any]) -> bool:
        for lasting in self._tasks.values():
            if lasting.task is task:
                return bool(lasting.job and lasting.job.is_running)
        return task not in self._earlier_tasks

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
            _beside_any_loop(self._close)

    def _close(self) -> None:
        try:
            for each in self._tasks.values():
                each.close()
            ending = self._loop.create_task(self._end_tasks())
            ending.add_done_callback(lambda _: self._loop.stop())
            while not ending.done():
                self._loop.run_forever()
            ending.result()
        finally:
            self._loop.close()

    async def _end_tasks(self) -> None:
        lasting = {each.task for each in self._tasks.values()}
        others = asyncio.all_tasks() - {asyncio.current_task()} | lasting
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
