"""How a caller stops commands that it has sent, and how it knows which of them have begun.

The two sides share one row of numbers: the worker's record of the last command that it has begun,
and of the part that is running (see `_host/parts.py`); how many posts the caller has made; how many
of those it has settled; and a ring of posts.

Before each command, the worker records the command's id, and then reads the new posts. The caller
posts, and then reads the record. So if the record is below the id, the worker will see the post.
Replies cannot tell the caller that, because it may not have read them yet.

There are three kinds of post:

- A *cancel* drops a command, or interrupts it. The caller posts the id, reads the replies that have
  come, signals the worker if that command must be running, and settles the post. A worker that has
  just finished the command waits until then, so the signal cannot hit the next command.
- A *withdrawal* has the worker skip a command unless it has begun, so that a pool can move it.
- A *halt* keeps a worker that is about to be killed from beginning another command.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic, sleep

from remoteobj._host.parts import BEGUN, PART, PART_MICROSECONDS, PART_UNIT, RECORD_SIZE

_POSTED, _SETTLED, FIRST_ID = range(RECORD_SIZE, RECORD_SIZE + 3)
# A post is an id plus one of these. A cancel is the bare id.
_WITHDRAWAL = 2**63
_HALT = _WITHDRAWAL + PART_UNIT
# Both waits are bounded, because Ctrl-C can keep the caller from finishing what it has begun.
_SETTLE_SECONDS = 1.0
_HALT_SECONDS = 10.0


class CancelWriter:
    def __init__(
        self, write: Callable[[int, int], object], read: Callable[[int], int], ring: int
    ) -> None:
        self._write = write
        self._read = read
        self._ring = ring
        self._count = 0
        self._fence = threading.Lock()  # See `CancelReader.begin`.

    def last_begun(self) -> int:
        """The id of the last command that the worker has begun, or may be beginning."""
        with self._fence:
            return self._read(BEGUN)

    def running_part(self) -> tuple[int, float]:
        """The id of the env's part that is running, or else 0; and its limit in seconds."""
        with self._fence:
            return self._read(PART), self._read(PART_MICROSECONDS) / 1e6

    @contextmanager
    def posting(self, post: int, stands: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """A post that no longer `stands` when it is settled has no effect."""
        place = FIRST_ID + self._count % self._ring
        self._write(place, post)
        try:
            self._count += 1
            with self._fence:
                self._write(_POSTED, self._count)
            yield
        finally:
            if not stands():
                self._write(place, 0)
            self._write(_SETTLED, self._count)

    def withdraw(self, call_id: int) -> bool:
        """Return whether the worker will surely skip the command. Otherwise its reply will tell."""
        if self.last_begun() >= call_id:
            return False
        with self.posting(call_id + _WITHDRAWAL):
            return self.last_begun() < call_id

    def halting(self, call_id: int, stands: Callable[[], bool]) -> AbstractContextManager[None]:
        """Meanwhile, and afterwards if the halt `stands`, the worker stays ahead of `call_id`."""
        return self.posting(call_id + _HALT, stands)


class CancelReader:
    """`counters` are the numbers ahead of the ring, which must cost next to nothing to use."""

    def __init__(self, counters: memoryview, read: Callable[[int], int], ring: int) -> None:
        self.record = counters[:RECORD_SIZE]
        self._counters = counters
        self._read = read
        self._ring = ring
        self._seen = 0
        self._posts: set[int] = set()
        self._fence = threading.Lock()

    def begin(self, call_id: int) -> bool:
        """Record that a command begins. Return False if it has been withdrawn."""
        counters = self._counters
        # The lock excludes nobody. It keeps the processor from reading ahead of the write.
        with self._fence:
            counters[BEGUN] = call_id
        with self._fence:
            has_new_posts = counters[_POSTED] != self._seen
        if has_new_posts:
            self._read_posts(call_id)
        if not self._posts:
            return True
        if call_id + _HALT in self._posts:
            self._posts.remove(call_id + _HALT)
            counters[BEGUN] = call_id - 1
            sleep(_HALT_SECONDS)
            return self.begin(call_id)
        return call_id + _WITHDRAWAL not in self._posts

    def is_cancelled(self, call_id: int) -> bool:
        """Ids must be asked for in order. A signal handler may ask in the middle of this."""
        if self._counters[_POSTED] != self._seen:
            self._read_posts(call_id)
        return call_id in self._posts

    def was_stopped(self, part_id: int) -> bool:
        """For a part that the record has just ceased to show."""
        with self._fence:
            pass
        return self.is_cancelled(part_id)

    def _read_posts(self, call_id: int) -> None:
        posted = self._counters[_POSTED]
        give_up = monotonic() + _SETTLE_SECONDS
        while self._counters[_SETTLED] < posted and monotonic() < give_up:
            sleep(0.0001)
        new = {self._read(FIRST_ID + post % self._ring) for post in range(self._seen, posted)}
        current = call_id % PART_UNIT
        self._posts = {post for post in self._posts | new if post % PART_UNIT >= current}
        self._seen = posted
