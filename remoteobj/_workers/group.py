"""The lifetime of the workers behind one proxy, pool or batch."""

import atexit
import logging
import math
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal, cast

from remoteobj._errors import ClosedError
from remoteobj._system.processes import after_fork
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.shm import Memory, PrivateMemory
from remoteobj._workers.backend import (
    NO_DESCRIPTORS,
    Backend,
    CopyingLauncher,
    Factory,
    Launcher,
    Transport,
    cannot_copy,
    exit_hooks,
    out_of_descriptors,
)
from remoteobj._workers.call import Call
from remoteobj._workers.connection import (
    USUAL_LIMITS,
    CloseLimits,
    Connection,
    Label,
    LocalConnection,
)
from remoteobj._workers.remote import RemoteConnection
from remoteobj._workers.wait import Operation, Started, Wait, drive, until_done
from remoteobj._workers.worker import Mutex, Reason, Replacement, Worker

log = logging.getLogger("remoteobj")

OnCrash = Literal["raise", "restart"]

_STUCK_SECONDS = 2.0
_open_groups: "weakref.WeakSet[WorkerGroup]" = weakref.WeakSet()


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def restart_limit(on_crash: Any, max_restarts: Any) -> float:
    if on_crash not in ("raise", "restart"):
        raise ValueError(f'on_crash must be "raise" or "restart", not {on_crash!r}')
    if not (max_restarts is None or is_count(max_restarts)):
        raise ValueError(
            f"max_restarts must be an integer of 0 or more, or None, not {max_restarts!r}"
        )
    return 0 if on_crash == "raise" else math.inf if max_restarts is None else int(max_restarts)


class Lease:
    """Held by all that a user can reach, and by nothing else: when it goes, the group closes."""

    def __init__(self, group: "WorkerGroup") -> None:
        weakref.finalize(self, group.close).atexit = False


def weakly(method: Any) -> Callable[..., None]:
    """For a callback of a group or worker, which outlives the `Lease`.

    What the method's object holds may lead to that, as the traceback of a call's error does.
    """
    reference, function = weakref.ref(method.__self__), method.__func__

    def call(*arguments: Any) -> None:
        if (owner := reference()) is not None:
            function(owner, *arguments)

    return call


class Unique:
    """Refuses to be pickled or copied."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            f"this {type(self).__name__} cannot be pickled or copied: it works only in the process "
            "that made it. Send its factory instead, and build another there."
        )


class WorkerGroup:
    """One worker for each factory. With no backend all are local; with `use_caller`, the first.

    A group that has a `source` shares that one's launcher, and its workers start empty.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        labels: Sequence[Label],
        backend: Backend | None,
        timeout: float = math.inf,
        max_restarts: float = 0,
        use_caller: bool = False,
        source: "WorkerGroup | None" = None,
    ) -> None:
        self.workers: list[Worker] = []
        # Workers that serve no env or proxy: snapshots, new copies, and what those have replaced.
        self.unassigned: set[Worker] = set()
        self.closed: str | None = None  # Why the group cannot be used.
        self.mutex = Mutex()  # For all but local workers and snapshots, which have their own.
        self.timeout, self.max_restarts = timeout, max_restarts
        self.on_close: Callable[[], None] = lambda: None
        self.is_inherited = False  # This process is a fork of the one that made the group.
        self.unread_errors: dict[object, str] = {}
        self.launcher: Launcher | None = None
        self._factories, self._labels, self.backend = factories, labels, backend
        self._first_remote = int(use_caller) if backend else len(factories)
        try:
            _open_groups.add(self)
            if source and isinstance(source.launcher, CopyingLauncher):
                source.launcher.share()
                self.launcher = source.launcher
            elif backend and (remote := factories[self._first_remote :]):
                self.launcher = backend._launch(remote, use_caller)
            self.memory: Memory | None = self.launcher.memory if self.launcher else PrivateMemory()
            self.workers += map(self._empty_worker, range(len(factories)))
            # Local ones come last, so that they are built meanwhile, and no fork inherits them.
            order = sorted(() if source else self.workers, key=lambda worker: not worker.is_remote)
            drive(started([worker.replace(Reason.START) for worker in order]))
        except BaseException as error:
            self.close()
            exits = [worker.connection.exit for worker in self.workers]
            numbers = [exit.error_number for exit in exits if exit]
            if isinstance(error, OSError):
                numbers.append(error.errno)
            if not NO_DESCRIPTORS.isdisjoint(numbers):
                raise out_of_descriptors(len(factories)) from error
            raise

    def _empty_worker(self, index: int) -> Worker:
        (nothing := LocalConnection(self._labels[index])).disown()
        is_remote = index >= self._first_remote
        worker = Worker(self, nothing, self.mutex if is_remote else Mutex(), is_remote, index)
        worker.max_restarts = self.max_restarts
        return worker

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def connect(self, worker: Worker, build: Call) -> Connection:
        label = worker.connection.label
        if not worker.is_remote:
            build.arguments = (self._factories[worker.origin],), {}
            return LocalConnection(label)
        assert self.launcher is not None and self.backend is not None
        build.arguments = (self.launcher.bootstrap(worker.origin - self._first_remote),), {}
        build.time_limit = self.backend._start_timeout
        return self._remote(label, self.launcher.start())

    def _remote(self, label: Label, transport: Transport) -> RemoteConnection:
        assert self.launcher is not None
        return RemoteConnection(label, transport, self.timeout, self.launcher.slow_start_advice)

    def check_can_copy(self, worker: Worker) -> None:
        self.check_open()
        if not worker.is_remote:
            raise cannot_copy("it lives in your own process")
        if not (isinstance(self.launcher, CopyingLauncher) and self.launcher.can_copy()):
            raise cannot_copy("a worker on Ray or outside Linux cannot be forked")

    def empty_twin(self) -> "WorkerGroup":
        """A group for a clone."""
        with self.mutex.lock:
            self.check_open()
            limits = self.timeout, self.max_restarts
            return WorkerGroup(self._factories, self._labels, self.backend, *limits, source=self)

    def expect_copy(
        self, source: Worker, label: Label, is_snapshot: bool, made: list[Worker]
    ) -> tuple[int, ...]:
        """Add an unassigned worker to `made`. Return the arguments by which `source` forks it."""
        with self.mutex.lock:
            self.check_open()
            self._forget_closed_unassigned()
            try:
                transport, address = cast(CopyingLauncher, self.launcher).expect_copy(
                    cast(RemoteConnection, source.connection).transport
                )
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:
                    add_note(error, "Each copy takes two: close snapshots, or raise ulimit -n.")
                raise
            # A finalizer may close a snapshot in the middle of the group's other messages.
            mutex = Mutex() if is_snapshot else self.mutex
            worker = Worker(self, self._remote(label, transport), mutex, is_remote=True)
            self.unassigned |= {worker}  # Operators, so that no interrupt comes between them.
            made += (worker,)
        return address

    def _forget_closed_unassigned(self) -> None:
        for worker in [each for each in self.unassigned if each.connection.ending]:
            worker.catch_up()
            if worker.connection.exit:
                self.unassigned.discard(worker)

    def unanswered(self) -> list[Call]:
        remote = [worker for worker in self.workers if worker.is_remote]
        calls = [call for worker in remote for call in worker.unanswered()]
        balancer = self.workers[0].balancer
        return calls + balancer.waiting() if balancer else calls

    def close(self) -> None:
        """Close promptly, and only log what goes wrong. For a user's `close`, see `closing.py`."""
        log_problems(drive(self.closing()))

    def closing(self, limits: CloseLimits = USUAL_LIMITS) -> Operation[list[Exception]]:
        """Return what has kept objects from being closed."""
        if self.is_inherited:
            return []
        with self.mutex.lock:
            self.closed = "this proxy or batch is closed; make a new one"
            if self.mutex.is_busy:  # In a signal handler. Leaving a `with`, or exit, does the rest.
                return []
        try:
            # First, so that an object is closed in its present state and not in a snapshot's.
            yield from retire(list(self.unassigned), limits)
            yield from retire(self.workers, limits)
            problems = [worker.connection.take_close_problem() for worker in self.workers]
            return [problem for problem in problems if problem is not None]
        finally:
            for worker in self.workers:
                worker.end()
            with self.mutex.lock:
                if self.launcher is not None:
                    self.launcher.close()
                self.launcher = self.memory = None
                self.on_close()
                while self.unread_errors:
                    log.error("%s", self.unread_errors.pop(next(iter(self.unread_errors))))
            _open_groups.discard(self)

    def _leave_to_parent(self) -> None:
        """In a fork of the caller: let go of the workers without touching them."""
        self.is_inherited = True
        self.closed = message = (
            "this proxy or batch belongs to another process, and this is a fork of it; "
            "make a new one here"
        )
        workers = [*self.workers, *self.unassigned]
        for mutex in self.mutex, *(worker.mutex for worker in workers):
            mutex.lock, mutex.is_busy = threading.RLock(), False  # Whoever held it is not here.
        for worker in workers:
            for call in worker.unanswered():
                call.wakers = ()
            worker.end(message, kills=False)
        if self.launcher is not None:
            self.launcher.release()


def log_problems(problems: Sequence[Exception]) -> None:
    for problem in problems:
        # As text: a handler may keep the record, and a traceback would keep the objects alive.
        log.error("closing failed:\n%s", "".join(traceback.format_exception(problem)).rstrip())


def started(replacements: Sequence[Replacement]) -> Operation[None]:
    """Wait for new objects, raising the first error as soon as it is known."""
    for calls in (
        [each.build for each in replacements if each.copy is None],
        [each.setup for each in replacements],
    ):
        yield Wait(calls)
        for call in calls:
            if call.done:
                call.collect()


def retire(workers: Sequence[Worker], limits: CloseLimits = USUAL_LIMITS) -> Operation[None]:
    """Close the objects and end the processes, in bounded time."""
    try:
        # Again, if a worker has gone on to a new process for the sake of its futures.
        while endings := [call for each in workers if not (call := each.close(limits)).done]:
            yield from until_done(endings)
    finally:
        for worker in workers:
            worker.end()


@atexit.register
def close_all() -> None:
    for closing in [Started(group.closing()) for group in list(_open_groups) if _is_free(group)]:
        closing.finish()
        log_problems(closing.value)


def _is_free(group: WorkerGroup) -> bool:
    """Whether no daemon thread is stuck in a local command, which would hold up the exit."""
    for worker in group.workers:
        if not worker.mutex.lock.acquire(timeout=_STUCK_SECONDS):
            return False
        worker.mutex.lock.release()
    return True


def _leave_all_to_parent() -> None:
    for group in list(_open_groups):
        group._leave_to_parent()
    _open_groups.clear()


after_fork(_leave_all_to_parent)
exit_hooks.append(close_all)
