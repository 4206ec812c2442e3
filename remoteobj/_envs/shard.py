"""A shard: the envs of one worker, as an ordinary object that a batch reaches by ordinary calls.

The shard builds and closes its envs, takes the batch's commands, and makes the answers that
`_step/messages.py` describes. It leaves the rest to others:

    dispatch.py         going through the envs, each with its own errors and random streams
    runner.py           resetting and stepping one env
    commands.py         a generic command in one env
    takeover.py         carrying on from the envs of a former worker
    recycling.py        deciding when to give way to a new worker
    table_listener.py   waiting for steps that come by the table

Arguments arrive frozen, so each env gets its own copy, wherever the shard lives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import repeat, zip_longest
from types import CoroutineType
from typing import Any

import numpy as np

from remoteobj._envs import takeover
from remoteobj._envs.awaiting import await_all, has_async_methods, then
from remoteobj._envs.commands import effect_of, run_command
from remoteobj._envs.config import EnvConfig
from remoteobj._envs.dispatch import Action, Dispatcher
from remoteobj._envs.global_rng import IsolatedStreams
from remoteobj._envs.recycling import Recycler, progress_of
from remoteobj._envs.runner import NEEDS_RESET, EnvRunner
from remoteobj._envs.soft_limit import SoftLimiter
from remoteobj._envs.table_listener import TableListener
from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import Host
from remoteobj._host.paths import get_path, layers
from remoteobj._host.running import resolve, running
from remoteobj._host.verbs import HANDLERS, Verb, close_object
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.loop import step_rows
from remoteobj._step.messages import (
    Effect,
    EnvCommand,
    EnvState,
    Report,
    ResetArguments,
    Stepped,
    Values,
    thaw_arguments,
)
from remoteobj._step.obs_buffer import NOWHERE, ObsBuffer, Slot
from remoteobj._step.rows import ROW_BYTES, Rows, join, rows_from
from remoteobj._step.table import TableAccess
from remoteobj._wire.exceptions import Failure, add_note

Runners = list[EnvRunner]


class EnvShard:
    """Builds an env with each of `factories`. `ids` are those envs' ids in the whole batch.

    In each method that takes `ids`, they are the envs that the command is for.
    """

    def __init__(
        self, factories: Sequence[Callable[[], Any]], ids: Sequence[int], config: EnvConfig
    ) -> None:
        assert isinstance(running.host, Host)
        self.rows = memoryview(bytearray(ROW_BYTES * len(ids)))  # Each env's latest packed `Row`.
        self._host = running.host
        self._config = config
        self._ids = list(ids)
        self._all_runners: Runners = []
        self._unclosed: dict[int, Any] = {}  # What the factories have returned, by env.
        self._buffer: ObsBuffer | None = None
        self._slots: dict[int, Slot] = {}  # Those of the buffer, by number.
        self._last_writer = RowWriter(config.in_caller)  # That of the last step of all the envs.
        self._limiter = SoftLimiter(self._host, is_shared=len(ids) > 1)
        self._isolation = None
        if config.isolates_rng:
            is_alone = len(ids) == 1 and not config.in_caller
            self._isolation = IsolatedStreams(config.stream_roots, is_alone)
        self._dispatcher = Dispatcher(self._host, self._isolation)
        self._recycler = None
        if config.recycle_after:
            self._recycler = Recycler(self._dispatcher, config, config.recycle_after)
        if self._host.logs:
            self._host.logs.find_env = self._dispatcher.running_env
        self._build_envs(factories)

    # Building and closing.

    def _build_envs(self, factories: Sequence[Callable[[], Any]]) -> None:
        env = None
        env_of_instance: dict[int, int] = {}  # By the id of the innermost layer.
        outer_streams = self._isolation.begin() if self._isolation else None
        try:
            for env, factory in zip(self._ids, factories):
                self._build_env(env, factory, env_of_instance)
        except BaseException as error:
            add_note(error, f"Raised while building env {env}.")
            with suppress(Exception):
                self.close()
            raise
        finally:
            self._dispatcher.end(outer_streams)

    def _build_env(
        self, env: int, factory: Callable[[], Any], env_of_instance: dict[int, int]
    ) -> None:
        dispatcher = self._dispatcher
        if self._isolation:
            dispatcher.streams_of[env] = self._isolation.create(env)
        dispatcher.enter(env)
        instance = factory()
        context = None
        if type(instance) is CoroutineType:
            context = copy_context()
            instance = self._host.awaited(instance, context)
        first_env = env_of_instance.setdefault(id(layers(instance)[-1]), env)
        if first_env != env:
            raise ValueError(
                f"envs {first_env} and {env} are the same instance: "
                "each call of a factory must build a new env"
            )
        self._unclosed[env] = instance
        if self._config.soft_timeout < math.inf and len(self._ids) > 1:
            self._limiter.assign_new_processes(env)

        index = len(self._all_runners)
        row = self.rows[index * ROW_BYTES : (index + 1) * ROW_BYTES]
        runner = EnvRunner(
            instance,
            env,
            row,
            self._config,
            self._host,
            self._isolation,
            self._limiter,
            is_first=index == 0,
        )
        runner.streams = dispatcher.streams_of.get(env)
        dispatcher.runners[env] = runner
        self._all_runners.append(runner)
        if context is not None or has_async_methods(instance):
            runner.own_context(context)

    def close(self) -> None:
        """Close every env, each exactly once, and then raise the first error."""
        dispatcher = self._dispatcher
        waiting: dict[int, tuple[Context, Any]] = {}
        errors: list[BaseException] = []
        outcomes = {}
        outer_streams = dispatcher.begin()
        while self._unclosed:
            env, instance = self._unclosed.popitem()
            try:
                dispatcher.enter(env)
                runner = dispatcher.runners.get(env)  # There is none if the instance is no env.
                if runner and runner.context is not None:
                    result = runner.context.run(close_object, instance)
                else:
                    result = close_object(instance)
                if type(result) is CoroutineType:
                    context = runner.own_context() if runner else copy_context()
                    waiting[env] = context, result
            except BaseException as error:  # Ctrl-C: not even that keeps the other envs open.
                errors.append(error)
        try:
            if waiting:
                outcomes = await_all(self._host, waiting, dispatcher.enter)
        finally:
            dispatcher.end(outer_streams)
        errors += [outcome.error for outcome in outcomes.values() if type(outcome) is Failure]
        for other in errors[1:]:
            add_note(errors[0], f"Another env's close() raised {other!r:.200}.")
        if errors:
            raise errors[0]

    # Steps.

    def step(self, ids: list[int], actions: Frozen, slot: int) -> Stepped | Report:
        """Take a step that has come by message."""
        self._check_not_nested()
        runners = self._runners_of(ids)
        out = self.take_step(thaw(actions), slot, runners)
        return self.answer_step(out, runners)

    def collect(self, sequence: int) -> Stepped | Report:
        """Answer by message for a step that has come by the table."""
        listener = self._host.listener
        assert isinstance(listener, TableListener)
        out = listener.collect(sequence)
        if not out:
            return Stepped(tuple(join([])))
        return self.answer_step(out)

    def take_step(self, actions: Any, slot: int, runners: Runners | None = None) -> RowWriter:
        """Step the envs of `runners`, by default all. The `actions` are copies already."""
        runners = runners or self._all_runners
        # Hot path: the last writer serves again, unless the last step has left something in it.
        out = self._last_writer
        if runners is not self._all_runners:
            out = RowWriter(out.is_local)
        elif out.infos or out.obs or out.extras or out.needs_report or out.waiting:
            out = RowWriter(out.is_local)
            self._last_writer = out
        elif out.added:
            out.added.clear()
        out.slot = self._slots.get(slot, NOWHERE)
        if self._recycler:
            self._recycler.step(out, runners, actions)
        else:
            self._dispatcher.run(out, step_rows, zip(runners, actions))
        if self._config.truncates_on_error:
            self._keep_latest(self._rows_of_step(out, runners))
        return out

    def answer_step(self, out: RowWriter, runners: Runners | None = None) -> Stepped | Report:
        """The message for the outcome of `take_step`."""
        if out.errors:  # They will lead to the user's frames, which the shard must not keep alive.
            self._last_writer = RowWriter(out.is_local)
        if out.is_spent:
            return self._report_spent()
        runners = runners or self._all_runners
        rows = self._rows_of_step(out, runners)
        if out.needs_report:
            return self._report(out, rows, runners)
        return Stepped(tuple(rows))

    # Other commands.

    def reset(self, ids: list[int], arguments: list[ResetArguments], keep_options: bool) -> Report:
        def reset_env(runner: EnvRunner, out: RowWriter, own: ResetArguments) -> Any:
            runner.seeder.keep(own.seed, runner.dialect)
            return runner.reset(out, own.options, keep_options)

        self._check_not_nested()
        if self._recycler and self._recycler.is_due(len(ids)):
            return self._report_spent_before_reset()
        return self._for_each(ids, reset_env, arguments)

    def seed(self, ids: list[int], seeds: list[int | None]) -> Report:
        """Give each env a seed for its next reset."""

        def seed_env(runner: EnvRunner, out: RowWriter, seed: int | None) -> None:
            runner.seeder.keep(seed, runner.dialect)

        return self._for_each(ids, seed_env, seeds)

    def reseed(self, ids: list[int], seeds: list[int | None]) -> Report:
        """Seed each env at once, in mid-episode."""

        def reseed_env(runner: EnvRunner, out: RowWriter, seed: int | None) -> Any:
            return None if seed is None else runner.seeder.seed_now(seed, runner.dialect)

        return self._for_each(ids, reseed_env, seeds)

    def run(self, ids: list[int], bare_commands: list[tuple[Any, ...]]) -> Report:
        """Run a generic command in each env. They all have the same verb and path."""
        commands = [EnvCommand._make(fields) for fields in bare_commands]
        effects: dict[int, Effect] = {}

        def run_in_env(runner: EnvRunner, out: RowWriter, command: EnvCommand) -> Any:
            effect = effect_of(runner.env, command)
            if effect:
                effects[runner.id] = effect
            if effect in ("reset", "step"):
                self._check_not_nested()
            result = run_command(runner, out, command, effect)
            return then(result, partial(self._keep_or_freeze, command))

        if self._recycler and self._recycler.is_spent_by(commands):
            return self._report_spent_before_reset()
        report = self._for_each(ids, run_in_env, commands)
        report.effects.update(effects)
        return report

    def query(self, ids: list[int], verb: Verb, path: str, arguments: Frozen) -> Values | Report:
        """Like `run`, for one command to all `ids` that has no effect and no soft timeout.

        Hot path: such commands are often sent at each step. No env's state can change that the
        caller follows, so unless one fails, no `Report` is made.
        """
        function = HANDLERS[verb].function
        must_freeze = not self._config.returns_references

        def query_env(runner: EnvRunner, out: RowWriter, frozen: Frozen) -> Any:
            if frozen is None:
                value = function(runner.env, path, (), {})
            else:
                value = function(runner.env, path, *thaw_arguments(frozen))
            if type(value) is CoroutineType:
                return then(value, self._freeze_result)
            return freeze(value, out.is_local) if must_freeze else value

        runners = self._runners_of(ids)
        out = RowWriter(self._config.in_caller)
        values = self._dispatcher.for_each(out, query_env, runners, repeat(arguments))
        if out.needs_report:
            return self._report(out, join([]), runners)._replace(values=values)
        return Values(values)

    def describe(self, ids: list[int]) -> Report:
        """Report the spaces of env 0, and of every env that has them by agent."""

        def describe_env(runner: EnvRunner, out: RowWriter, _argument: None) -> Frozen:
            spaces = {}
            if runner.id == 0 or runner.api.by_agent:
                for name in "observation", "action":
                    spaces[name] = _frozen_space(runner, name, out.is_local)
            return self._freeze_result(spaces)

        return self._for_each(ids, describe_env, repeat(None))

    def share(self, buffer: ObsBuffer | None, access: TableAccess | None) -> None:
        """Begin to use the batch's shared memory: its buffer for observations, or its table."""
        if buffer:
            # Ctrl-C: no call may come between these stores, or the slots would be another buffer's.
            self._buffer = buffer
            self._slots = buffer.slots
        if access:
            listener = TableListener(self._host, access, self._ids, self.rows, self.take_step)
            self._host.listener = listener

    def env(self, env_id: int) -> Any:
        return self._dispatcher.runners[env_id].env

    def context(self) -> Context | None:
        """For a shard of one env: that env's own `Context`, if it has one."""
        (runner,) = self._all_runners
        return runner.context

    # Replacing a former worker.

    def take_over(
        self, states: list[EnvState], buffer: ObsBuffer | None, access: TableAccess | None
    ) -> Report:
        """Carry on from the envs of a former worker, and take their ids: see `takeover.py`."""
        ids = [env for state in states for env in state.latest.ids]
        self._ids = ids
        self._dispatcher.renumber(ids)
        self._unclosed = {runner.id: runner.env for runner in self._all_runners}
        self._buffer = None  # A copy has its source's buffer, which may be an older one.
        self._slots = {}
        self.share(buffer, access)

        _raise_first_error(self._for_each(ids, takeover.adopt_result, states))
        for commands in zip_longest(*(state.commands for state in states)):
            errors = self._for_each(ids, takeover.repeat_setting, commands).errors
            for runner, command in zip(self._all_runners, commands):
                if runner.id in errors:
                    takeover.record_error(runner, command, errors[runner.id].error)
        report = self._for_each(ids, takeover.restore_progress, states)
        _raise_first_error(report)
        return report

    def resume(self, ids: list[int]) -> Report:
        """Answer for a step that was lost with the former worker."""
        return self._for_each(ids, takeover.resume_step, repeat(None))

    # Running a command, and making its answer.

    def _runners_of(self, ids: list[int]) -> Runners:
        if ids == self._ids:
            return self._all_runners
        runners = self._dispatcher.runners
        return [runners[env] for env in ids]

    def _check_not_nested(self) -> None:
        """Refuse a command whose rows would overwrite those of one that it has interrupted."""
        if self._host.depth > 1:
            raise nested_step_error()

    def _for_each(self, ids: list[int], action: Action, arguments: Iterable[Any]) -> Report:
        """Run `action` in each env with its argument, and report. Its values must be frozen."""
        runners = self._runners_of(ids)
        out = RowWriter(self._config.in_caller)
        values = self._dispatcher.for_each(out, action, runners, arguments)
        rows = self._rows_of(out, [runner for runner in runners if runner.id in out.added])
        report = self._report(out, rows, runners)
        report.values.update(values)
        if self._config.truncates_on_error:
            self._keep_latest(rows)
        return report

    def _rows_of_step(self, out: RowWriter, runners: Runners) -> Rows:
        if out.errors:  # An env that has failed has a row only if its runner added one before that.
            failed = out.errors.keys() - out.added
            runners = [runner for runner in runners if runner.id not in failed]
        return self._rows_of(out, runners)

    def _rows_of(self, out: RowWriter, runners: Runners) -> Rows:
        if runners is self._all_runners:
            ids = self._ids
            data = self.rows.tobytes()
        else:
            ids = [runner.id for runner in runners]
            data = b"".join([runner.row for runner in runners])
        # A writer's dict that is still empty may be filled by the next step, so it is not used.
        return rows_from((ids, data, out.obs or {}, out.infos or {}, out.extras or {}))

    def _keep_latest(self, rows: Rows) -> None:
        """For `on_error="truncate"`, where a step that raises repeats the env's latest result."""
        runners = self._dispatcher.runners
        for env in rows.ids:
            runners[env].latest = rows, self._buffer

    def _report(self, out: RowWriter, rows: Rows, runners: Runners) -> Report:
        report = Report(
            rows=tuple(rows),
            values={},
            errors={},
            effects={},
            seeds={},
            needs_reset=[],
            unseedable=[],
            apis={},
            findings=[],
            progress={},
        )
        if self._recycler and self._recycler.is_overdue():
            report.findings.append("overdue")
        for runner in runners:
            env = runner.id
            report.apis.setdefault(tuple(runner.api), env)
            if env in out.errors:
                report.errors[env] = out.errors[env]
                if self._config.reports_broken_envs and runner.record_failure():
                    report = report._replace(broken_env=env)
                    self._host.is_spent = True
            if runner.phase is NEEDS_RESET:
                report.needs_reset.append(env)
            seeder = runner.seeder
            if seeder.is_ignored:
                report.unseedable.append(env)
            if isinstance(seeder.last, (int, np.integer)):
                report.seeds[env] = int(seeder.last), seeder.is_new
        return report

    def _report_spent(self) -> Report:
        """Ask to be recycled: see `recycling.py`."""
        report = self._report(RowWriter(False), join([]), self._all_runners)
        for runner in self._all_runners:
            report.progress[runner.id] = progress_of(runner)
        self._host.is_spent = True
        return report

    def _report_spent_before_reset(self) -> Report:
        for runner in self._all_runners:
            runner.set_phase(NEEDS_RESET)  # Or the new worker would report its episode as lost.
        return self._report_spent()

    def _keep_or_freeze(self, command: EnvCommand, value: Any) -> Frozen:
        return self._freeze_result(self._host.kept_if_asked(command.verb, value, command.keep))

    def _freeze_result(self, value: Any) -> Frozen:
        """Freeze it before the next env can reuse it. If it cannot be pickled, one env fails."""
        if self._config.returns_references:
            return value
        return freeze(value, self._config.in_caller)


def resolve_env(shard_number: int, env_id: int) -> Any:
    """What an env's `live` unpickles as, in the worker that has the env."""
    return resolve(shard_number).env(env_id)


def nested_step_error() -> RuntimeError:
    return RuntimeError(
        "a signal handler cannot step or reset envs of your own process while those are running. "
        "Set a flag in the handler, and act on it once the batch's method has returned"
    )


def _frozen_space(runner: EnvRunner, name: str, is_local: bool) -> Frozen:
    """The env's observation or action space, or `None`."""
    try:
        space = get_path(runner.env, f"{name}_space")
        if runner.api.by_agent:
            space = {agent: space(agent) for agent in runner.env.possible_agents}
        return freeze(space, is_local)
    except Exception:  # A space is optional, and one that cannot travel must not stop the batch.
        return None


def _raise_first_error(report: Report) -> None:
    for failure in report.errors.values():
        raise failure.error
