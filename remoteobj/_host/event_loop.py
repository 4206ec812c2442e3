"""`EventLoop`: the one asyncio loop on which a host awaits its object's coroutines.

The loop has no thread of its own. A command that returns a coroutine runs the loop until that
coroutine has ended. Between commands a worker runs the loop too, so that the object's background
tasks go on. Each context has a `LastingTask`, in which its coroutines run.

The hard part is interrupts. An exception from a signal handler is safe inside the user's coroutine,
but inside asyncio's own code it can make the loop forget to wake a task. So the handlers call
`defer` or `cancel_soon`, which look at the interrupted frame and act later if it is not safe.
"""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from inspect import CO_COROUTINE
from time import monotonic
from types import FrameType
from typing import Any, Protocol, TypeVar

from remoteobj._host.lasting_task import CoroutineRun, LastingTask
from remoteobj._system.descriptors import renew_epoll
from remoteobj._system.signals import deferring_ctrl_c

T = TypeVar("T")

# Coroutines to await, each with the context that it is to run in.
Work = Sequence[tuple[Context, Coroutine[Any, Any, Any]]]

_REST_SECONDS = 0.001  # For so long after it has run, an idle loop with nothing ready is skipped.
_SIGNAL_CHECK_SECONDS = 0.05  # The longest that a wait for another thread can delay Ctrl-C.
# The modules whose code must not be interrupted.
_LOOP_MODULES = "asyncio", "remoteobj._host.lasting_task", "remoteobj._host.event_loop"
# The attributes of a loop that hold its epoll, and the two sockets by which it is woken.
_DESCRIPTOR_ATTRIBUTES = "_selector", "_ssock", "_csock"


class LoopOwner(Protocol):
    """What the loop needs of its `CodeRunner`, which documents these."""

    in_caller: bool
    interruption: type[BaseException]

    def on_cancel_signal(self, frame: FrameType | None) -> None: ...

    def is_from_outside(self, error: BaseException) -> bool: ...


class EventLoop:
    """In a worker this is the loop of the process. In the caller it is a private loop."""

    def __init__(self, owner: LoopOwner) -> None:
        self._owner = owner
        if owner.in_caller:
            self._loop = _outside_any_loop(asyncio.new_event_loop)
        else:
            self._loop = _loop_of_process()
        self._tasks: dict[int, LastingTask] = {}  # By the id of their context.
        self.busy: list[LastingTask] = []  # The tasks that are working for the running command.
        self._unwinding: list[LastingTask] = []  # The tasks of a command that was interrupted.
        self._earlier_tasks: set[asyncio.Task[Any]] = set()  # Those from before the command.
        self._runs_left = 0  # The loop stops when so many more runs have ended.
        self._interrupted_by: BaseException | None = None  # To raise once the loop has stopped.
        self._is_idling = False  # The loop is running between commands.
        self._last_idled_at = 0.0
        self._paused_tasks: set[asyncio.Task[Any]] | None = None  # From `pause` until `resume`.

    def run(self, work: Work) -> list[CoroutineRun]:
        """Await all the coroutines together, each in the task of its context.

        If one raises the owner's `interruption`, the others are cancelled and that is raised.
        """
        if self._loop.is_running():
            for _, coroutine in work:
                coroutine.close()
            raise RuntimeError(
                "an earlier async command is still running, as under a signal handler"
            )
        try:
            with self._guard_against_ctrl_c():
                return _outside_any_loop(self._run, work)
        finally:
            self._raise_if_interrupted()

    def _guard_against_ctrl_c(self) -> AbstractContextManager[Any]:
        """Only the caller gets the real Ctrl-C. A worker's own handlers call `defer` themselves."""
        if self._owner.in_caller:
            return deferring_ctrl_c(self.defer)
        return nullcontext()

    def _run(self, work: Work) -> list[CoroutineRun]:
        self.resume()  # A snapshot is still paused when its object's `close` is awaited.
        tasks = [self._task_of(context) for context, _ in work]
        runs = [CoroutineRun(coroutine) for _, coroutine in work]
        try:
            self.busy = tasks
            self._unwind()  # A second interrupt may have cut the last command's unwinding short.
            self._earlier_tasks = asyncio.all_tasks(self._loop)
            self._runs_left = len(runs)
            # The handler ignores a cancel signal that comes while the loop is being set up.
            self._loop.call_soon(self._owner.on_cancel_signal, None)
            for task, run in zip(tasks, runs):
                task.start(run)
            while self._runs_left:
                self._run_until_stopped()
            return runs
        except BaseException:  # The coroutines must not go on beside the next command.
            # Ctrl-C: this line makes no call, so a second interrupt finds the tasks recorded.
            self._unwinding = [*{*self._unwinding, *tasks}]
            self._unwind()
            raise
        finally:
            self.busy = []

    def _unwind(self) -> None:
        """Cancel the coroutines of an interrupted command, and wait until they have ended."""
        for task in self._unwinding:
            task.cancel()
        while True:
            unfinished = [task for task in self._unwinding if task.run is not None]
            if not unfinished:
                break
            self._runs_left = len(unfinished)
            self._run_until_stopped()
        self._unwinding = []

    def _run_until_stopped(self) -> None:
        try:
            self._loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio lets these two out of the loop from any task. It also gives them to whoever
            # awaits that task, so one that the user's code has raised is not lost here.
            if self._owner.is_from_outside(error):
                raise
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        # Ctrl-C: no call may come between these lines, or a second interrupt could be erased.
        error = self._interrupted_by
        self._interrupted_by = None
        if error:
            raise error

    def _task_of(self, context: Context) -> LastingTask:
        lasting = self._tasks.get(id(context))
        if lasting is None or lasting.task.done():
            lasting = LastingTask(self._loop, context, self._on_run_end)
            self._tasks[id(context)] = lasting
        return lasting

    def _on_run_end(self, run: CoroutineRun) -> None:
        self._runs_left -= 1
        if isinstance(run.error, self._owner.interruption):
            self._interrupted_by = run.error
        if self._interrupted_by or not self._runs_left:
            # Not at once, so that the tasks which the coroutine has made get their first step.
            self._loop.call_soon(self._loop.stop)

    def defer(self, error: BaseException, frame: FrameType | None) -> bool:
        """For a signal handler: if `error` cannot be raised safely at `frame`, raise it later.

        Return whether it was deferred. If not, the handler is to raise it.
        """
        if self._is_safe_to_raise_at(frame):
            return False
        self._interrupted_by = error
        self._loop.call_soon_threadsafe(self._loop.stop)
        return True

    def _is_safe_to_raise_at(self, frame: FrameType | None) -> bool:
        if self._owner.in_caller and asyncio._get_running_loop() not in (None, self._loop):
            return False  # This thread runs the caller's own loop, so ours is on another thread.
        if self._is_idling:
            return False
        return not self.busy or _is_in_users_coroutine(frame)

    def cancel_soon(self, frame: FrameType | None, on_cancel: Callable[[], None]) -> bool:
        """For a signal handler: have the loop call `on_cancel`, and cancel the command's runs.

        Return False, and do nothing, if the handler should raise instead. That is so if the command
        is not awaiting anything, or is itself busy at `frame` and so keeps the loop from running.
        """
        busy = self.busy
        current = asyncio.current_task(self._loop)
        if not busy:
            return False
        if current and self._works_for_command(current) and _is_in_users_coroutine(frame):
            return False

        def cancel() -> None:
            is_same_command = self.busy is busy
            if is_same_command and not self.is_cancelling():
                on_cancel()
                for task in busy:
                    task.cancel()

        self._loop.call_soon_threadsafe(cancel)
        return True

    def is_cancelling(self) -> bool:
        """Return whether a coroutine of a command has been cancelled, and has yet to end."""
        tasks = [*self.busy, *self._unwinding]
        return any(task.run and task.run.is_cancelled for task in tasks)

    def _works_for_command(self, task: asyncio.Task[Any]) -> bool:
        """Return whether `task` runs a coroutine of the command, or was made since that began."""
        for lasting in self._tasks.values():
            if lasting.task is task:
                return bool(lasting.run and lasting.run.is_running)
        return task not in self._earlier_tasks

    def wake(self) -> None:
        """Make the loop return from its wait. Any thread may call this."""
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: None)

    def run_while_idle(self, watch: Callable[..., Callable[[], None]]) -> float | None:
        """Let the object's background tasks go on until the next command arrives.

        `watch(loop, callback=...)` arranges for the callback to run when a command arrives, and
        returns a function that undoes that.

        Running the loop takes longer than a small command does. So a loop that has just run, and
        has nothing ready, is skipped. Return for how long the worker may wait for a command before
        it must call this again, or `None` for no limit.
        """
        if self._loop.is_closed() or self._paused_tasks is not None:
            return None
        has_ready_callbacks = getattr(self._loop, "_ready", True)  # Only asyncio's loops can tell.
        if has_ready_callbacks or monotonic() > self._last_idled_at + _REST_SECONDS:
            unwatch = watch(self._loop, callback=self._loop.stop)
            try:
                self._is_idling = True
                self._loop.run_forever()
            finally:
                self._is_idling = False
                unwatch()
            self._raise_if_interrupted()
            self._last_idled_at = monotonic()
        return _REST_SECONDS

    def stop_idling(self) -> None:
        """Make `run_while_idle` return, if it is running."""
        if self._is_idling:
            self._loop.stop()

    def descriptors(self) -> list[int]:
        """Return the file descriptors of the loop itself."""
        fds = []
        for name in _DESCRIPTOR_ATTRIBUTES:
            holder = getattr(self._loop, name, None)
            if holder and hasattr(holder, "fileno"):
                fds.append(holder.fileno())
        return fds

    def pause(self) -> None:
        """Before a fork: let no task run while idle, and take the tasks off asyncio's list.

        In a fork, Python 3.14 empties that list but leaves the tasks linked, which corrupts it.
        """
        self._paused_tasks = asyncio.all_tasks(self._loop)
        for task in self._paused_tasks:
            asyncio._unregister_task(task)

    def resume(self) -> None:
        """Undo `pause`, if the loop is paused."""
        for task in self._paused_tasks or ():
            asyncio._register_task(task)
        self._paused_tasks = None

    def leave_to_source(self) -> None:
        """In a copy of the worker: replace the descriptors that the loop shares with the source."""
        asyncio.set_event_loop(self._loop)
        fds = self.descriptors()
        if len(fds) == len(_DESCRIPTOR_ATTRIBUTES):
            renew_epoll(*fds)

    def close(self) -> None:
        """Cancel all tasks, wait until they have ended, and close the loop."""
        if not self._loop.is_closed():
            _outside_any_loop(self._close)

    def _close(self) -> None:
        self.resume()
        try:
            for lasting in self._tasks.values():
                lasting.close()
            ending = self._loop.create_task(self._end_tasks())
            ending.add_done_callback(lambda _: self._loop.stop())
            while not ending.done():  # A lasting task may stop the loop sooner.
                self._loop.run_forever()
            ending.result()
        finally:
            self._loop.close()

    async def _end_tasks(self) -> None:
        hidden_tasks = {lasting.task for lasting in self._tasks.values()}
        tasks = (asyncio.all_tasks() - {asyncio.current_task()}) | hidden_tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


def _is_in_users_coroutine(frame: FrameType | None) -> bool:
    """Return whether a coroutine lies between `frame` and the nearest frame of the loop's code."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_LOOP_MODULES):
            return False
        if frame.f_code.co_flags & CO_COROUTINE:
            return True
        frame = frame.f_back
    return False


def _outside_any_loop(function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, which is called on another thread if this one is running a loop.

    A thread can run only one loop. On Windows, even making or closing a second loop would leave the
    first deaf to Ctrl-C.
    """
    if asyncio._get_running_loop() is None:
        return function(*args)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(function, *args)
        # Python handles a signal that comes just before a wait only once that wait has ended. With
        # one endless wait, such a Ctrl-C would never stop the loop.
        while not future.done():
            wait([future], _SIGNAL_CHECK_SECONDS)
        return future.result()


def _loop_of_process() -> asyncio.AbstractEventLoop:
    """Return the current loop if it can be used, or else a new one.

    A plain `__init__` may have tied its connections to the current loop already.
    """
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loop = asyncio.get_event_loop()
        if not loop.is_closed() and not loop.is_running():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop
