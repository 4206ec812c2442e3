"""First-ready stepping: steps are sent now, and received as they finish.

Finished steps are handed out in the order in which they were sent. So a slow env's result goes to
the front once it is ready, and fast envs cannot starve it. A worker answers in order, so a shard's
finished steps are at the front of its `in_flight`, and the rest need no look. A failure does not
wait for its turn.
"""

import heapq
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from time import monotonic
from typing import Any, cast

from remoteobj._batch.reader import Reader, unreadable_envs
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection, Share
from remoteobj._batch.shard_proxy import Flight, ShardCall, ShardProxy
from remoteobj._batch.stepper import Stepper
from remoteobj._errors import SerializationError
from remoteobj._step.rows import join
from remoteobj._workers.call import LOST, Call
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, Wait, read_ready


class FirstReady:
    def __init__(self, group: WorkerGroup, stepper: Stepper, reader: Reader) -> None:
        self._group, self._stepper, self._reader = group, stepper, reader
        self._lock, self._orders = threading.RLock(), itertools.count()
        self._receivers: dict[Call, Selection] = {}  # Each ends at a `send` to one of its envs.
        # Each call is looked at once after it is done, and stays here if it has failed.
        self._unchecked = defaultdict[ShardProxy, deque[ShardCall]](deque)
        self._failed: list[ShardCall] = []

    def send(self, selection: Selection, actions: Any) -> Operation[None]:
        calls = yield from self._stepper.send(selection, actions)
        call_of = {env: call for call in calls for env in call.ids}
        with self._lock:
            for call in calls:
                self._unchecked[call.shard].append(call)
            for env in selection.ids:
                call_of[env].shard.in_flight[env] = Flight(next(self._orders), env, call_of[env])
            for receiver, wanted in list(self._receivers.items()):
                if not wanted.members.isdisjoint(selection.members):
                    receiver.fail(InterruptedError(), LOST)  # Which ends any wait that includes it.

    def forget(self, selection: Selection) -> None:
        """Discard the steps that these envs have in flight."""
        with self._lock:
            for shard, ids, _ in selection.shares:
                for env in ids if shard.in_flight else ():
                    shard.in_flight.pop(env, None)
                if not shard.in_flight:
                    self._unchecked.pop(shard, None)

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
        self._group.check_open()
        with self._lock:
            newest = [next(reversed(s.in_flight.values()), None) for s in selection.shards]
        read_ready([flight.call for flight in newest if flight])
        while True:
            self._group.check_open()
            with self._lock:
                queues = {share.shard: _queue(share) for share in selection.shares}
                total = sum(map(len, queues.values()))
                wanted = count or total
                if not 0 < wanted <= total:
                    raise RuntimeError(
                        f"recv({count or ''}) would wait for ever with {total} step(s) in "
                        "flight; send() comes first"
                    )
                self._check_calls(selection)
                self._raise_first_error(selection)
                waiting: list[Call] = []
                fronts = [self._finished(s, queue, waiting) for s, queue in queues.items() if queue]
                ready = list(itertools.islice(heapq.merge(*fronts), wanted if is_exact else None))
                if late := [flight.call for flight in ready if _has_failed(flight)]:
                    self._unchecked[late[0].shard].appendleft(
                        late[0]
                    )  # Just read by another thread.
                    continue
                if len(ready) >= wanted:
                    return self._take(ready)
                if monotonic() >= deadline:
                    if not is_exact:
                        return self._take(ready) if ready else None
                    raise TimeoutError(f"only {len(ready)} of {wanted} envs were ready in time")
                # A step that another task sends meanwhile may be the first to finish.
                next_send = Call(waiting[0].worker, "call", "send")
                next_send.logs_if_unread = False
                if len(selection.ids) > 1:
                    self._receivers[next_send] = selection
            try:
                yield Wait([*waiting, next_send], max(1, len(waiting) - (total - wanted)), deadline)
            finally:
                self._receivers.pop(next_send, None)

    def _check_calls(self, selection: Selection) -> None:
        """Recover the steps that were lost, and note those that have failed."""
        for shard in selection.shards:
            calls = self._unchecked[shard]
            while calls and (call := calls[0]).done:
                if call.state is LOST and (flights := _flights_of(call)):
                    new_call = shard.recover(call, [flight.env for flight in flights])
                    if new_call is not call:
                        calls.append(new_call)
                        shard.in_flight.update({f.env: f._replace(call=new_call) for f in flights})
                if call.error is not None and call not in self._failed:
                    self._failed.append(call)
                calls.popleft()

    def _raise_first_error(self, selection: Selection) -> None:
        """An error consumes only the envs that it is about."""
        failed = [each for call in self._failed for each in _flights_of(call)]
        self._failed = list({flight.call: None for flight in failed})
        for flight in sorted(each for each in failed if each.env in selection.members):
            call = flight.call
            for consumed in [flight] if call.errors else _flights_of(call):
                del call.shard.in_flight[consumed.env]
            call.mark_read()
            raise call.errors.get(flight.env, cast(Exception, call.error))

    def _finished(
        self, shard: ShardProxy, queue: Collection[int], waiting: list[Call]
    ) -> Iterator[Flight]:
        """The finished steps of the envs in `queue`. The call that is next goes to `waiting`."""
        for env in queue:
            if not (flight := shard.in_flight[env]).call.done:
                waiting.append(flight.call)
                return
            yield flight

    def _take(self, ready: list[Flight]) -> Step:
        rows = join([flight.call.rows.only(flight.env) for flight in ready])
        try:
            return self._reader.make_step(rows)
        except SerializationError:
            unreadable = unreadable_envs(rows)[:1]
            ready = [flight for flight in ready if flight.env in unreadable] or ready
            raise
        finally:  # Also rows that cannot be read, or they would block the others for ever.
            for flight in ready:
                flight.call.shard.in_flight.pop(flight.env, None)


def _queue(share: Share) -> Collection[int]:
    """The share's envs that have a step in flight, oldest first."""
    in_flight = share.shard.in_flight
    if len(share.ids) == len(share.shard.ids):
        return in_flight
    return sorted(filter(in_flight.__contains__, share.ids), key=in_flight.__getitem__)


def _flights_of(call: ShardCall) -> list[Flight]:
    """Those that a failed call's error is about, and that have been neither reset nor received."""
    flights = map(call.shard.in_flight.get, call.errors or call.ids)
    return [flight for flight in flights if flight and flight.call is call]


def _has_failed(flight: Flight) -> bool:
    call = flight.call
    return call.error is not None and (flight.env in call.errors or not call.errors)
