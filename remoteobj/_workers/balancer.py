"""Which of a pool's workers gets which call.

A call is sent at once, to the worker with the fewest, so that it runs though nobody waits. One that
is sent behind another goes back to the `backlog` if that worker dies before it has begun. And while
anybody waits, such calls are withdrawn in favour of workers that are idle.
"""

import asyncio
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from time import monotonic

from remoteobj._workers.call import LOST, NEW, Call, quiet
from remoteobj._workers.group import WorkerGroup, log
from remoteobj._workers.worker import Worker

_REVIEW_SECONDS, _LEASE_SECONDS = 0.005, 0.5
_MOST_MOVES, _LONG_QUEUE = 32, 4


class PoolCall(Call):
    """One that any replica may take."""


class LeaseRequest(Call):
    """It is never sent. When it is done, it has its `worker` to itself."""

    def __init__(self, worker: Worker, owner: object) -> None:
        super().__init__(worker, "call", "lease")
        self.owner = weakref.ref(owner)  # Ctrl-C can keep a `with` from ending it.
        self.holder, self.task = threading.get_ident(), _current_task()


class Balancer:
    """For use under the group's lock."""

    def __init__(self, group: WorkerGroup) -> None:
        self.backlog: dict[Call, None] = {}  # Calls and leases that no worker has, oldest first.
        self.due = math.inf  # When somebody who waits should `run` it.
        self._group, self._workers, self._turns = group, group.workers, itertools.count()
        self._leases: dict[Worker, LeaseRequest] = {}
        self._is_running = False

    def choose(self) -> Worker | None:
        """Equals take turns. A dead one is chosen, to raise its error, only if all are dead."""
        if self._leases:
            self._leases = {w: each for w, each in self._leases.items() if each.owner()}
        first = next(self._turns) % len(self._workers)
        best, least = None, math.inf
        for worker in self._workers[first:] + self._workers[:first]:
            if worker not in self._leases and (load := self._load(worker)) < least:
                best, least = worker, load
                if not least:
                    break
        return best if best or self._leases else self._workers[first]

    def note_queued(self, call: Call) -> None:
        call.backlog, self.due = self.backlog, min(self.due, monotonic() + _REVIEW_SECONDS)

    def put_off(self, call: Call) -> None:
        self.note_queued(call)
        self.backlog[call] = None
        self.run()

    def end_lease(self, request: LeaseRequest) -> None:
        with self._group.mutex.lock:
            self.due = 0.0
            self.backlog.pop(request, None)
            if self._leases.get(request.worker) is request:
                del self._leases[request.worker]
            self.run()

    def unfinished(self) -> list[Call]:
        with self._group.mutex.lock:
            calls = [call for worker in self._workers for call in worker.unanswered()]
            return [call for call in (*calls, *self.backlog) if type(call) is PoolCall]

    def run_if_due(self, polled: Worker) -> None:
        if monotonic() >= self.due or (self.backlog and polled.connection.exit):
            self.run()

    def run(self) -> None:
        if self._is_running or self._group.closed:
            return
        try:
            self._is_running = True
            self._hand_out()
            free = [worker for worker in self._workers if worker not in self._leases]
            if 0 in list(map(self._load, free)):
                self._withdraw_from(max(free, key=lambda worker: len(_behind(worker))))
                self._hand_out()
            is_busy = any(_behind(w) or (self.backlog and w.connection.pending) for w in free)
            pause = _REVIEW_SECONDS if is_busy else _LEASE_SECONDS if self.backlog else math.inf
            self.due = monotonic() + pause
        finally:
            self._is_running = False

    def check_can_wait(self, calls: Sequence[Call], is_blocking: bool) -> None:
        if not self._leases or self.backlog.keys().isdisjoint(calls):
            return
        thread, task = threading.get_ident(), _current_task()
        for worker in self._workers:
            lease = self._leases.get(worker)
            is_ours = lease and (lease.holder == thread if is_blocking else lease.task is task)
            if not is_ours and (lease or not worker.connection.exit):
                return
        raise RuntimeError(
            "this would wait for ever, for you have leased every replica. Use the leased proxy"
        )

    def fail_backlog(self, error: Exception) -> None:
        for call in list(self.backlog):
            if not call.done:
                quiet(call).fail(error, LOST)
        self.backlog.clear()

    def _load(self, worker: Worker) -> float:
        # Reading costs more than a small call, and tells little of a worker that has a queue.
        if len(worker.connection.pending) < _LONG_QUEUE or self._is_running:
            worker.catch_up()
        if worker.connection.exit:
            worker.restart_if_lost()
        if (own := worker.connection).exit and not own.first_loss and not own.ending:
            log.warning("%s; the pool goes on without it", own.explain_loss())
        return math.inf if own.exit or own.ending else len(own.pending) + len(worker.queue)

    def _withdraw_from(self, worker: Worker) -> None:
        behind = _behind(worker)
        for call in behind[: min(_MOST_MOVES, (len(behind) + 1) // 2)]:
            worker.exclusively(worker.connection.withdraw, call)

    def _hand_out(self) -> None:
        while self.backlog:
            call = next(iter(self.backlog))
            if call.state is NEW and call not in call.worker.queue:  # Or this was interrupted.
                worker = self.choose()
                is_lease = type(call) is LeaseRequest
                if worker is None or (is_lease and worker.connection.pending):
                    return self._direct_waiters()
                call.worker = worker
                if isinstance(call, LeaseRequest):
                    self._leases[worker] = call
                    call.succeed(None)
                else:
                    worker.submit(call)
                    call.wake()
            if call.state is not NEW or call in call.worker.queue:  # Or it is back already.
                del self.backlog[call]

    def _direct_waiters(self) -> None:
        """They watch their call's worker. Its pipe must be open, and a question must be heard."""
        living = [worker for worker in self._workers if not worker.connection.exit]
        asking = [worker for worker in living if worker.connection.question]
        for call in self.backlog if living else ():
            if call.worker not in (wanted := asking[:1] or living):
                call.worker = wanted[0]
                call.wake()


def _behind(worker: Worker) -> list[Call]:
    """The first calls that wait behind the one that is running, and could be moved."""
    waiting = itertools.islice(worker.connection.pending, 1, None)
    movable = (call for call in waiting if call.backlog is not None and not call.done)
    return list(itertools.islice(movable, 2 * _MOST_MOVES))


def _current_task() -> object:
    return asyncio._get_running_loop() and asyncio.current_task()
