"""The lifetime of the workers behind one proxy, pool or batch: start, replace, close."""

import atexit
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, cast

from remoteobj._backends.base import (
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
from remoteobj._errors import ClosedError
from remoteobj._host.host import Built
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.serialize import Sealed
from remoteobj._wire.shm import Memory, PrivateMemory
from remoteobj._wire.system import after_fork
from remoteobj._workers.remote_worker import Guard, RemoteWorker
from remoteobj._workers.wait import Operation, Started, deadline_after, drive, until_done
from remoteobj._workers.worker import Call, LocalWorker, UnreadErrors, Worker, WorkerLabel

log = logging.getLogger("remoteobj")

# Closing waits for commands in flight, and then for them to heed an interrupt. The object's own
# `close` has a limit of its own, and the kill a last one.
_FINISH_SECONDS, _INTERRUPT_SECONDS, _CLOSE_SECONDS, _KILL_SECONDS = 2.0, 3.0, 60.0, 1.0

_open_groups: "weakref.WeakSet[WorkerGroup]" = weakref.WeakSet()


class Lease:
    """Held by all that a user can reach, and by nothing else: when it goes, the group closes."""

    def __init__(self, group: "WorkerGroup") -> None:
        weakref.finalize(self, group.close).atexit = False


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

    A group that has a `source` shares that one's launcher, and starts with no workers.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        labels: Sequence[WorkerLabel],
        backend: Backend | None,
        timeout: float = math.inf,
        use_caller: bool = False,
        source: "WorkerGroup | None" = None,
    ) -> None:
        self.workers: dict[int, Worker] = {}
        self.spares: set[Worker] = set()  # Snapshots, new copies, and those that are closing.
        # For each index, that of its factory. They differ once another's copy has taken its place.
        self.origins = list(range(len(factories)))
        self._dismissed: list[Worker] = []
        self.closed: str | None = None  # Why the group cannot be used.
        self.lock = threading.RLock()
        self.timeout = timeout
        self.restarts_lost_workers = False
        self.settings: dict[str, Sealed] = {}  # By path, calls that each new object gets.
        self.on_close: Callable[[], None] = lambda: None
        self.is_inherited = False  # This process is a fork of the one that made the group.
        self._guard = Guard()
        self._unread_errors: UnreadErrors = {}
        self._factories, self.labels, self._backend = factories, labels, backend
        self._first_remote = int(use_caller) if backend else len(factories)
        self._launcher: Launcher | None = None
        try:
            _open_groups.add(self)
            if source and isinstance(source._launcher, CopyingLauncher):
                source._launcher.share()
                self._launcher = source._launcher
            elif backend and (remote := factories[self._first_remote :]):
                self._launcher = backend._launch(remote, use_caller)
            self.memory: Memory | None = (
                self._launcher.memory if self._launcher else PrivateMemory()
            )
            # Local ones come last, so that they are built meanwhile, and no fork inherits them.
            order = sorted(range(len(factories)), key=lambda index: index < self._first_remote)
            drive(built([self.start(index) for index in order if not source]))
        except BaseException as error:
            self.close()
            numbers = [worker.exit.error_number for worker in self.workers.values() if worker.exit]
            if isinstance(error, OSError):
                numbers.append(error.errno)
            if not NO_DESCRIPTORS.isdisjoint(numbers):
                raise out_of_descriptors(len(factories)) from error
            raise

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def start(self, index: int) -> Call:
        """Start worker `index`, in place of one that has ended. Commands can follow at once."""
        label, launcher, place = (
            self.labels[index],
            self._launcher,
            self.origins[index] - self._first_remote,
        )
        worker: Worker
        with self.lock:
            self.check_open()
            if place < 0 or launcher is None:
                worker, factory = LocalWorker(label, self._unread_errors), self._factories[index]
            else:
                factory = launcher.bootstrap(place)
                worker = self._remote(label, launcher.start(), self._guard)
            try:
                call = Call(worker, "build", "")
                call.on_value, call.logs_if_unread = _note_built, False
                call.time_limit = self._backend._start_timeout if self._backend else None
                worker.submit(call, "build", "", (factory, *self.settings.values()), {})
            except BaseException:
                worker.kill()
                worker.disown()
                raise
            self.workers[index] = worker
        return call

    def _remote(self, label: WorkerLabel, transport: Transport, guard: Guard) -> RemoteWorker:
        assert self._launcher is not None
        advice = self._launcher.slow_start_advice
        return RemoteWorker(label, self._unread_errors, transport, self.timeout, advice, guard)

    def check_can_copy(self, worker: Worker) -> None:
        self.check_open()
        if self._launcher is None or not isinstance(worker, RemoteWorker):
            raise cannot_copy("it lives in your own process")
        if not (isinstance(self._launcher, CopyingLauncher) and self._launcher.can_copy()):
            raise cannot_copy("a worker on Ray or outside Linux cannot be forked")

    def empty_twin(self) -> "WorkerGroup":
        """A group for a clone."""
        with self.lock:
            self.check_open()
            return WorkerGroup(
                self._factories, self.labels, self._backend, self.timeout, source=self
            )

    def expect_copy(
        self, source: RemoteWorker, label: WorkerLabel, is_snapshot: bool, made: list[Worker]
    ) -> tuple[int, ...]:
        """Add a new spare to `made`. Return the arguments by which `source` makes its process."""
        with self.lock:
            self.check_open()
            self._forget_dismissed()
            try:
                transport, address = cast(CopyingLauncher, self._launcher).expect_copy(
                    source.transport
                )
            except OSError as error:
                if error.errno in NO_DESCRIPTORS:
                    add_note(error, "Each copy takes two: close snapshots, or raise ulimit -n.")
                raise
            # A finalizer may dismiss a snapshot in the middle of the group's other messages.
            worker = self._remote(label, transport, Guard() if is_snapshot else self._guard)
            self.spares |= {worker}  # Operators, so that no interrupt comes between them.
            made += (worker,)
        return address

    def dismiss(self, workers: Sequence[Worker]) -> None:
        """Tell some spares to close, without waiting for that."""
        for worker in workers:
            _tell_to_close(worker)
            self._dismissed.append(worker)

    def _forget_dismissed(self) -> None:
        for worker in self._dismissed.copy():
            worker.catch_up()
            if worker.exit:
                self._dismissed.remove(worker)
                self.spares.discard(worker)

    def close(self, timeout: float | None = None) -> None:
        drive(self.closing(timeout))

    def closing(self, timeout: float | None = None) -> Operation[None]:
        deadline_after(timeout)  # Which checks it.
        if self.is_inherited:
            return
        with self.lock:
            self.closed = "this proxy or batch is closed; make a new one"
        if self._guard.is_busy:  # In a signal handler. Leaving a `with`, or exit, does the rest.
            return
        try:
            # First, so that an object is closed in its present state and not in a snapshot's.
            yield from retire(list(self.spares), timeout)
            yield from retire(list(self.workers.values()), timeout)
        finally:
            _end(self.workers.values())
            with self.lock:
                if self._launcher is not None:
                    self._launcher.close()
                self._launcher = self.memory = None
                self.on_close()
                while self._unread_errors:
                    log.error("%s", self._unread_errors.pop(next(iter(self._unread_errors))))
            _open_groups.discard(self)

    def _leave_to_parent(self) -> None:
        """In a fork of the caller: let go of the workers without touching them."""
        self.is_inherited = True
        self.closed = message = (
            "this proxy or batch belongs to another process, and this is a fork of it; "
            "make a new one here"
        )
        self.lock = threading.RLock()  # Whichever thread held the old locks is not here.
        for worker in [*self.workers.values(), *self.spares]:
            worker.lock = threading.RLock()
            for call in worker.pending:
                call.wakers = ()
            worker.disown(message)
        if self._launcher is not None:
            self._launcher.release()


def built(calls: Sequence[Call]) -> Operation[None]:
    """Wait for start-ups, raising the first error as soon as it is known."""
    yield calls, len(calls), math.inf
    for call in calls:
        if call.done:
            call.collect()


def retire(workers: Sequence[Worker], timeout: float | None = None) -> Operation[None]:
    """Close the objects and end the workers, in bounded time."""
    try:
        yield from wait_for_closing(workers, timeout)
    finally:
        _end(workers)


def _end(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.kill()
        worker.disown()


def wait_for_closing(workers: Sequence[Worker], timeout: float | None = None) -> Operation[None]:
    """Like `retire`, but if this is given up, the workers go on closing."""
    endings = [_tell_to_close(worker) for worker in workers]
    interrupt_at = monotonic() + _FINISH_SECONDS
    kill_at = dict.fromkeys(endings, interrupt_at + _INTERRUPT_SECONDS)
    busy = set(endings)
    while kill_at := {ending: when for ending, when in kill_at.items() if not ending.done}:
        now = monotonic()
        for ending in list(kill_at):
            worker = ending.worker
            if ending in busy and worker.has_begun_closing():
                busy.remove(ending)
                kill_at[ending] = now + (_CLOSE_SECONDS if timeout is None else timeout)
            if ending in busy and now >= interrupt_at:
                worker.interrupt()
            if now >= kill_at[ending]:
                log.warning("%s did not close in time and was killed", worker.label.name)
                worker.kill()
                del kill_at[ending]
        interrupt_at = math.inf if now >= interrupt_at else interrupt_at
        yield from until_done(list(kill_at), now + 0.05)
    yield from until_done(endings, monotonic() + _KILL_SECONDS)


def _tell_to_close(worker: Worker) -> Call:
    with worker.lock:
        if worker.closing is None:
            worker.catch_up()  # A worker that is already dead fails its commands as such.
            close, ending = Call(worker, "close", "close"), Call(worker, "close", "close")
            close.logs_if_unread, ending.logs_if_unread = worker.exit is None, False
            # A closed host answers nothing more, so the second is done when the worker is gone.
            for call in close, ending:
                call.time_limit = math.inf
                worker.submit(call, "close", "close", (), {})
            worker.closing = ending
        return worker.closing


def _note_built(call: Call, built: Built) -> None:
    call.worker.pid, call.worker.class_name = built


@atexit.register
def close_all() -> None:
    for closing in [Started(group.closing()) for group in list(_open_groups) if _is_free(group)]:
        closing.finish()


def _is_free(group: WorkerGroup) -> bool:
    """Whether no daemon thread is stuck in a local command, which would hold up the exit."""
    for worker in list(group.workers.values()):
        if not worker.lock.acquire(timeout=_FINISH_SECONDS):
            return False
        worker.lock.release()
    return True


def _leave_all_to_parent() -> None:
    for group in list(_open_groups):
        group._leave_to_parent()
    _open_groups.clear()


after_fork(_leave_all_to_parent)
exit_hooks.append(close_all)
