"""Which of a pool's workers gets which call.

A call is sent at once, to the worker with the fewest, so that it runs though nobody waits. One that
is sent behind another goes back to the `backlog` if that worker dies before it has begun. And while
anybody waits, such calls are withdrawn in favour of workers that are idle. The worker's own record
says whether a call has begun: see `_host/cancels.py`.

With `recycle_after`, a process is *spent* once it has been sent that many calls. It gets no more,
unless one is withdrawn, and is replaced when it has answered them. Meanwhile, calls and leases go
to other workers, or wait in the backlog. So a replica is never recycled during a lease.
"""

import asyncio
import itertools
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic
from typing import Any

from remoteobj._workers.call import LOST, NEW, Call, quiet
from remoteobj._workers.connection import Connection
from remoteobj._workers.group import WorkerGroup, log
from remoteobj._workers.worker import Reason, Worker

_REVIEW_SECONDS, _LEASE_SECONDS = 0.005, 0.5
_MOST_MOVES, _LONG_QUEUE = 32, 4
# After so many failed starts in a row, a replica rests before each further try that nobody needs.
_QUICK_TRIES = 3
_LONGEST_REST_SECONDS = 300.0


class PoolCall(Call):
    """One that any replica may take."""

    is_pool_call = True
    needs_idle_worker = False  # It must not be sent behind another call.


class LeaseRequest(Call):
    """It is never sent. When it is done, it has its `worker` to itself."""

    def __init__(self, worker: Worker, owner: object) -> None:
        super().__init__(worker, "call", "lease")
        self.owner = weakref.ref(owner)  # Ctrl-C can keep a `with` from ending it.
        self.holder = threading.get_ident()
        self.task = _current_task()

    def is_held_here(self, is_blocking: bool) -> bool:
        """Whether its holder cannot go on until the running code has."""
        if is_blocking:
            return self.holder == threading.get_ident()
        return _waits_for(self.task, _current_task())


class Balancer:
    """For use under the group's lock."""

    def __init__(self, group: WorkerGroup, recycle_after: int | None) -> None:
        self.recycle_after = recycle_after
        # Calls and leases that no worker has, oldest first. A dict is slow to take the oldest from.
        self.backlog = OrderedDict[Call, None]()
        self.due = math.inf  # When somebody who waits should `run` it.
        self._group, self._workers, self._turns = group, group.workers, itertools.count()
        self._leases: dict[Worker, LeaseRequest] = {}
        self._held_back: dict[Worker, list[Call]] = {}  # Broadcasts that wait for a lease to end.
        self._next_tries: dict[Connection, float] = {}  # For each that keeps failing to start.
        self._known_backlog = 0  # Its length after the last `run`.
        self._watched: list[Worker] = []  # Those that the backlog's waiters were last directed to.
        self._is_running = False

    def choose(self) -> Worker | None:
        """Equals take turns. A dead one is chosen, to raise its error, only if all are dead."""
        if self._leases or self._held_back:
            self._follow_ended_leases()
        first = next(self._turns) % len(self._workers)
        best, least = None, math.inf
        for worker in self._workers[first:] + self._workers[:first]:
            if worker not in self._leases and (load := self._load(worker)) < least:
                best, least = worker, load
                if not least:
                    break
        if best or self._leases or any(map(self._is_spent, self._workers)):
            return best
        return self._workers[first]

    def _is_spent(self, worker: Worker) -> bool:
        """Whether the pool's calls must wait for its next process."""
        connection = worker.connection
        if self.recycle_after is None or connection.exit:
            return False
        return bool(worker.queue) or connection.pool_calls >= self.recycle_after

    def _is_due_for_recycling(self, worker: Worker) -> bool:
        connection = worker.connection
        if not self._is_spent(worker) or worker.queue or connection.ending:
            return False
        return not any(call.is_pool_call and not call.done for call in connection.pending)

    def _follow_ended_leases(self) -> None:
        self._leases = {worker: lease for worker, lease in self._leases.items() if lease.owner()}
        for worker in self._held_back.keys() - self._leases.keys():
            self.send_held_back(worker)

    def leased_by_others(self, is_blocking: bool) -> list[Worker]:
        """The workers for which a broadcast from the running code must wait."""
        self._follow_ended_leases()
        task = _current_task()
        for lease in self._leases.values():
            is_other_task = task and lease.task and not _waits_for(lease.task, task)
            if is_blocking and lease.is_held_here(is_blocking) and is_other_task:
                raise RuntimeError(
                    "broadcast() would block the task whose lease it must wait for. Await "
                    "abroadcast() instead"
                )
        return [w for w, lease in self._leases.items() if not lease.is_held_here(is_blocking)]

    def hold_back(self, call: Call) -> None:
        self._held_back.setdefault(call.worker, []).append(call)
        self.due = min(self.due, monotonic() + _LEASE_SECONDS)

    def send_held_back(self, worker: Worker) -> None:
        """Also ahead of the holder's own broadcast, so that all replicas get them in one order."""
        was_running = self._is_running
        try:
            self._is_running = True  # Sending may poll, which must not hand out other calls first.
            for call in self._held_back.get(worker, ()):
                if call.state is NEW and call not in worker.queue:  # Or this was interrupted.
                    worker.submit(call).wake()
            self._held_back.pop(worker, None)
        finally:
            self._is_running = was_running

    def waiting(self) -> list[Call]:
        """The calls that no worker has yet."""
        return [*self.backlog, *(call for calls in self._held_back.values() for call in calls)]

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
        has_returned_calls = len(self.backlog) > self._known_backlog
        if (
            monotonic() >= self.due
            or has_returned_calls
            or (self.backlog and polled.connection.exit)
            or (self.recycle_after and self._is_due_for_recycling(polled))
        ):
            self.run()

    def run(self) -> None:
        if self._is_running or self._group.closed:
            return
        try:
            self._is_running = True
            self._follow_ended_leases()
            self._hand_out()
            free = [worker for worker in self._workers if worker not in self._leases]
            if 0 in list(map(self._load, free)):
                self._withdraw_from(max(free, key=lambda worker: len(_behind(worker))))
                self._hand_out()
            is_busy = any(_behind(w) or (self.backlog and w.connection.pending) for w in free)
            self._known_backlog = len(self.backlog)
            if is_busy:
                self.due = monotonic() + _REVIEW_SECONDS
            elif self.backlog or self._held_back:
                self.due = monotonic() + _LEASE_SECONDS
            else:
                self.due = math.inf
        finally:
            self._is_running = False

    def check_can_wait(self, calls: Sequence[Call], is_blocking: bool) -> None:
        if not self._leases or self.backlog.keys().isdisjoint(calls):
            return
        task = _current_task()
        for worker in self._workers:
            lease = self._leases.get(worker)
            is_ours = lease and (lease.is_held_here(True) if is_blocking else lease.task is task)
            if not is_ours and (lease or not worker.connection.exit):
                return
        raise RuntimeError(
            "this would wait for ever, for you have leased every replica. Use the leased proxy"
        )

    def fail_backlog(self, error: Exception) -> None:
        for call in self.waiting():
            if not call.done:
                quiet(call).fail(error, LOST)
        self.backlog.clear()
        self._held_back.clear()

    def _load(self, worker: Worker) -> float:
        # Reading costs more than a small call, and tells little of a worker that has a queue.
        if len(worker.connection.pending) < _LONG_QUEUE or self._is_running:
            worker.catch_up()
        if worker.connection.exit and not self._is_resting(worker):
            worker.restart_if_lost()
        if self.recycle_after and self._is_due_for_recycling(worker):
            worker.replace(Reason.RECYCLE)
        own = worker.connection
        if own.exit and _is_loss_unreported(worker):
            log.warning("%s; the pool goes on without it", own.explain_loss())
        if own.exit or own.ending or (self.recycle_after and self._is_spent(worker)):
            return math.inf
        return len(own.pending) + len(worker.queue)

    def _is_resting(self, worker: Worker) -> bool:
        """Whether its factory keeps failing, and it is too soon to try again."""
        connection = worker.connection
        failures = worker.failed_starts + 1
        if not (connection.exit and connection.has_failed_to_start and failures >= _QUICK_TRIES):
            return False
        if connection not in self._next_tries:
            living = [each.connection for each in self._workers]
            self._next_tries = {old: at for old, at in self._next_tries.items() if old in living}
            rest = min(2.0 ** min(failures, 20), _LONGEST_REST_SECONDS)
            self._next_tries[connection] = monotonic() + rest
        return monotonic() < self._next_tries[connection]

    def _withdraw_from(self, worker: Worker) -> None:
        behind = _behind(worker)
        for call in behind[: min(_MOST_MOVES, (len(behind) + 1) // 2)]:
            worker.exclusively(worker.connection.withdraw, call)

    def _hand_out(self) -> None:
        while self.backlog:
            call = next(iter(self.backlog))
            if call.state is NEW and call not in call.worker.queue:  # Or this was interrupted.
                worker = self.choose()
                needs_idle_worker = not isinstance(call, PoolCall) or call.needs_idle_worker
                if worker is None or (needs_idle_worker and worker.connection.pending):
                    return self._direct_waiters()
                call.worker = worker
                if isinstance(call, LeaseRequest):
                    self._leases[worker] = call
                    call.succeed(None)
                elif call.id and self._is_resting(worker):
                    # No replica lives, and this call has waited for a start that failed. A new call
                    # gets one more try, so that the pool recovers as soon as its factory does.
                    worker.connection.lose(call)
                else:
                    worker.submit(call)
                    call.wake()
            if call.state is not NEW or call in call.worker.queue:  # Or it is back already.
                del self.backlog[call]

    def _direct_waiters(self) -> None:
        """They watch their call's worker. Its pipe must be open, and a question must be heard."""
        living = [worker for worker in self._workers if not worker.connection.exit]
        asking = [worker for worker in living if worker.connection.question]
        wanted = asking[:1] or living
        # Unless those have changed, only the newest calls can be watching another.
        has_changed = wanted != self._watched
        for call in reversed(self.backlog) if wanted else ():
            if call.worker not in wanted:
                call.worker = wanted[0]
                call.wake()
            elif not (has_changed or call.id):
                break
        self._watched = wanted


def _is_loss_unreported(worker: Worker) -> bool:
    """Whether its process has gone for good, and no call of the user's has failed with it."""
    connection = worker.connection
    if connection.ending:
        return False
    if connection.has_failed_to_start:
        return not (connection.is_loss_known or worker.may_restart())
    return connection.first_loss is None


def _behind(worker: Worker) -> list[Call]:
    """The first calls that wait behind the one that is running, and could be moved."""
    waiting = itertools.islice(worker.connection.pending, 1, None)
    movable = (call for call in waiting if call.backlog is not None and not call.done)
    return list(itertools.islice(movable, 2 * _MOST_MOVES))


def _current_task() -> object:
    return asyncio._get_running_loop() and asyncio.current_task()


def _waits_for(waiter: Any, task: object) -> bool:
    """Whether `waiter` is `task`, or awaits it: directly, or through `gather`."""
    if waiter is task:
        return True
    awaited = [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())]
    return any(each is not None and _waits_for(each, task) for each in awaited)
