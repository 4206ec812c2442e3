"""`Stream`: the items of an iterator that stays in its worker."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import CoroutineType
from typing import Any, Self

from remoteobj._errors import ClosedError
from remoteobj._host.live import Reply
from remoteobj._host.refs import EndOfStream
from remoteobj._proxy.holds import Hold, new_number
from remoteobj._proxy.sending import send_to_kept
from remoteobj._workers import aio
from remoteobj._workers.call import LOST
from remoteobj._workers.group import Unique
from remoteobj._workers.wait import Operation, Wait, drive
from remoteobj._workers.worker import Call


def collect_in_loop(call: Call) -> Any:
    """A method's own `StopIteration` must not pass for the end of the loop."""
    try:
        return call.collect()
    except StopIteration as error:
        raise RuntimeError(f"{call} raised StopIteration") from error.__cause__


class Stream(Unique):
    """Asks for one item at a time, in `for`, `async for`, `next` or `anext`.

    Leaving a loop early closes the generator in the worker, as `close()` and `with` do.
    """

    def __init__(
        self, hold: Hold, opening: Call, open_item: Callable[[Call], Operation[Any]]
    ) -> None:
        self._hold = hold
        self._path = opening.path
        self._open_item = open_item  # Makes a live value of an item that has stayed.
        self._opening: Call | None = opening
        self._unread: deque[Call] = deque()  # Items that were asked for by an interrupted wait.
        self._was_left = False
        self._is_local = not hold.worker.is_remote

    def __iter__(self) -> "_Loop":
        return _Loop(self)

    def __aiter__(self) -> "_Loop":
        return _Loop(self)

    def __next__(self) -> Any:
        if (item := drive(self._next(keeps=True))) is EndOfStream:
            raise StopIteration
        return item

    async def __anext__(self) -> Any:
        item = await aio.drive(self._next(keeps=not self._is_local))
        if type(item) is CoroutineType:  # From a local generator, which belongs on this loop.
            item = await item
        if item is EndOfStream:
            self._hold.release()
            raise StopAsyncIteration
        return item

    def close(self) -> None:
        """Close the generator, and raise any error from that."""
        drive(self._closing())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await aio.drive(self._closing())

    def __repr__(self) -> str:
        return f"<Stream of {self._path}(): {'closed' if self._hold.is_released else 'open'}>"

    def _next(self, keeps: bool) -> Operation[Any]:
        """A local host awaits a coroutine only for a command that `keeps`."""
        hold = self._hold
        if self._was_left:
            raise ClosedError(
                "this stream was closed when a loop over it was left early; to take only some "
                "items and go on later, use next()"
            )
        if hold.is_released:
            return EndOfStream
        if opening := self._opening:
            yield Wait([opening])
            self._opening = None
            if opening.error is not None:
                hold.release()
                collect_in_loop(opening)
        if self._unread:
            call = self._unread.popleft()
        else:
            call = send_to_kept(hold, "next", self._path, (), {}, keeps and new_number())
        try:
            yield Wait([call])
        except BaseException:
            self._unread.appendleft(call)
            raise
        if (item := call.collect()) is EndOfStream:
            hold.release()
        elif type(item) is Reply:
            return (yield from self._open_item(call))
        return item

    def _closing(self) -> Operation[None]:
        is_behind = any(not call.done for call in self._unread)  # Then Ctrl-C must not be held up.
        if (call := self._end()) and not is_behind:
            yield Wait([call])
            if call.state is not LOST:
                call.collect()
            call.mark_read()

    def _end(self) -> Call | None:
        hold = self._hold
        if hold.is_released or hold.connection.exit or hold.connection.ending or hold.group.closed:
            return None
        if hold.is_replaced():  # Closing its process closes the generator.
            return None
        try:
            for call in self._unread:  # It may be waiting for an item that never comes.
                hold.worker.cancel(call)
            return send_to_kept(hold, "end", self._path, (), {})
        finally:
            hold.release()
            while self._unread:
                if (call := self._unread.pop()).keep:
                    Hold(hold.group, hold.keep_alive, call, call.keep).release()

    def _leave(self) -> None:
        with suppress(RuntimeError):  # In the middle of a message. The release then closes it.
            self._was_left |= self._end() is not None


class _Loop:
    """One loop's iterator. Python drops it at once when the loop is left."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._has_begun = stream, False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._has_begun = True
        return self._stream.__next__()

    async def __anext__(self) -> Any:
        self._has_begun = True
        try:
            return await self._stream.__anext__()
        finally:
            del self  # Or the traceback of a cancel would keep the loop open.

    def __del__(self) -> None:
        if self._has_begun:
            self._stream._leave()
