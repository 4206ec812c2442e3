"""A step, from the user's actions to the `Step` that they get back.

A step of the whole batch goes in lockstep if it can: see `lockstep.py`. Any other step goes by
message, as a call to each shard. A step that begins in lockstep and falls back has such calls too,
so from then on the two are treated alike.
"""

import marshal
import math
from typing import Any

import numpy as np

from remoteobj._batch.actions import per_env
from remoteobj._batch.advice import Advisor
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.gathering import gather, rows_of
from remoteobj._batch.in_flight import InFlight
from remoteobj._batch.lockstep import Lockstep
from remoteobj._batch.pending import PendingStep, Slots
from remoteobj._batch.reader import Reader
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._step.frozen import ARRAY_CODES, freeze_array
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, drive, until_done

_NDARRAY = np.ndarray  # Hot path: this saves a look-up.


class Stepper:
    """Takes the steps of one batch and its views."""

    def __init__(
        self,
        group: WorkerGroup,
        shards: list[ShardProxy],
        whole: Selection,
        reader: Reader,
        advisor: Advisor,
        in_flight: InFlight,
    ) -> None:
        self._group = group
        self._whole = whole
        self._reader = reader
        self._advisor = advisor
        self._in_flight = in_flight
        self._slots = Slots(reader, whole)
        self.lockstep = Lockstep(group, shards, reader.latest, self._slots, in_flight)

    def step(self, selection: Selection, actions: Any) -> Step:
        """Take a step, and block until it is done."""
        # Hot path: this repeats `stepping`, because a generator would slow a small step by a tenth.
        step = PendingStep(selection)
        lockstep = self.lockstep
        actions = self._prepare_actions(selection, actions)
        try:
            if selection is self._whole and lockstep.begin(step, actions):
                if lockstep.table:
                    lockstep.wait(math.inf)
                rows = lockstep.end(step)
                if rows:
                    return self._reader.make_step(rows)
            return drive(self._step_by_message(step, actions))
        finally:
            step.is_wanted = False

    def stepping(self, selection: Selection, actions: Any) -> Operation[Step]:
        """Take a step, as an operation that asyncio can run too."""
        step = PendingStep(selection)
        lockstep = self.lockstep
        actions = self._prepare_actions(selection, actions)
        try:
            if selection is self._whole and lockstep.begin(step, actions):
                yield lockstep.wait  # asyncio skips this, so an unfinished step falls back.
                rows = lockstep.end(step)
                if rows:
                    return self._reader.make_step(rows)
            return (yield from self._step_by_message(step, actions))
        finally:
            step.is_wanted = False

    def send(self, selection: Selection, actions: Any) -> Operation[list[ShardCall] | None]:
        """Only begin a step. Return its calls, or `None` if it is running in lockstep."""
        step = PendingStep(selection)
        actions = self._prepare_actions(selection, actions)
        try:
            if selection is self._whole and self.lockstep.begin(step, actions):
                return self.lockstep.leave_for_recv(step)
            yield from self._send_calls(step, actions)
            return step.calls
        finally:
            step.is_wanted = False

    def _prepare_actions(self, selection: Selection, actions: Any) -> Any:
        """Return the actions as an array of numbers, or else as a list of frozen values."""
        # Hot path: each step comes here, so a test comes before each call that can be saved.
        if self._group.closed:
            self._group.check_open()
        if selection is self._whole:
            self._advisor.before_step()
        count = len(selection.ids)
        if type(actions) is not _NDARRAY or not actions.ndim or len(actions) != count:
            actions = per_env(actions, count, self._reader.action_space)
        if type(actions) is _NDARRAY and id(actions.dtype) in ARRAY_CODES:
            return actions
        # An array of text has come this far unchanged, and `per_env` makes it a list of `str`.
        return self._reader.freeze_each(per_env(actions, count, None), "step()")

    def _step_by_message(self, step: PendingStep, actions: Any) -> Operation[Step]:
        if step.calls is None:  # Otherwise it has fallen back from lockstep, and is under way.
            yield from self._send_calls(step, actions)
        calls = step.calls or []
        yield from gather(step.selection, calls, is_step=True)
        result = self._reader.make_step(rows_of(step.selection, calls))
        step.calls = []  # `Slots` remembers the step, which must not keep the results alive.
        return result

    def _send_calls(self, step: PendingStep, actions: Any) -> Operation[None]:
        """Check that the envs can be stepped, and send each shard its actions."""
        selection = step.selection
        is_array = type(actions) is not list
        actions_by_share = selection.split(actions)
        if is_array:  # This copies them, so the user may change the array during the wait below.
            actions_by_share = list(map(freeze_array, actions_by_share))

        for shard in selection.shards:
            if shard.needs_reset or shard.deciding_calls:
                yield from self._check_are_reset(selection)
                break
        self.lockstep.fall_back_if_sent()
        busy = self._in_flight.busy(selection.ids)
        if busy:
            raise RuntimeError(
                f"a step is already in flight for {name_envs(sorted(busy))}: recv() it, or reset()"
            )

        with self._group.mutex.lock:
            self.lockstep.suspend()
            slot = self._slots.claim(step)
            step.calls = []
        for (shard, ids, _), shard_actions in zip(selection.shares, actions_by_share, strict=True):
            call = ShardCall(shard, ids, "step()", "step", ids, shard_actions, slot)
            if is_array:
                call.encode = marshal.dumps
            step.calls.append(call)  # Ctrl-C: it is listed first, so that its slot stays its own.
            shard.worker.submit(call)
        step.calls.reverse()  # They were sent backwards: see `Selection`.

    def _check_are_reset(self, selection: Selection) -> Operation[None]:
        """Refuse the step if an env needs a reset. First wait for the calls that decide that."""
        shard_of = {env: shard for shard, ids, _ in selection.shares for env in ids}
        awaited = {}  # An ordered set.
        for env, shard in shard_of.items():
            call = shard.deciding_calls.get(env)
            if call:
                awaited[call] = True
        yield from until_done(list(awaited))
        self._group.check_open()

        unready = []
        for env, shard in shard_of.items():
            if shard.deciding_calls.get(env) in awaited:  # Another thread may have sent a newer.
                shard.deciding_calls.pop(env, None)
            if env in shard.needs_reset:
                unready.append(env)
        if unready:
            raise RuntimeError(
                f"call reset() before step(): {name_envs(sorted(unready))} had no successful reset "
                "since the start, a load() or a failed reset()"
            )
