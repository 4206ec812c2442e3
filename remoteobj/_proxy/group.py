"""The lifetime of the workers behind one proxy or batch: start, replace, close."""

import atexit
import errno
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NoReturn

from remoteobj._backends.base import Backend, Factory, Launcher
from remoteobj._errors import ClosedError
from remoteobj._host.host import CLOSE
from remoteobj._proxy.remote_worker import RemoteWorker
from remoteobj._proxy.wait import Operation, Started, drive, until_done
from remoteobj._proxy.worker import (
    Call,
    ErrandReply,
    LocalWorker,
    Role,
    UnreadErrors,
    Worker,
    closed_before,
)
from remoteobj._wire.shm import Memory, PrivateMemory
from remoteobj._wire.system import after_fork

log = logging.getLogger("remoteobj")

# Closing waits for commands in flight, then for the object's `close`, then for the kill.
_FINISH_SECONDS, _CLOSE_SECONDS, _KILL_SECONDS = 2.0, 3.0, 1.0

_open_groups: "weakref.WeakSet[WorkerGroup]" = weakref.WeakSet()


class Lease:
    """Held by all that a user can reach, and by nothing else: when it goes, the group closes."""

    def __init__(self, group: "WorkerGroup") -> None:
        weakref.finalize(self, group.close).atexit = False


class Unique:
    """Refuses to be pickled or copied."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"this {type(self).__name__} cannot be pickled or copied: it works only in the process "
            "that made it. Send its factory instead, and build another there."
        )


class _BuildReply(ErrandReply):
    def accept(self, value: Any) -> None:
        self.worker.pid = value


class WorkerGroup:
    """One worker for each factory; all in this process if there is no backend."""

    def __init__(
        self,
        factories: Sequence[Factory],
        roles: Sequence[Role],
        backend: Backend | None,
        timeout: float = math.inf,
    ) -> None:
        self.workers: list[Worker] = []
        self.closed: str | None = None  # Why the group cannot be used.
        self.lock = threading.RLock()
        self.on_close: Callable[[], None] = lambda: None
        self.unread_errors: UnreadErrors = {}
        self._factories, self._roles = factories, roles
        self._backend, self.timeout = backend, timeout
        self._launcher: Launcher | None = None
        self.is_parents = False  # This process is a fork of the one that made the group.
        try:
            _open_groups.add(self)
            self._launcher = backend._launch(factories) if backend else None
            self.memory: Memory | None = (
                self._launcher.memory if self._launcher else PrivateMemory()
            )
            drive(built([self.start(index) for index in range(len(factories))]))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
                raise _out_of_descriptors(len(factories)) from error
            raise

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def start(self, index: int) -> Call:
        """Start worker `index`, in place of one that has ended. Commands can follow at once."""
        role, launcher, reply = self._roles[index], self._launcher, _BuildReply("build", "")
        worker: Worker
        with self.lock:
            self.check_open()
            if launcher is None or self._backend is None:
                worker, recipe = LocalWorker(role, self.unread_errors), self._factories[index]
            else:
                worker = RemoteWorker(
                    role,
                    self.unread_errors,
                    launcher.start(index),
                    self.timeout,
                    launcher.slow_start_advice,
                )
                recipe, reply.limit = launcher.bootstraps[index], self._backend._start_timeout
            try:
                worker.submit(reply, ("build", "", (recipe,), {}))
            except BaseException:
                worker.kill()
                worker.disown(closed_before)
                raise
            self.workers[index : index + 1] = [worker]
        return reply

    def close(self) -> None:
        drive(self.closing())

    def closing(self) -> Operation[None]:
        if self.is_parents:
            return
        with self.lock:
            self.closed = "this proxy or batch is closed; make a new one"
        try:
            yield from retire(self.workers)
        finally:
            with self.lock:
                if self._launcher is not None:
                    self._launcher.close()
                self._launcher = self.memory = None
                self.on_close()
                while self.unread_errors:
                    log.error("%s", self.unread_errors.pop(next(iter(self.unread_errors))))
            _open_groups.discard(self)

    def _leave_to_parent(self) -> None:
        """In a fork of the caller: let go of the workers without touching them."""
        self.is_parents = True
        self.closed = message = (
            "this proxy or batch belongs to another process, and this is a fork of it; "
            "make a new one here"
        )
        self.lock = threading.RLock()  # Whichever thread held the old locks is not here.
        for worker in self.workers:
            worker.lock = threading.RLock()
            for reply in worker.pending:
                reply.wakers = ()
            worker.disown(lambda reply: ClosedError(message))
        if self._launcher is not None:
            self._launcher.release()


def built(replies: Sequence[Call]) -> Operation[None]:
    """Wait for start-ups, raising the first error as soon as it is known."""
    yield replies, len(replies), math.inf
    for reply in replies:
        if reply.done:
            reply.collect()


def retire(workers: Sequence[Worker]) -> Operation[None]:
    """Close the objects and end the workers, in bounded time."""
    try:
        farewells = [_say_farewell(worker) for worker in workers]
        yield from until_done(farewells, monotonic() + _FINISH_SECONDS)
        for worker in workers:
            worker.interrupt()
        yield from until_done(farewells, monotonic() + _CLOSE_SECONDS)
        for worker, farewell in zip(workers, farewells, strict=True):
            if not farewell.done:
                log.warning("%s did not close in time and was killed", worker.role.name)
                worker.kill()
        yield from until_done(farewells, monotonic() + _KILL_SECONDS)
    finally:
        for worker in workers:
            worker.kill()
            worker.disown(closed_before)


def _say_farewell(worker: Worker) -> Call:
    with worker.lock:
        if worker.farewell is None:
            worker.catch_up()  # A worker that is already dead fails its commands as such.
            closing, farewell = Call("close", "close"), ErrandReply("close", "close")
            closing.limit = farewell.limit = math.inf
            closing.expects_reader = worker.fate is None
            worker.submit(closing, CLOSE)
            # A closed host answers nothing more, so this reply settles when the worker is gone.
            worker.submit(farewell, CLOSE)
            worker.farewell = farewell
        return worker.farewell


def _out_of_descriptors(workers: int) -> OSError:
    return OSError(
        errno.EMFILE,
        f"too many open files to start {workers} worker(s): the limit (ulimit -n) is "
        f"{os.sysconf('SC_OPEN_MAX')}. Raise it, or pass a smaller workers=",
    )


@atexit.register
def close_all() -> None:
    for closing in [Started(group.closing()) for group in list(_open_groups) if _is_free(group)]:
        closing.finish()


def _is_free(group: WorkerGroup) -> bool:
    """Whether no daemon thread is stuck in a local command, which would hold up the exit."""
    for worker in group.workers:
        if not worker.lock.acquire(timeout=_FINISH_SECONDS):
            return False
        worker.lock.release()
    return True


def _leave_all_to_parent() -> None:
    for group in list(_open_groups):
        group._leave_to_parent()
    _open_groups.clear()


after_fork(_leave_all_to_parent)
