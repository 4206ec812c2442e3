"""The interface that the core needs of a backend. The implementations are in `_backends/`.

The core sends commands and matches replies to them, but does not know where a worker runs. Three
classes hide that from it:

    Backend ── _launch ──> Launcher ── start ──> Transport

- A `Backend` holds the user's settings, and can be used for any number of proxies and batches.
- A `Launcher` holds what the workers of one proxy, pool or batch have in common.
- A `Transport` is the caller's link to one worker process. A restarted worker gets a new transport.
"""

from __future__ import annotations

import errno
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from remoteobj._host.cancels import CancelWriter
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.poll import Poller
from remoteobj._wire.channel import Deliver
from remoteobj._wire.serialize import Packet
from remoteobj._wire.shm import Memory

Factory = Callable[[], Any]

# The error numbers that `out_of_descriptors` explains. Workers on Windows take no descriptors.
NO_DESCRIPTORS = frozenset([errno.EMFILE, errno.ETOOMANYREFS] if os.name == "posix" else [])

# The `atexit` functions that close this process's workers. A backend registers them again if it
# has cleared the exit hooks, or if they must run before a hook that was registered later.
exit_hooks: list[Callable[[], None]] = []


@dataclass(frozen=True)
class ExitInfo:
    """How a worker ended."""

    event: str  # Completes the sentence "the worker ...", such as "was killed by SIGSEGV".
    exitcode: int | None = None
    reason: str = ""  # The likely cause, if the backend knows more than `event` says.
    stack: str = ""  # The worker's Python stack at that moment, if it could be recorded.
    is_intended: bool = False  # Whether the caller ended the worker on purpose.
    # Whether replies can be lost with the worker. If so, the worker may have got further than the
    # first unanswered command.
    loses_replies: bool = False
    error_number: int | None = None  # The system's `errno`, if the worker could not start.


class Transport(ABC):
    """The caller's link to one worker, which answers each packet through a `Host`.

    Sending and receiving never block. The core does the waiting, with `poller`.
    """

    # The id of the last command sent.
    # Ctrl-C: `send` must set this at the very moment that it commits to a message, because the core
    # reads it to learn whether an interrupted `send` took effect.
    last_sent: int
    read_fd: int  # Readable when `exchange` has work to do.
    write_fd: int  # While there is a backlog, `exchange` also has work when this is writable.
    backlog: deque[Any]  # What `send` has accepted but could not write yet.
    poller: Poller  # Can wait for the descriptors of any transport on this system.

    @abstractmethod
    def send(self, call_id: int, packet: Packet) -> None:
        """Queue a copy of `packet` for the worker."""

    @abstractmethod
    def exchange(self, deliver: Deliver) -> bool:
        """Write some of the backlog, and pass the replies that have come to `deliver`.

        Replies are delivered in order. After Ctrl-C, a reply may be delivered a second time.
        Return whether any data moved. Raise EOFError when the worker is gone.
        """

    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the worker is known to be gone, even if `read_fd` does not show it."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker and the processes that it started."""

    @abstractmethod
    def exit_info(self) -> ExitInfo:
        """Say how the worker ended. The core asks only after the worker is gone."""

    @abstractmethod
    def release(self) -> None:
        """Close this process's descriptors, leaving the worker alone."""

    def interrupt(self) -> None:
        """If possible, make the worker drop what it is doing, close its object and end."""

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        """If possible, have the worker drop or interrupt one command.

        The transport first makes the cancel visible to the worker, and then calls `decide`. That
        function reads all replies, finishes the call if its reply was not among them, and returns
        whether the command is running now. If it is, the transport signals the worker.
        """

    def cancel_writer(self) -> CancelWriter | None:
        """The way to withdraw commands and to halt the worker, or `None` if there is none now."""
        return None

    def last_begun(self) -> int:
        """An id such that the worker has begun no command with a higher id."""
        return self.last_sent

    def interrupt_processes(self, spared: Collection[int]) -> None:
        """If possible, interrupt the processes that the worker started, except the `spared` pids.

        A process that ignores the interrupt is killed a little later.
        """

    def abort(self) -> None:
        """End the worker in a way that records its stack, if possible.

        The core calls `kill` afterwards if the worker is still there.
        """
        self.kill()

    def take_notices(self) -> Iterable[bytes]:
        """The worker's log records and warnings that have come separately from any reply."""
        return ()

    def paused_seconds(self, since: float) -> float:
        """For how long the caller and its workers have been suspended together, as by a scheduler.

        `since` is a time from `time.monotonic`. No pause is reported twice.
        """
        return 0.0


class Launcher(ABC):
    """Starts the workers of one proxy, pool or batch, and holds what they have in common."""

    memory: Memory | None = None  # Memory that the caller and all these workers can map.
    doorbell: Doorbell | None = None  # Wakes all these workers at once.

    @abstractmethod
    def bootstrap(self, index: int) -> Factory:
        """A picklable function that a worker calls to build the object of factory `index`."""

    @abstractmethod
    def start(self) -> Transport:
        """Start a worker that has no object yet, without waiting for it."""

    def slow_start_advice(self) -> str:
        """What to tell a user whose worker did not start in time."""
        return "If it needs longer, pass backend=ProcessBackend(start_timeout=...)."

    def close(self) -> None:
        """End whatever the transports have left running, and then `release`."""

    def release(self) -> None:
        """Close this process's descriptors, leaving the workers alone."""


class CopyingLauncher(Launcher):
    """A launcher whose workers may be able to fork themselves, for snapshots and clones."""

    @abstractmethod
    def can_copy(self) -> bool:
        """Whether workers can be copied on this system."""

    @abstractmethod
    def expect_copy(self, source: Transport) -> tuple[Transport, tuple[int, ...]]:
        """Prepare for a copy that the worker behind `source` is about to make of itself.

        Return the transport to the copy, and the arguments that tell the source which copy to make.
        """

    @abstractmethod
    def share(self) -> None:
        """Add a user, such as a clone. The launcher stays open until each user has closed it."""


class Backend(ABC):
    """Where workers run: `ProcessBackend` or `RayBackend`. This class is only for annotations.

    Args:
        initializer: A function that runs in each worker before its factory.
        start_timeout: Seconds within which a worker must be built, or `None` for no limit.
    """

    _can_interrupt = True  # Whether a running command can be interrupted.
    _is_callers_python = True  # Whether workers have the same Python and packages as the caller.

    def __init__(self, initializer: Callable[[], object] | None, start_timeout: float | None):
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a function of no arguments, not {initializer!r}")
        self._initializer = initializer
        self._start_timeout = check_limit("start_timeout", start_timeout)

    def _check_room(self, workers: int) -> None:
        """Refuse a number of workers that could never start, before anything is prepared."""

    def _check_batch(self, use_caller: bool) -> None:
        """Refuse a batch that these workers cannot run."""

    @abstractmethod
    def _launch(self, factories: Sequence[Factory], caller_works: bool) -> Launcher:
        """Make the launcher for a group of workers, with one factory for each worker.

        If `caller_works`, the caller needs a core too while the workers run.
        """


def cannot_copy(reason: str) -> RuntimeError:
    """The error for a snapshot or clone of something that has no worker which can be forked."""
    return RuntimeError(
        f"cannot take a snapshot or a clone, because {reason}. Each env or object needs a worker "
        "to itself, from ProcessBackend on Linux, as AsyncBatch and ChildProxy give by default. "
        "Otherwise replay the seed and the actions in another env"
    )


def out_of_descriptors(workers: int) -> OSError:
    """The error for workers that cannot start within the limit on open files."""
    return OSError(
        errno.EMFILE,
        f"too many open files to start {workers} worker(s): the limit (ulimit -n) is "
        f"{os.sysconf('SC_OPEN_MAX')}. Raise it, or pass a smaller workers=",
    )


def check_limit(name: str, seconds: object) -> float:
    """Check the user's time limit `name`, and return it in seconds. `None` becomes infinity."""
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {seconds!r}")
    if not float(seconds) > 0:  # Written so that NaN is refused too.
        raise ValueError(f"{name} must be above 0, or None for no limit, not {seconds!r}")
    return float(seconds)
