"""`Family`: the copies that share one thing, which only the last of them may clean up."""

from __future__ import annotations

import select
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from remoteobj._system.descriptors import pipe
from remoteobj._system.processes import after_fork


class Family:
    """All members hold one pipe open, so the last can tell, even if some were killed.

    Two that leave together may both find it deserted, so the pipe holds one byte for one to take.
    """

    def __init__(self) -> None:
        self._reader, self._writer = pipe()
        self._writer.write(b"!")
        self._is_last = False
        _families.add(self)

    def fds(self) -> list[int]:
        return [end.fileno() for end in (self._reader, self._writer) if not end.closed]

    def has_left(self) -> bool:
        return self._writer.closed

    def leave(self) -> bool:
        """Return whether this process was the last member. A second call says the same."""
        if not self.has_left():
            self._writer.close()
            hangup = select.poll()
            hangup.register(self._reader, select.POLLHUP)
            self._is_last = bool(hangup.poll(0) and self._reader.read(1))
            self._reader.close()
        return self._is_last

    def abandon(self) -> None:
        """Leave, in a process that will not clean up."""
        self._writer.close()
        self._reader.close()


_families = WeakSet[Family]()
_is_copying = False


@contextmanager
def copying() -> Iterator[None]:
    """A fork in this block joins every family. The object's own forks join none."""
    global _is_copying
    try:
        _is_copying = True
        yield
    finally:
        _is_copying = False


def abandon_all() -> None:
    for family in _families:
        family.abandon()


def _abandon_unless_copying() -> None:
    if not _is_copying:
        abandon_all()


after_fork(_abandon_unless_copying)
