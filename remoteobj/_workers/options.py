"""Checks the limits that a user has chosen for commands and for restarts."""

import math
from numbers import Integral
from typing import Any, Literal, NamedTuple

from remoteobj._workers.backend import Backend, check_limit

OnCrash = Literal["raise", "restart"]


class _Same:
    def __repr__(self) -> str:
        return "..."


SAME: Any = _Same()  # The default for an option that stays as it is. `None` means no limit.


class Options(NamedTuple):
    """The limits of one proxy's commands, which `with_options` can change."""

    timeout: float | None = None  # `None` stands for the timeout of the worker.
    soft_timeout: float = math.inf
    cancel_with_task: bool = False

    def changed(self, timeout: Any, soft_timeout: Any, cancel_with_task: Any) -> "Options":
        """Return these options with a user's arguments applied. Each argument may be `SAME`."""
        if cancel_with_task is SAME:
            cancel_with_task = self.cancel_with_task
        elif type(cancel_with_task) is not bool:
            raise TypeError(f"cancel_with_task must be True or False, not {cancel_with_task!r}")
        timeout = self.timeout if timeout is SAME else check_limit("timeout", timeout)
        if soft_timeout is SAME:
            soft_timeout = self.soft_timeout
        else:
            soft_timeout = check_limit("soft_timeout", soft_timeout)
        new = Options(timeout, soft_timeout, cancel_with_task)
        return USUAL if new == USUAL else new

    def check_possible(self, backend: Backend | None) -> "Options":
        """Return these options, if the backend can enforce them. `None` means this process."""
        has_timeout = self.timeout is not None and self.timeout < math.inf
        has_soft_timeout = self.soft_timeout < math.inf
        if backend is None:
            if has_timeout or has_soft_timeout:
                raise ValueError(
                    "a time limit needs a worker, and this object is in your own process"
                )
        elif (has_soft_timeout or self.cancel_with_task) and not backend._can_interrupt:
            raise ValueError(
                "Ray cannot interrupt a command, as soft_timeout and cancel_with_task would; "
                'pass timeout= and on_crash="restart" instead'
            )
        return self


USUAL = Options()  # The defaults are always this very object, so that `is` can test for them.


def is_count(value: Any) -> bool:
    """Return whether `value` is an integer of 0 or more. A bool is not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def restart_limit(on_crash: Any, max_restarts: Any) -> float:
    """Check a user's two arguments, and return how often in a row a worker may be restarted."""
    if on_crash not in ("raise", "restart"):
        raise ValueError(f'on_crash must be "raise" or "restart", not {on_crash!r}')
    if not (max_restarts is None or is_count(max_restarts)):
        raise ValueError(
            f"max_restarts must be an integer of 0 or more, or None, not {max_restarts!r}"
        )
    if on_crash == "raise":
        return 0
    if max_restarts is None:
        return math.inf
    return int(max_restarts)
