"""A short busy wait before sleeping, given up for a while whenever it does not pay.

Waking a sleeping process costs more than a small call does. But a spinner can keep a core from
the very process that it waits for, so it yields on every turn, and backs off when it has waited
in vain or lost its core to something else.
"""

import os
from collections.abc import Callable
from time import perf_counter

Events = list[tuple[int, int]]

_SECONDS = 500e-6
_LONGEST_REST = 1024


class Spinner:
    def __init__(self, enabled: bool = True) -> None:
        # The variable lets the benchmarks measure what spinning gains and costs.
        self._seconds = _SECONDS if enabled and "_REMOTEOBJ_NO_SPIN" not in os.environ else 0.0
        self._rest = 0  # How many waits to sit out after the next miss.
        self._resting = 0

    def spin(self, poll: Callable[[int], Events]) -> Events:
        """Return the first events that `poll` reports, or none if it is time to sleep."""
        if not self._seconds:
            return []
        if self._resting:
            self._resting -= 1
            return []
        if events := poll(0):
            return events
        limit = perf_counter() + self._seconds
        while True:
            os.sched_yield()
            events = poll(0)
            if perf_counter() > limit:
                self._resting = self._rest
                self._rest = min(2 * self._rest + 1, _LONGEST_REST)
                return events
            if events:
                if self._rest:
                    self._rest -= 1 + self._rest // 16
                return events
