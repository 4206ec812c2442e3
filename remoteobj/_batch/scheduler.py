"""Splits a batch's commands among its shards. Steps have modules of their own: see `stepper.py`.

Everything that waits is an `Operation`, so the blocking and the async methods share it.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from remoteobj._batch.advice import Advisor
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.first_ready import FirstReady
from remoteobj._batch.flights import Flights
from remoteobj._batch.gathering import gather, rows_of
from remoteobj._batch.reader import Reader, readable
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._batch.stepper import Stepper
from remoteobj._envs.config import EnvConfig
from remoteobj._envs.shard import EnvShard
from remoteobj._errors import SerializationError
from remoteobj._host.paths import check_path
from remoteobj._host.verbs import Args, Arguments, Kwargs, Verb, describe
from remoteobj._proxy.loans import Loan, collecting_loans
from remoteobj._proxy.owning import WORKER_HOOKS
from remoteobj._step.frozen import Frozen, map_distinct
from remoteobj._step.messages import EFFECTS, EnvCommand, ResetArguments
from remoteobj._step.rows import join
from remoteobj._system.root_seeds import derive_seed, new_root_seeds
from remoteobj._workers.backend import Backend, Factory
from remoteobj._workers.call import NEW
from remoteobj._workers.connection import Label
from remoteobj._workers.group import WorkerGroup, weakly
from remoteobj._workers.options import SAME, USUAL, Options
from remoteobj._workers.settings import size_of, topic_of_call
from remoteobj._workers.wait import Operation, drive

_MOST_SELECTIONS = 64
_RESTART_ADVICE = 'Pass on_crash="restart" to carry on with a new worker.'


class Commands(NamedTuple):
    each: list[EnvCommand]
    loans: dict[int, Loan]


class Scheduler:
    def __init__(
        self,
        factories: Sequence[Factory],
        spread: Sequence[range],
        config: EnvConfig,
        reader: Reader,
        backend: Backend | None = None,
        timeout: float = math.inf,
        max_restarts: float = 0,
        use_caller: bool = False,
    ) -> None:
        self.options = USUAL.changed(SAME, config.soft_timeout, SAME).check_possible(backend)
        advice = "" if max_restarts or use_caller else _RESTART_ADVICE
        if config.truncates_on_error and max_restarts:
            config = replace(config, reports_broken_envs=True)
        roots = new_root_seeds()
        if not (backend and backend._initializer):  # An initializer may seed a worker's streams.
            config = replace(config, stream_roots=roots)
        configs = [
            replace(config, in_caller=True) if use_caller else config,
            *[config] * (len(spread) - 1),
        ]
        self.group = group = WorkerGroup(
            [
                partial(EnvShard, factories[ids.start : ids.stop], ids, own)
                for ids, own in zip(spread, configs, strict=True)
            ],
            [Label(name_envs(ids), ids, advice) for ids in spread],
            backend,
            WORKER_HOOKS,
            timeout,
            max_restarts,
            use_caller,
        )
        try:
            self.reader = reader
            self.config = config
            self._has_warned_of_seeds = False
            root = derive_seed(roots["random"], roots["numpy.random"])
            self.shards = [
                ShardProxy(group, worker, ids, reader, root)
                for worker, ids in zip(group.workers, spread, strict=True)
            ]
            self.shard_of = [shard for shard in self.shards for _ in shard.ids]
            self.whole = Selection(reader.latest.ids, self.shard_of)
            self.advisor = Advisor(group, self.shards, reader, config)
            self._selections: dict[tuple[int, ...], Selection] = {}
            flights = Flights(self.whole)
            self.stepper = Stepper(group, self.shards, self.whole, reader, self.advisor, flights)
            self.first_ready = FirstReady(group, self.stepper, flights, self.whole, reader)
            self.stepper.lockstep.create_table(config.soft_timeout)
            table = self.stepper.lockstep.table
            reader.connect(group.memory, table.end if table else 0, self._share_buffer)
            group.on_close = weakly(self._release_memory)
            calls = [shard.submit("describe", shard.ids) for shard in self.shards]
            reader.note_spaces(drive(self._values(self.whole, calls)))
        except BaseException:
            group.close()
            raise

    def select(self, ids: list[int]) -> Selection:
        """A loop mostly picks the same few sets of envs, so recent ones are kept."""
        if ids == self.whole.ids:
            return self.whole
        key = tuple(ids)
        selection = self._selections.get(key)
        if selection is None:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            selection = self._selections[key] = Selection(ids, self.shard_of)
        return selection

    def reset(
        self, selection: Selection, seeds: list[int | None], options: list[Any], keep: bool
    ) -> Operation[Reset]:
        self.group.check_open()
        options = self.reader.freeze_each(options, "reset()")
        self.first_ready.forget(selection)
        for env, own in zip(selection.ids, options, strict=True):
            self.shard_of[env].journals[env].kept_options = own if keep else None
        calls = self._submit(selection, "reset", list(map(ResetArguments, seeds, options)), keep)
        try:
            yield from self._gather_seeded(selection, seeds, calls)
        except GeneratorExit:  # Given up, so the envs of a new worker need not be spent on it.
            for call in (call for call in calls if call.state is NEW):
                with suppress(RuntimeError):
                    call.worker.cancel(call)
            raise
        return self.reader.make_reset(rows_of(selection, calls))

    def seed(self, selection: Selection, seeds: list[int | None]) -> Operation[None]:
        self.group.check_open()
        yield from self._gather_seeded(selection, seeds, self._submit(selection, "seed", seeds))

    def _gather_seeded(
        self, selection: Selection, seeds: list[Any], calls: list[ShardCall]
    ) -> Operation[None]:
        seed_of = dict(zip(selection.ids, seeds, strict=True))
        for call in calls:
            for env in call.ids:
                if seed_of[env] is not None:
                    call.shard.journals[env].note_sent_seed(seed_of[env], call)
        yield from gather(selection, calls)
        if not self._has_warned_of_seeds and any(shard.unseedable for shard in selection.shards):
            self._has_warned_of_seeds = True
            ids = sorted(env for shard in self.shards for env in shard.unseedable)
            warnings.warn(
                f"{name_envs(ids)} cannot take a seed, by reset(seed=...) or seed(...), "
                "and will ignore it; seed it in its factory",
                stacklevel=5,
            )

    def reseed(self, selection: Selection, seeds: list[int | None]) -> Operation[None]:
        """Seed the envs at once, in mid-episode, where `seed` waits for their next reset."""
        yield from gather(selection, self._submit(selection, "reseed", seeds))

    def commands(
        self,
        verb: Verb,
        path: str,
        arguments: Sequence[Arguments],
        keep: int = 0,
        options: Options | None = None,
        is_setting: bool = False,
    ) -> Commands:
        """One for each of `arguments`. Settings and every `set` are repeated after a restart."""
        check_path(path)
        seconds = (options or self.options).soft_timeout
        command = partial(EnvCommand, verb, path, keep=keep, soft_timeout=seconds)
        loans: dict[int, Loan] = {}
        if len(arguments) == 1 and not any(arguments[0]):
            frozen: list[Frozen] = [None]
        else:
            with collecting_loans() as loans:
                frozen = self.reader.freeze_each(arguments, describe(verb, path))
        if not (is_setting or verb == "set"):
            return Commands(map_distinct(command, frozen), loans)
        if verb == "call":
            topics = map_distinct(partial(topic_of_call, path), list(arguments))
        else:  # It assigns an attribute, and so overwrites any earlier value.
            topics = [f"{path}="] * len(arguments)
        size = size_of(frozen)  # That of all the envs' arguments, so the bound is the batch's.
        each = [command(own, topic=t, size=size) for own, t in zip(frozen, topics, strict=True)]
        return Commands(each, loans)

    def query(
        self, selection: Selection, verb: Verb, path: str, args: Args, kwargs: Kwargs
    ) -> Operation[list[Any]]:
        """Run one command in each env. It is not repeated after a restart."""
        check_path(path)
        if path.rpartition(".")[2] in EFFECTS or self.options.soft_timeout != math.inf:
            return self.run_same(selection, verb, path, (args, kwargs), is_setting=False)
        self.group.check_open()
        frozen = None
        loans: dict[int, Loan] = {}
        if args or kwargs:
            with collecting_loans() as loans:
                (frozen,) = self.reader.freeze_each([(args, kwargs)], describe(verb, path))
        calls = [shard.query(ids, verb, path, frozen, loans) for shard, ids, _ in selection.shares]
        return self._values(selection, calls[::-1])

    def run_same(
        self, selection: Selection, verb: Verb, path: str, arguments: Arguments, is_setting: bool
    ) -> Operation[list[Any]]:
        """Run one command in each env, and follow what it does to their episodes."""
        one, loans = self.commands(verb, path, [arguments], is_setting=is_setting)
        return self.run(selection, Commands(one * len(selection.ids), loans))

    def run(self, selection: Selection, commands: Commands) -> Operation[list[Any]]:
        """Run a generic command in each env."""
        self.group.check_open()
        shares = zip(selection.shares, selection.split(commands.each), strict=True)
        calls = [shard.run(ids, own, commands.loans) for (shard, ids, _), own in shares]
        return (yield from self._values(selection, calls[::-1]))

    def recycle(self, selection: Selection) -> Operation[None]:
        self.group.check_open()
        for shard, ids, _ in selection.shares:
            if len(ids) < len(shard.ids):
                raise ValueError(
                    f"{name_envs(shard.ids)} share a worker, and can only be recycled together"
                )
        for call in self.first_ready.forget(selection):
            call.is_given_up = True  # So the recycling does not wait long for it.
        for shard in selection.shards:
            shard.recycle()
        # Any command will do, to hear of a factory's error.
        calls = [shard.submit("describe", shard.ids, name="recycle") for shard in selection.shards]
        yield from gather(selection, calls)

    def catch_up(self, selection: Selection) -> None:
        """Take in the results that are ready."""
        drive(self.stepper.lockstep.catch_up())
        for shard in selection.shards:
            shard.worker.catch_up()

    def last(self, selection: Selection) -> Step:
        if self.group.is_inherited:  # The buffer goes on changing, and our rows do not.
            self.group.check_open()
        self.catch_up(selection)
        rows = join(map(self.reader.latest_of, selection.ids))
        try:
            return self.reader.make_step(rows, is_new=False)
        except SerializationError:
            return self.reader.make_step(readable(rows), is_new=False)

    def _submit(
        self, selection: Selection, method: str, each: list[Any], *args: Any
    ) -> list[ShardCall]:
        shares = zip(selection.shares, selection.split(each), strict=True)
        return [shard.submit(method, ids, own, *args) for (shard, ids, _), own in shares][::-1]

    def _values(self, selection: Selection, calls: list[ShardCall]) -> Operation[list[Any]]:
        yield from gather(selection, calls)
        values: dict[int, Any] = {}
        for call in calls:
            values.update(call.value)
        return list(map(values.__getitem__, selection.ids))

    def _share_buffer(self) -> None:
        for shard in self.shards:
            shard.share()

    def _release_memory(self) -> None:
        self.stepper.lockstep.release()
        self.reader.disconnect()
