"""The envs of one worker: an ordinary object, which a batch reaches by ordinary calls.

Arguments arrive frozen, so each env gets its own copy wherever the shard lives. One env's error
never stops the others.

The shard decides when it is spent, and so that moment depends only on the order of its commands:
it has begun `recycle_after` episodes, and all its envs are about to load or reset. It then hands on
each env's `Progress`, and the caller sends the same command to a new worker.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar, cast

import numpy as np

from remoteobj._envs.awaiting import await_all, then
from remoteobj._envs.global_rng import IsolatedStreams, fingerprint_streams
from remoteobj._envs.runner import ENDED, ENDING, NEEDS_RESET, EnvConfig, EnvRunner
from remoteobj._envs.seat import Seat
from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import running
from remoteobj._host.paths import get_path, layers
from remoteobj._host.refs import check_copyable
from remoteobj._host.verbs import close_object
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.loop import step_rows
from remoteobj._step.messages import (
    EnvCommand,
    EnvState,
    Finding,
    Report,
    ResetArguments,
    SeedState,
)
from remoteobj._step.obs_buffer import NOWHERE, ObsBuffer, Slot
from remoteobj._step.rows import Rows, join
from remoteobj._step.table import Invitation
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import PICKLING_ERRORS, dumps

_WATCHED_STEPS = 8  # After the first seed, this many are watched for use of the global streams.
_OVERDUE = 4

T = TypeVar("T")
Action = Callable[[EnvRunner, RowWriter, Any], Any]
Pairs = Iterator[tuple[EnvRunner, Any]]


class EnvShard:
    def __init__(
        self, factories: Sequence[Callable[[], Any]], ids: Sequence[int], config: EnvConfig
    ) -> None:
        assert running.host is not None
        self._config, self._host = config, running.host
        self._runners: dict[int, EnvRunner] = {}
        self._instances: dict[int, Any] = {}  # Those to close.
        self._buffer: ObsBuffer | None = None
        self._slots: dict[int, Slot] = {}
        self._out = RowWriter(config.in_caller)  # That of the latest command.
        self._streams = IsolatedStreams(ids) if config.isolates_rng else None
        may_share = config.warns_of_globals and len(ids) > 1 and not self._streams
        self._unwatched, self._steps_to_watch = set(ids if may_share else ()), 0
        self._episodes_begun = 0
        self._findings: list[Finding] = []
        if self._host.logs:
            self._host.logs.find_env = self._running_env
        owners: dict[int, int] = {}
        try:
            for env, factory in zip(ids, factories):  # noqa: B905
                self._enter(env)
                instance = self._host.awaited(factory())
                if (owner := owners.setdefault(id(layers(instance)[-1]), env)) != env:
                    raise ValueError(
                        f"envs {owner} and {env} are the same instance: "
                        "each call of a factory must build a new env"
                    )
                self._instances[env] = instance
                self._runners[env] = EnvRunner(
                    instance, env, config, self._host, self._streams, env == ids[0]
                )
        except BaseException as error:
            add_note(error, f"Raised while building env {self._out.env}.")
            with suppress(Exception):
                self.close()
            raise
        self._leave()

    def step(self, ids: list[int], actions: Frozen, slot: int) -> Rows | Report:
        return self._hand_out(
            self._step([*map(self._runners.__getitem__, ids)], thaw(actions), slot)
        )

    def step_all(self, actions: Sequence[Any], slot: int) -> Rows | Report:
        """For a step of the whole batch, whose actions are copies already."""
        return self._step(self._runners.values(), actions, slot)

    def collect(self, turn: int) -> Rows | Report | Failure:
        """The answer to a step that came by the table."""
        seat = cast(Seat, self._host.listener)
        return self._hand_out(seat.collect(turn) or join([]))

    def _step(self, runners: Any, actions: Sequence[Any], slot: int) -> Rows | Report:
        config = self._config
        out = RowWriter(config.in_caller, self._slots.get(slot, NOWHERE))
        if config.recycle_after and config.auto_reset and self._is_due(runners):
            if all(runner.phase is ENDED for runner in runners):
                return self._spent()
            out.holds_endings = config.auto_reset == "same_step"
        # A seed that is still waiting would be given to the streams by us.
        is_watched = self._steps_to_watch and not any(each.seeder.is_new for each in runners)
        before = fingerprint_streams() if is_watched else None
        # Not strict, because running an array to its end raises a slow IndexError.
        self._run_all(out, step_rows, zip(runners, actions))  # noqa: B905
        if out.holds_endings:
            held = [runner for runner in runners if runner.phase is ENDING]
            if len(held) == len(runners):
                return self._spent()
            out.holds_endings = out.is_in_order = False
            self._run_all(out, step_rows, ((runner, None) for runner in held))
        if before:
            self._steps_to_watch -= 1
            self._note_use_of_globals(out, before)
        rows = self._finish(out, runners)
        return self._report(out, rows, runners) if out.errors or out.needs_report else rows

    def reset(self, ids: list[int], arguments: list[ResetArguments], keep: bool) -> Report:
        def reset(runner: EnvRunner, out: RowWriter, own: ResetArguments) -> Any:
            runner.seed(own.seed)
            if runner.id not in self._unwatched or not runner.seeder.is_new:
                return runner.reset(out, own.options, keep)
            runner.seeder.seed_streams_if_due()
            before, rest = fingerprint_streams(), runner.reset(out, own.options, keep)
            self._note_use_of_globals(out, before)
            self._unwatched.remove(runner.id)
            self._steps_to_watch = _WATCHED_STEPS
            return rest

        return self._spent_for_reset() if self._is_due(ids) else self._each(ids, arguments, reset)

    def seed(self, ids: list[int], seeds: list[int | None]) -> Report:
        return self._each(ids, seeds, lambda runner, _, seed: runner.seed(seed))

    def run(self, ids: list[int], commands: list[EnvCommand]) -> Report:
        effects = {}

        def run(runner: EnvRunner, out: RowWriter, command: EnvCommand) -> Any:
            if effect := runner.effect_of(command.verb, command.path):
                effects[runner.id] = effect
            return then(runner.run(out, command, effect), partial(self._freeze_value, command))

        first = commands[0]
        if first.verb == "call" and first.path in ("load", "reset") and self._is_due(ids):
            return self._spent_for_reset()
        report = self._each(ids, commands, run)
        report.effects = effects
        return report

    def resume(self, ids: list[int]) -> Report:
        """Answer for a step that was lost with the former worker."""
        return self._each(ids, ids, lambda runner, out, _: runner.resume(out))

    def describe(self, ids: list[int]) -> Report:
        """The spaces of env 0, and of every env that has them by agent."""

        def spaces(runner: EnvRunner, *_: Any) -> Frozen:
            names = () if runner.id and not runner.api.by_agent else ("observation", "action")
            return self._frozen({name: self._space(runner, name) for name in names})

        return self._each(ids, ids, spaces)

    def share(self, buffer: ObsBuffer | None, invitation: Invitation | None) -> None:
        """Begin to use the memory that the batch has for observations, and for whole steps."""
        if buffer:
            self._buffer, self._slots = buffer, buffer.slots
        if invitation:
            self._host.listener = Seat(self._host, invitation, list(self._runners), self.step_all)

    def take_over(self, states: list[EnvState], *shared: Any) -> Report:
        """Carry on from the envs of a former worker, whose ids may be others. Then `share`."""
        ids = [env for state in states for env in state.latest.ids]
        for old, new in zip(self._runners, ids) if self._streams else ():  # noqa: B905
            self._streams.renumber(old, new)  # type: ignore[union-attr]
        self._runners = dict(zip(ids, self._runners.values()))  # noqa: B905
        self._instances = {env: runner.env for env, runner in self._runners.items()}
        for env, runner in self._runners.items():
            runner.renumber(env)
        self.share(*shared)
        report = self._each(ids, states, lambda runner, _, state: runner.take_over(state))
        for failure in report.errors.values():
            raise failure.error
        return report

    def close(self) -> None:
        waiting, errors = {}, []
        while self._instances:
            env, instance = self._instances.popitem()
            try:
                self._enter(env)
                if type(rest := close_object(instance)) is CoroutineType:
                    waiting[env] = rest
            except BaseException as error:  # Not even Ctrl-C keeps the others open.
                errors.append(error)
        try:
            outcomes = await_all(self._host, waiting, self._enter) if waiting else {}
        finally:
            self._leave()
        for first in *errors, *(each.error for each in outcomes.values() if type(each) is Failure):
            raise first

    def _run_all(
        self, out: RowWriter, loop: Callable[[RowWriter, Pairs], None], pairs: Pairs
    ) -> Any:
        """Run `loop` to its end, and then what it left waiting. Return the values of that."""
        self._out = out
        try:
            while True:
                try:
                    loop(out, pairs)
                    break
                except self._host.interruption:
                    raise
                except BaseException as error:
                    out.errors[out.env] = Failure(error)  # type: ignore[index]
            if not out.waiting:
                return {}
            outcomes, out.waiting = await_all(self._host, out.waiting, self._enter), {}
            out.errors |= {env: each for env, each in outcomes.items() if type(each) is Failure}
            out.is_in_order = False
            return {env: each for env, each in outcomes.items() if env not in out.errors}
        finally:
            out.env = None
            if self._streams:
                self._leave()

    def _each(self, ids: list[int], arguments: Sequence[Any], action: Action) -> Report:
        """`action` returns a frozen value, or a coroutine for one."""

        def loop(out: RowWriter, pairs: Pairs) -> None:
            for runner, argument in pairs:
                self._enter(runner.id)
                value = action(runner, out, argument)
                (out.waiting if type(value) is CoroutineType else values)[runner.id] = value

        runners, out = [self._runners[env] for env in ids], RowWriter(self._config.in_caller)
        values: dict[int, Frozen] = {}
        values.update(self._run_all(out, loop, zip(runners, arguments)))  # noqa: B905
        report = self._report(out, self._finish(out, runners), runners)
        report.values = values
        return report

    def _enter(self, env: int) -> None:
        self._out.env = env
        if self._streams:
            self._streams.switch_to(env)

    def _leave(self) -> None:
        self._out.env = None
        if self._streams and self._config.in_caller:
            self._streams.switch_to(None)

    def _running_env(self) -> int | None:
        return self._out.env if running.host is self._host else None  # Not for another thread.

    def _finish(self, out: RowWriter, runners: Any) -> Rows:
        if out.episodes_begun and (most := self._config.recycle_after):
            self._episodes_begun += out.episodes_begun
            if self._episodes_begun > _OVERDUE * (most + len(self._runners)):
                self._find(out, "overdue")
        if not out.is_in_order:
            out.rows = {each.id: out.rows[each.id] for each in runners if each.id in out.rows}
        rows = out.finish()
        if self._config.truncates_on_error:
            for env in rows.ids:
                self._runners[env].latest = rows, self._buffer
        return rows

    def _report(self, out: RowWriter, rows: Rows, runners: Any) -> Report:
        report = Report(rows, findings=self._findings.copy())
        for runner in runners:
            env, seeder = runner.id, runner.seeder
            report.apis.setdefault(runner.api, env)
            if env in out.errors:
                report.errors[env] = out.errors[env]
            if runner.phase is NEEDS_RESET:
                report.needs_reset.append(env)
            if seeder.is_ignored:
                report.unseedable.append(env)
            if isinstance(seeder.last, (int, np.integer)):
                report.seeds[env] = SeedState(int(seeder.last), seeder.is_new)
        return report

    def _note_use_of_globals(self, out: RowWriter, before: bytes) -> None:
        if before != fingerprint_streams():
            self._find(out, "shares_globals")

    def _find(self, out: RowWriter, finding: Finding) -> None:
        if finding not in self._findings:
            self._findings.append(finding)
            out.needs_report = True

    def _is_due(self, envs: Any) -> bool:
        """Whether a command for these envs may be the one that finds the shard spent."""
        most = self._config.recycle_after
        return bool(most and self._episodes_begun >= most and len(envs) == len(self._runners))

    def _spent(self) -> Report:
        report = self._report(RowWriter(False), join([]), self._runners.values())
        report.progress = {env: runner.progress() for env, runner in self._runners.items()}
        return report

    def _spent_for_reset(self) -> Report:
        for runner in self._runners.values():
            runner.abandon_episode()
        return self._hand_out(self._spent())

    def _hand_out(self, answer: T) -> T:
        self._host.is_spent = isinstance(answer, Report) and bool(answer.progress)
        return answer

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
        value = self._host.kept_if_asked(command.verb, value, command.keep)
        if command.keep and not self._config.returns_references:
            try:
                check_copyable(value, dumps(value))
            except PICKLING_ERRORS:
                value = self._host.refs.keep(command.keep, value)
        return self._frozen(value)

    def _frozen(self, value: Any) -> Frozen:
        return value if self._config.returns_references else freeze(value, self._config.in_caller)
