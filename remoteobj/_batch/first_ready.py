"""First-ready stepping: steps are sent now, and received as they finish.

Finished steps are handed out in the order in which they were sent. So a slow env's result goes to
the front once it is ready, and fast envs cannot starve it. A worker answers in order, so a shard's
finished steps are at the front of its `in_flight`, and the rest need no look.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator
from time import monotonic
from typing import Any, cast

from remoteobj._batch.reader import unreadable_envs
from remoteobj._batch.results import Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection, Share
from remoteobj._batch.shard_proxy import Flight, ShardCall
from remoteobj._errors import SerializationError
from remoteobj._step.messages import join
from remoteobj._workers.wait import Operation, read_ready
from remoteobj._workers.worker import Call


class FirstReady:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._lock = scheduler, scheduler.flights_lock
        self._orders = itertools.count()
        self._receivers: dict[Call, Selection] = {}  # Each ends at a `send` to one of its envs.

    def send(self, selection: Selection, actions: Any) -> Operation[Any]:
        def register(calls: list[ShardCall]) -> None:
            call_of = {env: call for call in calls for env in call.ids}
            with self._lock:
                for env in selection.ids:
                    call_of[env].shard.in_flight[env] = Flight(
                        next(self._orders), env, call_of[env]
                    )
                for receiver, wanted in list(self._receivers.items()):
                    if not wanted.members.isdisjoint(selection.members):
                        receiver.abort()

        return self._scheduler.step(selection, actions, register)

    def recv(self, selection: Selection, count: int | None, deadline: float) -> Operation[Step]:
        return cast(Step, (yield from self._recv(selection, count, deadline, is_exact=True)))

    def recv_ready(
        self, selection: Selection, count: int, deadline: float
    ) -> Operation[Step | None]:
        """Take more than `count` if they are ready, and at the deadline fewer or none."""
        return self._recv(selection, count, deadline, is_exact=False)

    def _recv(
        self, selection: Selection, count: int | None, deadline: float, is_exact: bool
    ) -> Operation[Step | None]:
        self._scheduler.group.check_open()
        with self._lock:
            newest = [next(reversed(s.in_flight.values()), None) for s in selection.shards]
        read_ready([flight.call for flight in newest if flight])
        while True:
            self._scheduler.group.check_open()
            yield from self._scheduler.recycler.settle(selection, waits=False)
            with self._lock:
                queues = list(map(_queue, selection.shares))
                total = sum(map(len, queues))
                wanted = count or total
                if not 0 < wanted <= total:
                    raise RuntimeError(
                        f"recv({count or ''}) would wait for ever with {total} step(s) in "
                        "flight; send() comes first"
                    )
                waiting: list[Call] = []
                fronts = [self._finished(queue, waiting) for queue in queues if queue]
                ready = list(itertools.islice(heapq.merge(*fronts), wanted if is_exact else None))
                self._raise_first_error(ready)
                if len(ready) >= wanted:
                    return self._take(ready)
                if monotonic() >= deadline:
                    if not is_exact:
                        return self._take(ready) if ready else None
                    raise TimeoutError(f"only {len(ready)} of {wanted} envs were ready in time")
                # A step that another task sends meanwhile may be the first to finish.
                next_send = Call(waiting[0].worker, "call", "send")
                if len(selection.ids) > 1:
                    self._receivers[next_send] = selection
            try:
                yield [*waiting, next_send], max(1, len(waiting) - (total - wanted)), deadline
            finally:
                self._receivers.pop(next_send, None)

    def _finished(self, queue: Collection[int], waiting: list[Call]) -> Iterator[Flight]:
        """The finished steps of the envs in `queue`. The call that is next goes to `waiting`."""
        for env in queue:
            in_flight = self._scheduler.shard_of[env].in_flight
            while (call := in_flight[env].call).done and (call.lost or call.is_unfinished):
                ids = _still_in_flight(call)
                new_call = self._scheduler.recover(call, ids)
                in_flight.update({e: in_flight[e]._replace(call=new_call) for e in ids})
                if new_call is call:
                    break
            if not call.done:
                waiting.append(call)
                return
            yield in_flight[env]

    def _raise_first_error(self, ready: list[Flight]) -> None:
        """An error consumes only the envs that it is about."""
        for _, env, call in ready:
            if call.error is not None and (env in call.errors or not call.errors):
                for failed in [env] if call.errors else _still_in_flight(call):
                    self._scheduler.forget_step(failed)
                call.mark_read()
                raise call.errors.get(env, call.error)

    def _take(self, ready: list[Flight]) -> Step:
        results = join([call.results.row(env) for _, env, call in ready])
        consumed = results.ids
        try:
            return self._scheduler.reader.make_step(results)
        except SerializationError:
            consumed = unreadable_envs(results)[:1] or consumed
            raise
        finally:  # Also rows that cannot be read, or they would block the others for ever.
            for env in consumed:
                self._scheduler.forget_step(env)


def _queue(share: Share) -> Collection[int]:
    """The share's envs that have a step in flight, oldest first."""
    in_flight = share.shard.in_flight
    if len(share.ids) == len(share.shard.ids):
        return in_flight
    return sorted(filter(in_flight.__contains__, share.ids), key=in_flight.__getitem__)


def _still_in_flight(call: ShardCall) -> list[int]:
    """Some of the call's envs may have been reset since, and owe no step any more."""
    in_flight = call.shard.in_flight
    return [env for env in call.ids if env in in_flight and in_flight[env].call is call]
