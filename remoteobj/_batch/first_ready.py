"""First-ready stepping: steps are sent now, and received as they finish.

Finished steps are handed out in the order in which they were sent. So a slow env's result goes to
the front once it is ready, and fast envs cannot starve it. A failure does not wait for its turn.

A `send` to the whole batch goes by the table, and a `recv` of it all ends it there. Anything else
has the lockstep hand that step over, and it is then in flight like any other.
"""

import math
import threading
from itertools import groupby
from time import monotonic
from typing import Any, cast

from remoteobj._batch.flights import Flights, Orders, oldest
from remoteobj._batch.reader import Reader, unreadable_envs
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._batch.stepper import Stepper
from remoteobj._errors import SerializationError
from remoteobj._step.rows import Rows, join
from remoteobj._workers.call import LOST, quiet
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, Wait, read_ready
from remoteobj._workers.worker import Call


class FirstReady:
    def __init__(
        self,
        group: WorkerGroup,
        stepper: Stepper,
        flights: Flights,
        whole: Selection,
        reader: Reader,
    ) -> None:
        self._group = group
        self._stepper = stepper
        self._lockstep = stepper.lockstep
        self._flights = flights
        self._whole = whole
        self._reader = reader
        self._lock = threading.RLock()
        self._receivers: dict[Call, Selection] = {}  # Each ends at a `send` to one of its envs.

    def send(self, selection: Selection, actions: Any) -> Operation[None]:
        calls = yield from self._stepper.send(selection, actions)
        if calls is None:  # It is at the table.
            return
        with self._lock:
            self._flights.add(selection.ids, calls)
            for receiver, wanted in list(self._receivers.items()):
                if not wanted.members.isdisjoint(selection.members):
                    receiver.fail(InterruptedError(), LOST)  # Which ends any wait that includes it.

    def in_flight(self) -> list[int]:
        """The envs whose steps were sent and not received, in that order."""
        self._lockstep.hand_over_sent()
        with self._lock:
            return oldest(self._flights.among(self._whole).values())

    def forget(self, selection: Selection) -> list[ShardCall]:
        """Discard the steps that these envs have in flight, and return their calls."""
        self._lockstep.hand_over_sent()
        with self._lock:
            flights = self._flights.among(selection)
            for call, orders in flights.items():
                self._flights.remove(call, list(orders))
        return list(flights)

    def recv(self, selection: Selection, count: int | None, deadline: float) -> Operation[Step]:
        wants_all = selection is self._whole and count in (None, len(selection.ids))
        if wants_all and deadline == math.inf and (step := self._lockstep.claim_sent()):
            try:
                yield self._lockstep.wait
                if rows := self._lockstep.end(step):
                    return self._read_whole(rows)
            except SerializationError:
                pass  # It is raised below, for only one env.
            finally:
                step.is_wanted = False
        return cast(Step, (yield from self._recv(selection, count, deadline, is_exact=True)))

    def _read_whole(self, rows: Rows) -> Step:
        """If a result cannot be read, they are all in flight again."""
        try:
            return self._reader.make_step(rows)
        except SerializationError:
            call = ShardCall(self._whole.shards[0], rows.ids, "step()", "collect")
            call.rows = rows
            call.succeed(None)
            self._flights.add(rows.ids, [call])
            self._lockstep.unsettle()
            raise

    def recv_ready(
        self, selection: Selection, count: int, deadline: float
    ) -> Operation[Step | None]:
        """Take more than `count` if they are ready, and at the deadline fewer or none."""
        return self._recv(selection, count, deadline, is_exact=False)

    def _recv(
        self, selection: Selection, count: int | None, deadline: float, is_exact: bool
    ) -> Operation[Step | None]:
        has_read = False
        while True:
            self._group.check_open()
            self._lockstep.hand_over_sent()
            with self._lock:
                flights = self._flights.among(selection)
                total = sum(map(len, flights.values()))
                wanted = count or total
                if not 0 < wanted <= total:
                    raise RuntimeError(
                        f"recv({count or ''}) would wait for ever with {total} step(s) in "
                        "flight; send() comes first"
                    )
                done = {call: orders for call, orders in flights.items() if call.done}
                waiting: list[Call] = [call for call in flights if call not in done]
                if self._recover_or_raise(done):
                    continue
                ready = oldest(done.values(), wanted if is_exact else None) if done else []
                is_over = len(ready) >= wanted or monotonic() >= deadline
                if is_over and (has_read or not waiting):
                    if len(ready) >= wanted or not is_exact:
                        return self._take(ready) if ready else None
                    raise TimeoutError(f"only {len(ready)} of {wanted} envs were ready in time")
                # A step that another task sends meanwhile may be the first to finish.
                next_send = None
                if total < len(selection.ids) and not is_over:
                    next_send = quiet(Call(waiting[0].worker, "call", "send"))
                    self._receivers[next_send] = selection
            has_read = True
            if is_over:  # An older step, or a failure, may have arrived too.
                read_ready(waiting)
                continue
            least_calls = max(1, len(waiting) - (total - wanted))
            try:
                yield Wait([*waiting, next_send] if next_send else waiting, least_calls, deadline)
            finally:
                self._receivers.pop(cast(Call, next_send), None)

    def _recover_or_raise(self, done: dict[ShardCall, Orders]) -> bool:
        """Return whether a lost step was recovered. An error consumes the envs that it is about."""
        failed: Orders = {}
        for call, orders in done.items():
            if call.error is None:
                continue
            if call.state is LOST:
                new_call = call.shard.recover(call, list(self._flights.by_call[call]))
                if new_call is not call:
                    self._flights.replace(call, new_call)
                    return True
            failed.update({env: orders[env] for env in call.errors or orders if env in orders})
        if not failed:
            return False
        env = min(failed, key=failed.__getitem__)
        call = self._flights.call_of(env)
        self._flights.remove(call, [env] if call.errors else call.ids)
        call.mark_read()
        raise call.errors.get(env, cast(Exception, call.error))

    def _take(self, ready: list[int]) -> Step:
        parts = [(call, list(envs)) for call, envs in groupby(ready, self._flights.call_of)]
        rows = _rows_of(*parts[0]) if len(parts) == 1 else join(_rows_of(*each) for each in parts)
        try:
            return self._reader.make_step(rows)
        except SerializationError:
            for env in unreadable_envs(rows)[:1]:
                parts = [(self._flights.call_of(env), [env])]
            raise
        finally:  # Also rows that cannot be read, or they would block the others for ever.
            for call, envs in parts:
                self._flights.remove(call, envs)


def _rows_of(call: ShardCall, envs: list[int]) -> Rows:
    return call.rows if envs == call.rows.ids else join(map(call.rows.only, envs))
