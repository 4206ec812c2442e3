"""Waits for calls by blocking the calling thread.

Most commands have a blocking and an async form. So work that waits is written once, as an
`Operation`: a generator that yields what it waits for. `drive` runs an operation by blocking, and
`aio.drive` runs the same operation on an event loop.

A wait ends when enough of its calls are done, at its deadline, or as soon as one call is LOST.

`block` does the waiting. `_block_on_all` handles every case, but is slow for a small call. So
`block` first tries one of two short cuts, which give up as soon as anything is unusual.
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
from remoteobj._workers.call import LOST, SENT, quiet
from remoteobj._workers.questions import answer_blocking, should_answer
from remoteobj._workers.remote import RemoteConnection
from remoteobj._workers.worker import Call, Worker, check_not_in_callback

T = TypeVar("T")

# How long a short cut may sleep. It watches no deadline of the worker's, and nobody can wake it.
_SHORT_SLEEP_SECONDS = 0.02
_DISPATCHER_SLEEP_SECONDS = 0.002  # The same, if the worker has a dispatcher that wants to run.
_LONGEST_SLEEP_SECONDS = 1.0
_UNWAKEABLE_SLEEP_SECONDS = 0.005  # For a thread that needs to be woken, but cannot be.


class Wait:
    """What an operation yields to wait for `count` of `calls`, by default for all of them."""

    __slots__ = "calls", "count", "deadline"

    def __init__(
        self, calls: Sequence[Call], count: int | None = None, deadline: float = math.inf
    ) -> None:
        self.calls = calls
        self.count = len(calls) if count is None else count
        self.deadline = deadline

    def __call__(self, give_up_at: float) -> None:
        block(self.calls, self.count, min(self.deadline, give_up_at))


# Instead of a `Wait`, an operation may yield a function that blocks briefly, and at most until the
# deadline that it is given. That must be only an optimization, because `aio.drive` skips it.
Operation = Generator[Wait | Callable[[float], object], None, T]


def deadline_after(timeout: float | None) -> float:
    """Check a user's `timeout`, and return the time from `monotonic` at which it ends."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return monotonic() + timeout


def drive(operation: Operation[T]) -> T:
    """Run an operation to its end by blocking, and return its result."""
    try:
        while True:
            next(operation)(math.inf)  # Run up to the next wait, and block for it.
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        _raise_original(error)
    finally:
        operation.close()


def _raise_original(error: RuntimeError) -> NoReturn:
    """Raise `error`, unless it is how one of our generators has disguised a StopIteration.

    Python turns a StopIteration that passes through a generator into a RuntimeError. If an env has
    raised it, the user must get the original.
    """
    original = error.__cause__
    if isinstance(original, StopIteration) and original.__traceback__:
        generator = original.__traceback__.tb_frame
        if generator.f_globals.get("__name__", "").startswith("remoteobj."):
            raise original from original.__cause__
    raise error


class Started(Generic[T]):
    """An operation that has been run up to its first wait, and is to be finished later."""

    value: T  # The operation's result, once it has ended.

    def __init__(self, operation: Operation[T]) -> None:
        self._operation = operation
        self._wait: Callable[[float], object] | None = None  # `None` once the operation has ended.
        self._advance()

    def _advance(self) -> None:
        try:
            self._wait = next(self._operation)
        except StopIteration as stop:
            self.value = stop.value
            self._wait = None
        except RuntimeError as error:
            _raise_original(error)

    def finish(self, timeout: float | None = None) -> bool:
        """Block for at most `timeout` seconds. Return whether the operation has ended."""
        give_up_at = math.inf if timeout is None else deadline_after(timeout)
        while self._wait is not None:
            wait = self._wait
            wait(give_up_at)
            if type(wait) is Wait and give_up_at < wait.deadline:  # It may have been cut short.
                has_ended = is_over(wait.calls, wait.count)
                if not has_ended:
                    return False
            self._advance()
        return True


def until_done(calls: Sequence[Call], deadline: float = math.inf) -> Operation[None]:
    """Wait for all of `calls`. Unlike a single `Wait`, this goes on when one of them is LOST."""
    while True:
        waiting = [call for call in calls if not call.done]
        if not waiting or monotonic() >= deadline:
            return
        yield Wait(waiting, deadline=deadline)


def is_over(calls: Sequence[Call], count: int) -> bool:
    """Return whether `count` of `calls` are done, or one is LOST."""
    for call in calls:
        if call.done:
            count -= 1
            if call.state is LOST:
                return True
    return count <= 0


def block(calls: Sequence[Call], count: int, deadline: float) -> None:
    """Block until `count` of `calls` are done, one of them is LOST, or the deadline has come."""
    try:
        if count == len(calls):
            has_ended = _try_each_in_order(calls, deadline)
        else:
            has_ended = _try_any(calls, count, deadline)
        if not has_ended:
            _block_on_all(calls, count, deadline)
    except BaseException:
        abandon_wait(calls)
        raise


def read_ready(calls: Sequence[Call]) -> None:
    """Read whatever has arrived for `calls`, without waiting."""
    waiting = [call for call in calls if not call.done]
    _block_on_all(waiting, len(waiting), deadline=0.0)


# The two short cuts. Hot path: each small call waits in one of them, so they avoid even `cast`.


def _allows_short_cut(worker: Worker, transport: Transport) -> bool:
    """Return whether only a reply is to be expected, and no other thread is likely to read it."""
    return not (worker.contended or worker.needs_poll or worker.queue or transport.backlog)


def _try_each_in_order(calls: Sequence[Call], deadline: float) -> bool:
    """Wait briefly on one pipe after another. Return whether all calls are done, and none LOST."""
    for call in calls:
        worker = call.worker
        if not call.done and call is not calls[0]:  # It has had as much time as the first.
            worker.poll()
        while not call.done:  # This repeats only after a question has been answered.
            connection: Any = worker.connection  # It is remote, or the call would be done.
            transport = connection.transport
            if not _allows_short_cut(worker, transport):
                break
            seconds = _DISPATCHER_SLEEP_SECONDS if worker.dispatcher else _SHORT_SLEEP_SECONDS
            if deadline != math.inf:
                seconds = max(0, min(seconds, deadline - monotonic()))
            if not connection.question and transport.poller.wait((transport.read_fd,), (), seconds):
                worker.poll()
            elif call.done:
                _record_contention(worker)
            if not (connection.question and seconds and answer_blocking(worker, calls)):
                break
        if not call.done or call.state is LOST:
            return False
    return True


def _try_any(calls: Sequence[Call], count: int, deadline: float) -> bool:
    """Wait once, briefly, on all pipes together. Return whether the wait is over."""
    by_fd: dict[int, Worker] = {}
    for call in calls:
        worker = call.worker
        connection: Any = worker.connection  # It is remote, if the call is SENT.
        if call.state is not SENT or worker.dispatcher or connection.question:
            return False
        transport = connection.transport
        if not _allows_short_cut(worker, transport):
            return False
        by_fd[transport.read_fd] = worker
    seconds = max(0, min(_SHORT_SLEEP_SECONDS, deadline - monotonic()))
    ready = transport.poller.wait(by_fd, (), seconds)
    for fd, _ in ready:
        by_fd[fd].poll()
    if not ready and is_over(calls, count):
        _record_contention(worker)
    return is_over(calls, count)


def _record_contention(worker: Worker) -> None:
    """Stop taking short cuts if another thread has read our reply, with no way to wake us."""
    worker.contended = _has_other_threads()  # If there are none, it was a signal handler.


# The general way.


def _block_on_all(calls: Sequence[Call], count: int, deadline: float) -> None:
    """`block`, watching all pipes, deadlines and questions, and wakeable by other threads."""
    while True:
        workers = workers_of(calls)  # A dispatcher may have moved calls since the last round.
        if not workers or is_over(calls, count):
            return
        for worker in workers:
            if worker.connection.question:
                answer_blocking(worker, calls)
            if deadline == math.inf:
                check_can_wait(worker, calls, is_blocking=True)
        transports = [cast(RemoteConnection, worker.connection).transport for worker in workers]
        poll_times = [next_poll(worker) for worker in workers]
        now = monotonic()
        wake_at = min(deadline, now + _LONGEST_SLEEP_SECONDS, *poll_times)
        ready = _sleep(calls, count, workers, transports, seconds=max(0, wake_at - now))
        for worker, transport, poll_at in zip(workers, transports, poll_times, strict=True):
            if poll_at <= now or transport.read_fd in ready or transport.write_fd in ready:
                worker.poll()
        if not ready and monotonic() >= deadline:  # All that has arrived counts as in time.
            return


def _sleep(
    calls: Sequence[Call],
    count: int,
    workers: list[Worker],
    transports: list[Transport],
    seconds: float,
) -> dict[int, int]:
    """Sleep for at most `seconds`. Return the descriptors that are ready, with their events."""
    readers = [transport.read_fd for transport in transports]
    writers = [transport.write_fd for transport in transports if transport.backlog]
    poller = transports[0].poller
    if not seconds or not _has_other_threads():
        if is_over(calls, count):
            seconds = 0
        return dict(poller.wait(readers, writers, seconds))
    # Another thread may read our reply from the pipe, and must then wake us.
    with ExitStack() as stack:
        try:
            wakeup_fd, wake = stack.enter_context(poller.wakeup())
        except OSError:  # There is no descriptor left, so look again soon instead.
            return dict(poller.wait(readers, writers, min(seconds, _UNWAKEABLE_SLEEP_SECONDS)))
        stack.enter_context(waking(calls, wake))
        if _has_missed_wakeup(calls, count, workers):
            seconds = 0
        return dict(poller.wait([*readers, wakeup_fd], writers, seconds))


def _has_missed_wakeup(calls: Sequence[Call], count: int, workers: list[Worker]) -> bool:
    """Return whether another thread would have woken us, had our waker been registered sooner."""
    if is_over(calls, count):
        return True
    for worker in workers:
        question = worker.connection.question
        if worker.needs_poll or (question and should_answer(question, calls, is_blocking=True)):
            return True
    return workers_of(calls) != workers  # A dispatcher has moved a call.


def _has_other_threads() -> bool:
    # Ctrl-C: in `threading.active_count`, an interrupt can leave a lock held on Python 3.14.
    # And in `sys._current_frames`, a finalizer can deadlock on Python 3.11.
    return _thread._count() > 0


# What blocking has in common with `aio.py`.


def workers_of(calls: Sequence[Call]) -> list[Worker]:
    """Return the remote workers that have yet to answer some of `calls`, each worker once."""
    return list({call.worker: None for call in calls if not call.done and call.worker.is_remote})


def next_poll(worker: Worker) -> float:
    """Return when a remote worker must be polled even if its pipes stay silent."""
    with worker.mutex.lock:
        if worker.needs_poll:
            return 0.0
        due = cast(RemoteConnection, worker.connection).next_deadline()
        if worker.dispatcher:
            return min(due, worker.dispatcher.due)
        return due


def check_can_wait(worker: Worker, calls: Sequence[Call], is_blocking: bool) -> None:
    """Raise an error if an unlimited wait for `calls` would deadlock."""
    if worker.connection.question and not worker.connection.ending:
        check_not_in_callback([worker])
    if worker.dispatcher:
        with worker.mutex.lock:
            worker.dispatcher.check_can_wait(calls, is_blocking)


def abandon_wait(calls: Sequence[Call]) -> None:
    """Record that the wait for `calls` was interrupted, as by Ctrl-C or a task's cancellation."""
    for call in calls:
        call.is_given_up = True
        if call.loans and not call.has_future:  # Nobody can wait again, and run their callbacks.
            quiet(call)
            call.loans = None


@contextmanager
def waking(calls: Sequence[Call], wake: Callable[[], None]) -> Iterator[None]:
    """Have `wake` called, from any thread, whenever one of `calls` needs another look."""
    waiting = [call for call in calls if not call.done]
    try:
        for call in waiting:
            with call.worker.mutex.lock:
                loans = call.loans
                if loans:  # Their callbacks now belong to the thread that waits.
                    loans.thread = threading.get_ident()
                call.wakers = (*call.wakers, wake)
        yield
    finally:
        for call in waiting:
            with call.worker.mutex.lock:
                call.wakers = tuple(other for other in call.wakers if other is not wake)
