"""The limits of one proxy's commands."""

import math
from typing import Any, NamedTuple

from remoteobj._workers.backend import check_limit


class _Same:
    def __repr__(self) -> str:
        return "..."


SAME: Any = _Same()


class Options(NamedTuple):
    timeout: float | None = None  # `None` is that of the worker.
    soft_timeout: float = math.inf
    cancel_with_task: bool = False

    def changed(self, timeout: Any, soft_timeout: Any, cancel_with_task: Any) -> "Options":
        """With a user's arguments, each of which may be `SAME`."""
        if cancel_with_task is not SAME and type(cancel_with_task) is not bool:
            raise TypeError(f"cancel_with_task must be True or False, not {cancel_with_task!r}")
        new = Options(
            self.timeout if timeout is SAME else check_limit("timeout", timeout),
            self.soft_timeout
            if soft_timeout is SAME
            else check_limit("soft_timeout", soft_timeout),
            self.cancel_with_task if cancel_with_task is SAME else cancel_with_task,
        )
        return USUAL if new == USUAL else new

    def check_possible(self, backend: Any) -> "Options":
        """With no `backend`, the object is in this process."""
        if backend is None and min(self.timeout or math.inf, self.soft_timeout) < math.inf:
            raise ValueError("a time limit needs a worker, and this object is in your own process")
        needs_interrupts = self.soft_timeout < math.inf or self.cancel_with_task
        if backend and needs_interrupts and not backend._can_interrupt:
            raise ValueError(
                "Ray cannot interrupt a command, as soft_timeout and cancel_with_task would; "
                'pass timeout= and on_crash="restart" instead'
            )
        return self


USUAL = Options()
