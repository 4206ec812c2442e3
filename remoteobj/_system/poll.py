"""Waiting for descriptors: a short busy wait, given up whenever it does not pay, and then sleep.

Waking a sleeping process costs more than a small call does. But a spinner can keep a core from
the very process that it waits for, so it yields on every turn. After a miss, when it has waited in
vain or lost its core to something else, it rests for a multiple of the time lost. The multiple
grows while misses follow each other closely.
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

# With a core for each process, a spin outlasts a small policy. Otherwise it takes others' turns.
LONG_SPIN, SHORT_SPIN = 2e-3, 500e-6
_LARGEST_MULTIPLE, _LONGEST_REST = 128, 0.5
_GOOD_RUN = 8  # A miss is forgiven after spinning well for this many times as long.


class Poller(Protocol):
    """All the ways to wait for a transport's descriptors, which differ from system to system."""

    def wait(
        self, readers: Iterable[int], writers: Iterable[int], seconds: float | None
    ) -> list[tuple[int, int]]:
        """Return the descriptors that are ready, each with its events, or none after `seconds`."""

    def wakeup(self) -> AbstractContextManager[tuple[int, Callable[[], None]]]:
        """A descriptor, and a function by which any thread makes it readable."""

    def watch(
        self, loop: AbstractEventLoop, fd: int, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        """Have `loop` call back whenever `fd` is ready. Return the function that stops that."""


class Spinner:
    """Decides for how long one waiter spins, by how its earlier spins went."""

    def __init__(self, seconds: float) -> None:
        # The variable lets the benchmarks measure what spinning gains and costs.
        self._seconds = 0 if "_REMOTEOBJ_NO_SPIN" in os.environ else seconds
        # Short of cores, a spinner yields its own to a worker. It cannot yield its part of a quota.
        if self._seconds == SHORT_SPIN and is_limited_by_quota():
            self._seconds = 0
        self._rest_until = 0.0
        self._multiple = 0
        self._has_paid = True  # Since the last miss.

    def run(self, spin: Callable[..., T], *arguments: Any) -> T:
        """Return `spin(*arguments, seconds)`."""
        if not self._seconds or (start := perf_counter()) < self._rest_until:
            return spin(*arguments, 0.0)
        result = spin(*arguments, self._seconds)
        if (lost := perf_counter() - start) <= self._seconds:
            self._has_paid = True
            return result
        forgiven = start - self._rest_until > _GOOD_RUN * lost and self._has_paid
        self._multiple = 0 if forgiven else min(4 * self._multiple + 2, _LARGEST_MULTIPLE)
        self._rest_until = start + lost + min(lost * self._multiple, _LONGEST_REST)
        self._has_paid = False
        return result


def _spin_on(watched: Any, seconds: float) -> list[tuple[int, int]]:
    events: list[tuple[int, int]] = []
    deadline = perf_counter() + seconds
    while seconds and not (events := watched.poll(0)) and perf_counter() < deadline:
        os.sched_yield()
    return events


class FdPoller:
    def __init__(self, spin_seconds: float) -> None:
        self._spinner = Spinner(spin_seconds)

    def wait(
        self, readers: Iterable[int], writers: Iterable[int], seconds: float | None
    ) -> list[tuple[int, int]]:
        watched = select.poll()
        for fd in readers:
            watched.register(fd, select.POLLIN)
        for fd in writers:
            watched.register(fd, select.POLLOUT)
        if seconds != 0 and (events := self._spinner.run(_spin_on, watched)):
            return events
        return watched.poll(None if seconds is None else seconds * 1000)

    @contextmanager
    def wakeup(self) -> Iterator[tuple[int, Callable[[], None]]]:
        reader, writer = pipe()

        def wake() -> None:
            with suppress(ValueError):  # An interrupted sleep may leave us registered, and closed.
                writer.write(b"!")

        with reader, writer:
            yield reader.fileno(), wake

    def watch(
        self, loop: AbstractEventLoop, fd: int, is_write: bool, callback: Callable[[], None]
    ) -> Callable[[], None]:
        # By a descriptor of our own: any thread may close `fd`, and a loop that still has the
        # number registered would mistake the next file for it.
        own = os.dup(fd)
        (loop.add_writer if is_write else loop.add_reader)(own, callback)

        def unwatch() -> None:
            (loop.remove_writer if is_write else loop.remove_reader)(own)
            os.close(own)

        return unwatch
