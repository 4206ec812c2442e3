"""Waiting for calls on an asyncio loop, which watches the workers' pipes itself."""

import asyncio
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TypeVar

from remoteobj._proxy.remote_worker import RemoteWorker
from remoteobj._proxy.wait import Operation, is_over, waking, workers_of
from remoteobj._proxy.worker import Call

T = TypeVar("T")


async def drive(operation: Operation[T]) -> T:
    try:
        while True:
            try:
                wait = next(operation)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            await block(*wait)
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

    with ExitStack() as stack:
        stack.enter_context(waking(calls, wake))
        watches = [stack.enter_context(_watching(worker, loop)) for worker in workers_of(calls)]
        if deadline < math.inf:
            stack.callback(loop.call_later(deadline - monotonic(), expire).cancel)
        while True:
            woken.clear()
            for watch in watches:
                watch.arm()
            if is_over(calls, count) or expired.is_set():
                return
            await woken.wait()


class _Watch:
    """Polls one worker from one loop, for all the tasks there that wait on it."""

    def __init__(self, worker: RemoteWorker, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._worker, self._loop = worker, loop
        self._timer: asyncio.TimerHandle | None = None
        self._fds: list[int] = []  # For reading; and for writing, while there is a backlog.
        self._watch(worker.transport.read_fd, loop.add_reader)

    def _watch(self, fd: int, add: Callable[[int, Callable[[], None]], None]) -> None:
        # By a descriptor of our own: any thread may close the worker's, and a loop that still has
        # the number registered would mistake the next file for it.
        with self._worker.lock:
            if self._worker.exit is None:
                self._fds.append(os.dup(fd))
                add(self._fds[-1], self._poll)

    def arm(self) -> None:
        worker, loop = self._worker, self._loop
        if worker.needs_poll:
            worker.poll()
        if worker.exit:
            self.stop()
            return
        if worker.transport.backlog and len(self._fds) == 1:
            self._watch(worker.transport.write_fd, loop.add_writer)
        elif not worker.transport.backlog and len(self._fds) == 2:
            self._unwatch(loop.remove_writer)
        if self._timer is None and (deadline := worker.next_deadline()) < math.inf:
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
        if len(self._fds) == 2:
            self._unwatch(self._loop.remove_writer)
        if self._fds:
            self._unwatch(self._loop.remove_reader)

    def _unwatch(self, remove: Callable[[int], object]) -> None:
        remove(self._fds[-1])
        os.close(self._fds.pop())


_watches: dict[tuple[RemoteWorker, asyncio.AbstractEventLoop], _Watch] = {}


@contextmanager
def _watching(worker: RemoteWorker, loop: asyncio.AbstractEventLoop) -> Iterator[_Watch]:
    watch = _watches[worker, loop] = _watches.get((worker, loop)) or _Watch(worker, loop)
    watch.users += 1
    try:
        yield watch
    finally:
        watch.users -= 1
        if not watch.users:
            del _watches[worker, loop]
            watch.stop()
