"""The envs of one worker: an ordinary object, which a batch reaches by ordinary calls.

Arguments arrive frozen, so each env gets its own copy wherever the shard lives. One env's error
never stops the others.

The shard decides when it is spent, and so that moment depends only on the order of its commands:
it has begun `recycle_after` episodes, and all its envs are about to load or reset. It then hands on
each env's `Progress`, and the caller sends the same command to a new worker.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import repeat, zip_longest
from types import CoroutineType
from typing import Any, cast

import numpy as np

from remoteobj._envs.awaiting import await_all, has_async_methods, then
from remoteobj._envs.global_rng import IsolatedStreams, Streams
from remoteobj._envs.runner import ENDED, ENDING, NEEDS_RESET, EnvConfig, EnvRunner
from remoteobj._envs.soft_limit import SoftLimiter
from remoteobj._envs.table_listener import TableListener
from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import Host
from remoteobj._host.paths import get_path, has_path, layers
from remoteobj._host.running import resolve, running
from remoteobj._host.verbs import Verb, close_object, run
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.loop import step_rows
from remoteobj._step.messages import (
    EnvCommand,
    EnvState,
    Finding,
    Report,
    ResetArguments,
    Values,
)
from remoteobj._step.obs_buffer import NOWHERE, ObsBuffer, Slot
from remoteobj._step.rows import ROW, Rows, join, rows_from
from remoteobj._step.table import TableAccess
from remoteobj._system.root_seeds import new_root_seeds
from remoteobj._wire.exceptions import Failure, add_note

_OVERDUE = 4

Action = Callable[[EnvRunner, RowWriter, Any], Any]
Runners = list[EnvRunner]
Pairs = Iterator[tuple[EnvRunner, Any]]


class EnvShard:
    def __init__(
        self, factories: Sequence[Callable[[], Any]], ids: Sequence[int], config: EnvConfig
    ) -> None:
        assert isinstance(running.host, Host)
        self._config, self._host = config, running.host
        self._runners: dict[int, EnvRunner] = {}
        self._instances: dict[int, Any] = {}  # Those to close.
        self._buffer: ObsBuffer | None = None
        self._slots: dict[int, Slot] = {}
        self.rows = memoryview(bytearray(ROW.size * len(ids)))  # Each env's latest.
        self._out = RowWriter(config.in_caller)  # That of the command that is running, if any.
        self._last_step = RowWriter(config.in_caller)
        self._env: int | None = None  # The one that is running, outside the loop of a step.
        self._streams = _isolated_streams(config, len(ids)) if config.isolates_rng else None
        # The same, unless its one env's streams stay loaded.
        self._switching = self._streams if self._streams and self._streams.must_switch else None
        self._streams_of: dict[int, Streams] = {}
        self._episodes_begun = 0
        self._findings: list[Finding] = []
        if self._host.logs:
            self._host.logs.find_env = self._running_env
        owners, limit = dict[int, int](), SoftLimiter(self._host, is_shared=len(ids) > 1)
        outer_streams = self._streams.begin() if self._streams else None
        try:
            for index, (env, factory) in enumerate(zip(ids, factories)):
                if self._streams:
                    self._streams_of[env] = self._streams.create(env)
                self._enter(env)
                instance, context = factory(), None
                if type(instance) is CoroutineType:
                    instance = self._host.awaited(instance, context := copy_context())
                if (owner := owners.setdefault(id(layers(instance)[-1]), env)) != env:
                    raise ValueError(
                        f"envs {owner} and {env} are the same instance: "
                        "each call of a factory must build a new env"
                    )
                self._instances[env] = instance
                if config.soft_timeout < math.inf and len(ids) > 1:
                    limit.note_processes(env)
                row = self.rows[index * ROW.size : (index + 1) * ROW.size]
                self._runners[env] = EnvRunner(
                    instance, env, row, config, self._host, self._streams, limit, env == ids[0]
                )
                self._runners[env].streams = self._streams_of.get(env)
                if context is not None or has_async_methods(instance):
                    self._runners[env].own_context(context)
        except BaseException as error:
            add_note(error, f"Raised while building env {self._env}.")
            with suppress(Exception):
                self.close()
            raise
        finally:
            self._leave(outer_streams)
        self._ids, self._all = list(ids), list(self._runners.values())

    def step(self, ids: list[int], actions: Frozen, slot: int) -> Rows | Report:
        self._check_not_nested()
        runners = None if ids == self._ids else [*map(self._runners.__getitem__, ids)]
        return self.answer_step(self.take_step(thaw(actions), slot, runners), runners)

    def collect(self, sequence: int) -> Rows | Report:
        """The answer to a step that came by the table."""
        out = cast(TableListener, self._host.listener).collect(sequence)
        return self.answer_step(out) if out else join([])

    def take_step(self, actions: Any, slot: int, runners: Runners | None = None) -> RowWriter:
        """By default in all envs. `actions` are copies already."""
        config, out = self._config, self._last_step
        if runners or out.infos or out.obs or out.extras or out.needs_report or out.waiting:
            out = RowWriter(config.in_caller)
        elif out.added:  # Otherwise the last writer serves again.
            out.added.clear()
        if not runners:
            runners, self._last_step = self._all, out
        out.slot = self._slots.get(slot, NOWHERE)
        if config.recycle_after and config.auto_reset and self._is_due(runners):
            self._step_when_due(out, runners, actions)
        else:
            self._run_all(out, step_rows, zip(runners, actions))
        if config.truncates_on_error:
            self._keep_latest(self._rows_of(out, runners, is_step=True))
        return out

    def answer_step(self, out: RowWriter, runners: Runners | None = None) -> Rows | Report:
        if out.errors:  # They will lead to the user's frames, which we must not keep alive.
            self._last_step = RowWriter(self._config.in_caller)
        if out.is_spent:
            return self._spent()
        rows = self._rows_of(out, runners := runners or self._all, is_step=True)
        return self._report(out, rows, runners) if out.needs_report else rows

    def _step_when_due(self, out: RowWriter, runners: Runners, actions: Any) -> None:
        """With "same_step", the moment to recycle lies between the endings and their resets."""
        if not all(runner.phase is ENDED for runner in runners):
            out.holds_endings = self._config.auto_reset == "same_step"
            self._run_all(out, step_rows, zip(runners, actions))
            held, out.holds_endings = [each for each in runners if each.phase is ENDING], False
            if len(held) < len(runners):
                self._run_all(out, step_rows, ((runner, None) for runner in held))
                return
        out.is_spent = out.needs_report = True

    def reset(self, ids: list[int], arguments: list[ResetArguments], keep: bool) -> Report:
        def reset(runner: EnvRunner, out: RowWriter, own: ResetArguments) -> Any:
            runner.seed(own.seed)
            return runner.reset(out, own.options, keep)

        self._check_not_nested()
        return self._spent_for_reset() if self._is_due(ids) else self._each(ids, arguments, reset)

    def seed(self, ids: list[int], seeds: list[int | None]) -> Report:
        return self._each(ids, seeds, lambda runner, _, seed: runner.seed(seed))

    def reseed(self, ids: list[int], seeds: list[int | None]) -> Report:
        return self._each(ids, seeds, lambda runner, _, seed: runner.reseed(seed))

    def run(self, ids: list[int], bare_commands: list[tuple[Any, ...]]) -> Report:
        commands = [EnvCommand._make(fields) for fields in bare_commands]
        effects = {}

        def run_one(runner: EnvRunner, out: RowWriter, command: EnvCommand) -> Any:
            if effect := runner.effect_of(command.verb, command.path):
                effects[runner.id] = effect
                if effect in ("reset", "step"):
                    self._check_not_nested()
            return then(runner.run(out, command, effect), partial(self._freeze_value, command))

        verb, path = commands[0].verb, commands[0].path
        begins_episodes = verb in ("call", "invoke", "invoke_async") and path in ("load", "reset")
        if begins_episodes and self._is_due(ids) and all(has_path(r.env, path) for r in self._all):
            return self._spent_for_reset()
        report = self._each(ids, commands, run_one)
        report.effects.update(effects)
        return report

    def query(self, ids: list[int], verb: Verb, path: str, arguments: Frozen) -> Values | Report:
        """`run`, for one command to all `ids` that cannot begin or end an episode.

        Such commands are often sent at each step, so this does only what they need. `arguments`
        is `None` if there are none.
        """
        values: dict[int, Frozen] = {}
        must_freeze = not self._config.returns_references

        def loop(out: RowWriter, pairs: Pairs) -> None:
            for runner, frozen in pairs:
                out.runner = runner
                if out.switchboard:
                    out.switchboard.load(runner.streams)
                args, kwargs = thaw(frozen) if frozen else ((), {})
                if runner.context is None:
                    value = run(runner.env, verb, path, args, kwargs)
                else:
                    value = runner.context.run(run, runner.env, verb, path, args, kwargs)
                if type(value) is CoroutineType:
                    out.waiting[runner.id] = then(value, self._frozen)
                else:
                    values[runner.id] = freeze(value, out.is_local) if must_freeze else value

        runners = self._all if ids == self._ids else [self._runners[env] for env in ids]
        out = RowWriter(self._config.in_caller)
        values.update(self._run_all(out, loop, zip(runners, repeat(arguments))) or ())
        if not out.needs_report:
            return Values(values)
        return self._report(out, join([]), runners)._replace(values=values)

    def resume(self, ids: list[int]) -> Report:
        """Answer for a step that was lost with the former worker."""
        return self._each(ids, ids, lambda runner, out, _: runner.resume(out))

    def describe(self, ids: list[int]) -> Report:
        """The spaces of env 0, and of every env that has them by agent."""

        def spaces(runner: EnvRunner, *_: Any) -> Frozen:
            names = () if runner.id and not runner.api.by_agent else ("observation", "action")
            return self._frozen({name: self._space(runner, name) for name in names})

        return self._each(ids, ids, spaces)

    def share(self, buffer: ObsBuffer | None, access: TableAccess | None) -> None:
        """Begin to use the memory that the batch has for observations, and for whole steps."""
        if buffer:
            self._buffer, self._slots = buffer, buffer.slots
        if access:
            self._host.listener = TableListener(
                self._host, access, self._ids, self.rows, self.take_step
            )

    def take_over(self, states: list[EnvState], *shared: Any) -> Report:
        """Carry on from the envs of a former worker, whose ids may be others. Then `share`."""
        ids = [env for state in states for env in state.latest.ids]
        self._streams_of = dict(zip(ids, self._streams_of.values()))
        self._ids = ids
        self._runners = dict(zip(ids, self._runners.values()))
        self._instances = {env: runner.env for env, runner in self._runners.items()}
        for env, runner in self._runners.items():
            runner.renumber(env)
        self._buffer = None  # A copy has its source's, which may be an older one.
        self._slots = {}
        self.share(*shared)
        _check(self._each(ids, states, lambda runner, _, state: runner.take_over(state)))
        for commands in zip_longest(*(state.commands for state in states)):
            report = self._each(ids, commands, lambda runner, _, command: runner.repeat(command))
            for env, failure in report.errors.items():
                self._runners[env].note_rebuild_error(commands[ids.index(env)], failure.error)
        return _check(self._each(ids, states, lambda runner, _, state: runner.carry_on(state)))

    def env(self, env_id: int) -> Any:
        return self._runners[env_id].env

    def context(self) -> Context | None:
        """That of its one env, if that has another than the host's."""
        (runner,) = self._all
        return runner.context

    def close(self) -> None:
        waiting, errors = {}, []
        outer_streams = self._begin()
        while self._instances:
            env, instance = self._instances.popitem()
            try:
                self._enter(env)
                runner = self._runners.get(env)  # Unless the instance was no env.
                rest = runner.enter(close_object, instance) if runner else close_object(instance)
                if type(rest) is CoroutineType:
                    waiting[env] = runner.own_context() if runner else copy_context(), rest
            except BaseException as error:  # Not even Ctrl-C keeps the others open.
                errors.append(error)
        try:
            outcomes = await_all(self._host, waiting, self._enter) if waiting else {}
        finally:
            self._leave(outer_streams)
        errors += [each.error for each in outcomes.values() if type(each) is Failure]
        for other in errors[1:]:
            add_note(errors[0], f"Another env's close() raised {other!r:.200}.")
        if errors:
            raise errors[0]

    def _run_all(
        self, out: RowWriter, loop: Callable[[RowWriter, Pairs], None], pairs: Pairs
    ) -> Any:
        """Run `loop` to its end, and then what it left waiting. Return any values of that."""
        outer, self._out = self._out, out  # A signal handler may send a command during another.
        outer_streams = None
        try:
            if self._switching:
                out.switchboard = self._switching.board
                outer_streams = self._switching.begin()
            while True:
                try:
                    loop(out, pairs)
                    break
                except self._host.interruption:
                    raise
                except BaseException as error:
                    if out.runner is None:  # From a signal handler.
                        raise
                    out.fail(out.runner.id, Failure(error))
            values = self._await_all(out) if out.waiting else None
            if outer_streams:  # Also here, so that a Ctrl-C in either place leaves the other.
                self._leave(outer_streams)
                outer_streams = None
            return values
        finally:
            self._out, out.runner = outer, None
            if outer_streams or self._env is not None:
                self._leave(outer_streams)
            while out.waiting:  # It was interrupted, and no later step may await these.
                out.waiting.popitem()[1].close()
            if out.episodes_begun and self._config.recycle_after:
                self._count_episodes(out, self._config.recycle_after)

    def _await_all(self, out: RowWriter) -> dict[int, Any]:
        waiting = {env: (self._runners[env].own_context(), c) for env, c in out.waiting.items()}
        outcomes = await_all(self._host, waiting, self._enter)
        out.waiting = {}
        for env in [env for env, each in outcomes.items() if type(each) is Failure]:
            out.fail(env, outcomes.pop(env))
        return outcomes

    def _each(self, ids: list[int], arguments: Sequence[Any], action: Action) -> Report:
        """`action` returns a frozen value, or a coroutine for one."""

        def loop(out: RowWriter, pairs: Pairs) -> None:
            for out.runner, argument in pairs:
                self._enter(env := out.runner.id)
                value = out.runner.enter(action, out.runner, out, argument)
                (out.waiting if type(value) is CoroutineType else values)[env] = value

        runners, out = [self._runners[env] for env in ids], RowWriter(self._config.in_caller)
        values: dict[int, Frozen] = {}
        values.update(self._run_all(out, loop, zip(runners, arguments)) or {})
        report = self._report(out, rows := self._rows_of(out, runners, is_step=False), runners)
        report.values.update(values)
        if self._config.truncates_on_error:
            self._keep_latest(rows)
        return report

    def _check_not_nested(self) -> None:
        """Its rows would overwrite those of the command that it has interrupted."""
        if self._host.depth > 1:
            raise nested_step_error()

    def _begin(self) -> Streams | None:
        """Return the global random streams that `_leave` must put back."""
        return self._switching.begin() if self._switching else None

    def _enter(self, env: int) -> None:
        self._env = env
        if self._switching:
            self._switching.switch_to(self._streams_of[env])

    def _leave(self, outer_streams: Streams | None) -> None:
        self._env = None
        if self._switching and outer_streams:
            self._switching.end(outer_streams)

    def _running_env(self) -> int | None:
        if running.host is not self._host:  # This is another thread.
            return None
        runner = self._out.runner
        return runner.id if runner and self._env is None else self._env

    def _rows_of(self, out: RowWriter, runners: Runners, is_step: bool) -> Rows:
        if out.errors or not is_step:
            has_row = out.added.keys() | ({r.id for r in runners if is_step} - out.errors.keys())
            runners = [runner for runner in runners if runner.id in has_row]
        if runners is self._all:
            ids, data = self._ids, self.rows.tobytes()
        else:
            ids, data = [each.id for each in runners], b"".join([each.row for each in runners])
        return rows_from((ids, data, out.obs or {}, out.infos or {}, out.extras or {}))

    def _keep_latest(self, rows: Rows) -> None:
        for env in rows.ids:
            self._runners[env].latest = rows, self._buffer

    def _count_episodes(self, out: RowWriter, most: int) -> None:
        self._episodes_begun, out.episodes_begun = self._episodes_begun + out.episodes_begun, 0
        if self._episodes_begun > _OVERDUE * (most + len(self._all)):
            self._find(out, "overdue")

    def _report(self, out: RowWriter, rows: Rows, runners: Runners) -> Report:
        report = Report(tuple(rows), {}, {}, {}, {}, [], [], {}, self._findings.copy(), {})
        for runner in runners:
            env, seeder = runner.id, runner.seeder
            report.apis.setdefault(tuple(runner.api), env)
            if env in out.errors:
                report.errors[env] = out.errors[env]
                if self._config.reports_broken_envs and runner.note_error():
                    report = report._replace(broken_env=env)
                    self._host.is_spent = True
            if runner.phase is NEEDS_RESET:
                report.needs_reset.append(env)
            if seeder.is_ignored:
                report.unseedable.append(env)
            if isinstance(seeder.last, (int, np.integer)):
                report.seeds[env] = int(seeder.last), seeder.is_new
        return report

    def _find(self, out: RowWriter, finding: Finding) -> None:
        if finding not in self._findings:
            self._findings.append(finding)
            out.needs_report = True

    def _is_due(self, envs: Any) -> bool:
        """Whether a command for these envs may be the one that finds the shard spent."""
        most = self._config.recycle_after
        return bool(most and self._episodes_begun >= most and len(envs) == len(self._runners))

    def _spent(self) -> Report:
        report = self._report(RowWriter(False), join([]), self._all)
        report.progress.update({runner.id: runner.progress() for runner in self._all})
        self._host.is_spent = True
        return report

    def _spent_for_reset(self) -> Report:
        for runner in self._all:
            runner.abandon_episode()
        return self._spent()

    def _space(self, runner: EnvRunner, name: str) -> Frozen:
        # A space is optional, and one that cannot travel must not stop the batch.
        with suppress(Exception):
            space = get_path(runner.env, f"{name}_space")
            if runner.api.by_agent:
                space = {agent: space(agent) for agent in runner.env.possible_agents}
            return freeze(space, self._config.in_caller)
        return None

    def _freeze_value(self, command: EnvCommand, value: Any) -> Frozen:
        """Now, before the next env can reuse it; and so an unpicklable value fails one env."""
        return self._frozen(self._host.kept_if_asked(command.verb, value, command.keep))

    def _frozen(self, value: Any) -> Frozen:
        return value if self._config.returns_references else freeze(value, self._config.in_caller)


def _isolated_streams(config: EnvConfig, envs: int) -> IsolatedStreams:
    is_alone = envs == 1 and not config.in_caller
    roots = config.stream_roots
    if roots is None and not is_alone:
        roots = new_root_seeds()
    return IsolatedStreams(roots, is_alone)


def resolve_env(shard_number: int, env_id: int) -> Any:
    """What an env's `live` unpickles as, in the worker that has the env."""
    return resolve(shard_number).env(env_id)


def _check(report: Report) -> Report:
    for failure in report.errors.values():
        raise failure.error
    return report


def nested_step_error() -> RuntimeError:
    return RuntimeError(
        "a signal handler cannot step or reset envs of your own process while those are running. "
        "Set a flag there, and act on it afterwards"
    )
