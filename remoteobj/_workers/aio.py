"""Waiting for calls on an asyncio loop, which watches the workers' pipes itself."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TypeVar

from remoteobj._workers.remote_worker import RemoteWorker
from remoteobj._workers.wait import Operation, is_over, waking, workers_of
from remoteobj._workers.worker import Call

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
        # For reading; and for writing, while there is a backlog.
        self._unwatchers: list[Callable[[], None]] = []
        self._watch(is_write=False)

    def _watch(self, is_write: bool) -> None:
        worker, transport = self._worker, self._worker.transport
        with worker.lock:
            if worker.exit is None:
                fd = transport.write_fd if is_write else transport.read_fd
                self._unwatchers.append(worker.poller.watch(self._loop, fd, is_write, self._poll))

    def arm(self) -> None:
        worker, loop = self._worker, self._loop
        if worker.needs_poll:
            worker.poll()
        if worker.exit:
            self.stop()
            return
        if worker.transport.backlog and len(self._unwatchers) == 1:
            self._watch(is_write=True)
        elif not worker.transport.backlog and len(self._unwatchers) == 2:
            self._unwatchers.pop()()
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
        while self._unwatchers:
            self._unwatchers.pop()()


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
