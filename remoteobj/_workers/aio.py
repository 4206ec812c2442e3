"""Waits for calls on an asyncio loop. This is the async counterpart of `wait.py`.

The loop itself watches the pipes of each worker that a task waits for, and polls the worker from a
callback. A task only sleeps until one of its calls wakes it.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TypeVar, cast

from remoteobj._system.modules import users_line
from remoteobj._workers.connection import OpenQuestion
from remoteobj._workers.questions import answer, should_answer
from remoteobj._workers.remote import RemoteConnection
from remoteobj._workers.wait import (
    Operation,
    Wait,
    abandon_wait,
    check_can_wait,
    is_over,
    next_poll,
    waking,
    workers_of,
)
from remoteobj._workers.worker import Call, Worker

T = TypeVar("T")


async def drive(operation: Operation[T]) -> T:
    """Run an operation to its end without blocking the loop, and return its result."""
    try:
        while True:
            try:
                wait = next(operation)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if type(wait) is Wait:
                await block(wait.calls, wait.count, wait.deadline)
    finally:
        operation.close()


async def block(calls: Sequence[Call], count: int, deadline: float) -> None:
    """Wait until `count` of `calls` are done, one of them is LOST, or the deadline has come."""
    loop = asyncio.get_running_loop()
    alarm = _Alarm(loop)
    line = users_line()  # The loop reads replies where the user's frames are not on the stack.
    for call in calls:
        call.line = call.line or line
    with ExitStack() as stack:
        stack.enter_context(waking(calls, alarm.wake))
        stack.push(lambda error, *_: abandon_wait(calls) if error else None)
        if deadline < math.inf:
            timer = loop.call_later(deadline - monotonic(), alarm.expire)
            stack.callback(timer.cancel)
        watches: dict[Worker, _Watch] = {}
        while True:
            alarm.woken.clear()
            for worker in workers_of(calls):  # A dispatcher may have moved calls meanwhile.
                if worker not in watches:
                    watches[worker] = stack.enter_context(_watching(worker, loop))
                question = worker.connection.question
                if question and should_answer(question, calls, is_blocking=False):
                    await _answer(question, worker, calls)
                if deadline == math.inf:
                    check_can_wait(worker, calls, is_blocking=False)
                watches[worker].arm()
            if is_over(calls, count) or alarm.has_expired:
                return
            await alarm.woken.wait()


async def _answer(question: OpenQuestion, worker: Worker, calls: Sequence[Call]) -> None:
    answering = answer(question, worker, calls, is_blocking=False)
    if question.call() in calls:
        await answering
    else:  # If this task is cancelled, that must not end another task's command.
        await asyncio.shield(answering)


class _Alarm:
    """Wakes one waiting task."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread = threading.get_ident()
        self.woken = asyncio.Event()
        # The clock cannot tell this, because the timers of some loops run a little early.
        self.has_expired = False

    def wake(self) -> None:
        """Wake the task. Any thread may call this."""
        if threading.get_ident() == self._thread:
            self.woken.set()
        else:
            with suppress(RuntimeError):  # The loop was closed with the task still waiting.
                self._loop.call_soon_threadsafe(self.woken.set)

    def expire(self) -> None:
        """Wake the task because its deadline has come."""
        self.has_expired = True
        self.woken.set()


class _Watch:
    """Polls one worker from one loop, for all the tasks there that wait for the worker.

    The tasks must share it, because a loop has only one callback for each descriptor.
    """

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._worker = worker
        self._loop = loop
        self._connection = worker.connection  # The connection whose pipes are being watched.
        # The functions that stop the loop from watching each pipe, while it does.
        self._stop_reading: Callable[[], None] | None = None
        self._stop_writing: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def arm(self) -> None:
        """Have the loop poll the worker when a pipe is ready, or at the worker's next deadline."""
        if self._worker.needs_poll:
            self._worker.poll()
        with self._worker.mutex.lock:
            self._watch_pipes()
        self._set_timer(next_poll(self._worker))

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._unwatch_writing()
        self._unwatch_reading()

    def _watch_pipes(self) -> None:
        connection = cast(RemoteConnection, self._worker.connection)
        if connection is not self._connection or connection.exit:
            self.stop()
            self._connection = connection
        if connection.exit:
            return
        transport = connection.transport
        watch = transport.poller.watch
        if self._stop_reading is None:
            self._stop_reading = watch(self._loop, transport.read_fd, False, self._poll)
        if not transport.backlog:
            self._unwatch_writing()
        elif self._stop_writing is None:
            self._stop_writing = watch(self._loop, transport.write_fd, True, self._poll)

    def _unwatch_reading(self) -> None:
        stop = self._stop_reading
        self._stop_reading = None
        if stop:
            stop()

    def _unwatch_writing(self) -> None:
        stop = self._stop_writing
        self._stop_writing = None
        if stop:
            stop()

    def _set_timer(self, due: float) -> None:
        """Make sure of a poll by the time `due`. A timer that runs sooner is left alone."""
        if due == math.inf or (self._timer and self._timer_due <= due):
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = self._loop.call_later(max(0, due - monotonic()), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._poll()

    def _poll(self) -> None:
        self._worker.poll()
        self.arm()


_watches: dict[tuple[Worker, asyncio.AbstractEventLoop], _Watch] = {}


@contextmanager
def _watching(worker: Worker, loop: asyncio.AbstractEventLoop) -> Iterator[_Watch]:
    """Share the loop's watch of the worker. The last user to leave stops the watch."""
    watch = _watches.get((worker, loop))
    if watch is None:
        watch = _Watch(worker, loop)
        _watches[worker, loop] = watch
    watch.users += 1
    try:
        yield watch
    finally:
        watch.users -= 1
        if not watch.users:
            del _watches[worker, loop]
            watch.stop()
