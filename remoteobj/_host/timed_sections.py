"""The worker's half of soft timeouts. The caller's half is `_workers/time_limits.py`.

A soft timeout limits either a whole command, or a *timed section* of one. A section is a stretch of
one env's code: a plain call, or what a coroutine does between two of its waits.

Only the caller can enforce the limit, because the worker may be stuck in native code. To do so, the
caller must know two things:

- Which section is running. The worker writes that to its *record* in shared memory (see
  `cancels.py`), where the caller looks only while it waits for a slow reply.
- Which processes existed before the section began, because the caller interrupts all the others.
  The worker sends that list in a `ProcessReport`, but only when the list has changed.

So a section that ends in time costs no message, and next to no system call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from remoteobj._host.cancels import BEGUN, ID_UNIT, SECTION, SECTION_MICROSECONDS
from remoteobj._system.command_processes import ProcessList

# The multiples of `ID_UNIT` start again after this one, so that an id leaves room for its flags.
_HIGHEST_MULTIPLE = ID_UNIT * 2**22

_QUICK_SECONDS = 100e-6  # A section that returns sooner has not started a process.
_STALE_SECONDS = 1e-3  # For so long, a process that began in the background may go unlisted.


class Overdue(Exception):
    """A section has passed its limit. The cause is what the section raised, if anything."""


class TimedSections:
    """Runs sections, and keeps the caller informed of them.

    Args:
        record: The worker's record in shared memory.
        is_overdue: Given the id of a section that has ended, says whether the caller stopped it.
        report: Sends the caller the list of processes that it must not interrupt.
    """

    def __init__(
        self,
        record: memoryview,
        is_overdue: Callable[[int], bool],
        report: Callable[[list[int]], None],
    ) -> None:
        self.running_id = 0  # The section's id, while a cancel signal may interrupt it.
        self.processes = ProcessList()
        self._record = record
        self._is_overdue = is_overdue
        self._report = report
        self._reported: list[int] | None = None
        self._fresh_until = 0.0  # A section that begins later must list the processes again.
        self._last_multiple = 0

    def expect_new_processes(self) -> None:
        """Have the next section list the processes first, as is needed after unlimited code."""
        self._fresh_until = 0.0

    def report_processes(self, pids: list[int]) -> None:
        """Tell the caller not to interrupt these processes, until they are next listed."""
        if pids != self._reported:
            self._report(pids)
            self._reported = pids
        self._fresh_until = math.inf

    def report_existing_processes(self, env: int | None = None) -> None:
        """List the worker's processes and report them all. The new ones belong to `env`."""
        self.processes.update(env)
        self.report_processes(self.processes.existing)
        self._fresh_until = perf_counter() + _STALE_SECONDS

    def run(self, env: int, microseconds: int, function: Callable[..., Any], args: Any) -> Any:
        """Return `function(*args)`, run as a section of `env` with a limit of `microseconds`.

        Raises `Overdue` if the caller stops it. Hot path: this runs for each env in each step.
        """
        start = perf_counter()
        if start > self._fresh_until:
            self.report_existing_processes()
        record = self._record
        multiple = self._last_multiple % _HIGHEST_MULTIPLE + ID_UNIT
        self._last_multiple = multiple
        section_id = multiple + record[BEGUN]
        error = None
        try:
            # Ctrl-C: the cancel signal raises only while `running_id` is set. The inner block
            # clears it first, so that the signal cannot cut the outer `finally` short.
            try:
                self.running_id = section_id
                record[SECTION_MICROSECONDS] = microseconds
                record[SECTION] = section_id
                return function(*args)
            finally:
                self.running_id = 0
        except BaseException as raised:
            error = raised
            raise
        finally:
            record[SECTION] = 0
            if error is not None or perf_counter() > start + _QUICK_SECONDS:
                self._end_slow_section(env, section_id, error)
            error = None  # Its traceback leads to this frame, which would make a cycle.

    def _end_slow_section(self, env: int, section_id: int, error: BaseException | None) -> None:
        is_overdue = self._is_overdue(section_id)  # This waits while the caller is stopping it.
        self.report_existing_processes(env)
        if is_overdue:
            raise Overdue from error
