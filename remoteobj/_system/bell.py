"""One write that wakes all of a batch's workers, and one that wakes their caller. Linux only.

A bell says only that it is worth looking at shared memory, so a stale or repeated ring is harmless.
"""

from __future__ import annotations

import select
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO
from typing import Any, ClassVar

from remoteobj._system.syscalls import event_fd

_ONE = (1).to_bytes(8, sys.byteorder)


class Bell:
    """Two eventfds. Sent to a worker, it arrives as the one that it inherited."""

    inherited: ClassVar[Bell | None] = None

    def __init__(self, fds: Sequence[int] = ()) -> None:
        new = (event_fd() for _ in range(2))
        with ExitStack() as opened:
            # As files, which raise once closed, where a bare number might have been reused.
            files = (FileIO(fd, "r+", closefd=not fds) for fd in fds or new)
            self._workers, self._caller = map(opened.enter_context, files)
            opened.pop_all()
        self._answers = select.poll()
        self._answers.register(self._caller, select.POLLIN)
        self.wake_workers = partial(self._workers.write, _ONE)
        self.wake_caller = partial(self._caller.write, _ONE)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Bell, "inherited")

    def fds(self) -> list[int]:
        return [self._workers.fileno(), self._caller.fileno()]

    def sleep_in_caller(self, seconds: float) -> None:
        try:
            self._answers.poll(seconds * 1000)
            self._caller.read(8)
        except ValueError:  # Another thread has closed it.
            pass

    def watch_in_worker(self, other_fd: int) -> select.epoll:
        """Edge-triggered, so that each worker hears each ring, and none need read it."""
        watched = select.epoll()
        watched.register(self._workers, select.EPOLLIN | select.EPOLLET)
        watched.register(other_fd, select.EPOLLIN)
        return watched

    def close(self) -> None:
        self._workers.close()
        self._caller.close()
