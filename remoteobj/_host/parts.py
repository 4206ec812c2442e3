"""The worker's half of soft timeouts. The caller's half is `_workers/run.py`.

A soft timeout limits a *part*: either a whole command, or one env's call. Only the caller can stop
a part, for the worker may be stuck in native code. It needs to know two things:

- Which part is running. The worker writes that to shared memory, where the caller looks only while
  it waits for a slow reply.
- Which processes the part has not started. The worker sends that list only when it has changed.

So a part that ends in time costs no message, and next to no system call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from remoteobj._system.command_processes import ProcessList

# The id of an env's part is a multiple of this, plus the id of the last command that has begun.
PART_UNIT = 2**40
_MOST_IDS = PART_UNIT * 2**22
# The places in the record. `BEGUN` is that command's id, and `PART` is 0 outside an env's part.
BEGUN, PART, PART_MICROSECONDS = range(3)
RECORD_SIZE = 3

_QUICK_SECONDS = 100e-6  # A part that returns sooner has not started a process.
_STALE_SECONDS = 1e-3  # For so long a process that began in the background may go unlisted.


class Overdue(Exception):
    """A part has passed its limit. The cause is what it raised, if anything."""


class Parts:
    """`was_stopped` says whether the caller has cancelled a part. `tell` sends it a list."""

    def __init__(
        self,
        record: memoryview,
        was_stopped: Callable[[int], bool],
        tell: Callable[[list[int]], None],
    ) -> None:
        self.running_id = 0  # While the part may be interrupted.
        self.processes = ProcessList()
        self._record = record
        self._was_stopped = was_stopped
        self._tell = tell
        self._told: list[int] | None = None
        self._fresh_until = 0.0
        self._last_multiple = 0

    def expect_new_processes(self) -> None:
        """Have the next part begin with a look, as after code that had no limit."""
        self._fresh_until = 0.0

    def spare(self, pids: list[int]) -> None:
        """Until the next look, the caller is to spare these processes."""
        if pids != self._told:
            self._tell(pids)
            self._told = pids
        self._fresh_until = math.inf

    def spare_existing(self, env: int | None = None) -> None:
        """The children that are new since the last look are `env`'s."""
        self.processes.update(env)
        self.spare(self.processes.existing)
        self._fresh_until = perf_counter() + _STALE_SECONDS

    def run(self, env: int, microseconds: int, function: Callable[..., Any], args: Any) -> Any:
        """`function(*args)`, as a part of `env`'s. It raises `Overdue` if the caller stops it."""
        start = perf_counter()
        if start > self._fresh_until:
            self.spare_existing()
        record = self._record
        self._last_multiple = multiple = self._last_multiple % _MOST_IDS + PART_UNIT
        part_id = multiple + record[BEGUN]
        error = None
        try:
            try:
                self.running_id = part_id
                record[PART_MICROSECONDS] = microseconds
                record[PART] = part_id
                return function(*args)
            finally:
                self.running_id = 0
        except BaseException as raised:
            error = raised
            raise
        finally:
            record[PART] = 0
            if error is not None or perf_counter() > start + _QUICK_SECONDS:
                self._end_slow_part(env, part_id, error)
            error = None  # Its traceback leads to this frame.

    def _end_slow_part(self, env: int, part_id: int, error: BaseException | None) -> None:
        is_overdue = self._was_stopped(part_id)  # This waits while the caller is stopping it.
        self.spare_existing(env)
        if is_overdue:
            raise Overdue from error
