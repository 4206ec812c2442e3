"""Waiting for calls by blocking the calling thread.

Work that waits is written once, as an `Operation`: a generator that yields what it waits for.
`drive` runs one here, and `aio.drive` runs the same one on an event loop. A wait ends when enough
calls are done, at its deadline, or as soon as one of them is lost with its worker.
"""

import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from time import monotonic
from typing import Generic, NoReturn, TypeVar, cast

from remoteobj._workers.remote_worker import RemoteWorker
from remoteobj._workers.worker import Call

T = TypeVar("T")
Wait = tuple[Sequence[Call], int, float]  # The arguments of `block`.
Operation = Generator[Wait, None, T]

_SHORT_SLEEP, _LONGEST_SLEEP = 0.02, 1.0


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return monotonic() + timeout


def drive(operation: Operation[T]) -> T:
    try:
        while True:
            calls, count, deadline = next(operation)
            block(calls, count, deadline)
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
        self._wait: Wait | None = None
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
        while self._wait is not None:
            calls, count, deadline = self._wait
            block(calls, count, min(deadline, give_up))
            if give_up < deadline and not is_over(calls, count):
                return False
            self._advance()
        return True


def until_done(calls: Sequence[Call], deadline: float = math.inf) -> Operation[None]:
    """Wait for all of `calls`, whether or not some are lost."""
    while (waiting := [call for call in calls if not call.done]) and monotonic() < deadline:
        yield waiting, len(waiting), deadline


def is_over(calls: Sequence[Call], count: int) -> bool:
    for call in calls:
        if call.done:
            count -= 1
            if call.lost:
                return True
    return count <= 0


def block(calls: Sequence[Call], count: int, deadline: float) -> None:
    """Wait for `count` of `calls`. All of them, if they end soon, take one pipe at a time."""
    if count == len(calls):
        for call in calls:
            worker: RemoteWorker = call.worker  # type: ignore[assignment]  # Or it is done.
            if not call.done and call is not calls[0]:  # It has had as long as the first.
                worker.poll()
            if not call.done:
                if worker.contended or worker.needs_poll or worker.transport.backlog:
                    break
                seconds = _SHORT_SLEEP
                if deadline != math.inf:
                    seconds = max(0, min(seconds, deadline - monotonic()))
                if worker.poller.wait((worker.transport.read_fd,), (), seconds):
                    worker.poll()
                elif call.done:  # Another thread read it, and had no way to wake us.
                    worker.contended = _has_other_threads()
            if call.lost or not call.done:
                break
        else:
            return
    _block_on_all(calls, count, deadline)


def read_ready(calls: Sequence[Call]) -> None:
    """Read whatever has arrived for `calls`, without waiting."""
    waiting = [call for call in calls if not call.done]
    _block_on_all(waiting, len(waiting), deadline=0.0)


def workers_of(calls: Sequence[Call]) -> list[RemoteWorker]:
    """The workers that still owe some of `calls`: those that were sent."""
    return list({cast(RemoteWorker, c.worker): None for c in calls if c.id and not c.done})


def _block_on_all(calls: Sequence[Call], count: int, deadline: float) -> None:
    while (workers := workers_of(calls)) and not is_over(calls, count):
        due = [0.0 if worker.needs_poll else worker.next_deadline() for worker in workers]
        now = monotonic()
        seconds = max(0, min(deadline, now + _LONGEST_SLEEP, *due) - now)
        ready = _sleep(calls, count, workers, seconds)
        for worker, when in zip(workers, due, strict=True):
            transport = worker.transport
            if when <= now or transport.read_fd in ready or transport.write_fd in ready:
                worker.poll()
        if not ready and monotonic() >= deadline:  # What has arrived is in time.
            return


def _sleep(
    calls: Sequence[Call], count: int, workers: list[RemoteWorker], seconds: float
) -> dict[int, int]:
    readers = [worker.transport.read_fd for worker in workers]
    writers = [worker.transport.write_fd for worker in workers if worker.transport.backlog]
    poller = workers[0].poller
    if not seconds or not _has_other_threads():
        return dict(poller.wait(readers, writers, 0 if is_over(calls, count) else seconds))
    # Another thread may read our reply from the pipe, and must then wake us.
    with ExitStack() as stack:
        try:
            wakeup, wake = stack.enter_context(poller.wakeup())
        except OSError:  # Out of descriptors: look again soon instead.
            return dict(poller.wait(readers, writers, min(seconds, 0.005)))
        stack.enter_context(waking(calls, wake))
        missed = is_over(calls, count) or any(worker.needs_poll for worker in workers)
        return dict(poller.wait([*readers, wakeup], writers, 0 if missed else seconds))


def _has_other_threads() -> bool:
    # Not `threading.active_count`: on Python 3.14, an interrupt there can leave its lock held.
    return len(sys._current_frames()) > 1


@contextmanager
def waking(calls: Sequence[Call], wake: Callable[[], None]) -> Iterator[None]:
    """Have `wake` called, from any thread, whenever one of `calls` needs another look."""
    waiting = [call for call in calls if not call.done]
    try:
        for call in waiting:
            with call.worker.lock:
                call.wakers += (wake,)
        yield
    finally:
        for call in waiting:
            with call.worker.lock:
                call.wakers = tuple(other for other in call.wakers if other is not wake)
