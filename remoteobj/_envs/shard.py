"""The envs of one worker: an ordinary object, which a batch reaches by ordinary calls.

Arguments arrive frozen, so each env gets its own copy wherever the shard lives. One env's error
never stops the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any

import numpy as np

from remoteobj._envs.awaiting import await_all, await_one, then
from remoteobj._envs.global_rng import IsolatedStreams, fingerprint_streams
from remoteobj._envs.runner import RUNNING, EnvConfig, EnvRunner, Phase
from remoteobj._envs.timing import StepTimer
from remoteobj._envs.writer import ResultsWriter
from remoteobj._host.host import running
from remoteobj._host.log_capture import LogCapture, frames
from remoteobj._host.paths import get_path, layers
from remoteobj._host.refs import check_copyable
from remoteobj._host.verbs import close_object
from remoteobj._step.frozen import NUMBERS, Frozen, freeze, freeze_info, thaw
from remoteobj._step.messages import (
    EnvCommand,
    EnvState,
    ResetArguments,
    Results,
    SeedState,
    ShardReport,
)
from remoteobj._step.obs_buffer import NO_CELLS, NO_SLOT, Cells, ObsBuffer
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import PICKLING_ERRORS, dumps

_NDARRAY, _NUMPY_FALSE = np.ndarray, np.False_
_WATCHED_STEPS = 8  # After the first seed, this many are watched for use of the global streams.

Action = Callable[[EnvRunner, ResultsWriter, Any], Any]
Answer = Results | ShardReport


class EnvShard:
    def __init__(
        self, factories: Sequence[Callable[[], Any]], ids: Sequence[int], config: EnvConfig
    ) -> None:
        assert running.host is not None
        self._config, self._host = config, running.host
        self._interruption = self._host.interruption
        self._runners: dict[int, EnvRunner] = {}
        self._instances: dict[int, Any] = {}  # Those to close.
        self._buffer: ObsBuffer | None = None
        self._cells: dict[int, Cells] = {}
        self._streams = IsolatedStreams(ids) if config.isolates_rng else None
        self._may_share_streams = config.warns_of_globals and len(ids) > 1 and not self._streams
        self._steps_to_watch = 0
        # Whether a step needs more than `_step_each`.
        self._has_chores = config.isolates_rng or config.truncates_on_error
        owners: dict[int, int] = {}
        for env, factory in zip(ids, factories, strict=True):
            try:
                with self._as_env(env):
                    instance = self._host.awaited(factory())
                if (owner := owners.setdefault(id(layers(instance)[-1]), env)) != env:
                    raise ValueError(
                        f"envs {owner} and {env} are the same instance: "
                        "each call of a factory must build a new env"
                    )
                self._instances[env] = instance
                self._runners[env] = EnvRunner(instance, env, config, self._host, env == ids[0])
            except BaseException as error:
                add_note(error, f"Raised while building env {env}.")
                with suppress(Exception):
                    self.close()
                raise

    def step(self, ids: list[int], actions: Frozen, slot: int, defers_reset: bool) -> Answer:
        """In a worker that is due to be recycled, the reset of "same_step" is deferred."""
        if not self._has_chores:
            return self._step_each(ids, actions, slot, defers_reset)
        # A seed that is still waiting would be given to the streams by us.
        is_watched = self._steps_to_watch and not any(self._runners[e].seed_is_new for e in ids)
        before = fingerprint_streams() if is_watched else None
        with self._as_env(ids[0]):
            answer = self._step_each(ids, actions, slot, defers_reset)
        results = answer.results if isinstance(answer, ShardReport) else answer
        self._keep_latest(results)
        if before:
            self._steps_to_watch -= 1
            self._has_chores = bool(self._steps_to_watch or self._config.truncates_on_error)
            if before != fingerprint_streams():
                self._runners[ids[0]].uses_globals = True
                return self._complete(ShardReport(results), ids) if answer is results else answer
        return answer

    def _step_each(self, ids: list[int], actions: Frozen, slot: int, defers_reset: bool) -> Answer:
        buffer, local, streams = self._buffer, self._config.in_caller, self._streams
        if buffer is None or slot not in buffer.slots:
            buffer, slot = None, NO_SLOT
        shape, dtype, cells = self._cells.get(slot, NO_CELLS)
        out, runners, errors = ResultsWriter(len(ids), local, buffer, slot), self._runners, {}
        out.defers_reset, catches_errors = defers_reset, self._config.truncates_on_error
        waiting = {}  # By env, the rest of a step that has to be awaited.
        timer, weight = runners[ids[0]].timer, 0
        if timer.steps_to_skip:
            timer.steps_to_skip -= 1
        else:
            out.timing_weight, out.timings = (weight := timer.weight), {}
        # Not strict, because running an array to its end raises a slow IndexError.
        for env, action in zip(ids, thaw(actions)):  # noqa: B905
            runner = runners[env]
            try:
                if streams:
                    streams.switch_to(env)
                if runner.phase is not RUNNING:
                    if rest := runner.step_between_episodes(out):
                        waiting[env] = rest
                    continue
                if catches_errors or not runner.is_native:
                    result = runner.step(out, action)
                elif weight:
                    start, result = perf_counter(), runner.env.step(action)
                    out.timings[env] = (perf_counter() - start) * weight, weight
                else:
                    result = runner.env.step(action)
                match result:
                    case obs, reward, terminated, truncated, info if (
                        (terminated is False or terminated is _NUMPY_FALSE)
                        and (truncated is False or truncated is _NUMPY_FALSE)
                        and type(reward) in NUMBERS
                        and type(info) is dict
                    ):  # An ordinary step. This is `out.add`, less the cost of a call for each env.
                        if info:
                            out.infos[env] = freeze_info(info, local)
                        if type(obs) is _NDARRAY and obs.shape == shape and obs.dtype is dtype:
                            cells[env][...] = obs
                        elif buffer is None:
                            out.obs[env] = freeze(obs, local)
                        else:
                            out.add_obs(env, obs)
                        out.rewards[env] = reward
                    case _ if rest := runner.record(out, result):
                        waiting[env] = rest
            except self._interruption:
                raise
            except BaseException as error:
                errors[env] = Failure(error)
        if waiting:
            del env  # See `_running_env`.
            self._await_all(waiting, errors)
        if weight and out.timings:
            timer.note(out.timings)
        if errors or out.needs_report:
            return self._complete(ShardReport(out.finish(), errors=errors), ids)
        return out.finish()

    def reset(self, ids: list[int], arguments: list[ResetArguments], keep: bool) -> ShardReport:
        def reset(runner: EnvRunner, out: ResultsWriter, own: ResetArguments) -> Any:
            runner.seed(own.seed)
            if self._may_share_streams and runner.seed_is_new and not runner.was_watched:
                return self._reset_watching(runner, out, own.options, keep)
            return runner.reset(out, own.options, keep)

        return self._each(ids, arguments, reset)

    def _reset_watching(self, runner: EnvRunner, *arguments: Any) -> Any:
        runner.seed_streams_if_due()
        before, rest = fingerprint_streams(), runner.reset(*arguments)
        runner.uses_globals |= before != fingerprint_streams()
        runner.was_watched = self._has_chores = True
        self._steps_to_watch = _WATCHED_STEPS
        return rest

    def seed(self, ids: list[int], seeds: list[int | None]) -> ShardReport:
        return self._each(ids, seeds, lambda runner, _, seed: runner.seed(seed))

    def run(self, ids: list[int], commands: list[EnvCommand]) -> ShardReport:
        effects = {}

        def run(runner: EnvRunner, out: ResultsWriter, command: EnvCommand) -> Any:
            if effect := runner.effect_of(command.verb, command.path):
                effects[runner.id] = effect
            return then(runner.run(out, command, effect), partial(self._freeze_value, command))

        report = self._each(ids, commands, run)
        report.effects = effects
        return report

    def describe(self, ids: list[int]) -> ShardReport:
        """The spaces of env 0, and of every env that has them by agent."""

        def spaces(runner: EnvRunner, *_: Any) -> Frozen:
            names = () if runner.id and not runner.api.by_agent else ("observation", "action")
            return self._frozen({name: self._space(runner, name) for name in names})

        return self._each(ids, ids, spaces)

    def use_buffer(self, buffer: ObsBuffer) -> None:
        self._buffer, self._cells = buffer, buffer.cells(self._runners)

    def rebuild(self, ids: list[int], states: list[EnvState]) -> None:
        for env, state in zip(ids, states, strict=True):
            with self._as_env(env):
                self._runners[env].rebuild(state)

    def take_place(self, row: Results, buffer: ObsBuffer | None) -> None:
        """For one env that was built or copied as another: become that of this latest row."""
        (env,), (runner,) = row.ids, self._runners.values()
        if self._streams:
            self._streams.renumber(runner.id, env)
        self._runners, self._instances = {env: runner}, {env: runner.env}
        runner.id, runner.latest, runner.timer = env, (row, None), StepTimer()
        if buffer:
            self.use_buffer(buffer)

    def report_crash(self, ids: list[int]) -> ShardReport:
        """Answer for a step that was lost with the previous worker."""
        return self._each(ids, ids, lambda runner, out, _: runner.report_crash(out))

    def close(self) -> None:
        waiting, errors = {}, {}
        while self._instances:
            env, instance = self._instances.popitem()
            try:
                with self._as_env(env):
                    if type(rest := close_object(instance)) is CoroutineType:
                        waiting[env] = rest
            except BaseException as error:  # Not even Ctrl-C keeps the others open.
                errors[env] = error
        with self._as_env(None):
            self._await_all(waiting, failures := dict[int, Failure]())
        for first in *errors.values(), *(failure.error for failure in failures.values()):
            raise first

    def _space(self, runner: EnvRunner, name: str) -> Frozen:
        # A space is optional, and one that cannot travel must not stop the batch.
        with suppress(Exception):
            space = get_path(runner.env, f"{name}_space")
            if runner.api.by_agent:
                space = {agent: space(agent) for agent in runner.env.possible_agents}
            return freeze(space, self._config.in_caller)
        return None

    def _each(self, ids: list[int], arguments: Sequence[Any], action: Action) -> ShardReport:
        """`action` returns a frozen value, or a coroutine for one."""
        out, values, errors = ResultsWriter(len(ids), self._config.in_caller), {}, {}
        with self._as_env(ids[0]):
            for env, argument in zip(ids, arguments, strict=True):
                try:
                    if self._streams:
                        self._streams.switch_to(env)
                    values[env] = action(self._runners[env], out, argument)
                except self._interruption:
                    raise
                except BaseException as error:
                    errors[env] = Failure(error)
            del env  # See `_running_env`.
            waiting = [each for each, value in values.items() if type(value) is CoroutineType]
            values |= self._await_all({each: values.pop(each) for each in waiting}, errors)
        self._keep_latest(results := out.finish())
        return self._complete(ShardReport(results, values, errors), ids)

    def _await_all(self, waiting: dict[int, Any], errors: dict[int, Failure]) -> dict[int, Any]:
        return await_all(self._host, waiting, errors, self._streams) if waiting else {}

    @contextmanager
    def _as_env(self, env: int | None) -> Iterator[None]:
        """Use the env's own random streams, if it has them, and give the caller's back after."""
        try:
            if self._streams:
                self._streams.switch_to(env)
            yield
        finally:
            if self._streams and self._config.in_caller:
                self._streams.switch_to(None)

    def _keep_latest(self, results: Results) -> None:
        for env in results.ids if self._config.truncates_on_error else ():
            self._runners[env].latest = results, self._buffer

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

    def _complete(self, report: ShardReport, ids: list[int]) -> ShardReport:
        report.errors = {env: report.errors[env] for env in ids if env in report.errors}
        for env in ids:
            runner = self._runners[env]
            report.apis.setdefault(runner.api, env)
            report.uses_globals |= runner.uses_globals
            if runner.phase is Phase.NEEDS_RESET:
                report.needs_reset.append(env)
            if runner.unseedable:
                report.unseedable.append(env)
            if isinstance(runner.last_seed, int | np.integer):
                report.seeds[env] = SeedState(int(runner.last_seed), runner.seed_is_new)
        return report


def _running_env() -> int | None:
    """Read off the stack, so that the loops need not keep it anywhere."""
    loops = EnvShard.__init__, EnvShard._step_each, EnvShard._each, await_one
    found = [frame for frame in frames() if any(frame.f_code is loop.__code__ for loop in loops)]
    return next((f.f_locals["env"] for f in reversed(found) if "env" in f.f_locals), None)


LogCapture.find_env = staticmethod(_running_env)
