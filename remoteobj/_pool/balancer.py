"""Decides which of a pool's workers gets which call.

A call is sent at once to the worker that has the fewest calls, so that it runs even if nobody
waits. That is only a guess, because the calls ahead of it may be slow. So a call that is sent
behind another is *movable*. It goes to the `backlog`, and from there to another worker, if its
worker dies before beginning it, or if another worker is idle while somebody waits. The worker's own
record says whether a call has begun, so no call runs twice: see `_host/cancels.py`.

The backlog also has the calls and lease requests for which no worker is available.

With `recycle_after`, a process is *spent* once it has been sent that many calls. It gets no more,
unless one is withdrawn, and is replaced when it has answered them. Meanwhile, calls and leases go
to other workers, or wait in the backlog. So a replica is never recycled during a lease.

The balancer is the `Dispatcher` of the pool's workers, so it gets to `run` when they are polled.
"""

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic

from remoteobj._pool.leases import LeaseRequest
from remoteobj._workers.call import LOST, NEW, BaseCall, quiet
from remoteobj._workers.connection import Connection
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.worker import Call, Reason, Worker

log = logging.getLogger("remoteobj")

_REVIEW_SECONDS = 0.005  # How often to look for an idle worker, while calls wait behind others.
_LEASE_CHECK_SECONDS = 0.5  # How often to look for a lease whose owner has become garbage.
_MOST_MOVES = 32  # How many calls one `run` may withdraw.
_LONG_QUEUE = 4  # A worker with so many pending calls is taken to be busy, without reading.
# After so many failed starts in a row, a replica *rests* before each try that nobody needs. Each
# rest is twice as long as the last.
_QUICK_TRIES = 3
_LONGEST_REST_SECONDS = 300.0
_MOST_DOUBLINGS = 20  # This keeps the power from overflowing.


class PoolCall(Call):
    """A call that any replica may take."""

    is_counted = True  # Towards `recycle_after`.
    needs_idle_worker = False  # If set, the call is never sent behind another.


class Balancer:
    """Hands out a pool's calls and leases. Use it under the group's lock, except where noted."""

    def __init__(self, group: WorkerGroup, recycle_after: int | None) -> None:
        self._group = group
        self._workers = group.workers
        self.recycle_after = recycle_after
        # The calls and lease requests that no worker has, oldest first. It is used as an ordered
        # set. A plain dict is slow to take the oldest key from.
        self.backlog = OrderedDict[Call, None]()
        self.due = math.inf  # When a waiter should next have the balancer `run`.
        self._choices = itertools.count()
        self._leases: dict[Worker, LeaseRequest] = {}
        self._deferred: dict[Worker, list[Call]] = {}  # Broadcasts that wait for a lease to end.
        self._rest_ends: dict[Connection, float] = {}  # For replicas that keep failing to start.
        self._known_backlog = 0  # The backlog's length after the last `run`.
        self._watched: list[Worker] = []  # See `_direct_waiters`.
        self._is_running = False  # Sending and reading both poll, which must not start a new `run`.

    # Choosing a worker.

    def choose(self) -> Worker | None:
        """Return the unleased worker with the fewest calls, or `None` if a call must wait.

        A dead worker is returned only if all are dead, so that the call gets its error.
        """
        if self._leases or self._deferred:
            self._follow_ended_leases()
        first = next(self._choices) % len(self._workers)  # Workers with equal loads alternate.
        best = None
        least_load = math.inf
        for worker in self._workers[first:] + self._workers[:first]:
            if worker in self._leases:
                continue
            load = self._update_load(worker)
            if load == 0:
                return worker
            if load < least_load:
                best = worker
                least_load = load
        if best:
            return best
        if self._leases or any(self._is_spent(worker) for worker in self._workers):
            return None
        return self._workers[first]

    def _update_load(self, worker: Worker) -> float:
        """Read the worker's replies, replace its process if that is due, and return its load.

        The load is the number of its unanswered calls, or infinity if it can take no call.
        """
        # Reading costs more than a small call, and tells little about a worker with a long queue.
        if len(worker.connection.pending) < _LONG_QUEUE or self._is_running:
            worker.catch_up()
        if worker.connection.exit and not self._is_resting(worker):
            worker.restart_if_lost()
        if self.recycle_after and self._is_due_for_recycling(worker):
            worker.replace(Reason.RECYCLE)
        connection = worker.connection
        if connection.exit and _is_loss_unreported(worker):
            log.warning("%s; the pool goes on without it", connection.explain_loss())
        if connection.exit or connection.ending or (self.recycle_after and self._is_spent(worker)):
            return math.inf
        return len(connection.pending) + len(worker.queue)

    def _is_spent(self, worker: Worker) -> bool:
        """Return whether the pool's calls must wait for the worker's next process."""
        connection = worker.connection
        if self.recycle_after is None or connection.exit:
            return False
        return bool(worker.queue) or connection.counted_calls >= self.recycle_after

    def _is_due_for_recycling(self, worker: Worker) -> bool:
        """Return whether the process is spent, has answered the pool's calls, and is still here."""
        connection = worker.connection
        if not self._is_spent(worker) or worker.queue or connection.ending:
            return False
        return not any(call.is_counted and not call.done for call in connection.pending)

    def _is_resting(self, worker: Worker) -> bool:
        """Return whether the worker's factory keeps failing, and it is too soon to try again."""
        connection = worker.connection
        failures = worker.failed_starts + 1
        if not (connection.exit and connection.has_failed_to_start and failures >= _QUICK_TRIES):
            return False
        if connection not in self._rest_ends:
            current = [each.connection for each in self._workers]
            self._rest_ends = {old: end for old, end in self._rest_ends.items() if old in current}
            seconds = min(2.0 ** min(failures, _MOST_DOUBLINGS), _LONGEST_REST_SECONDS)
            self._rest_ends[connection] = monotonic() + seconds
        return monotonic() < self._rest_ends[connection]

    # The backlog.

    def make_movable(self, call: Call) -> None:
        """Have a call come back to the backlog if its worker does not get to begin it."""
        self.due = min(self.due, monotonic() + _REVIEW_SECONDS)
        call.return_to = self.backlog

    def add_to_backlog(self, call: Call) -> None:
        """Send a call, or grant a lease, after those that are waiting. That may be at once."""
        self.make_movable(call)
        self.backlog[call] = None
        self.run()

    def unfinished(self) -> list[Call]:
        """Return the pool's calls that are still to be answered. This takes the lock."""
        with self._group.mutex.lock:
            calls = [call for worker in self._workers for call in worker.unanswered()]
            return [call for call in (*calls, *self.backlog) if type(call) is PoolCall]

    def run(self) -> None:
        """Hand out the backlog, move calls to idle workers, and say when to do so again."""
        if self._is_running or self._group.closed:
            return
        try:
            self._is_running = True
            self._follow_ended_leases()
            self._hand_out()
            unleased = [worker for worker in self._workers if worker not in self._leases]
            loads = [self._update_load(worker) for worker in unleased]
            if 0 in loads:
                busiest = max(unleased, key=lambda worker: len(_movable_calls(worker)))
                _withdraw_from(busiest)
                self._hand_out()
            seconds = self._seconds_until_next_run(unleased)
            self._known_backlog = len(self.backlog)
            self.due = monotonic() + seconds
        finally:
            self._is_running = False

    def _seconds_until_next_run(self, unleased: list[Worker]) -> float:
        for worker in unleased:
            if _movable_calls(worker) or (self.backlog and worker.connection.pending):
                return _REVIEW_SECONDS
        if self.backlog or self._deferred:
            return _LEASE_CHECK_SECONDS
        return math.inf

    def _hand_out(self) -> None:
        """Give the backlog's calls to workers, in order, until one of them has to wait."""
        while self.backlog:
            call = next(iter(self.backlog))
            # Ctrl-C: a call is removed after it is handed out, so that may have happened already.
            if _is_unsent(call):
                worker = self.choose()
                needs_idle_worker = not isinstance(call, PoolCall) or call.needs_idle_worker
                if worker is None or (needs_idle_worker and worker.connection.pending):
                    self._direct_waiters()
                    return
                self._give(call, worker)
            if not _is_unsent(call):  # Otherwise it has come back already.
                del self.backlog[call]

    def _give(self, call: Call, worker: Worker) -> None:
        call.worker = worker
        was_sent_before = call.id != 0
        if isinstance(call, LeaseRequest):
            self._leases[worker] = call
            call.succeed(None)
        elif was_sent_before and self._is_resting(worker):
            # No replica lives, and this call has waited for a start that failed. A new call gets
            # one more try instead, so that the pool recovers as soon as its factory does.
            worker.connection.lose(call)
        else:
            worker.submit(call)
            call.wake()

    def _direct_waiters(self) -> None:
        """Give each call in the backlog a `worker` that is worth watching.

        Whoever waits for a call watches only that call's worker. So the worker must have an open
        pipe. And if some worker has asked a question, the waiters must hear of it.
        """
        living = [worker for worker in self._workers if not worker.connection.exit]
        asking = [worker for worker in living if worker.connection.question]
        wanted = asking[:1] or living
        has_changed = wanted != self._watched
        if wanted:
            for call in reversed(self.backlog):
                if call.worker not in wanted:
                    call.worker = wanted[0]
                    call.wake()
                elif not has_changed and call.id == 0:
                    # All older calls were directed earlier. A call with an id does not show that,
                    # because it may have come back from a worker that is wanted.
                    break
        self._watched = wanted

    # Leases, and the broadcasts that wait for them.

    def end_lease(self, request: LeaseRequest) -> None:
        """End a lease, or drop the request for one. This takes the lock."""
        with self._group.mutex.lock:
            self.due = 0.0  # Ctrl-C: if this is cut short, the next poll runs the balancer.
            self.backlog.pop(request, None)
            if self._leases.get(request.worker) is request:
                del self._leases[request.worker]
            self.run()

    def leased_by_others(self, is_blocking: bool) -> list[Worker]:
        """Return the workers for which a broadcast from the running code must wait."""
        self._follow_ended_leases()
        workers = []
        for worker, lease in self._leases.items():
            if is_blocking and lease.is_held_by_other_task_of_this_thread():
                raise RuntimeError(
                    "broadcast() would block the task whose lease it must wait for. Await "
                    "abroadcast() instead"
                )
            if not lease.is_held_here(is_blocking):
                workers.append(worker)
        return workers

    def defer(self, call: Call) -> None:
        """Keep a broadcast's call until the lease of its worker has ended."""
        self._deferred.setdefault(call.worker, []).append(call)
        self.due = min(self.due, monotonic() + _LEASE_CHECK_SECONDS)

    def send_deferred(self, worker: Worker) -> None:
        """Send the broadcasts that have waited for this worker.

        This is also done before a broadcast by the lease's holder, so that all replicas get the
        broadcasts in the same order.
        """
        was_running = self._is_running
        try:
            self._is_running = True  # Sending may poll, which must not hand out other calls first.
            for call in self._deferred.get(worker, ()):
                if _is_unsent(call):  # Ctrl-C: an earlier try may have sent it.
                    worker.submit(call)
                    call.wake()
            self._deferred.pop(worker, None)
        finally:
            self._is_running = was_running

    def _follow_ended_leases(self) -> None:
        """End the leases whose owners are garbage, and send what has waited for ended leases."""
        self._leases = {worker: lease for worker, lease in self._leases.items() if lease.owner()}
        for worker in self._deferred.keys() - self._leases.keys():
            self.send_deferred(worker)

    # The methods of a `Dispatcher`, which `_workers/worker.py` describes.

    def after_poll(self, worker: Worker) -> None:
        has_returned_calls = len(self.backlog) > self._known_backlog
        if (
            monotonic() >= self.due
            or has_returned_calls
            or (self.backlog and worker.connection.exit)
            or (self.recycle_after and self._is_due_for_recycling(worker))
        ):
            self.run()

    def check_can_wait(self, calls: Sequence[Call], is_blocking: bool) -> None:
        if not self._leases or self.backlog.keys().isdisjoint(calls):
            return
        for worker in self._workers:
            lease = self._leases.get(worker)
            if lease is None:
                will_be_free = worker.connection.exit is None
            else:
                will_be_free = not lease.is_held_by_waiter(is_blocking)
            if will_be_free:
                return
        raise RuntimeError(
            "this wait would never end, because you have leased every replica of the pool. Send "
            "the command to the proxy that lease() gave you"
        )

    def unsent(self) -> list[Call]:
        calls = list(self.backlog)
        for deferred in self._deferred.values():
            calls += deferred
        return calls

    def fail_unsent(self, error: Exception) -> None:
        for call in self.unsent():
            if not call.done:
                quiet(call).fail(error, LOST)
        self.backlog.clear()
        self._deferred.clear()


def _is_unsent(call: Call) -> bool:
    return call.state is NEW and call not in call.worker.queue


def _movable_calls(worker: Worker) -> list[BaseCall]:
    """Return the first movable calls behind the running one: at most twice `_MOST_MOVES`."""
    waiting = itertools.islice(worker.connection.pending, 1, None)
    movable = (call for call in waiting if call.return_to is not None and not call.done)
    return list(itertools.islice(movable, 2 * _MOST_MOVES))


def _withdraw_from(worker: Worker) -> None:
    """Take the older half of the worker's movable calls back into the backlog."""
    calls = _movable_calls(worker)
    half = math.ceil(len(calls) / 2)
    for call in calls[:half]:
        worker.exclusively(worker.connection.withdraw, call)


def _is_loss_unreported(worker: Worker) -> bool:
    """Return whether the process is gone for good, and no call of the user's has failed with it."""
    connection = worker.connection
    if connection.ending:
        return False
    if connection.has_failed_to_start:
        return not (connection.is_loss_known or worker.may_restart())
    return connection.first_loss is None
