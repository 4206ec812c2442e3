"""`on_crash="restart"`: how often a lost worker may be replaced, and the replacing."""

import logging
from numbers import Integral
from typing import Any, Literal

from remoteobj._workers.group import WorkerGroup

log = logging.getLogger("remoteobj")

OnCrash = Literal["raise", "restart"]


def restart_limit(on_crash: Any, max_restarts: Any) -> int:
    if on_crash not in ("raise", "restart"):
        raise ValueError(f'on_crash must be "raise" or "restart", not {on_crash!r}')
    if not is_count(max_restarts):
        raise ValueError(f"max_restarts must be an integer of 0 or more, not {max_restarts!r}")
    return int(max_restarts) if on_crash == "restart" else 0


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


class Restarts:
    """Those of one place in a group. Whoever sees the new worker do well clears `in_a_row`."""

    def __init__(self, group: WorkerGroup, index: int, limit: int) -> None:
        self.limit, self.total, self.in_a_row = limit, 0, 0
        self._group, self._index = group, index
        group.restarts_lost_workers = limit > 0

    def note_success(self, call: object, value: Any) -> Any:
        """For `Call.on_value`."""
        self.in_a_row = 0
        return value

    def replace_if_lost(self) -> None:
        """This never waits."""
        group = self._group
        with group.lock:
            lost = group.workers[self._index]
            if lost.exit and self.in_a_row < self.limit and not group.closed:
                lost.poll()
                group.start(self._index)
                self.total += 1
                self.in_a_row += 1
                log.warning(
                    "restarting a worker (%d of at most %d in a row): %s",
                    self.in_a_row,
                    self.limit,
                    lost.first_loss or f"{lost.label.name} died while idle",
                )
