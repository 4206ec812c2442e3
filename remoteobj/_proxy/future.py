"""`Future`, `wait` and `as_completed`: how users get the replies to calls that are not done yet.

A future is a thin wrapper around a `Call`. No thread completes it in the background: its methods
read the worker's replies themselves, by `_workers/wait.py` or `_workers/aio.py`.
"""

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
    """The reply to one command, which may not have come yet. Commands such as `call` return one.

    `result`, `exception` and `await` each *collect* the reply, and you may do so any number of
    times. If a command fails and nobody collects its reply, the failure is logged.

    `await future` gives what `result()` would, without blocking the event loop. If the awaiting
    task is cancelled, the command goes on running, unless the proxy has `cancel_with_task=True`.
    This class is not an `asyncio.Future`, so for `asyncio.wait`, wrap it in `ensure_future`.
    """

    def __init__(
        self,
        call: Call,
        keep_alive: KeepAlive,
        uncollected: Uncollected | None = None,
        entry: Entry | None = None,
    ) -> None:
        self._call = call
        self._keep_alive = keep_alive  # The workers must run on, even if the proxy is dropped.
        # If `proxy.result()` can collect the call too: its thread's list, and its place there.
        self._uncollected = uncollected
        self._entry = entry
        self._convert = entry.convert if entry else None
        call.line = users_line()  # For the warnings that the command may give.
        call.has_future = True
        if entry is None:  # There is no other way to collect the call.
            log_when_unwanted(call, weakref.ref(self))
        elif entry.future is None:
            entry.future = weakref.ref(self)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the command, and return its value or raise its error.

        The error is the object's own exception, or one of those that are listed under `Proxy`.

        Args:
            timeout: The seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The command has not finished within `timeout`. It goes on running, and you
                can still collect its reply later.
        """
        self.exception(timeout)
        value = self._call.collect()
        if self._convert:
            value = self._convert(value)
        return value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Wait for the command, and return its error, or `None` if it has succeeded.

        Args:
            timeout: The seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The command has not finished within `timeout`. It goes on running, and you
                can still collect its reply later.
        """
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
        """Return whether `result` would return or raise at once.

        This neither waits nor collects the reply. It does run a callback that you have lent to the
        command, if the worker is waiting for that.
        """
        if not self._call.done:
            self._call.worker.catch_up()
            answer_blocking(self._call.worker, [self._call])
        return self._call.done

    def cancel(self) -> bool:
        """Drop the command if it is queued, or interrupt it as Ctrl-C would if it is running.

        The object lives on, and no other command is affected. This does not wait for an interrupted
        command to unwind.

        Returns:
            `True` if the command is cancelled. Its reply then counts as collected, and `result`
            raises `CallCancelled`. `False` if it was too late, or the command cannot be cancelled.
        """
        is_cancelled = self._call.worker.cancel(self._call)
        if is_cancelled:
            self.exception()  # Collects the reply.
        return is_cancelled

    def __await__(self) -> Generator[Any, None, T]:
        try:
            yield from aio.block([self._call], 1, math.inf).__await__()
        except asyncio.CancelledError:
            self._on_task_cancelled()
            raise
        return self.result()

    def _on_task_cancelled(self) -> None:
        if self._call.options.cancel_with_task and self.cancel():
            return
        # The user may await this future again. Once it is dropped, nobody wants the reply, and
        # `proxy.result()` must not give it in place of a later one.
        finalizer = weakref.finalize(self, _abandon, self._call, self._uncollected, self._entry)
        finalizer.atexit = False

    def __repr__(self) -> str:
        state = "done" if self._call.done else "pending"
        return f"<Future of {self._call}: {state}>"


def _abandon(call: Call, uncollected: Uncollected | None, entry: Entry | None) -> None:
    if uncollected and entry:
        uncollected.remove(entry)
    call.abandon()


def wait(
    futures: Iterable[Future[T]], count: int | None = None, timeout: float | None = None
) -> tuple[list[Future[T]], list[Future[T]]]:
    """Block until enough of the futures are done, or until the time is up.

    A future whose command has failed is done too. This collects no reply, and it does not raise
    when the time is up.

    Args:
        futures: The futures, which may come from any proxies and pools.
        count: How many of them must be done. By default all of them must be.
        timeout: The seconds to wait. By default there is no limit.

    Returns:
        A list of the futures that are done, and a list of the others, each in the order given.

    Raises:
        TypeError: An item of `futures` is not a remoteobj `Future`.
        ValueError: `count` is negative, or more than the number of futures.
    """
    futures = _list_futures("wait", futures)
    if count is None:
        count = len(futures)
    elif not 0 <= count <= len(futures):
        raise ValueError(f"cannot wait for {count} of {len(futures)} futures")
    deadline = deadline_after(timeout)
    calls = [future._call for future in futures]
    while True:  # `block` also returns early when a worker is lost.
        read_ready(calls)
        done = []
        pending = []
        for future in futures:  # Each is looked at only once, as another thread may finish it.
            if future._call.done:
                done.append(future)
            else:
                pending.append(future)
        missing = count - len(done)
        if missing <= 0 or monotonic() >= deadline:
            return done, pending
        block([future._call for future in pending], missing, deadline)


def as_completed(futures: Iterable[Future[T]], timeout: float | None = None) -> Iterator[Future[T]]:
    """Return an iterator that gives each of the futures once, as soon as it is done.

    The iterator blocks while it waits, and collects no reply.

    Args:
        futures: The futures, which may come from any proxies and pools.
        timeout: The seconds that all of them may take, counted from this call. By default there is
            no limit.

    Raises:
        TypeError: An item of `futures` is not a remoteobj `Future`.
        TimeoutError: The iterator raises this if some futures are not done within `timeout`. Their
            commands go on running, and you can still collect them.

    Examples:
        >>> from remoteobj import ProxyPool
        >>> with ProxyPool(lambda: "mississippi", 2) as pool:
        ...     letters = {pool.call("count", letter): letter for letter in "mp"}
        ...     sorted((letters[future], future.result()) for future in as_completed(letters))
        [('m', 1), ('p', 2)]
    """
    deadline = deadline_after(timeout)
    pending = dict.fromkeys(_list_futures("as_completed", futures))  # An ordered set.
    return _completing(pending, deadline)


def _completing(pending: dict[Future[T], None], deadline: float) -> Iterator[Future[T]]:
    """Yield each future in `pending` when it is done.

    No variable here may refer to a future that has been yielded, so that its result can be freed.
    """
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
    """Check the `futures` that a user has passed to `function`, and return them as a list."""
    listed = []
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"{function}() takes remoteobj futures, not {future!r}")
        listed.append(future)
    return listed
