"""Waiting for workers on Windows, where *events* take the place of file descriptors.

An event is a flag in the kernel that one process sets and another waits for. `EventPoller` lets the
core wait for events through the same interface as it waits for pipes elsewhere.
"""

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
_ONE_GROUP_SECONDS = 1.0  # The longest single wait, if it can cover all the handles.
_MANY_GROUPS_SECONDS = 0.001  # The same if it cannot. Windows rounds this up to a clock tick.
_READY = 1  # Stands for the event mask that `poll` gives with each descriptor.


class Event(int):
    """The handle of an event, which stays set until it is reset.

    The handle is closed only when this object is garbage, and so never while a thread waits for it.
    """

    # The handle of a process. To `EventPoller`, the event counts as set once that has ended.
    process: int | None = None

    def __new__(cls, name: str | None = None) -> Event:
        """Create an event, or open the event that already has this `name`."""
        # The arguments ask for default security, a manual reset, and an event that is not yet set.
        return super().__new__(cls, _overlapped.CreateEvent(None, True, False, name))

    def __del__(self, close: Any = _winapi.CloseHandle) -> None:
        close(self)  # A default argument, because the module may be gone when Python exits.


# Ctrl-C: these are C functions, because a method could be interrupted before it had any effect.
set_event = _overlapped.SetEvent
reset_event = _overlapped.ResetEvent


def is_set(handle: int) -> bool:
    return _winapi.WaitForSingleObject(handle, 0) != _winapi.WAIT_TIMEOUT


class EventPoller:
    """A `Poller` whose descriptors are events."""

    def wait(
        self, readers: Iterable[Any], writers: Iterable[Any], seconds: float | None
    ) -> list[tuple[int, int]]:
        events = {}  # For each handle to wait for, the event that it makes ready.
        for event in (*readers, *writers):
            events[event] = event
            if event.process:
                events[event.process] = event
        handles = list(events)
        groups = [handles[at : at + _MOST_HANDLES] for at in range(0, len(handles), _MOST_HANDLES)]
        deadline = math.inf if seconds is None else monotonic() + seconds
        while True:
            ready = _wait_once(groups, deadline)
            if ready or monotonic() >= deadline:
                return [(events[handle], _READY) for handle in ready]
            groups.append(groups.pop(0))  # The next wait is for the next group.

    @contextmanager
    def wakeup(self) -> Iterator[tuple[int, Callable[[], None]]]:
        event = Event()
        yield event, lambda: set_event(event)

    def watch(
        self, loop: AbstractEventLoop, fd: Any, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        """Wait on a thread, because no event loop has a public way to wait for a handle."""
        if is_write:  # The event that is watched for reading also tells of room to write.
            return lambda: None
        stop = Event()
        # The event stays set until the callback has run, so the thread must wait for that.
        handled = threading.Semaphore(0)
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


def _wait_once(groups: list[list[int]], deadline: float) -> list[int]:
    """Return the handles that are set, after at most one short wait for the first group."""
    longest = _ONE_GROUP_SECONDS
    if len(groups) > 1:
        longest = _MANY_GROUPS_SECONDS
        ready = [handle for group in groups for handle in _set_among(group, 0)]
        if ready:
            return ready
    return _set_among(groups[0], max(0, min(deadline - monotonic(), longest)))


def _set_among(handles: list[int], seconds: float) -> list[int]:
    """Wait up to `seconds` for any of `handles`, and return all that are set.

    One wait tells only of the first that is set, so the handles after that are tried again.
    """
    found = []
    with suppress(InterruptedError):  # A handler of Ctrl-C has run, and raised nothing.
        while handles:
            first = _winapi.WaitForMultipleObjects(handles, False, math.ceil(seconds * 1000))
            if first == _winapi.WAIT_TIMEOUT:
                break
            found.append(handles[first])
            handles = handles[first + 1 :]
            seconds = 0
    return found
