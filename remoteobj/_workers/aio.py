"""Waiting for calls on an asyncio loop, which watches the workers' pipes itself."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TypeVar, cast

from remoteobj._logs.replay import users_line
from remoteobj._workers.call import Call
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
from remoteobj._workers.worker import Worker

T = TypeVar("T")


async def drive(operation: Operation[T]) -> T:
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
    loop, thread = asyncio.get_running_loop(), threading.get_ident()
    woken, expired = asyncio.Event(), asyncio.Event()

    def expire() -> None:  # Not by the clock: some loops' timers run a little early.
        expired.set()
        woken.set()

    def wake() -> None:
        if threading.get_ident() == thread:
            woken.set()
        else:
            with suppress(RuntimeError):  # The loop was closed with this task still waiting.
                loop.call_soon_threadsafe(woken.set)

    line = users_line()  # The loop reads replies where the user's frames are out of sight.
    for call in calls:
        call.line = call.line or line
    with ExitStack() as stack:
        stack.enter_context(waking(calls, wake))
        stack.push(lambda error, *_: abandon_wait(calls) if error else None)
        watches: dict[Worker, _Watch] = {}
        if deadline < math.inf:
            stack.callback(loop.call_later(deadline - monotonic(), expire).cancel)
        while True:
            woken.clear()
            for worker in workers_of(calls):  # A pool may have moved some.
                if worker not in watches:
                    watches[worker] = stack.enter_context(_watching(worker, loop))
                if (question := worker.connection.question) and question.is_for(calls, False):
                    answering = question.answer(worker, calls, is_blocking=False)
                    # A cancel of this task must not end another's command.
                    await (answering if question.call() in calls else asyncio.shield(answering))
                if deadline == math.inf:
                    check_can_wait(worker, calls, is_blocking=False)
                watches[worker].arm()
            if is_over(calls, count) or expired.is_set():
                return
            await woken.wait()


class _Watch:
    """Polls one worker from one loop, for all the tasks there that wait on it."""

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._worker, self._loop, self._connection = worker, loop, worker.connection
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        # For reading; and for writing, while there is a backlog.
        self._unwatchers: list[Callable[[], None]] = []

    def arm(self) -> None:
        worker, loop = self._worker, self._loop
        if worker.needs_poll:
            worker.poll()
        with worker.mutex.lock:
            connection = cast(RemoteConnection, worker.connection)
            if connection is not self._connection or connection.exit:
                self.stop()
                self._connection = connection
            transport = connection.transport
            wanted = 0 if connection.exit else 2 if transport.backlog else 1
            while (is_write := len(self._unwatchers)) < wanted:
                fd = transport.write_fd if is_write else transport.read_fd
                self._unwatchers.append(
                    transport.poller.watch(loop, fd, bool(is_write), self._poll)
                )
        if len(self._unwatchers) > wanted:
            self._unwatchers.pop()()
        if (deadline := next_poll(worker)) < (self._due if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._due = deadline
            self._timer = loop.call_later(max(0, deadline - monotonic()), self._on_timer)

    def _poll(self) -> None:
        self._worker.poll()
        self.arm()

    def _on_timer(self) -> None:
        self._timer = None
        self._poll()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._unwatchers:
            self._unwatchers.pop()()


_watches: dict[tuple[Worker, asyncio.AbstractEventLoop], _Watch] = {}


@contextmanager
def _watching(worker: Worker, loop: asyncio.AbstractEventLoop) -> Iterator[_Watch]:
    watch = _watches[worker, loop] = _watches.get((worker, loop)) or _Watch(worker, loop)
    watch.users += 1
    try:
        yield watch
    finally:
        watch.users -= 1
        if not watch.users:
            del _watches[worker, loop]
            watch.stop()
