"""How a caller tells its worker which calls are cancelled.

The caller posts the call's id, reads the replies that have come, signals the worker if that call
is the one it must be running, and settles the post. The worker looks for posts before each command.

So a queued command is dropped without any signal. And if the worker finishes a command just as it
is cancelled, it sees the post and waits until that is settled: the signal has come and gone before
the next command begins, and cannot even cut one of its system calls short.

Both sides see one row of numbers: how many are posted, how many are settled, and a ring of ids.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic, sleep

from remoteobj._host.caller import PART_UNIT

_POSTED, _SETTLED, FIRST_ID = range(3)
_SETTLE_SECONDS = 1.0


class CancelWriter:
    def __init__(self, write: Callable[[int, int], object], ring: int) -> None:
        self._write, self._ring, self._count = write, ring, 0

    @contextmanager
    def posting(self, call_id: int, stands: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """A post that no longer `stands` when it is settled has no effect."""
        self._write(place := FIRST_ID + self._count % self._ring, call_id)
        try:
            self._count += 1
            self._write(_POSTED, self._count)
            yield
        finally:
            if not stands():
                self._write(place, 0)
            self._write(_SETTLED, self._count)


class CancelReader:
    """`counters` are the first two numbers, which must cost next to nothing to read."""

    def __init__(self, counters: Sequence[int], read: Callable[[int], int], ring: int) -> None:
        self._counters, self._read, self._ring = counters, read, ring
        self._seen = self._highest = 0
        self._ids: set[int] = set()

    def includes(self, call_id: int) -> bool:
        """Ids must be asked for in order. A signal handler may ask in the middle of this."""
        if self._counters[_POSTED] != self._seen:
            self._read_posts(call_id)
        return call_id <= self._highest and call_id in self._ids

    def _read_posts(self, call_id: int) -> None:
        posted, give_up = self._counters[_POSTED], monotonic() + _SETTLE_SECONDS
        while self._counters[_SETTLED] < posted and monotonic() < give_up:
            sleep(0.0001)
        ids = {self._read(FIRST_ID + post % self._ring) for post in range(self._seen, posted)}
        self._ids = {each for each in self._ids | ids if each % PART_UNIT >= call_id % PART_UNIT}
        self._highest, self._seen = max(self._ids, default=0), posted
