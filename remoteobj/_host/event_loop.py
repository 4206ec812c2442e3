"""The one event loop on which a host awaits its object's coroutines."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from inspect import CO_COROUTINE
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from remoteobj._host.lasting_task import Job, LastingTask
from remoteobj._system.descriptors import renew_epoll
from remoteobj._system.signals import deferring_ctrl_c

if TYPE_CHECKING:
    from remoteobj._host.host import Host

T = TypeVar("T")

Work = Sequence[tuple[Context, Coroutine[Any, Any, Any]]]

_PAUSE_SECONDS = 0.001
_LOOPS_CODE = "asyncio", "remoteobj._host.lasting_task", "remoteobj._host.event_loop"


class EventLoop:
    """The loop is the process's own, unless it is `in_caller`.

    Once a coroutine raises an `interruption`, the others are cancelled and that is raised.
    """

    def __init__(self, in_caller: bool, host: Host) -> None:
        self._loop = _beside_any_loop(asyncio.new_event_loop) if in_caller else _loop_of_process()
        self._in_caller, self._host = in_caller, host
        self._tasks: dict[int, LastingTask] = {}  # By the id of their context.
        self.busy: list[LastingTask] = []  # Those of the command.
        self._unwinding: list[LastingTask] = []  # Those of one that was interrupted.
        self._earlier_tasks: set[asyncio.Task[Any]] = set()
        self._jobs_left, self._is_idling, self._ran_at = 0, False, 0.0
        self._interrupted_by: BaseException | None = None
        self._paused_tasks: set[asyncio.Task[Any]] | None = None

    def run(self, work: Work) -> list[Job]:
        """Await each coroutine in the task of its context, and all of them together."""
        if self._loop.is_running():
            for _, coroutine in work:
                coroutine.close()
            raise RuntimeError(
                "an earlier async command is still running, as under a signal handler"
            )
        try:
            with deferring_ctrl_c(self.defer) if self._in_caller else nullcontext():
                return _beside_any_loop(partial(self._run, work))
        finally:
            self._raise_if_interrupted()

    def _run(self, work: Work) -> list[Job]:
        self.resume()  # For the `close` of a snapshot.
        tasks, jobs = [self._task_of(context) for context, _ in work], [Job(c) for _, c in work]
        try:
            self.busy = tasks
            self._unwind()  # If a second interrupt has cut that short.
            self._earlier_tasks, self._jobs_left = asyncio.all_tasks(self._loop), len(jobs)
            self._loop.call_soon(self._host.heed_cancel, None)  # It may have come too early.
            for task, job in zip(tasks, jobs):
                task.start(job)
            while self._jobs_left:
                self._run_until_stopped()
            return jobs
        except BaseException:  # It must not go on beside the next command.
            self._unwinding = [*{*self._unwinding, *tasks}]
            self._unwind()
            raise
        finally:
            self.busy = []

    def _unwind(self) -> None:
        for task in self._unwinding:
            task.cancel()
        while left := sum(task.job is not None for task in self._unwinding):
            self._jobs_left = left
            self._run_until_stopped()
        self._unwinding = []

    def _run_until_stopped(self) -> None:
        try:
            self._loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio lets these out of any task, but also gives them to whoever awaits that.
            if self._host.is_from_outside(error):
                raise
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        error, self._interrupted_by = self._interrupted_by, None
        if error:
            raise error

    def defer(self, error: BaseException, frame: FrameType | None) -> bool:
        """For a signal handler: raise `error` later, and say so, if it is not safe at `frame`."""
        # In the caller, under a loop of its own, ours runs on another thread.
        is_elsewhere = self._in_caller and asyncio._get_running_loop() not in (None, self._loop)
        if is_elsewhere or self._is_idling or (self.busy and not _is_in_users_coroutine(frame)):
            self._interrupted_by = error
            self._loop.call_soon_threadsafe(self._loop.stop)
            return True
        return False

    def _task_of(self, context: Context) -> LastingTask:
        found = self._tasks.get(id(context))
        if found is None or found.task.done():
            found = self._tasks[id(context)] = LastingTask(self._loop, context, self._note_end)
        return found

    def _note_end(self, job: Job) -> None:
        self._jobs_left -= 1
        if isinstance(job.error, self._host.interruption):
            self._interrupted_by = job.error
        if self._interrupted_by or not self._jobs_left:
            self._loop.call_soon(self._loop.stop)  # After the first step of the tasks that it made.

    def is_cancelling(self) -> bool:
        return any(task.job and task.job.is_cancelled for task in (*self.busy, *self._unwinding))

    def cancel_soon(self, frame: FrameType | None, on_cancel: Callable[[], None]) -> bool:
        """For a signal handler. Return False if the command is busy in code that does not await."""
        busy, running = self.busy, asyncio.current_task(self._loop)
        if not busy or (running and self._is_commands(running) and _is_in_users_coroutine(frame)):
            return False

        def cancel() -> None:
            if self.busy is busy and not self.is_cancelling():  # Or the next command has begun.
                on_cancel()
                for task in busy:
                    task.cancel()

        self._loop.call_soon_threadsafe(cancel)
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
        if self._loop.is_closed() or self._paused_tasks is not None:
            return None
        if getattr(self._loop, "_ready", True) or monotonic() > self._ran_at + _PAUSE_SECONDS:
            unwatch = watch(self._loop, callback=self._loop.stop)
            try:
                self._is_idling = True
                self._loop.run_forever()
            finally:
                self._is_idling = False
                unwatch()
            self._raise_if_interrupted()
            self._ran_at = monotonic()
        return _PAUSE_SECONDS

    def stop_idling(self) -> None:
        if self._is_idling:
            self._loop.stop()

    def descriptors(self) -> list[int]:
        """Those of the loop itself: its epoll, and the sockets by which it is woken."""
        parts = (getattr(self._loop, name, None) for name in ("_selector", "_ssock", "_csock"))
        return [part.fileno() for part in parts if part and hasattr(part, "fileno")]

    def pause(self) -> None:
        """Before a fork: let no task run while idle, and take them off asyncio's list.

        In a fork, Python 3.14 empties that list but leaves them linked to it, which corrupts it.
        """
        self._paused_tasks = asyncio.all_tasks(self._loop)
        for task in self._paused_tasks:
            asyncio._unregister_task(task)

    def resume(self) -> None:
        for task in self._paused_tasks or ():
            asyncio._register_task(task)
        self._paused_tasks = None

    def leave_to_source(self) -> None:
        """In a copy of the worker: put new ones under the same numbers."""
        asyncio.set_event_loop(self._loop)
        if len(fds := self.descriptors()) == 3:
            renew_epoll(*fds)

    def close(self) -> None:
        if not self._loop.is_closed():
            _beside_any_loop(self._close)

    def _close(self) -> None:
        self.resume()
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


def _is_in_users_coroutine(frame: FrameType | None) -> bool:
    """An exception that is raised anywhere else can make the loop forget to wake a task."""
    while frame and not str(frame.f_globals.get("__name__")).startswith(_LOOPS_CODE):
        if frame.f_code.co_flags & CO_COROUTINE:
            return True
        frame = frame.f_back
    return False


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
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (loop := asyncio.get_event_loop()).is_closed() and not loop.is_running():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
