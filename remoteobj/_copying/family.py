"""Tells which copy of a worker is the last to use something that all the copies share.

Copies share what their object keeps outside its process, such as a temporary folder. The first copy
that is closed must not remove that, and the last one must. A *family* is the set of processes that
share one such thing. Each copy is a member of all its source's families.
"""

from __future__ import annotations

import select
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from remoteobj._system.descriptors import pipe
from remoteobj._system.processes import after_fork


class Family:
    """A family whose first member is this process.

    Each member keeps the writing end of one pipe open. The kernel reports a hang-up once all have
    closed it, so the last member can tell that it is the last, even if others were killed.

    Two members that leave together may both see the hang-up. So the pipe contains one byte, and
    only the member that reads the byte counts as the last.
    """

    def __init__(self) -> None:
        self._reader, self._writer = pipe()
        self._writer.write(b"!")
        self._is_last = False
        _families.add(self)

    def fds(self) -> list[int]:
        """The descriptors that this process keeps open for the family."""
        return [end.fileno() for end in (self._reader, self._writer) if not end.closed]

    def has_left(self) -> bool:
        return self._writer.closed

    def leave(self) -> bool:
        """Leave, and return whether this process was the last. A second call says the same."""
        if not self.has_left():
            self._writer.close()
            hangup = select.poll()
            hangup.register(self._reader, select.POLLHUP)
            if hangup.poll(0):
                self._is_last = bool(self._reader.read(1))
            self._reader.close()
        return self._is_last

    def abandon(self) -> None:
        """Leave without taking the byte, in a process that will not clean up."""
        self._writer.close()
        self._reader.close()


_families = WeakSet[Family]()  # All that this process has been a member of.
_is_copying = False


@contextmanager
def copying() -> Iterator[None]:
    """Let a fork in this block join every family. The object's own forks join none."""
    global _is_copying
    try:
        _is_copying = True
        yield
    finally:
        _is_copying = False


def abandon_all() -> None:
    """Leave every family, in a process that will not clean up."""
    for family in _families:
        family.abandon()


def _abandon_unless_copying() -> None:
    if not _is_copying:
        abandon_all()


after_fork(_abandon_unless_copying)
