"""Waiting for replies by blocking the calling thread.

Work that waits is written once, as an `Operation`: a generator that yields what it waits for.
`drive` runs one here, and `aio.drive` runs the same one on an event loop. A wait ends when enough
replies are done, at its deadline, or as soon as one of them is lost with its worker.
"""

import math
import select
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from time import monotonic
from typing import Any, Generic, TypeVar, cast

from remoteobj._proxy.remote_worker import RemoteWorker
from remoteobj._proxy.worker import Call
from remoteobj._wire.system import pipe

T = TypeVar("T")
Wait = tuple[Sequence[Call], int, float]  # Replies, how many of them, deadline.
Operation = Generator[Wait, None, T]

_NAP, _LONGEST_SLEEP = 0.02, 1.0


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return monotonic() + timeout


def drive(operation: Operation[T]) -> T:
    try:
        while True:
            block(*next(operation))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        # A generator disguises a StopIteration that passes through it, such as an env's.
        if not isinstance(error.__cause__, StopIteration) or "generator" not in str(error):
            raise
        original = error.__cause__
    finally:
        operation.close()
    raise original


class Started(Generic[T]):
    """An operation run up to its first wait, to be finished later."""

    def __init__(self, operation: Operation[T]) -> None:
        self._operation = operation
        self._wait: Wait | None = None
        self._advance()

    def _advance(self) -> None:
        try:
            self._wait = next(self._operation)
        except StopIteration as stop:
            self._wait, self.value = None, cast(T, stop.value)

    def finish(self, timeout: float | None = None) -> bool:
        """Return whether the operation has ended, leaving its result in `value`."""
        give_up = deadline_after(timeout)
        while self._wait is not None:
            replies, count, deadline = self._wait
            block(replies, count, min(deadline, give_up))
            if give_up < deadline and not is_over(replies, count):
                return False
            self._advance()
        return True


def until_done(replies: Sequence[Call], deadline: float = math.inf) -> Operation[None]:
    """Wait for all of `replies`, whether or not some are lost."""
    while (waiting := [reply for reply in replies if not reply.done]) and monotonic() < deadline:
        yield waiting, len(waiting), deadline


def is_over(replies: Sequence[Call], count: int) -> bool:
    for reply in replies:
        if reply.done:
            count -= 1
            if reply.lost:
                return True
    return count <= 0


def block(replies: Sequence[Call], count: int, deadline: float) -> None:
    if count == len(replies):
        for reply in reversed(replies):  # The last sent tends to end last: one wake-up, not many.
            if not (reply.done or _arrives_quickly(reply, deadline)) or reply.lost:
                break
        else:
            return
    _watch(replies, count, deadline)


def block_for(reply: Call, deadline: float = math.inf) -> None:
    if not (reply.done or _arrives_quickly(reply, deadline)):
        _watch((reply,), 1, deadline)


def _arrives_quickly(reply: Call, deadline: float) -> bool:
    """The common case: one pipe, no time limit to enforce yet, and no other thread on it."""
    worker: RemoteWorker = reply.worker  # type: ignore[assignment]  # Local replies are born done.
    if worker.contended or worker.needs_poll or worker.transport.backlog:
        return False
    poller = select.poll()
    poller.register(worker.transport.read_fd, select.POLLIN)
    nap = _NAP if deadline == math.inf else max(0, min(_NAP, deadline - monotonic()))
    if worker.spinner.spin(poller.poll) or poller.poll(nap * 1000):
        worker.poll()
    elif reply.done:  # Another thread read it, and had no way to wake us.
        worker.contended = True
    return reply.done


def settle_ready(replies: Sequence[Call]) -> None:
    """Read whatever has arrived for `replies`, without waiting."""
    waiting = [reply for reply in replies if not reply.done]
    _watch(waiting, len(waiting), deadline=0.0)


def workers_of(replies: Sequence[Call]) -> list[RemoteWorker]:
    """The workers that still owe some of `replies`: those that were sent."""
    return list({cast(RemoteWorker, r.worker): None for r in replies if r.number and not r.done})


def _watch(replies: Sequence[Call], count: int, deadline: float) -> None:
    while (workers := workers_of(replies)) and not is_over(replies, count):
        poller = select.poll()
        for worker in workers:
            poller.register(worker.transport.read_fd, select.POLLIN)
            if worker.transport.backlog:
                poller.register(worker.transport.write_fd, select.POLLOUT)
        events = workers[0].spinner.spin(poller.poll) if deadline > monotonic() else []
        patience = [0.0 if worker.needs_poll else worker.patience() for worker in workers]
        if not events:
            seconds = min(deadline - monotonic(), _LONGEST_SLEEP, *patience)
            events = _sleep(poller, replies, workers, count, seconds)
        ready = dict(events)
        for worker, seconds in zip(workers, patience, strict=True):
            if (
                seconds <= 0
                or worker.transport.read_fd in ready
                or worker.transport.write_fd in ready
            ):
                worker.poll()
        if not events and monotonic() >= deadline:  # What has arrived is in time.
            return


def _sleep(
    poller: Any, replies: Sequence[Call], workers: list[RemoteWorker], count: int, seconds: float
) -> Any:
    if seconds <= 0 or threading.active_count() == 1:
        return poller.poll(0 if seconds <= 0 or is_over(replies, count) else seconds * 1000)
    # Another thread may read our reply from the pipe, and must then wake us.
    try:
        bell, rope = pipe()
    except OSError:  # Out of descriptors: look again soon instead.
        return poller.poll(min(seconds, 0.005) * 1000)

    def ring() -> None:
        with suppress(ValueError):  # An interrupted sleep may leave us registered, and closed.
            rope.write(b"!")

    with bell, rope, waking(replies, ring):
        poller.register(bell, select.POLLIN)
        missed = is_over(replies, count) or any(worker.needs_poll for worker in workers)
        return poller.poll(0 if missed else seconds * 1000)


@contextmanager
def waking(replies: Sequence[Call], wake: Callable[[], None]) -> Iterator[None]:
    """Have `wake` called, from any thread, whenever one of `replies` needs another look."""
    waiting = [reply for reply in replies if not reply.done]
    try:
        for reply in waiting:
            with reply.worker.lock:
                reply.wakers += (wake,)
        yield
    finally:
        for reply in waiting:
            with reply.worker.lock:
                reply.wakers = tuple(other for other in reply.wakers if other is not wake)
