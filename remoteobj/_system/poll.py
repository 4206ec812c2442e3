"""Waits for descriptors: first by a short busy wait, which is called a spin, and then by sleeping.

Waking a sleeping process costs more than a small call does, so a spin makes calls faster. But a
spinning process can keep a core from the very process that it waits for. So it yields its core
after each look, and it stops spinning whenever spinning does not pay.

A spin is a *miss* if it lasts longer than it was allowed to: it has waited in vain, or has lost its
core to another process. After a miss the waiter *rests*, which means that it sleeps at once, for a
multiple of the time lost. The multiple grows while misses follow each other closely.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from remoteobj._system.cores import is_limited_by_quota
from remoteobj._system.descriptors import pipe

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

# In seconds. With a core for each process, a spin is long enough to outlast a small policy.
LONG_SPIN = 2e-3
# With fewer cores, a long spin would take time from the other processes.
SHORT_SPIN = 500e-6

_LARGEST_REST_MULTIPLE = 128
_LONGEST_REST_SECONDS = 0.5
_GOOD_RUN_MULTIPLE = 8  # A miss is forgiven after spinning well for this many times as long.


class Poller(Protocol):
    """All the ways to wait for a transport's descriptors, which differ from system to system."""

    def wait(
        self, readers: Iterable[int], writers: Iterable[int], seconds: float | None
    ) -> list[tuple[int, int]]:
        """Return the descriptors that are ready, each with its events, or none after `seconds`."""

    def wakeup(self) -> AbstractContextManager[tuple[int, Callable[[], None]]]:
        """Give a descriptor, and a function by which any thread can make it readable."""

    def watch(
        self, loop: AbstractEventLoop, fd: int, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        """Have `loop` call back whenever `fd` is ready. Return the function that stops that."""


class Spinner:
    """Decides whether one waiter spins, by how its earlier spins went.

    Args:
        seconds: The longest that one spin may last. With 0 the waiter never spins.
    """

    def __init__(self, seconds: float) -> None:
        if "_REMOTEOBJ_NO_SPIN" in os.environ:  # The benchmarks measure what spinning gains.
            seconds = 0
        # When cores are short, a spinning process yields its core to a worker. But it cannot yield
        # the share of a quota that it uses up.
        if seconds == SHORT_SPIN and is_limited_by_quota():
            seconds = 0
        self._seconds = seconds
        self._rest_until = 0.0
        self._rest_multiple = 0
        self._has_paid = True  # Whether a spin has succeeded since the last miss.

    def run(self, spin: Callable[..., T], *arguments: Any) -> T:
        """Return `spin(*arguments, seconds)`, where `seconds` is 0 if the waiter is not to spin."""
        # Hot path: each step and each call comes here.
        if not self._seconds:
            return spin(*arguments, 0.0)
        start = perf_counter()
        if start < self._rest_until:
            return spin(*arguments, 0.0)
        result = spin(*arguments, self._seconds)
        elapsed = perf_counter() - start
        if elapsed <= self._seconds:
            self._has_paid = True
        else:
            self._rest_after_miss(start, lost=elapsed)
        return result

    def _rest_after_miss(self, start: float, lost: float) -> None:
        seconds_since_rest = start - self._rest_until
        if self._has_paid and seconds_since_rest > _GOOD_RUN_MULTIPLE * lost:
            self._rest_multiple = 0
        else:  # It goes 2, 10, 42, and then stays at the largest.
            self._rest_multiple = min(4 * self._rest_multiple + 2, _LARGEST_REST_MULTIPLE)
        rest_seconds = min(lost * self._rest_multiple, _LONGEST_REST_SECONDS)
        self._rest_until = start + lost + rest_seconds
        self._has_paid = False


def _spin_on(poll: Any, seconds: float) -> list[tuple[int, int]]:
    """Look at a `select.poll` again and again, until it has events or `seconds` have passed."""
    if not seconds:
        return []
    deadline = perf_counter() + seconds
    while True:
        events: list[tuple[int, int]] = poll.poll(0)
        if events or perf_counter() >= deadline:
            return events
        os.sched_yield()


class FdPoller:
    """The `Poller` for POSIX systems. It spins for up to `spin_seconds` before it sleeps."""

    def __init__(self, spin_seconds: float) -> None:
        self._spinner = Spinner(spin_seconds)

    def wait(
        self, readers: Iterable[int], writers: Iterable[int], seconds: float | None
    ) -> list[tuple[int, int]]:
        poll = select.poll()
        for fd in readers:
            poll.register(fd, select.POLLIN)
        for fd in writers:
            poll.register(fd, select.POLLOUT)
        if seconds != 0:
            events = self._spinner.run(_spin_on, poll)
            if events:
                return events
        milliseconds = None if seconds is None else seconds * 1000
        return poll.poll(milliseconds)

    @contextmanager
    def wakeup(self) -> Iterator[tuple[int, Callable[[], None]]]:
        reader, writer = pipe()

        def wake() -> None:
            # Ctrl-C: an interrupted sleep may leave this function registered, with a closed pipe.
            with suppress(ValueError):
                writer.write(b"!")

        with reader, writer:
            yield reader.fileno(), wake

    def watch(
        self, loop: AbstractEventLoop, fd: int, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        # The loop gets a duplicate. Any thread may close `fd`, and a loop that still had that
        # number registered would mistake the next file with the same number for it.
        own_fd = os.dup(fd)
        if is_write:
            loop.add_writer(own_fd, callback)
        else:
            loop.add_reader(own_fd, callback)

        def unwatch() -> None:
            if is_write:
                loop.remove_writer(own_fd)
            else:
                loop.remove_reader(own_fd)
            os.close(own_fd)

        return unwatch
