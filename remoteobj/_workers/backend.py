"""All that a backend implements: launch a `Launcher`, which starts workers behind `Transport`s."""

from __future__ import annotations

import errno
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from remoteobj._backends.interpreter import Interpreter
from remoteobj._copying.templates import fill_and_build
from remoteobj._host.cancels import CancelWriter
from remoteobj._system.bell import Bell
from remoteobj._system.poll import Poller
from remoteobj._wire.channel import Deliver
from remoteobj._wire.serialize import Packet
from remoteobj._wire.shm import Memory

Factory = Callable[[], Any]

# The errors that `out_of_descriptors` explains. Workers on Windows take no descriptors.
NO_DESCRIPTORS = frozenset([errno.EMFILE, errno.ETOOMANYREFS] if os.name == "posix" else [])

# What closes this process's own workers at exit. Backends may have to register it again.
exit_hooks: list[Callable[[], None]] = []


@dataclass(frozen=True)
class ExitInfo:
    """How a worker ended."""

    event: str  # Such as "was killed by SIGSEGV".
    exitcode: int | None = None
    reason: str = ""
    stack: str = ""  # Its Python stack at that moment, if it could tell.
    is_intended: bool = False
    loses_replies: bool = False  # So it may have got past the first command that is unanswered.
    error_number: int | None = None  # The system's, if it could not start.


class LaunchOptions(NamedTuple):
    """The settings of local workers."""

    forks_caller: bool
    interpreter: Interpreter
    other_version: tuple[int, ...] | None  # Only if that is of another environment.
    environ: dict[str, str]
    users_variables: list[str]  # Those of them that the user has set differently for workers.
    initializer: Callable[[], object] | None
    start_timeout: float
    has_enough_cores: bool
    workdirs_in: str | None  # If each worker is to have a working folder, where.
    template: str | None

    def prepared(self, build: Factory) -> Factory:
        return partial(fill_and_build, self.template, build) if self.template else build


class Transport(ABC):
    """The line to one worker, which answers each packet through a `Host`. Nothing blocks."""

    last_sent: int  # Set at the very moment that `send` commits to a message.
    read_fd: int  # Readable when `exchange` has work to do.
    write_fd: int
    backlog: deque[Any]  # Unless it is empty, `exchange` has work when `write_fd` is writable.
    poller: Poller  # Waits for those two, and for those of this system's other transports.

    @abstractmethod
    def send(self, call_id: int, packet: Packet) -> None:
        """Queue a copy of `packet`."""

    @abstractmethod
    def exchange(self, deliver: Deliver) -> bool:
        """Deliver replies in order, at least once each, and return whether anything moved.

        Raise EOFError when the worker is gone.
        """

    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the worker is known to be gone, even if `read_fd` does not show it."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker and what it started."""

    @abstractmethod
    def exit_info(self) -> ExitInfo:
        """Asked once the worker is gone."""

    @abstractmethod
    def release(self) -> None:
        """Close this process's descriptors, leaving the worker alone."""

    def interrupt(self) -> None:
        """If possible, make the worker drop what it is doing, close its object and end."""

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        """If possible, have the worker drop or interrupt one command.

        `decide` is called once the worker can know of it. That reads all replies, finishes the
        call unless its own was among them, and returns whether it is the one that is running.
        """

    def posts(self) -> CancelWriter | None:
        """The way to withdraw commands and to halt the worker, if there is one now."""
        return None

    def last_begun(self) -> int:
        """No command with a higher id has begun."""
        return self.last_sent

    def interrupt_processes(self, spared: Collection[int]) -> None:
        """If possible, interrupt what the worker has started, and kill what ignores that."""

    def abort(self) -> None:
        """End the worker, so that its stack is known if possible. `kill` follows if this fails."""
        self.kill()

    def take_notices(self) -> Iterable[bytes]:
        """The log records and warnings that have come apart from any reply."""
        return ()

    def paused_seconds(self, since: float) -> float:
        """For how long the whole job has been suspended, counting no pause twice."""
        return 0.0


class Launcher(ABC):
    """The workers of one proxy or batch."""

    memory: Memory | None = None  # What the caller and all these workers can map.
    bell: Bell | None = None  # Wakes them all at once.

    @abstractmethod
    def bootstrap(self, index: int) -> Factory:
        """Something picklable that builds worker `index`'s object there."""

    @abstractmethod
    def start(self) -> Transport:
        """Start an empty worker, without waiting for it."""

    def slow_start_advice(self) -> str:
        """What to tell a user whose worker did not start in time."""
        return "If it needs longer, pass backend=ProcessBackend(start_timeout=...)."

    def close(self) -> None:
        """End what the transports have left, then `release`."""

    def release(self) -> None:
        """Close this process's descriptors, leaving the workers alone."""


class CopyingLauncher(Launcher):
    """One whose workers may be able to fork, for snapshots and clones."""

    @abstractmethod
    def can_copy(self) -> bool: ...

    @abstractmethod
    def expect_copy(self, source: Transport) -> tuple[Transport, tuple[int, ...]]:
        """The line to a worker that `source` will make, and its "copy" command's arguments."""

    @abstractmethod
    def share(self) -> None:
        """Stay open until `close` has been called once more."""


class Backend(ABC):
    """Where workers run: `ProcessBackend` or `RayBackend`. This class is only for annotations."""

    _can_interrupt = True
    _is_callers_python = True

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
        """If `caller_works`, the caller needs a core too while the workers run."""


def cannot_copy(reason: str) -> RuntimeError:
    return RuntimeError(
        f"cannot take a snapshot or a clone, because {reason}. Each env or object needs a worker "
        "to itself, from ProcessBackend on Linux, as AsyncBatch and ChildProxy give by default. "
        "Otherwise replay the seed and the actions in another env"
    )


def out_of_descriptors(workers: int) -> OSError:
    return OSError(
        errno.EMFILE,
        f"too many open files to start {workers} worker(s): the limit (ulimit -n) is "
        f"{os.sysconf('SC_OPEN_MAX')}. Raise it, or pass a smaller workers=",
    )


def check_limit(name: str, seconds: object) -> float:
    """A time limit in seconds, infinite for `None`."""
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {seconds!r}")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit, not {seconds!r}")
    return float(seconds)
