"""`WorkerGroup`: starts and ends the workers behind one proxy, pool or batch.

No process may be left behind, so a group is closed on each of these occasions:

- The user closes it: see `closing.py`.
- All that the user had of it is garbage: see `KeepAlive`.
- The program exits: see `close_all`.

A fork of the caller inherits the group, but must leave the workers to the process that made them.
"""

import atexit
import logging
import math
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from remoteobj._errors import ClosedError
from remoteobj._system.locks import new_reentrant_lock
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
from remoteobj._workers.call import UnreadErrors
from remoteobj._workers.connection import (
    USUAL_LIMITS,
    CloseLimits,
    Connection,
    Label,
    LocalConnection,
)
from remoteobj._workers.hooks import Hooks
from remoteobj._workers.remote import RemoteConnection
from remoteobj._workers.wait import Operation, Started, Wait, drive, until_done
from remoteobj._workers.worker import Call, Mutex, Reason, Replacement, Worker

log = logging.getLogger("remoteobj")

_STUCK_SECONDS = 2.0  # At exit, a thread that keeps a worker's lock for so long counts as stuck.
_open_groups: "weakref.WeakSet[WorkerGroup]" = weakref.WeakSet()


class KeepAlive:
    """Keeps a group open. When this is garbage, the group closes.

    Everything that a user can reach refers to it, such as a proxy, a view or a future. The group
    and its workers must not, or it would never be garbage.
    """

    def __init__(self, group: "WorkerGroup") -> None:
        finalizer = weakref.finalize(self, group.close)
        finalizer.atexit = False  # `close_all` does that, for all groups at the same time.


def weakly(method: Any) -> Callable[..., None]:
    """Return a function that calls a bound method, but does not keep the method's object alive.

    Use it for callbacks of a group or worker. The method's object may lead to the `KeepAlive`, as
    it does through the traceback of a call's error, and the group would then never close.
    """
    reference = weakref.ref(method.__self__)
    function = method.__func__

    def call(*arguments: Any) -> None:
        owner = reference()
        if owner is not None:
            function(owner, *arguments)

    return call


class Unique:
    """A base for the public classes that lead to workers. It refuses to be pickled or copied."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            f"this {type(self).__name__} cannot be pickled or copied: it works only in the process "
            "that made it. Send its factory instead, and build another there."
        )


class WorkerGroup:
    """Has one worker for each factory. Making a group blocks until all objects are built.

    Args:
        factories: The function that builds each worker's object.
        labels: How error messages speak of each worker.
        backend: Where the workers run. With `None`, all objects live in this process.
        hooks: The functions that handle logs and loans.
        timeout: The seconds that a command may run before its worker is killed.
        max_restarts: How often in a row each worker is restarted without the user's asking.
        use_caller: Whether the first object lives in this process, even with a backend.
        source: For a clone, the group whose launcher is shared. The workers then start empty.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        labels: Sequence[Label],
        backend: Backend | None,
        hooks: Hooks,
        timeout: float = math.inf,
        max_restarts: float = 0,
        use_caller: bool = False,
        source: "WorkerGroup | None" = None,
    ) -> None:
        self._factories = factories
        self._labels = labels
        self.backend = backend
        self.hooks = hooks
        self.timeout = timeout
        self.max_restarts = max_restarts
        self._first_remote = int(use_caller) if backend else len(factories)
        self.workers: list[Worker] = []
        # Workers that serve no env or proxy: snapshots, new copies, and what those have replaced.
        self.unassigned: set[Worker] = set()
        self.mutex = Mutex()  # Shared by the workers, except for local ones and snapshots.
        self.launcher: Launcher | None = None
        self.memory: Memory | None = None  # Memory that the caller and all the workers can map.
        self.unread_errors: UnreadErrors = {}
        self.on_close: Callable[[], None] = lambda: None  # Runs once the workers are gone.
        self.closed: str | None = None  # Once the group cannot be used, the message that says why.
        self.is_inherited = False  # Whether this process is a fork of the one that made the group.
        try:
            _open_groups.add(self)
            self._launch(use_caller, source)
            for index in range(len(factories)):
                self.workers.append(self._empty_worker(index))
            if source is None:
                self._build_objects()
        except BaseException as error:
            self.close()
            if self._has_run_out_of_descriptors(error):
                raise out_of_descriptors(len(factories)) from error
            raise

    # Starting.

    def _launch(self, use_caller: bool, source: "WorkerGroup | None") -> None:
        remote_factories = self._factories[self._first_remote :]
        if source and isinstance(source.launcher, CopyingLauncher):
            source.launcher.share()
            self.launcher = source.launcher
        elif self.backend and remote_factories:
            self.launcher = self.backend._launch(remote_factories, use_caller)
        self.memory = self.launcher.memory if self.launcher else PrivateMemory()

    def _empty_worker(self, index: int) -> Worker:
        """Return a worker whose connection is GONE, so that a start is like any replacement."""
        nothing = LocalConnection(self._labels[index])
        nothing.disown()
        is_remote = index >= self._first_remote
        mutex = self.mutex if is_remote else Mutex()
        worker = Worker(self, nothing, mutex, is_remote, origin=index)
        worker.max_restarts = self.max_restarts
        return worker

    def _build_objects(self) -> None:
        # Local objects come last: the others are built meanwhile, and no fork inherits them.
        remote_first = sorted(self.workers, key=lambda worker: not worker.is_remote)
        drive(started([worker.replace(Reason.START) for worker in remote_first]))

    def _has_run_out_of_descriptors(self, error: BaseException) -> bool:
        """Return whether the limit on open files has stopped the start, here or in a worker."""
        if isinstance(error, OSError) and error.errno in NO_DESCRIPTORS:
            return True
        exits = [worker.connection.exit for worker in self.workers]
        return any(exit and exit.error_number in NO_DESCRIPTORS for exit in exits)

    def connect(self, worker: Worker, build: Call) -> Connection:
        """Start an empty process for `worker`, and fill in the call that builds its object."""
        label = worker.connection.label
        if not worker.is_remote:
            build.arguments = (self._factories[worker.origin],), {}
            return LocalConnection(label)
        assert self.launcher is not None and self.backend is not None
        bootstrap = self.launcher.bootstrap(worker.origin - self._first_remote)
        build.arguments = (bootstrap,), {}
        build.time_limit = self.backend._start_timeout
        return self._remote_connection(label, self.launcher.start())

    def _remote_connection(self, label: Label, transport: Transport) -> RemoteConnection:
        assert self.launcher is not None
        advice = self.launcher.slow_start_advice
        return RemoteConnection(label, transport, self.hooks, self.timeout, advice)

    # Using.

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def unanswered(self) -> list[Call]:
        """Return the calls that the remote workers owe, and those that have no worker yet."""
        calls = []
        for worker in self.workers:
            if worker.is_remote:
                calls += worker.unanswered()
        dispatcher = self.workers[0].dispatcher  # All the workers have the same one.
        if dispatcher:
            calls += dispatcher.unsent()
        return calls

    # Copying, for snapshots and clones: see `_copying/orders.py`.

    def check_can_copy(self, worker: Worker) -> None:
        self.check_open()
        if not worker.is_remote:
            raise cannot_copy("it lives in your own process")
        if not (isinstance(self.launcher, CopyingLauncher) and self.launcher.can_copy()):
            raise cannot_copy("a worker on Ray or outside Linux cannot be forked")

    def empty_twin(self) -> "WorkerGroup":
        """Return a group for a clone: it is set up like this one, but has no processes yet."""
        with self.mutex.lock:
            self.check_open()
            return WorkerGroup(
                self._factories,
                self._labels,
                self.backend,
                self.hooks,
                self.timeout,
                self.max_restarts,
                source=self,
            )

    def expect_copy(
        self, source: Worker, label: Label, is_snapshot: bool, made: list[Worker]
    ) -> tuple[int, ...]:
        """Make an unassigned worker for a copy of `source`, and append that worker to `made`.

        Return the arguments that tell the process of `source` which copy to fork.
        """
        with self.mutex.lock:
            self.check_open()
            self._forget_closed_unassigned()
            launcher = cast(CopyingLauncher, self.launcher)
            source_transport = cast(RemoteConnection, source.connection).transport
            try:
                transport, address = launcher.expect_copy(source_transport)
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:
                    remedy = "close snapshots, or raise ulimit -n."
                    add_note(error, f"Each copy takes two open files: {remedy}")
                raise
            # A finalizer may close a snapshot in the middle of the group's other messages.
            mutex = Mutex() if is_snapshot else self.mutex
            worker = Worker(self, self._remote_connection(label, transport), mutex, is_remote=True)
            # Ctrl-C: these are operators and not calls, so the worker joins both or neither.
            self.unassigned |= {worker}
            made += (worker,)
        return address

    def _forget_closed_unassigned(self) -> None:
        closed = [worker for worker in self.unassigned if worker.connection.ending]
        for worker in closed:
            worker.catch_up()
            if worker.connection.exit:
                self.unassigned.discard(worker)

    # Ending.

    def close(self) -> None:
        """Close promptly, and only log what goes wrong. For a user's `close`, see `closing.py`."""
        log_problems(drive(self.closing()))

    def closing(self, limits: CloseLimits = USUAL_LIMITS) -> Operation[list[Exception]]:
        """Close the objects and end the processes. Return the errors of closing the objects."""
        if self.is_inherited:
            return []
        with self.mutex.lock:
            self.closed = "this proxy or batch is closed; make a new one"
            # A signal handler cannot go further. Leaving a `with` block, or exit, does the rest.
            if self.mutex.is_busy:
                return []
        try:
            # Snapshots go first, so that the last `close` to run sees the object's present state.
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
                self.launcher = None
                self.memory = None
                self.on_close()
                self._log_unread_errors()
            _open_groups.discard(self)

    def _log_unread_errors(self) -> None:
        while self.unread_errors:
            oldest = next(iter(self.unread_errors))
            report = self.unread_errors.pop(oldest)
            log.error("%s", report)

    def _leave_to_parent(self) -> None:
        """In a fork of the caller, let go of the workers without disturbing them."""
        self.is_inherited = True
        self.closed = (
            "this proxy or batch belongs to another process, and this is a fork of it; "
            "make a new one here"
        )
        workers = [*self.workers, *self.unassigned]
        # The threads that held a lock or waited for a call do not exist in this process.
        for mutex in self.mutex, *(worker.mutex for worker in workers):
            mutex.lock = new_reentrant_lock()
            mutex.is_busy = False
        for worker in workers:
            for call in worker.unanswered():
                call.wakers = ()
            worker.end(self.closed, kills=False)
        if self.launcher is not None:
            self.launcher.release()


def log_problems(problems: Sequence[Exception]) -> None:
    """Log errors of closing that cannot be raised."""
    for problem in problems:
        # As text: a handler may keep the record, and a traceback would keep the objects alive.
        report = "".join(traceback.format_exception(problem)).rstrip()
        log.error("closing failed:\n%s", report)


def started(replacements: Sequence[Replacement]) -> Operation[None]:
    """Wait until the new objects are ready. Raise the first error as soon as it is known."""
    builds = [each.build for each in replacements if each.copy is None]
    setups = [each.setup for each in replacements]
    for calls in builds, setups:
        yield Wait(calls)
        for call in calls:
            if call.done:
                call.collect()


def retire(workers: Sequence[Worker], limits: CloseLimits = USUAL_LIMITS) -> Operation[None]:
    """Close the workers' objects and end their processes, in bounded time."""
    try:
        # This repeats if a worker has gone on to a new process for the sake of queued futures.
        while True:
            endings = []
            for worker in workers:
                ending = worker.close(limits)
                if not ending.done:
                    endings.append(ending)
            if not endings:
                break
            yield from until_done(endings)
    finally:
        for worker in workers:
            worker.end()


@atexit.register
def close_all() -> None:
    """Close the groups that are still open. All begin together, so their waits overlap."""
    closings = [Started(group.closing()) for group in list(_open_groups) if _is_free(group)]
    for closing in closings:
        closing.finish()
        log_problems(closing.value)


def _is_free(group: WorkerGroup) -> bool:
    """Return False if a daemon thread is stuck in a local command, which would block the exit."""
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
