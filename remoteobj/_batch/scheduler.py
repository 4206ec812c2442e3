"""Splits a batch's commands among its shards, and gathers the replies.

Everything that waits is an `Operation`, so the blocking and the async methods share it.

A step may write its observations to a slot of the buffer only if nobody still needs what is there:

- the slot must not hold the latest result of one of its envs;
- no other step of those envs may be under way, for that one's result is yet to be read;
- nor may one be unanswered that nobody waits for, for its result is about to be the latest.

Otherwise it gets `NO_SLOT`, and its observations travel in the replies.
"""

import marshal
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

import numpy as np

from remoteobj._backends.base import Backend, Factory
from remoteobj._batch.actions import per_env
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.reader import ResultsReader, readable
from remoteobj._batch.recycling import Recycler
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._envs.runner import EnvConfig
from remoteobj._envs.shard import EnvShard
from remoteobj._errors import SerializationError
from remoteobj._host.paths import check_path
from remoteobj._host.verbs import Args, Kwargs, Verb, describe
from remoteobj._step.frozen import Frozen, freeze_each, freeze_rows, map_distinct
from remoteobj._step.messages import EnvCommand, ResetArguments, Results, join
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer
from remoteobj._wire.exceptions import add_note
from remoteobj._wire.serialize import dumps
from remoteobj._workers.group import WorkerGroup
from remoteobj._workers.wait import Operation, drive, until_done
from remoteobj._workers.worker import Call, Encode, WorkerLabel

_STRAGGLER_SECONDS = 0.5  # How long a lost worker's error waits for the other workers' replies.
_RESTART_ADVICE = 'Pass on_crash="restart" to carry on with a new worker.'
_NOBODY: frozenset[int] = frozenset()
_results_of = attrgetter("results")


class Scheduler:
    def __init__(
        self,
        factories: Sequence[Factory],
        spread: Sequence[range],
        config: EnvConfig,
        reader: ResultsReader,
        backend: Backend | None = None,
        timeout: float = math.inf,
        max_restarts: int = 0,
        use_caller: bool = False,
        recycle_after: int | None = None,
    ) -> None:
        advice = "" if max_restarts or use_caller else _RESTART_ADVICE
        configs = [
            replace(config, in_caller=True) if use_caller else config,
            *[config] * (len(spread) - 1),
        ]
        self.group = group = WorkerGroup(
            [
                partial(EnvShard, factories[ids.start : ids.stop], ids, own)
                for ids, own in zip(spread, configs, strict=True)
            ],
            [WorkerLabel(name_envs(ids), ids, advice) for ids in spread],
            backend,
            timeout,
            use_caller,
        )
        try:
            self.reader, self._auto_reset = reader, config.auto_reset
            self.recycler = Recycler(group, recycle_after is not None, self.forget_step)
            self.shards = [
                ShardProxy(group, index, ids, reader, max_restarts, recycle_after)
                for index, ids in enumerate(spread)
            ]
            self.shard_of = [shard for shard in self.shards for _ in shard.ids]
            self.whole = Selection(range(len(factories)), self.shard_of)
            self._under_way: set[int] = set()  # Envs whose step has a slot, until it is read.
            self._unattended: dict[int, Call] = {}  # By env, steps that nobody waits for.
            self.flights_lock = threading.RLock()  # For each shard's `in_flight`.
            self._has_warned_of_seeds = False
            reader.connect(group.memory, self._share_buffer)
            group.on_close = self._release_buffers
            calls = [shard.submit("describe", shard.ids) for shard in self.shards]
            reader.note_spaces(drive(self._values(self.whole, calls)))
        except BaseException:
            group.close()
            raise

    def step(
        self, selection: Selection, actions: Any, on_sent: Callable[[Any], None] | None = None
    ) -> Operation[Any]:
        """Return the `Step`; or hand the calls to `on_sent` instead of waiting for them."""
        if self.group.closed:
            self.group.check_open()
        encode: Encode = marshal.dumps  # Frozen rows of an array are `plain`.
        parts = None
        if type(actions) is np.ndarray and actions.shape[:1] == (len(selection.ids),):
            parts = freeze_rows(actions, selection.places)
        if parts is None:
            parts, encode = self._split_actions(selection, actions)
        for shard in selection.shards:
            if shard.needs_reset or shard.deciding or shard.in_flight or shard.is_due:
                yield from self._check_ready(selection)
                break
        calls: list[ShardCall] = []
        # Operators, not methods: nothing can come between the test and the claim.
        claim = _NOBODY if self._under_way & selection.members else selection.members
        try:
            self._under_way |= claim
            slot = self._free_slot(selection) if claim else NO_SLOT
            for (shard, ids, _), part in zip(selection.shares, parts):  # noqa: B905
                if shard.worker.exit or shard.worker.closing:
                    shard.replace_if_lost()
                calls.append(call := ShardCall(shard, ids, "call", "step"))
                if shard.is_due and self._auto_reset == "same_step" and len(ids) == len(shard.ids):
                    call.defers_reset, shard.deferring = True, call
                arguments = ids, part, slot, call.defers_reset
                call.worker.submit(call, "call", "step", arguments, {}, encode)
            calls.reverse()
            if on_sent:
                self._leave(calls)
                return on_sent(calls)
            yield calls, len(calls), math.inf
            for call in calls:
                if call.error is not None or call.is_unfinished:
                    yield from self._gather(selection, calls, is_step=True)
                    break
            results = calls[0].results if len(calls) == 1 else join(map(_results_of, calls))
            if results.ids != selection.ids:
                results = _in_order(results, selection)
            return self.reader.make_step(results)
        except BaseException:
            self._leave(calls)
            raise
        finally:
            self._under_way -= claim

    def _leave(self, calls: list[ShardCall]) -> None:
        self._unattended.update({env: call for call in calls if not call.done for env in call.ids})

    def _split_actions(self, selection: Selection, actions: Any) -> tuple[list[Frozen], Encode]:
        each = per_env(actions, len(selection.ids), self.reader.action_space)
        if type(each) is np.ndarray and (parts := freeze_rows(each, selection.places)) is not None:
            return parts, marshal.dumps
        return selection.split(self._freeze_each(each, "step()")), dumps

    def _check_ready(self, selection: Selection) -> Operation[None]:
        """Refuse a step that some env cannot take, once the calls that decide that are answered."""
        deciding: list[Call] = []
        for shard, ids, _ in selection.shares:
            deciding += filter(None, map(shard.deciding.get, ids))
            if waiting := shard.needs_reset.intersection(ids):
                pending = (c for c in shard.worker.pending.copy() if isinstance(c, ShardCall))
                deciding += (call for call in pending if not waiting.isdisjoint(call.ids))
        yield from until_done(deciding)
        self.group.check_open()
        if busy := [env for env in selection.ids if env in self.shard_of[env].in_flight]:
            raise RuntimeError(
                f"a step is already in flight for {name_envs(busy)}: recv() it, or reset()"
            )
        if unready := self.needing_reset(selection):
            raise RuntimeError(
                f"call reset() before step(): {name_envs(unready)} had no successful reset "
                "since the start, a load() or a failed reset()"
            )
        if self._auto_reset:
            yield from self.recycler.before_step(selection)

    def recycle(self, selection: Selection) -> Operation[None]:
        self.group.check_open()
        yield from self.recycler.recycle(selection)
        # Any command will do, to hear of a factory's error.
        calls = [shard.submit("describe", shard.ids, label="recycle") for shard in selection.shards]
        yield from self._gather(selection, calls)

    def needing_reset(self, selection: Selection) -> list[int]:
        return [env for env in selection.ids if env in self.shard_of[env].needs_reset]

    def _free_slot(self, selection: Selection) -> int:
        """A slot that neither holds the latest row of any of these envs, nor is about to."""
        if (buffer := self.reader.buffer) is None:
            return NO_SLOT
        for env in selection.ids if self._unattended else ():
            # One that was interrupted before it was sent is never done.
            if (call := self._unattended.get(env)) and not call.done and call.worker.pending:
                return NO_SLOT
            self._unattended.pop(env, None)
        held = bytearray()
        for shard, ids, _ in selection.shares:
            if not shard.newer:
                held += shard.latest.slots
                continue
            for env in ids:
                latest = shard.latest_of(env)
                held.append(latest.slots[env - latest.ids[0]])
        for slot in buffer.slots:
            if slot not in held:
                return slot
        return NO_SLOT

    def forget_step(self, env: int) -> None:
        """Let go of a step that `send` started."""
        with self.flights_lock:
            self.shard_of[env].in_flight.pop(env, None)
        if (call := self._unattended.get(env)) and call.done:
            self._unattended.pop(env, None)

    def reset(
        self, selection: Selection, seeds: list[int | None], options: list[Any], keep: bool
    ) -> Operation[Reset]:
        self.group.check_open()
        options = self._freeze_each(options, "reset()")
        yield from self.recycler.before_reset(selection)
        for env, own in zip(selection.ids, options, strict=True):
            self.shard_of[env].journals[env].kept_options = own if keep else None
            self.forget_step(env)
        calls = self._submit(selection, "reset", list(map(ResetArguments, seeds, options)), keep)
        self._note_seeds(selection, seeds, calls)
        yield from self._gather(selection, calls)
        self._warn_of_seeds(selection)
        return self.reader.make_reset(_in_order(join(map(_results_of, calls)), selection))

    def seed(self, selection: Selection, seeds: list[int | None]) -> Operation[None]:
        self.group.check_open()
        calls = self._submit(selection, "seed", seeds)
        self._note_seeds(selection, seeds, calls)
        yield from self._gather(selection, calls)
        self._warn_of_seeds(selection)

    def _note_seeds(self, selection: Selection, seeds: list[Any], calls: list[ShardCall]) -> None:
        seed_of = dict(zip(selection.ids, seeds, strict=True))
        for call in calls:
            for env in call.ids:
                if seed_of[env] is not None:
                    call.shard.journals[env].note_sent_seed(seed_of[env], call)

    def _warn_of_seeds(self, selection: Selection) -> None:
        if not self._has_warned_of_seeds and any(shard.unseedable for shard in selection.shards):
            self._has_warned_of_seeds = True
            ids = sorted(env for shard in self.shards for env in shard.unseedable)
            warnings.warn(
                f"{name_envs(ids)} cannot take a seed, by reset(seed=...) or seed(...), "
                "and will ignore it; seed it in its factory",
                stacklevel=5,
            )

    def commands(
        self, verb: Verb, path: str, arguments: Sequence[tuple[Args, Kwargs]], keep: int = 0
    ) -> list[EnvCommand]:
        check_path(path)
        frozen = self._freeze_each(arguments, describe(verb, path))
        return map_distinct(partial(EnvCommand, verb, path, keep=keep), frozen)

    def run(
        self, selection: Selection, commands: list[EnvCommand], is_setting: bool
    ) -> Operation[list[Any]]:
        """Run a generic command in each env. A setting is repeated after a restart."""
        self.group.check_open()
        if commands and commands[0].verb == "call" and commands[0].path in ("load", "reset"):
            yield from self.recycler.before_reset(selection)
        shares = zip(selection.shares, selection.split(commands), strict=True)
        calls = [shard.run(ids, own, is_setting) for (shard, ids, _), own in shares]
        return (yield from self._values(selection, calls[::-1]))

    def last(self, selection: Selection) -> Step:
        if self.group.is_inherited:  # The buffer goes on changing, and our rows do not.
            self.group.check_open()
        for shard in selection.shards:
            shard.worker.catch_up()
        if (
            any(shard.deferring and shard.deferring.is_unfinished for shard in selection.shards)
            and not self.group.closed
        ):
            drive(self.recycler.settle(selection))
        results = join(self.shard_of[env].latest_row(env) for env in selection.ids)
        try:
            return self.reader.make_step(results, is_new=False)
        except SerializationError:
            return self.reader.make_step(readable(results), is_new=False)

    def recover(self, call: ShardCall, stepping: list[int]) -> ShardCall:
        """Return a call that finishes the step of `stepping`, after a crash or a recycling."""
        shard = call.shard
        if call.is_unfinished:
            return drive(self.recycler.finish(call))
        while shard.restarts.limit and call.done and call.lost and not self.group.closed:
            shard.replace_if_lost()
            if shard.worker is call.worker:
                assert call.error is not None
                add_note(call.error, f"Gave up after max_restarts={shard.restarts.limit}.")
            elif stepping:
                call.mark_read()
                call = shard.submit("report_crash", stepping, label="step")
                continue
            break
        return call

    def _submit(
        self, selection: Selection, method: str, each: list[Any], *args: Any
    ) -> list[ShardCall]:
        shares = zip(selection.shares, selection.split(each), strict=True)
        return [shard.submit(method, ids, own, *args) for (shard, ids, _), own in shares][::-1]

    def _values(self, selection: Selection, calls: list[ShardCall]) -> Operation[list[Any]]:
        yield from self._gather(selection, calls)
        values = {env: value for call in calls for env, value in call.value.items()}
        return [values[env] for env in selection.ids]

    def _gather(
        self, selection: Selection, calls: list[ShardCall], is_step: bool = False
    ) -> Operation[None]:
        """Wait for all `calls` and raise their errors; for a step, recover in place."""
        while True:
            for index, call in enumerate(calls):
                if call.done and call.is_unfinished:
                    calls[index] = call = yield from self.recycler.finish(call)
                if call.done and call.lost:
                    calls[index] = self.recover(call, call.ids if is_step else [])
            waiting = [call for call in calls if not call.done]
            if any(call.done and call.is_unfinished for call in calls):
                continue
            if any(call.done and call.lost for call in calls):
                yield from until_done(waiting, monotonic() + _STRAGGLER_SECONDS)
            elif waiting:
                yield waiting, len(waiting), math.inf
                continue
            return _raise_errors(calls, selection.ids)

    def _freeze_each(self, values: Any, command: str) -> list[Frozen]:
        try:
            return freeze_each(values, self.reader.is_local)
        except SerializationError as error:
            error.args = (f"{error} (in the arguments of {command})",)
            raise

    def _share_buffer(self, buffer: ObsBuffer) -> None:
        for shard in self.shards:
            shard.share_buffer(buffer)

    def _release_buffers(self) -> None:
        if self.reader.buffer:
            for shard in self.shards:
                shard.keep_latest()
        self.reader.disconnect()


def _in_order(results: Results, selection: Selection) -> Results:
    if results.ids == selection.ids:
        return results
    return join(map(results.by_env().__getitem__, selection.ids))


def _raise_errors(calls: list[ShardCall], ids: list[int]) -> None:
    """Raise the first error, a lost worker's before any other, and mention the rest on it."""
    failed = [call for call in calls if call.done and call.error is not None]
    failed.sort(key=lambda call: (not call.lost, ids.index(call.ids[0])))
    if not failed:
        return
    first, others = failed[0].error, []
    assert first is not None
    for call in failed:
        call.mark_read()
        errors = {f"env {env}": error for env, error in call.errors.items()}
        for name, error in errors.items() or [(name_envs(call.ids), call.error)]:
            if error is not first:
                others.append(f"{name}: {error!r:.200}")
    if others:
        add_note(first, f"{len(others)} more failed, such as " + "; ".join(others[:3]))
    raise first
