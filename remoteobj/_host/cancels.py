"""How a caller stops commands that it has sent, and how it knows which of them have begun.

A busy worker reads no messages, so the two sides share a row of numbers in memory:

    written by the worker, as its *record*     written by the caller
    BEGUN  SECTION  SECTION_MICROSECONDS       _REQUESTED  _COMPLETED  a ring of stop requests

There are three kinds of *stop request*:

- A *cancel* drops a command, or interrupts it or one of its timed sections. The caller writes the
  request, reads the replies that have come, and signals the worker if that command must be the one
  that is running. Only then does it mark the request as completed. A worker that has just finished
  the command waits for that mark, so the signal cannot hit the next command.
- A *withdrawal* has the worker skip a command unless it has begun, so that a pool can move it.
- A *halt* keeps a worker that is about to be killed from beginning another command.

Before each command, the worker records the command's id, and then reads the new requests. The
caller writes a request, and then reads the record. So if the record is below the command's id, the
worker is sure to see the request in time. Replies could not tell the caller that, because it may
not have read them yet.

Each side takes a lock of its own between its write and its read. The lock excludes nobody. It is a
memory fence, which keeps the processor from doing the read ahead of the write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic, sleep

from remoteobj._system.locks import new_lock

# The places in the row.
BEGUN = 0  # The id of the last command that the worker has begun.
SECTION = 1  # The id of the timed section that is running, or 0: see `timed_sections.py`.
SECTION_MICROSECONDS = 2  # The limit of that section.
RECORD_SIZE = 3
_REQUESTED = 3  # How many stop requests the caller has written.
_COMPLETED = 4  # How many of those it has finished acting on.
FIRST_ID = 5  # The first place of the ring.

# The ids of commands are below this. The id of a section is a multiple of this, plus the id of the
# last command that has begun. So `number % ID_UNIT` is the command's id, for any id or request.
ID_UNIT = 2**40
# A stop request is an id plus one of these flags. A cancel is the bare id.
_WITHDRAWAL = 2**63
_HALT = _WITHDRAWAL + ID_UNIT

# Both waits are bounded, because Ctrl-C can keep the caller from finishing what it has begun.
_COMPLETION_SECONDS = 1.0
_HALT_SECONDS = 10.0
_POLL_SECONDS = 0.0001


class CancelWriter:
    """The caller's end of the row.

    Args:
        write: Stores a number at a place in the row.
        read: Returns the number at a place in the row.
        ring: How many stop requests the ring holds.
    """

    def __init__(
        self, write: Callable[[int, int], object], read: Callable[[int], int], ring: int
    ) -> None:
        self._write = write
        self._read = read
        self._ring = ring
        self._count = 0
        self._fence = new_lock()

    def last_begun(self) -> int:
        """Return the id of the last command that the worker has begun, or may be beginning."""
        with self._fence:
            return self._read(BEGUN)

    def running_section(self) -> tuple[int, float]:
        """Return the id of the timed section that is running, or 0; and its limit in seconds."""
        with self._fence:
            return self._read(SECTION), self._read(SECTION_MICROSECONDS) / 1e6

    @contextmanager
    def requesting(self, request: int, stands: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Write a stop request. A worker that sees the request waits until this block has ended.

        The request is erased, and so has no effect, unless it still `stands` at that point.
        """
        place = FIRST_ID + self._count % self._ring
        self._write(place, request)
        try:
            self._count += 1
            with self._fence:
                self._write(_REQUESTED, self._count)
            yield
        finally:
            if not stands():
                self._write(place, 0)
            self._write(_COMPLETED, self._count)

    def withdraw(self, call_id: int) -> bool:
        """Return whether the worker will surely skip the command. Otherwise its reply will tell."""
        if self.last_begun() >= call_id:
            return False
        with self.requesting(call_id + _WITHDRAWAL):
            return self.last_begun() < call_id

    def halting(self, call_id: int, stands: Callable[[], bool]) -> AbstractContextManager[None]:
        """Keep the worker from beginning `call_id`: in the block, and later if that `stands`."""
        return self.requesting(call_id + _HALT, stands)


class CancelReader:
    """The worker's end of the row.

    Args:
        counters: The places before the ring. They are used for each command, so must be mapped.
        read: Returns the number at a place in the ring.
        ring: How many stop requests the ring holds.
    """

    def __init__(self, counters: memoryview, read: Callable[[int], int], ring: int) -> None:
        self.record = counters[:RECORD_SIZE]
        self._counters = counters
        self._read = read
        self._ring = ring
        self._seen = 0  # How many requests have been read from the ring.
        self._requests: set[int] = set()  # Those for the running command and for later commands.
        self._fence = new_lock()

    def begin(self, call_id: int) -> bool:
        """Record that a command begins. Return False if the command has been withdrawn."""
        counters = self._counters
        with self._fence:
            counters[BEGUN] = call_id
        with self._fence:
            has_new_requests = counters[_REQUESTED] != self._seen
        if has_new_requests:
            self._read_requests(call_id)
        if not self._requests:
            return True
        if call_id + _HALT in self._requests:
            self._requests.remove(call_id + _HALT)
            counters[BEGUN] = call_id - 1
            sleep(_HALT_SECONDS)  # The worker is normally killed during this wait.
            return self.begin(call_id)
        return call_id + _WITHDRAWAL not in self._requests

    def is_cancelled(self, call_id: int) -> bool:
        """Return whether the caller has cancelled the command or section that has this id.

        Commands must be asked for in order. A signal handler may ask in the middle of this method.
        """
        if self._counters[_REQUESTED] != self._seen:
            self._read_requests(call_id)
        return call_id in self._requests

    def was_stopped(self, section_id: int) -> bool:
        """`is_cancelled`, for a section that has just been removed from the record."""
        with self._fence:
            pass
        return self.is_cancelled(section_id)

    def _read_requests(self, call_id: int) -> None:
        """Wait until the new requests are completed, read them, and drop those that are past."""
        requested = self._counters[_REQUESTED]
        deadline = monotonic() + _COMPLETION_SECONDS
        while self._counters[_COMPLETED] < requested and monotonic() < deadline:
            sleep(_POLL_SECONDS)
        new = {self._read(FIRST_ID + n % self._ring) for n in range(self._seen, requested)}
        current_command = call_id % ID_UNIT
        known = self._requests | new
        # Ctrl-C: `_seen` is stored last, so a signal handler that comes earlier reads them again.
        self._requests = {request for request in known if request % ID_UNIT >= current_command}
        self._seen = requested
