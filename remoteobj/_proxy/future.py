"""`Future` and `wait`: the user's view of replies that may not have arrived yet."""

import math
from collections import OrderedDict
from collections.abc import Generator, Iterable
from time import monotonic
from typing import Any

from remoteobj._proxy import aio
from remoteobj._proxy.group import Lease, Unique
from remoteobj._proxy.wait import block, block_for, deadline_after, settle_ready
from remoteobj._proxy.worker import Call

Uncollected = OrderedDict[Call, None]


class Future(Unique):
    """The reply to one command. It can be collected any number of times, or awaited."""

    def __init__(self, reply: Call, uncollected: Uncollected, lease: Lease) -> None:
        self._reply = reply
        self._uncollected = uncollected
        self._lease = lease

    def result(self, timeout: float | None = None) -> Any:
        """Return the command's value or raise its error.

        After `timeout` seconds raise `TimeoutError`; the reply can still be collected later.
        """
        self.exception(timeout)
        return self._reply.collect()

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Like `result`, but return the command's error, or `None`."""
        reply = self._reply
        block_for(reply, deadline_after(timeout))
        if not reply.done:
            raise TimeoutError(f"{reply} has not finished after {timeout} s; it is still running")
        self._uncollected.pop(reply, None)
        reply.mark_read()
        return reply.error

    def done(self) -> bool:
        """Whether `result` would return or raise at once. This collects nothing."""
        if not self._reply.done:
            self._reply.worker.catch_up()
        return self._reply.done

    def __await__(self) -> Generator[Any, None, Any]:
        yield from aio.block([self._reply], 1, math.inf).__await__()
        return self.result()

    def __repr__(self) -> str:
        return f"<Future of {self._reply}: {'done' if self._reply.done else 'pending'}>"


def wait(
    futures: Iterable[Future], count: int | None = None, timeout: float | None = None
) -> tuple[list[Future], list[Future]]:
    """Wait until `count` futures (by default all) are done, or `timeout` seconds have passed.

    Return the done and the pending ones, each in the order given. This collects nothing.
    """
    futures = list(futures)
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"wait() takes remoteobj futures, not {future!r}")
    if count is None:
        count = len(futures)
    elif not 0 <= count <= len(futures):
        raise ValueError(f"cannot wait for {count} of {len(futures)} futures")
    deadline, replies = deadline_after(timeout), [future._reply for future in futures]
    while True:
        settle_ready(replies)
        finished = [reply.done for reply in replies]
        pending = [future for future, done in zip(futures, finished, strict=True) if not done]
        missing = count - sum(finished)
        if missing <= 0 or monotonic() >= deadline:
            return [future for future, done in zip(futures, finished, strict=True) if done], pending
        block([future._reply for future in pending], missing, deadline)
