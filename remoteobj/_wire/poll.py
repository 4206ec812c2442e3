"""A short busy wait before sleeping, given up for a while whenever it does not pay.

Waking a sleeping process costs more than a small call does. But a spinner can keep a core from
the very process that it waits for, so it yields on every turn. After a miss, when it has waited in
vain or lost its core to something else, it rests for a multiple of the time lost. The multiple
grows while misses follow each other closely.
"""

import os
from collections.abc import Callable
from time import perf_counter

Events = list[tuple[int, int]]

_SECONDS = 500e-6
_LARGEST_MULTIPLE, _LONGEST_REST = 128, 0.5
_GOOD_RUN = 8  # A miss is forgiven after spinning well for this many times as long.


class Spinner:
    def __init__(self, enabled: bool = True) -> None:
        # The variable lets the benchmarks measure what spinning gains and costs.
        self._enabled = enabled and "_REMOTEOBJ_NO_SPIN" not in os.environ
        self._rest_until = 0.0
        self._multiple = 0
        self._has_paid = True  # Since the last miss.

    def spin(self, poll: Callable[[int], Events]) -> Events:
        """Return the first events that `poll` reports, or none if it is time to sleep."""
        if not self._enabled or (start := perf_counter()) < self._rest_until:
            return []
        while not (events := poll(0)):
            os.sched_yield()
            if (lost := perf_counter() - start) > _SECONDS:
                forgiven = start - self._rest_until > _GOOD_RUN * lost and self._has_paid
                self._multiple = 0 if forgiven else min(4 * self._multiple + 2, _LARGEST_MULTIPLE)
                self._rest_until = start + lost + min(lost * self._multiple, _LONGEST_REST)
                self._has_paid = False
                return events
        self._has_paid = True
        return events
