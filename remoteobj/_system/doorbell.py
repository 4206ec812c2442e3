"""Wakes all of a batch's workers with one write, and their caller with another. Linux only.

A *doorbell* carries no data. A ring says only that shared memory is worth looking at, so a stale or
repeated ring is harmless.
"""

from __future__ import annotations

import select
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO
from typing import Any, ClassVar

from remoteobj._system.descriptors import event_fd

_COUNTER_BYTES = 8  # An eventfd is a counter. A write adds to it, and a read clears it.
_RING = (1).to_bytes(_COUNTER_BYTES, sys.byteorder)


class Doorbell:
    """Two eventfds: all the workers wait on one, and the caller waits on the other.

    The caller makes a new doorbell, with no arguments. A worker passes the `fds` that it has
    inherited, and keeps the result in `Doorbell.inherited`. A doorbell that is pickled and sent to
    the worker arrives as that object.
    """

    inherited: ClassVar[Doorbell | None] = None

    def __init__(self, fds: Sequence[int] = ()) -> None:
        # They are kept as files, which raise once closed. A bare number might have been reused.
        if fds:
            workers_fd, caller_fd = fds
            self._workers = FileIO(workers_fd, "r+", closefd=False)
            self._caller = FileIO(caller_fd, "r+", closefd=False)
        else:
            with ExitStack() as close_on_error:
                self._workers = close_on_error.enter_context(FileIO(event_fd(), "r+"))
                self._caller = close_on_error.enter_context(FileIO(event_fd(), "r+"))
                close_on_error.pop_all()
        self._caller_poll = select.poll()
        self._caller_poll.register(self._caller, select.POLLIN)
        # Hot path: each step calls both, and a `partial` of a built-in runs no Python code.
        self.wake_workers = partial(self._workers.write, _RING)
        self.wake_caller = partial(self._caller.write, _RING)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Doorbell, "inherited")

    def fds(self) -> list[int]:
        """The descriptors that a worker must inherit."""
        return [self._workers.fileno(), self._caller.fileno()]

    def sleep_in_caller(self, seconds: float) -> None:
        """Sleep until a worker calls `wake_caller`, or for `seconds` at most."""
        try:
            self._caller_poll.poll(seconds * 1000)
            self._caller.read(_COUNTER_BYTES)
        except ValueError:  # Another thread has closed the doorbell.
            pass

    def watch_in_worker(self, other_fd: int) -> select.epoll:
        """Make an epoll that reports each call of `wake_workers`, and input on `other_fd`."""
        epoll = select.epoll()
        # Edge-triggered, so that every worker hears every ring, and none has to clear the counter.
        epoll.register(self._workers, select.EPOLLIN | select.EPOLLET)
        epoll.register(other_fd, select.EPOLLIN)
        return epoll

    def close(self) -> None:
        self._workers.close()
        self._caller.close()
