"""What a `Host` needs of the features that are plugged into it.

Logs, snapshots and the step table are built on top of `_host`, so `_host` cannot import them.
A backend or a shard hands the host an object that fits one of these interfaces.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class LogSource(Protocol):
    """Catches a worker's log records and warnings for the caller: see `_logs/capture.py`."""

    has_notices: bool  # Whether anything was logged or warned since the last `take_notices`.
    find_env: Callable[[], int | None]  # A shard sets this, to say which env is running.

    def install(self) -> None:
        """Begin to catch the records and warnings of this process."""

    def configure(self, settings: tuple[Any, ...]) -> None:
        """Follow the caller's levels and filters, as they arrive in a `Command`."""

    def take_notices(self) -> list[bytes]:
        """Remove and return the records and warnings that have not been sent yet."""


class Copier(Protocol):
    """Forks a worker, for snapshots and clones: see `_copying/forking.py`."""

    def copy(self, *args: Any, **kwargs: Any) -> int:
        """Given the arguments of a "copy" command, make a paused copy and return its pid."""

    def resume(self) -> int:
        """In a paused copy: let the object run again, and return this process's pid."""

    def is_last(self) -> bool:
        """When closing: return whether no other copy of the object is left."""


class Listener(Protocol):
    """Takes work that does not come as a message, such as a step through shared memory.

    In each method, `commands` is the descriptor on which messages arrive.
    """

    def fileno(self, commands: int) -> int:
        """Return a descriptor that is readable when there is such work, or there is a message."""

    def listen(self, commands: int, seconds: float | None) -> bool:
        """Do such work as it comes until there is a message, and return whether there is one.

        If the worker has an event loop to run, return after one piece of work or after `seconds`.
        """

    def descriptors(self) -> list[int]:
        """Return the descriptors that the listener has open."""

    def close(self) -> None:
        """Close those descriptors."""
