"""A step, from the user's actions to their `Step`: by the table if it can, or else by messages."""

import marshal
import math
from typing import Any

import numpy as np

from remoteobj._batch.actions import per_env
from remoteobj._batch.advice import Advisor
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.flights import Flights
from remoteobj._batch.gathering import gather, rows_of
from remoteobj._batch.lockstep import Lockstep
from remoteobj._batch.pending import PendingStep, Slots
from remoteobj._batch.reader import Reader
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._step.frozen import ARRAY_CODES, freeze_array
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, drive, until_done

_NDARRAY = np.ndarray


class Stepper:
    def __init__(
        self,
        group: WorkerGroup,
        shards: list[ShardProxy],
        whole: Selection,
        reader: Reader,
        advisor: Advisor,
        flights: Flights,
    ) -> None:
        self._group, self._whole, self._reader, self._advisor = group, whole, reader, advisor
        self._slots = Slots(reader, whole)
        self._flights = flights
        self.lockstep = Lockstep(group, shards, reader.latest, self._slots, flights)

    def step(self, selection: Selection, actions: Any) -> Step:
        """`stepping`, for a caller that blocks. A generator would slow a small step by a tenth."""
        step, lockstep = PendingStep(selection), self.lockstep
        actions = self._prepare(selection, actions)
        try:
            if selection is self._whole and lockstep.begin(step, actions):
                if lockstep.table:
                    lockstep.wait(math.inf)
                if rows := lockstep.end(step):
                    return self._reader.make_step(rows)
            return drive(self._by_messages(step, actions))
        finally:
            step.is_wanted = False

    def stepping(self, selection: Selection, actions: Any) -> Operation[Step]:
        step, lockstep = PendingStep(selection), self.lockstep
        actions = self._prepare(selection, actions)
        try:
            if selection is self._whole and lockstep.begin(step, actions):
                yield lockstep.wait
                if rows := lockstep.end(step):
                    return self._reader.make_step(rows)
            return (yield from self._by_messages(step, actions))
        finally:
            step.is_wanted = False

    def _by_messages(self, step: PendingStep, actions: Any) -> Operation[Step]:
        if step.calls is None:  # Or it has been handed over.
            yield from self._send(step, actions)
        calls = step.calls or []
        yield from gather(step.selection, calls, is_step=True)
        result = self._reader.make_step(rows_of(step.selection, calls))
        step.calls = []  # Their results are not to be kept alive.
        return result

    def send(self, selection: Selection, actions: Any) -> Operation[list[ShardCall] | None]:
        """Return the step's calls, or `None` if it is left to the lockstep."""
        step = PendingStep(selection)
        actions = self._prepare(selection, actions)
        try:
            if selection is self._whole and self.lockstep.begin(step, actions):
                return self.lockstep.leave_sent(step)
            yield from self._send(step, actions)
            return step.calls
        finally:
            step.is_wanted = False

    def _prepare(self, selection: Selection, actions: Any) -> Any:
        """An array of numbers, or else a list of frozen actions."""
        if self._group.closed:
            self._group.check_open()
        if selection is self._whole:
            self._advisor.before_step()
        count = len(selection.ids)
        if type(actions) is not _NDARRAY or not actions.ndim or len(actions) != count:
            actions = per_env(actions, count, self._reader.action_space)
        if type(actions) is _NDARRAY and id(actions.dtype) in ARRAY_CODES:
            return actions
        return self._reader.freeze_each(per_env(actions, count, None), "step()")

    def _send(self, step: PendingStep, actions: Any) -> Operation[None]:
        selection, is_array = step.selection, type(actions) is not list
        parts = selection.split(actions)
        if is_array:
            parts = list(map(freeze_array, parts))
        for shard in selection.shards:
            if shard.needs_reset or shard.deciding:
                yield from self._check_reset(selection)
                break
        self.lockstep.hand_over_sent()
        if busy := self._flights.busy(selection.ids):
            raise RuntimeError(
                f"a step is already in flight for {name_envs(sorted(busy))}: recv() it, or reset()"
            )
        with self._group.mutex.lock:
            self.lockstep.unsettle()
            slot, step.calls = self._slots.claim(step), []
        for (shard, ids, _), part in zip(selection.shares, parts, strict=True):
            call = ShardCall(shard, ids, "step()", "step", ids, part, slot)
            if is_array:
                call.encode = marshal.dumps
            step.calls.append(call)
            shard.worker.submit(call)
        step.calls.reverse()

    def _check_reset(self, selection: Selection) -> Operation[None]:
        """Refuse a step if an env needs a reset, once the calls that decide that are answered."""
        envs = [(shard, env) for shard, ids, _ in selection.shares for env in ids]
        deciding = {call: None for shard, env in envs if (call := shard.deciding.get(env))}
        yield from until_done(list(deciding))
        self._group.check_open()
        for shard, env in envs:
            if shard.deciding.get(env) in deciding:
                shard.deciding.pop(env, None)
        unready = [env for shard, env in envs if env in shard.needs_reset]
        if unready:
            raise RuntimeError(
                f"call reset() before step(): {name_envs(sorted(unready))} had no successful reset "
                "since the start, a load() or a failed reset()"
            )
