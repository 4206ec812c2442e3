"""`Future`, `wait` and `as_completed`: the user's view of calls that may not be done yet."""

import asyncio
import math
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic

from remoteobj._proxy.uncollected import Entry, Uncollected, log_when_unwanted
from remoteobj._system.modules import users_line
from remoteobj._workers import aio
from remoteobj._workers.group import KeepAlive, Unique
from remoteobj._workers.questions import answer_blocking
from remoteobj._workers.wait import block, deadline_after, read_ready
from remoteobj._workers.worker import Call

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)  # So that a bare `Future` is a complete annotation.
else:
    from typing import TypeVar

    T = TypeVar("T")


class Future(Unique, Generic[T]):
    """The reply to one command. It can be collected any number of times, or awaited."""

    def __init__(
        self,
        call: Call,
        keep_alive: KeepAlive,
        uncollected: Uncollected | None = None,
        entry: Entry | None = None,
    ) -> None:
        self._call = call
        self._keep_alive = keep_alive
        self._uncollected = uncollected
        self._entry = entry  # The call's place in `uncollected`.
        self._convert = entry.convert if entry else None
        call.line = users_line()
        call.has_future = True
        if entry is None:  # There is no other way to collect it.
            log_when_unwanted(call, weakref.ref(self))
        elif entry.future is None:
            entry.future = weakref.ref(self)

    def result(self, timeout: float | None = None) -> T:
        """Return the command's value or raise its error.

        After `timeout` seconds raise `TimeoutError`; the reply can still be collected later.
        """
        self.exception(timeout)
        value = self._call.collect()
        return self._convert(value) if self._convert else value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Like `result`, but return the command's error, or `None`."""
        call = self._call
        block((call,), 1, deadline_after(timeout))
        if not call.done:
            raise TimeoutError(f"{call} has not finished after {timeout} s; it is still running")
        call.mark_read()
        if self._uncollected and self._entry:
            self._uncollected.remove(self._entry)
            self._uncollected.pass_over(self._entry.sent_at)
        return call.error

    def done(self) -> bool:
        """Whether `result` would return or raise at once. This collects nothing."""
        if not self._call.done:
            self._call.worker.catch_up()
            answer_blocking(self._call.worker, [self._call])
        return self._call.done

    def cancel(self) -> bool:
        """Drop the command if it is queued, or interrupt it as Ctrl-C would.

        Return whether that was in time. If so, the result is `CallCancelled`, and counts as
        collected. This does not wait for the interrupted command to unwind.
        """
        if in_time := self._call.worker.cancel(self._call):
            self.exception()
        return in_time

    def __await__(self) -> Generator[Any, None, T]:
        call = self._call
        try:
            yield from aio.block([call], 1, math.inf).__await__()
        except asyncio.CancelledError:
            if not (call.options.cancel_with_task and self.cancel()):
                weakref.finalize(
                    self, _abandon, call, self._uncollected, self._entry
                ).atexit = False
            raise
        return self.result()

    def __repr__(self) -> str:
        return f"<Future of {self._call}: {'done' if self._call.done else 'pending'}>"


def _abandon(call: Call, uncollected: Uncollected | None, entry: Entry | None) -> None:
    if uncollected and entry:
        uncollected.remove(entry)
    call.abandon()


def wait(
    futures: Iterable[Future[T]], count: int | None = None, timeout: float | None = None
) -> tuple[list[Future[T]], list[Future[T]]]:
    """Wait until `count` of the `futures` (by default all) are done, or for `timeout` seconds.

    Return the done and the pending ones, each in the order given. This collects nothing.
    """
    futures = _list_futures("wait", futures)
    if count is None:
        count = len(futures)
    elif not 0 <= count <= len(futures):
        raise ValueError(f"cannot wait for {count} of {len(futures)} futures")
    deadline, calls = deadline_after(timeout), [future._call for future in futures]
    while True:
        read_ready(calls)
        finished = [call.done for call in calls]
        pending = [future for future, done in zip(futures, finished, strict=True) if not done]
        missing = count - sum(finished)
        if missing <= 0 or monotonic() >= deadline:
            return [future for future, done in zip(futures, finished, strict=True) if done], pending
        block([future._call for future in pending], missing, deadline)


def as_completed(futures: Iterable[Future[T]], timeout: float | None = None) -> Iterator[Future[T]]:
    """Yield each of the `futures` once, as soon as it is done. This collects nothing.

    If some are not done `timeout` seconds after this call, the iterator raises `TimeoutError`.
    Their commands go on, and can still be collected.

    Examples:
        >>> from remoteobj import ProxyPool
        >>> with ProxyPool(lambda: "mississippi", 2) as pool:
        ...     letters = {pool.call("count", letter): letter for letter in "mp"}
        ...     sorted((letters[future], future.result()) for future in as_completed(letters))
        [('m', 1), ('p', 2)]
    """
    deadline = deadline_after(timeout)
    pending = dict.fromkeys(_list_futures("as_completed", futures))
    return _completing(pending, deadline)


def _completing(pending: dict[Future[T], None], deadline: float) -> Iterator[Future[T]]:
    """No variable holds a future that has been yielded, so that its result can be freed."""
    total = len(pending)
    read_ready([future._call for future in pending])
    while pending:
        block([future._call for future in pending], 1, deadline)
        finished = deque([future for future in pending if future._call.done])
        if not finished and monotonic() >= deadline:
            raise TimeoutError(f"{len(pending)} (of {total}) futures unfinished")
        while finished:
            del pending[finished[0]]
            yield finished.popleft()


def _list_futures(function: str, futures: Iterable[Future[T]]) -> list[Future[T]]:
    listed = []
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"{function}() takes remoteobj futures, not {future!r}")
        listed.append(future)
    return listed
