"""Waiting for calls by blocking the calling thread.

Work that waits is written once, as an `Operation`: a generator that yields what it waits for.
`drive` runs one here, and `aio.drive` runs the same one on an event loop. A wait ends when enough
calls are done, at its deadline, or as soon as one of them is lost with its worker.
"""

import _thread
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar, cast

from remoteobj._workers.backend import Transport
from remoteobj._workers.call import LOST, SENT, Call, quiet
from remoteobj._workers.loans import answer_blocking, check_not_in_callback
from remoteobj._workers.remote import RemoteConnection
from remoteobj._workers.worker import Worker

T = TypeVar("T")


class Wait:
    """For `count` of `calls`, by default all."""

    __slots__ = "calls", "count", "deadline"

    def __init__(
        self, calls: Sequence[Call], count: int | None = None, deadline: float = math.inf
    ) -> None:
        self.calls, self.deadline = calls, deadline
        self.count = len(calls) if count is None else count

    def __call__(self, give_up: float) -> None:
        block(self.calls, self.count, min(self.deadline, give_up))


# Anything else that is yielded is a short way to wait until a deadline, which asyncio skips.
Operation = Generator[Wait | Callable[[float], object], None, T]

_POOL_SLEEP, _SHORT_SLEEP, _LONGEST_SLEEP = 0.002, 0.02, 1.0


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return monotonic() + timeout


def drive(operation: Operation[T]) -> T:
    try:
        while True:
            next(operation)(math.inf)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        _raise_original(error)
    finally:
        operation.close()


def _raise_original(error: RuntimeError) -> NoReturn:
    """A generator disguises a StopIteration that passes through it, such as an env's."""
    if isinstance(original := error.__cause__, StopIteration) and original.__traceback__:
        generator = original.__traceback__.tb_frame
        if generator.f_globals.get("__name__", "").startswith("remoteobj."):
            raise original from original.__cause__
    raise error


class Started(Generic[T]):
    """An operation run up to its first wait, to be finished later."""

    def __init__(self, operation: Operation[T]) -> None:
        self._operation = operation
        self._wait: Callable[[float], object] | None = None
        self._advance()

    def _advance(self) -> None:
        try:
            self._wait = next(self._operation)
        except StopIteration as stop:
            self._wait, self.value = None, cast(T, stop.value)
        except RuntimeError as error:
            _raise_original(error)

    def finish(self, timeout: float | None = None) -> bool:
        """Return whether the operation has ended, leaving its result in `value`."""
        give_up = math.inf if timeout is None else deadline_after(timeout)
        while (wait := self._wait) is not None:
            wait(give_up)
            if (
                type(wait) is Wait
                and give_up < wait.deadline
                and not is_over(wait.calls, wait.count)
            ):
                return False
            self._advance()
        return True


def until_done(calls: Sequence[Call], deadline: float = math.inf) -> Operation[None]:
    """Wait for all of `calls`, whether or not some are lost."""
    while (waiting := [call for call in calls if not call.done]) and monotonic() < deadline:
        yield Wait(waiting, deadline=deadline)


def is_over(calls: Sequence[Call], count: int) -> bool:
    for call in calls:
        if call.done:
            count -= 1
            if call.state is LOST:
                return True
    return count <= 0


def block(calls: Sequence[Call], count: int, deadline: float) -> None:
    """Wait for `count` of `calls`. All of them, if they end soon, take one pipe at a time."""
    try:
        for call in calls if count == len(calls) else ():
            worker = call.worker
            if not call.done and call is not calls[0]:  # It has had as long as the first.
                worker.poll()
            while not call.done:
                connection: Any = worker.connection  # A remote one, or the call would be done.
                transport = connection.transport
                if worker.contended or worker.needs_poll or worker.queue or transport.backlog:
                    break
                seconds = _POOL_SLEEP if worker.balancer else _SHORT_SLEEP
                if deadline != math.inf:
                    seconds = max(0, min(seconds, deadline - monotonic()))
                if not connection.question and transport.poller.wait(
                    (transport.read_fd,), (), seconds
                ):
                    worker.poll()
                elif call.done:  # Another thread read it, and had no way to wake us.
                    worker.contended = _has_other_threads()
                if not (connection.question and seconds and answer_blocking(worker, calls)):
                    break
            if not call.done or call.state is LOST:
                break
        else:
            if count == len(calls) or _block_briefly(calls, count, deadline):
                return
        _block_on_all(calls, count, deadline)
    except BaseException:
        abandon_wait(calls)
        raise


def _block_briefly(calls: Sequence[Call], count: int, deadline: float) -> bool:
    """One short wait for any reply, which is mostly enough. Return whether the wait is over."""
    by_fd: dict[int, Worker] = {}
    for call in calls:
        worker = call.worker
        connection: Any = worker.connection
        if call.state is not SENT or worker.contended or worker.needs_poll or worker.balancer:
            return False
        if worker.queue or connection.question or connection.transport.backlog:
            return False
        by_fd[connection.transport.read_fd] = worker
    seconds = max(0, min(_SHORT_SLEEP, deadline - monotonic()))
    ready = connection.transport.poller.wait(by_fd, (), seconds)
    for fd, _ in ready:
        by_fd[fd].poll()
    if not ready and is_over(calls, count):  # Another thread read it, and had no way to wake us.
        worker.contended = _has_other_threads()
    return is_over(calls, count)


def abandon_wait(calls: Sequence[Call]) -> None:
    """Their wait was interrupted. With no future, nobody can wait again, so their loans end."""
    for call in calls:
        call.is_given_up = True
        if call.loans and call.future is None:
            quiet(call).loans = None


def check_can_wait(worker: Worker, calls: Sequence[Call], is_blocking: bool) -> None:
    if worker.connection.question and not worker.connection.ending:
        check_not_in_callback([worker])
    if worker.balancer:
        with worker.mutex.lock:
            worker.balancer.check_can_wait(calls, is_blocking)


def read_ready(calls: Sequence[Call]) -> None:
    """Read whatever has arrived for `calls`, without waiting."""
    waiting = [call for call in calls if not call.done]
    _block_on_all(waiting, len(waiting), deadline=0.0)


def workers_of(calls: Sequence[Call]) -> list[Worker]:
    """The workers that still owe some of `calls`."""
    return list({call.worker: None for call in calls if not call.done and call.worker.is_remote})


def next_poll(worker: Worker) -> float:
    """When it must be polled even if its pipes stay silent."""
    with worker.mutex.lock:
        due = (
            0.0 if worker.needs_poll else cast(RemoteConnection, worker.connection).next_deadline()
        )
        return min(due, worker.balancer.due) if worker.balancer else due


def _block_on_all(calls: Sequence[Call], count: int, deadline: float) -> None:
    while (workers := workers_of(calls)) and not is_over(calls, count):
        for worker in workers:
            if worker.connection.question:
                answer_blocking(worker, calls)
            if deadline == math.inf:
                check_can_wait(worker, calls, is_blocking=True)
        transports = [cast(RemoteConnection, worker.connection).transport for worker in workers]
        due, now = list(map(next_poll, workers)), monotonic()
        seconds = max(0, min(deadline, now + _LONGEST_SLEEP, *due) - now)
        ready = _sleep(calls, count, workers, transports, seconds)
        for worker, transport, when in zip(workers, transports, due, strict=True):
            if when <= now or transport.read_fd in ready or transport.write_fd in ready:
                worker.poll()
        if not ready and monotonic() >= deadline:  # What has arrived is in time.
            return


def _sleep(
    calls: Sequence[Call],
    count: int,
    workers: list[Worker],
    transports: list[Transport],
    seconds: float,
) -> dict[int, int]:
    readers = [transport.read_fd for transport in transports]
    writers = [transport.write_fd for transport in transports if transport.backlog]
    poller = transports[0].poller
    if not seconds or not _has_other_threads():
        return dict(poller.wait(readers, writers, 0 if is_over(calls, count) else seconds))
    # Another thread may read our reply from the pipe, and must then wake us.
    with ExitStack() as stack:
        try:
            wakeup, wake = stack.enter_context(poller.wakeup())
        except OSError:  # Out of descriptors: look again soon instead.
            return dict(poller.wait(readers, writers, min(seconds, 0.005)))
        stack.enter_context(waking(calls, wake))
        missed = is_over(calls, count) or any(
            worker.needs_poll
            or ((asked := worker.connection.question) and asked.is_for(calls, True))
            for worker in workers
        )
        missed = missed or workers_of(calls) != workers  # A pool has moved one.
        return dict(poller.wait([*readers, wakeup], writers, 0 if missed else seconds))


def _has_other_threads() -> bool:
    # Not `threading.active_count`: on Python 3.14, an interrupt there can leave its lock held.
    # Nor `sys._current_frames`: on 3.11, a finalizer that runs inside it can deadlock.
    return _thread._count() > 0


@contextmanager
def waking(calls: Sequence[Call], wake: Callable[[], None]) -> Iterator[None]:
    """Have `wake` called, from any thread, whenever one of `calls` needs another look."""
    waiting = [call for call in calls if not call.done]
    try:
        for call in waiting:
            with call.worker.mutex.lock:
                call.wakers, call.thread = (*call.wakers, wake), threading.get_ident()
        yield
    finally:
        for call in waiting:
            with call.worker.mutex.lock:
                call.wakers = tuple(other for other in call.wakers if other is not wake)
