"""Measures for how long the caller and its workers were suspended together, as by a scheduler.

Such a pause must not count against a time limit, but a process is not told that it was suspended.
So the supervisor, which is never busy for long, writes the time to the transfer file at regular
*ticks*. A long gap between two ticks is a pause.
"""

from __future__ import annotations

import os
import struct
from time import monotonic, sleep
from typing import NamedTuple

from remoteobj._backends.posix.transfer_file import CLOCK_OFFSET, TransferFile

TICK_SECONDS = 0.25
_LATE_SECONDS = 1.5 * TICK_SECONDS  # A longer gap between two ticks is a pause.
_PATIENCE_SECONDS = 2 * TICK_SECONDS  # How long a reader waits for a tick that is late.
_RETRY_SECONDS = 0.01

_CLOCK = struct.Struct("<ddd")


class Clock(NamedTuple):
    """What the supervisor writes at each tick. Its times are those of `time.monotonic`."""

    ticked_at: float  # 0 before a supervisor's first tick.
    paused_seconds: float  # The length of all pauses so far.
    resumed_at: float  # When the last pause ended.

    def is_late(self) -> bool:
        """Whether the next tick is so overdue that there must have been a pause."""
        return self.ticked_at > 0 and monotonic() - self.ticked_at > _LATE_SECONDS

    def tick(self) -> Clock:
        """The clock after a tick now."""
        is_late = self.is_late()
        now = monotonic()
        if is_late:
            return Clock(now, self.paused_seconds + now - self.ticked_at, resumed_at=now)
        return self._replace(ticked_at=now)


def write_clock(file: TransferFile, clock: Clock) -> None:
    os.pwrite(file.fd, _CLOCK.pack(*clock), CLOCK_OFFSET)


def read_clock(file: TransferFile) -> Clock:
    data = os.pread(file.fd, _CLOCK.size, CLOCK_OFFSET)
    return Clock(*_CLOCK.unpack(data.ljust(_CLOCK.size, b"\0")))  # A new file is empty.


class Pauses:
    """Reads the supervisor's clock, in the caller or a worker, and reports each pause once."""

    def __init__(self, file: TransferFile) -> None:
        self._file = file
        self._counted_seconds = read_clock(file).paused_seconds

    def seconds_since(self, start: float) -> float:
        """The length of the pauses since the time `start`, without those reported before."""
        give_up = monotonic() + _PATIENCE_SECONDS
        clock = read_clock(self._file)
        while clock.is_late() and monotonic() < give_up:
            sleep(_RETRY_SECONDS)  # This process may have been resumed before the supervisor.
            clock = read_clock(self._file)
        new_seconds = clock.paused_seconds - self._counted_seconds
        self._counted_seconds = clock.paused_seconds
        return max(0, min(new_seconds, clock.resumed_at - start))
