"""`Stream`: iterates over an iterator that stays in its worker.

A "stream" command keeps the iterator, each "next" command fetches one item, and an "end" command
closes the generator. Python does not tell an iterable when a loop over it is left early. So each
loop gets its own `_Loop` as its iterator, which closes the stream when Python drops it.
"""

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
    """Collect a call for an iterator's `__next__`, which must not let a `StopIteration` escape.

    A method's own `StopIteration` would be taken for the end of the user's loop.
    """
    try:
        return call.collect()
    except StopIteration as error:
        raise RuntimeError(f"{call} raised StopIteration") from error.__cause__


class Stream(Unique):
    """The items of an iterator in a worker. You get a stream from `Proxy.stream`.

    Use it in `for` or `async for`, or with `next` or `anext`. Each item is one command, and nothing
    is read ahead. If the iterator raises an exception, you get it in place of the item. If a wait
    for an item is interrupted, the next wait gets that item.

    Leaving a loop early closes the generator in the worker, as `close` and the end of a `with`
    block do. To take some items now and more later, use `next`.

    Asking for an item can raise the errors that any command can: see `Proxy`. It raises
    `ClosedError` if a loop over the stream was left early, or if the worker was restarted.
    """

    def __init__(
        self, hold: Hold, first_call: Call, open_item: Callable[[Call], Operation[Any]]
    ) -> None:
        self._hold = hold  # On the iterator. It is released when the stream ends.
        self._path = first_call.path
        self._open_item = open_item  # Makes a live value of an item that has stayed in the worker.
        self._first_call: Call | None = first_call  # The "stream" command, until it is collected.
        self._unread: deque[Call] = deque()  # The "next" commands whose waits were interrupted.
        self._was_left_early = False
        self._is_local = not hold.worker.is_remote

    def __iter__(self) -> "_Loop":
        return _Loop(self)

    def __aiter__(self) -> "_Loop":
        return _Loop(self)

    def __next__(self) -> Any:
        item = drive(self._next(may_keep=True))
        if item is EndOfStream:
            raise StopIteration
        return item

    async def __anext__(self) -> Any:
        # An async generator in this process belongs on the user's event loop. Without `may_keep`,
        # its host returns the coroutine for the item, and does not await it.
        item = await aio.drive(self._next(may_keep=not self._is_local))
        if type(item) is CoroutineType:
            item = await item
        if item is EndOfStream:
            self._hold.release()
            raise StopAsyncIteration
        return item

    def close(self) -> None:
        """Close the generator in the worker, and wait until its `finally` clauses have run.

        If the generator raises an exception as it closes, you get that exception. If it is still
        working on an item, it is interrupted, and this does not wait. Afterwards the stream gives
        no more items. Closing twice is harmless.
        """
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
        state = "closed" if self._hold.is_released else "open"
        return f"<Stream of {self._path}(): {state}>"

    def _next(self, may_keep: bool) -> Operation[Any]:
        """Return the next item, or `EndOfStream`.

        With `may_keep`, an item that cannot be pickled stays in the worker.
        """
        hold = self._hold
        if self._was_left_early:
            raise ClosedError(
                "this stream was closed when a loop over it was left early; to take only some "
                "items and go on later, use next()"
            )
        if hold.is_released:
            return EndOfStream

        first_call = self._first_call
        if first_call is not None:
            yield Wait([first_call])
            self._first_call = None
            if first_call.error is not None:
                hold.release()
                collect_in_loop(first_call)  # Raises the error.

        if self._unread:
            call = self._unread.popleft()
        else:
            keep = new_number() if may_keep else 0
            call = send_to_kept(hold, "next", self._path, (), {}, keep)
        try:
            yield Wait([call])
        except BaseException:  # Such as Ctrl-C or a cancel. The item must not be lost.
            self._unread.appendleft(call)
            raise

        item = call.collect()
        if item is EndOfStream:
            hold.release()
        elif type(item) is Reply:
            item = yield from self._open_item(call)
        return item

    def _closing(self) -> Operation[None]:
        # If the generator is still working on an item, a Ctrl-C or a cancel has ended the wait for
        # that item. Waiting for the generator now would hold that exception up.
        is_busy = any(not call.done for call in self._unread)
        call = self._send_end()
        if call is None or is_busy:
            return
        yield Wait([call])
        if call.state is not LOST:  # If the worker is gone, so is the generator.
            call.collect()
        call.mark_read()

    def _send_end(self) -> Call | None:
        """Send the command that closes the generator. Return `None` if there is no need to."""
        hold = self._hold
        if hold.is_released or hold.group.closed:
            return None
        if hold.connection.exit or hold.connection.ending or hold.is_replaced():
            return None  # Closing its process closes the generator.
        try:
            for call in self._unread:  # The generator may be waiting for an item that never comes.
                hold.worker.cancel(call)
            return send_to_kept(hold, "end", self._path, (), {})
        finally:
            hold.release()
            while self._unread:
                call = self._unread.pop()
                if call.keep:  # Its item may have stayed in the worker.
                    Hold(hold.group, hold.keep_alive, call, call.keep).release()

    def _on_loop_left(self) -> None:
        # This runs in a finalizer, so it may come in the middle of a message, and then cannot send.
        # The hold is released even so, which also closes the generator.
        with suppress(RuntimeError):
            if self._send_end() is not None:
                self._was_left_early = True


class _Loop:
    """The iterator of one loop over a stream. Python drops it as soon as the loop is left."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._has_begun = False  # A mere `iter(stream)` must not close the stream.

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
            self._stream._on_loop_left()
