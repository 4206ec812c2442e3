"""Building a batch, and running its commands: each is split among the shards, and joined again.

Steps have modules of their own, `stepper.py` and `first_ready.py`. Everything that waits is an
`Operation`, so that the blocking and the async methods share it.

A *generic command* is one of a proxy's, such as `call`, `get` or `set`, run on each env.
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
from remoteobj._batch.gathering import gather, rows_of
from remoteobj._batch.in_flight import InFlight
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
from remoteobj._system.modules import users_line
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
    """A generic command for each of some envs, ready to be sent."""

    each: list[EnvCommand]
    loans: dict[int, Loan]  # What their arguments lend to the workers.


class Scheduler:
    """Everything behind one batch, which its views and its envs' handles share.

    The constructor starts the workers, and returns once all the envs are built. `ids_by_shard` says
    which envs share a worker. Without a `backend`, the one shard runs in the caller. With
    `use_caller`, the first shard does.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        ids_by_shard: Sequence[range],
        config: EnvConfig,
        reader: Reader,
        backend: Backend | None = None,
        timeout: float = math.inf,
        max_restarts: float = 0,
        use_caller: bool = False,
    ) -> None:
        self.options = USUAL.changed(SAME, config.soft_timeout, SAME).check_possible(backend)
        root_seeds = new_root_seeds()
        if config.truncates_on_error and max_restarts:
            config = replace(config, reports_broken_envs=True)
        if not (backend and backend._initializer):  # An initializer may seed a worker's streams.
            config = replace(config, stream_roots=root_seeds)
        self.config = config
        self.reader = reader
        self._has_warned_of_seeds = False
        self._selections: dict[tuple[int, ...], Selection] = {}
        seed_root = derive_seed(root_seeds["random"], root_seeds["numpy.random"])

        advice = "" if max_restarts or use_caller else _RESTART_ADVICE
        self.group = WorkerGroup(
            _shard_factories(factories, ids_by_shard, config, use_caller),
            [Label(name_envs(ids), ids, advice) for ids in ids_by_shard],
            backend,
            WORKER_HOOKS,
            timeout,
            max_restarts,
            use_caller,
        )
        try:
            self._assemble(ids_by_shard, seed_root)
            self._share_memory()
            calls = [shard.submit("describe", shard.ids) for shard in self.shards]
            reader.record_spaces(drive(self._values(self.whole, calls)))
        except BaseException:
            self.group.close()
            raise

    def _assemble(self, ids_by_shard: Sequence[range], seed_root: int) -> None:
        group = self.group
        reader = self.reader
        self.shards = [
            ShardProxy(group, worker, ids, reader, seed_root)
            for worker, ids in zip(group.workers, ids_by_shard, strict=True)
        ]
        self.shard_of = [shard for shard in self.shards for _ in shard.ids]  # By env.
        self.whole = Selection(reader.latest.ids, self.shard_of)
        self.advisor = Advisor(group, self.shards, reader, self.config)
        in_flight = InFlight(self.whole)
        self.stepper = Stepper(group, self.shards, self.whole, reader, self.advisor, in_flight)
        self.first_ready = FirstReady(group, self.stepper, in_flight, self.whole, reader)

    def _share_memory(self) -> None:
        """Lay out the group's memory: the step table first, and then buffers for observations."""
        lockstep = self.stepper.lockstep
        lockstep.create_table(self.config.soft_timeout)
        offset = lockstep.table.end if lockstep.table else 0
        self.reader.connect(self.group.memory, offset, self._share_buffer)
        self.group.on_close = weakly(self._release_memory)

    def _share_buffer(self) -> None:
        for shard in self.shards:
            shard.share()

    def _release_memory(self) -> None:
        self.stepper.lockstep.release()
        self.reader.disconnect()

    def select(self, ids: list[int]) -> Selection:
        """The `Selection` of `ids`. A loop mostly picks the same few, so recent ones are kept."""
        if ids == self.whole.ids:
            return self.whole
        key = tuple(ids)
        selection = self._selections.get(key)
        if selection is None:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            selection = Selection(ids, self.shard_of)
            self._selections[key] = selection
        return selection

    # Resets and seeds.

    def reset(
        self, selection: Selection, seeds: list[int | None], options: list[Any], keep: bool
    ) -> Operation[Reset]:
        """Reset each env with its seed and options. With `keep`, automatic resets get those too."""
        self.group.check_open()
        frozen_options = self.reader.freeze_each(options, "reset()")
        self.first_ready.discard(selection)
        for env, frozen in zip(selection.ids, frozen_options, strict=True):
            self.shard_of[env].journals[env].kept_options = frozen if keep else None
        pairs = zip(seeds, frozen_options, strict=True)
        arguments = [ResetArguments(seed, frozen) for seed, frozen in pairs]
        calls = self._submit(selection, "reset", arguments, keep)
        try:
            yield from self._gather_seeded(selection, seeds, calls)
        except GeneratorExit:
            # Nobody waits for this reset any more. Where it is still queued behind the start of a
            # new worker, it need not use up an episode of that worker's envs.
            for call in calls:
                if call.state is NEW:
                    with suppress(RuntimeError):  # A signal handler may find the worker busy.
                        call.worker.cancel(call)
            raise
        return self.reader.make_reset(rows_of(selection, calls))

    def seed(self, selection: Selection, seeds: list[int | None]) -> Operation[None]:
        """Give each env a seed for its next reset."""
        self.group.check_open()
        calls = self._submit(selection, "seed", seeds)
        yield from self._gather_seeded(selection, seeds, calls)

    def reseed(self, selection: Selection, seeds: list[int | None]) -> Operation[None]:
        """Seed the envs at once, in the middle of their episodes."""
        calls = self._submit(selection, "reseed", seeds)
        yield from gather(selection, calls)

    def _gather_seeded(
        self, selection: Selection, seeds: list[Any], calls: list[ShardCall]
    ) -> Operation[None]:
        """Wait for `calls`, which carry `seeds`, and warn once of envs that cannot take one."""
        seed_of = dict(zip(selection.ids, seeds, strict=True))
        for call in calls:
            for env in call.ids:
                if seed_of[env] is not None:
                    call.shard.journals[env].record_sent_seed(seed_of[env], call)
        yield from gather(selection, calls)
        if not self._has_warned_of_seeds and any(shard.unseedable for shard in selection.shards):
            self._has_warned_of_seeds = True
            ids = sorted(env for shard in self.shards for env in shard.unseedable)
            message = (
                f"{name_envs(ids)} cannot take a seed, by reset(seed=...) or seed(...), "
                "and will ignore it; seed it in its factory"
            )
            line = users_line()
            warnings.warn_explicit(message, UserWarning, line.filename, line.lineno, line.module)

    # Generic commands.

    def commands(
        self,
        verb: Verb,
        path: str,
        arguments: Sequence[Arguments],
        keep: int = 0,
        options: Options | None = None,
        is_setting: bool = False,
    ) -> Commands:
        """Make a command for each `(args, kwargs)` in `arguments`.

        A command is repeated after a restart if it `is_setting`, and every `set` is. `keep` and
        `options` are those of a command from one env's handle.
        """
        check_path(path)
        soft_timeout = (options or self.options).soft_timeout
        make_command = partial(EnvCommand, verb, path, keep=keep, soft_timeout=soft_timeout)

        loans: dict[int, Loan] = {}
        frozen: list[Frozen]
        if len(arguments) == 1 and not any(arguments[0]):  # It has neither args nor kwargs.
            frozen = [None]
        else:
            with collecting_loans() as loans:
                frozen = self.reader.freeze_each(arguments, describe(verb, path))
        if not is_setting and verb != "set":
            return Commands(map_distinct(make_command, frozen), loans)

        # A setting overwrites earlier settings of the same topic: see `_workers/settings.py`.
        if verb == "call":
            topics = map_distinct(partial(topic_of_call, path), list(arguments))
        else:  # It assigns an attribute, and so overwrites any earlier value.
            topics = [f"{path}="] * len(arguments)
        # Each counts the size of all the envs' arguments, so that the bound is on the whole batch.
        size = size_of(frozen)
        each = [
            make_command(env_arguments, topic=topic, size=size)
            for env_arguments, topic in zip(frozen, topics, strict=True)
        ]
        return Commands(each, loans)

    def query(
        self, selection: Selection, verb: Verb, path: str, args: Args, kwargs: Kwargs
    ) -> Operation[list[Any]]:
        """Run the same command in each env. It is not repeated after a restart.

        Such commands are often sent at every step. So if the command has no soft timeout, and
        cannot load, seed, reset or step an env, it takes a shorter way than `run`.
        """
        check_path(path)
        name = path.rpartition(".")[2]
        if name in EFFECTS or self.options.soft_timeout != math.inf:
            return self.run_same(selection, verb, path, (args, kwargs), is_setting=False)
        self.group.check_open()
        frozen = None
        loans: dict[int, Loan] = {}
        if args or kwargs:
            with collecting_loans() as loans:
                [frozen] = self.reader.freeze_each([(args, kwargs)], describe(verb, path))
        calls = [shard.query(ids, verb, path, frozen, loans) for shard, ids, _ in selection.shares]
        calls.reverse()  # They were sent backwards: see `Selection`.
        return self._values(selection, calls)

    def run_same(
        self, selection: Selection, verb: Verb, path: str, arguments: Arguments, is_setting: bool
    ) -> Operation[list[Any]]:
        """Like `run`, with the same command for each env."""
        single = self.commands(verb, path, [arguments], is_setting=is_setting)
        return self.run(selection, Commands(single.each * len(selection.ids), single.loans))

    def run(self, selection: Selection, commands: Commands) -> Operation[list[Any]]:
        """Run each env's command, and keep track of what that does to the env's episode."""
        self.group.check_open()
        commands_by_share = selection.split(commands.each)
        calls = []
        for share, share_commands in zip(selection.shares, commands_by_share, strict=True):
            calls.append(share.shard.run(share.ids, share_commands, commands.loans))
        calls.reverse()  # They were sent backwards: see `Selection`.
        return (yield from self._values(selection, calls))

    # Other commands.

    def recycle(self, selection: Selection) -> Operation[None]:
        """Close the envs, and build them again in new workers."""
        self.group.check_open()
        for shard, ids, _ in selection.shares:
            if len(ids) < len(shard.ids):
                raise ValueError(
                    f"{name_envs(shard.ids)} share a worker, and can only be recycled together"
                )
        for call in self.first_ready.discard(selection):
            call.is_given_up = True  # So the recycling does not wait long for it.
        for shard in selection.shards:
            shard.recycle()
        # Any command will do here. It waits for the new envs, and fails if a factory does.
        calls = [shard.submit("describe", shard.ids, name="recycle") for shard in selection.shards]
        yield from gather(selection, calls)

    def catch_up(self, selection: Selection) -> None:
        """Take in the results that are ready, though nobody waits for them."""
        drive(self.stepper.lockstep.catch_up())
        for shard in selection.shards:
            shard.worker.catch_up()

    def last(self, selection: Selection) -> Step:
        """Each env's latest result, without any value that cannot be unpickled."""
        # In a fork of the caller, the shared buffer goes on changing while the rows do not.
        if self.group.is_inherited:
            self.group.check_open()
        self.catch_up(selection)
        rows = self.reader.latest_rows(selection.ids)
        try:
            return self.reader.make_step(rows, is_new=False)
        except SerializationError:
            return self.reader.make_step(readable(rows), is_new=False)

    def _submit(
        self, selection: Selection, method: str, by_env: list[Any], *args: Any
    ) -> list[ShardCall]:
        """Call `EnvShard.method` in each shard, with its ids, its items of `by_env`, and `args`."""
        calls = []
        for share, items in zip(selection.shares, selection.split(by_env), strict=True):
            calls.append(share.shard.submit(method, share.ids, items, *args))
        calls.reverse()  # They were sent backwards: see `Selection`.
        return calls

    def _values(self, selection: Selection, calls: list[ShardCall]) -> Operation[list[Any]]:
        """Wait for `calls`, and return their values as one list by env."""
        yield from gather(selection, calls)
        values: dict[int, Any] = {}
        for call in calls:
            values.update(call.value)
        return [values[env] for env in selection.ids]


def _shard_factories(
    factories: Sequence[Factory], ids_by_shard: Sequence[range], config: EnvConfig, use_caller: bool
) -> list[Factory]:
    """For each worker, the function that builds its `EnvShard`."""
    shard_factories: list[Factory] = []
    for index, ids in enumerate(ids_by_shard):
        shard_config = config
        if use_caller and index == 0:
            shard_config = replace(config, in_caller=True)
        env_factories = factories[ids.start : ids.stop]
        shard_factories.append(partial(EnvShard, env_factories, ids, shard_config))
    return shard_factories
