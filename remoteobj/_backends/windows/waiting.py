"""Events, and waiting for them."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _overlapped
import _winapi
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_MOST_HANDLES = 62  # Windows takes 64 in one wait, and Python fewer: it adds one for Ctrl-C.


class Event(int):
    """Stays set until it is reset. It is closed only as garbage, so never while a thread waits.

    It also counts as set once its `process` has ended.
    """

    process: int | None = None

    def __new__(cls, name: str | None = None) -> Event:
        return super().__new__(cls, _overlapped.CreateEvent(None, True, False, name))

    def __del__(self, close: Any = _winapi.CloseHandle) -> None:
        close(self)


# Not methods, at whose start Ctrl-C could strike.
set_event, reset_event = _overlapped.SetEvent, _overlapped.ResetEvent


def is_set(handle: int) -> bool:
    return _winapi.WaitForSingleObject(handle, 0) != _winapi.WAIT_TIMEOUT


class EventPoller:
    """A `Poller` whose descriptors are events."""

    def wait(
        self, readers: Iterable[Any], writers: Iterable[Any], seconds: float | None
    ) -> list[tuple[int, int]]:
        events = {handle: each for each in (*readers, *writers) for handle in (each, each.process)}
        handles = list(filter(None, events))
        groups = [handles[at : at + _MOST_HANDLES] for at in range(0, len(handles), _MOST_HANDLES)]
        deadline = math.inf if seconds is None else monotonic() + seconds
        while True:
            # Several groups take turns, for a tick of the clock each.
            longest = max(0, min(deadline - monotonic(), 1 if len(groups) == 1 else 0.001))
            ready = [each for group in groups if len(groups) > 1 for each in _set_among(group, 0)]
            ready = ready or _set_among(groups[0], longest)
            if ready or monotonic() >= deadline:
                return [(events[handle], 1) for handle in ready]
            groups.append(groups.pop(0))

    @contextmanager
    def wakeup(self) -> Iterator[tuple[int, Callable[[], None]]]:
        event = Event()
        yield event, lambda: set_event(event)

    def watch(
        self, loop: AbstractEventLoop, fd: Any, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        """By a thread, because no event loop has a public way to wait for a handle."""
        if is_write:  # Room to write is told by the event that is watched for reading.
            return lambda: None
        stop, handled = Event(), threading.Semaphore(0)
        is_stopped = False

        def call_back() -> None:
            try:
                if not is_stopped:
                    callback()
            finally:
                handled.release()

        def relay() -> None:
            with suppress(RuntimeError):  # The loop was closed.
                while self.wait([stop, fd], (), None) and not is_stopped:
                    loop.call_soon_threadsafe(call_back)
                    handled.acquire()

        def unwatch() -> None:
            nonlocal is_stopped
            is_stopped = True
            set_event(stop)
            handled.release()

        threading.Thread(target=relay, name="remoteobj watch", daemon=True).start()
        return unwatch


def _set_among(handles: list[int], seconds: float) -> list[int]:
    """Wait for one, and return all that are set: a wait itself tells only of the first."""
    found = []
    with suppress(InterruptedError):  # A handler of Ctrl-C has run, and raised nothing.
        while handles:
            first = _winapi.WaitForMultipleObjects(handles, False, math.ceil(seconds * 1000))
            if first == _winapi.WAIT_TIMEOUT:
                break
            found.append(handles[first])
            handles, seconds = handles[first + 1 :], 0
    return found
