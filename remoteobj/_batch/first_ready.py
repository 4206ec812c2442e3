"""First-ready stepping: `send` starts steps, and `recv` returns those that finish first.

Among the finished steps, `recv` takes those that were sent first. So a slow env's result goes to
the front once it is ready, and fast envs cannot starve it. A failure is raised at once, ahead of
any result.

Most steps that are sent go by message, and are recorded in `InFlight`. But a `send` to the whole
batch begins in lockstep, and a `recv` of the whole batch ends it there, which is as fast as `step`.
Any other use of the batch makes that step fall back to messages, and only then does `InFlight` have
it. So each look at `InFlight` comes after `fall_back_if_sent`.
"""

import math
from itertools import groupby
from time import monotonic
from typing import Any, cast

from remoteobj._batch.in_flight import InFlight, SendNumbers, oldest
from remoteobj._batch.reader import Reader, first_unreadable_env
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall
from remoteobj._batch.stepper import Stepper
from remoteobj._errors import SerializationError
from remoteobj._step.rows import Rows, join
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._workers.call import LOST, quiet
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, Wait, read_ready
from remoteobj._workers.worker import Call


class FirstReady:
    """The `send` and `recv` of one batch, which several threads or tasks may use at once."""

    def __init__(
        self,
        group: WorkerGroup,
        stepper: Stepper,
        in_flight: InFlight,
        whole: Selection,
        reader: Reader,
    ) -> None:
        self._group = group
        self._stepper = stepper
        self._lockstep = stepper.lockstep
        self._in_flight = in_flight
        self._whole = whole
        self._reader = reader
        self._lock = new_reentrant_lock()
        # A step that is sent while a `recv` waits may be the first to finish. So that `recv` also
        # waits for a dummy call, its *waker*, which a `send` to any of its envs ends.
        self._wakers: dict[Call, Selection] = {}

    def send(self, selection: Selection, actions: Any) -> Operation[None]:
        calls = yield from self._stepper.send(selection, actions)
        if calls is None:  # The step is running in lockstep.
            return
        with self._lock:
            self._in_flight.add(selection.ids, calls)
            for waker, awaited in list(self._wakers.items()):
                if not awaited.members.isdisjoint(selection.members):
                    waker.fail(InterruptedError(), LOST)  # A LOST call ends any wait for it.

    def in_flight(self) -> list[int]:
        """The envs whose steps were sent and not received, in the order of sending."""
        self._lockstep.fall_back_if_sent()
        with self._lock:
            return oldest(self._in_flight.among(self._whole).values())

    def discard(self, selection: Selection) -> list[ShardCall]:
        """Drop the steps that these envs have in flight, and return their calls, which run on."""
        self._lockstep.fall_back_if_sent()
        with self._lock:
            steps = self._in_flight.among(selection)
            for call, numbers in steps.items():
                self._in_flight.remove(call, list(numbers))
        return list(steps)

    def recv(self, selection: Selection, count: int | None, deadline: float) -> Operation[Step]:
        """Receive exactly `count` steps, by default all, or raise `TimeoutError` at `deadline`."""
        wants_whole = selection is self._whole and count in (None, len(selection.ids))
        step = None
        if wants_whole and deadline == math.inf:
            step = self._lockstep.claim_sent()
        if step:
            try:
                yield self._lockstep.wait
                rows = self._lockstep.end(step)
                if rows:
                    return self._read_whole(rows)
            except SerializationError:
                pass  # `_recv` raises it again, and consumes only the env that it is about.
            finally:
                step.is_wanted = False
        result = yield from self._recv(selection, count, deadline, is_exact=True)
        assert result is not None
        return result

    def recv_ready(
        self, selection: Selection, count: int, deadline: float
    ) -> Operation[Step | None]:
        """Receive all finished steps, once there are `count`. At `deadline`, take fewer or none."""
        return self._recv(selection, count, deadline, is_exact=False)

    def _read_whole(self, rows: Rows) -> Step:
        """Read a step that ended in lockstep. If that fails, put all its envs in flight again."""
        try:
            return self._reader.make_step(rows)
        except SerializationError:
            # This call is never sent. It only has the rows, as if it had been answered.
            call = ShardCall(self._whole.shards[0], rows.ids, "step()", "collect")
            call.rows = rows
            call.succeed(None)
            self._in_flight.add(rows.ids, [call])
            self._lockstep.suspend()
            raise

    def _recv(
        self, selection: Selection, count: int | None, deadline: float, is_exact: bool
    ) -> Operation[Step | None]:
        """Receive steps that go by message.

        Each round looks afresh at what is in flight, since other threads may send and receive too.
        """
        has_read_replies = False
        while True:
            self._group.check_open()
            self._lockstep.fall_back_if_sent()
            with self._lock:
                steps = self._in_flight.among(selection)
                total = sum(map(len, steps.values()))
                wanted = count or total
                if not 0 < wanted <= total:
                    raise RuntimeError(
                        f"recv({count or ''}) would wait for ever with {total} step(s) in "
                        "flight; send() comes first"
                    )
                done = {call: numbers for call, numbers in steps.items() if call.done}
                waiting: list[Call] = [call for call in steps if call not in done]
                if self._recover_or_raise(done):
                    continue

                most = wanted if is_exact else None
                ready = oldest(done.values(), most) if done else []
                has_enough = len(ready) >= wanted
                can_stop = has_enough or monotonic() >= deadline
                # An older step, or a failure, may be among the replies that nobody has read yet.
                if can_stop and (has_read_replies or not waiting):
                    if is_exact and not has_enough:
                        raise TimeoutError(f"only {len(ready)} of {wanted} envs were ready in time")
                    return self._take(ready) if ready else None

                waker = None
                if not can_stop and total < len(selection.ids):  # Some envs can still be sent to.
                    waker = quiet(Call(waiting[0].worker, "call", "send"))
                    self._wakers[waker] = selection

            has_read_replies = True
            if can_stop:
                read_ready(waiting)
                continue
            # Each call has at least one env, so at most `total - wanted` calls can stay unfinished.
            least_calls = max(1, len(waiting) - (total - wanted))
            try:
                yield Wait([*waiting, waker] if waker else waiting, least_calls, deadline)
            finally:
                if waker:
                    self._wakers.pop(waker, None)

    def _recover_or_raise(self, done: dict[ShardCall, SendNumbers]) -> bool:
        """Deal with the failures among the calls that are `done`.

        Return `True` as soon as a lost step has been given to a new worker, and `False` if nothing
        has failed. Otherwise raise the oldest error, which consumes the envs that it is about.
        """
        failed: SendNumbers = {}
        for call, numbers in done.items():
            if call.error is None:
                continue
            if call.state is LOST:
                new_call = call.shard.recover(call, list(self._in_flight.by_call[call]))
                if new_call is not call:
                    self._in_flight.replace(call, new_call)
                    return True
            # A call without errors by env has failed as a whole.
            for env in call.errors or numbers:
                if env in numbers:
                    failed[env] = numbers[env]
        if not failed:
            return False

        env = min(failed, key=failed.__getitem__)
        call = self._in_flight.call_of(env)
        self._in_flight.remove(call, [env] if call.errors else call.ids)
        call.mark_read()
        raise call.errors.get(env, cast(Exception, call.error))

    def _take(self, ready: list[int]) -> Step:
        """Make the `Step` of the envs that are `ready`, which are then no longer in flight."""
        consumed = [(call, list(envs)) for call, envs in groupby(ready, self._in_flight.call_of)]
        if len(consumed) == 1:
            rows = _rows_of(*consumed[0])
        else:
            rows = join([_rows_of(call, envs) for call, envs in consumed])
        try:
            return self._reader.make_step(rows)
        except SerializationError:
            # The env that cannot be read is consumed, or it would block the others for ever. The
            # others stay for the next `recv`.
            env = first_unreadable_env(rows)
            if env is not None:
                consumed = [(self._in_flight.call_of(env), [env])]
            raise
        finally:
            for call, envs in consumed:
                self._in_flight.remove(call, envs)


def _rows_of(call: ShardCall, envs: list[int]) -> Rows:
    if envs == call.rows.ids:
        return call.rows
    return join([call.rows.only(env) for env in envs])
