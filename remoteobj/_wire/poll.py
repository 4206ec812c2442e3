"""Waiting for descriptors: a short busy wait, given up whenever it does not pay, and then sleep.

Waking a sleeping process costs more than a small call does. But a spinner can keep a core from
the very process that it waits for, so it yields on every turn. After a miss, when it has waited in
vain or lost its core to something else, it rests for a multiple of the time lost. The multiple
grows while misses follow each other closely.
"""

import os
import select
from collections.abc import Iterable
from time import perf_counter

# With a core for each process, a spin outlasts a small policy. Otherwise it takes others' turns.
LONG_SPIN, SHORT_SPIN = 2e-3, 500e-6
_LARGEST_MULTIPLE, _LONGEST_REST = 128, 0.5
_GOOD_RUN = 8  # A miss is forgiven after spinning well for this many times as long.


class Poller:
    def __init__(self, spin_seconds: float) -> None:
        # The variable lets the benchmarks measure what spinning gains and costs.
        self._spin_seconds = 0 if "_REMOTEOBJ_NO_SPIN" in os.environ else spin_seconds
        self._rest_until = 0.0
        self._multiple = 0
        self._has_paid = True  # Since the last miss.

    def wait(
        self, readers: Iterable[int], writers: Iterable[int], seconds: float | None
    ) -> list[tuple[int, int]]:
        """Return the descriptors that are ready, each with its events, or none after `seconds`."""
        watched = select.poll()
        for fd in readers:
            watched.register(fd, select.POLLIN)
        for fd in writers:
            watched.register(fd, select.POLLOUT)
        if self._spin_seconds and seconds != 0 and (start := perf_counter()) >= self._rest_until:
            while not (events := watched.poll(0)):
                os.sched_yield()
                if (lost := perf_counter() - start) > self._spin_seconds:
                    self._rest(start, lost)
                    break
            else:
                self._has_paid = True
                return events
        return watched.poll(None if seconds is None else seconds * 1000)

    def _rest(self, start: float, lost: float) -> None:
        forgiven = start - self._rest_until > _GOOD_RUN * lost and self._has_paid
        self._multiple = 0 if forgiven else min(4 * self._multiple + 2, _LARGEST_MULTIPLE)
        self._rest_until = start + lost + min(lost * self._multiple, _LONGEST_REST)
        self._has_paid = False
