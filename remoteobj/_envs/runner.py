"""One env and the state of its episode. Replay and auto-reset live here and nowhere else."""

import logging
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple, get_args

import numpy as np

from remoteobj._envs.awaiting import settled, then
from remoteobj._envs.detection import Undecided, api_of, detect
from remoteobj._envs.dialects import Dialect, Transition, expect, required_by_reset
from remoteobj._envs.timing import StepTimer
from remoteobj._envs.writer import ResultsWriter, as_dict
from remoteobj._errors import WorkerDied
from remoteobj._host.host import Host
from remoteobj._host.paths import get_path, has_path, layers, set_path
from remoteobj._host.verbs import CALLING, Args, Kwargs, Verb, run
from remoteobj._step.frozen import NUMBERS, Frozen, freeze, thaw
from remoteobj._step.messages import (
    CRASHED,
    DONE,
    RAISED,
    REPLAYED,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
    Api,
    Effect,
    EnvCommand,
    EnvState,
    Extras,
    Results,
)
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer
from remoteobj._step.seeds import seed_global_streams
from remoteobj._wire.exceptions import Failure, add_note

log = logging.getLogger("remoteobj")


@dataclass(frozen=True)
class EnvConfig:
    auto_reset: str | None
    replay_rewards: bool
    dialect: type[Dialect] | None
    seeds_globals: bool = False  # Whether a worker's global streams follow its first env's seed.
    warns_of_globals: bool = True  # Whether envs that share those streams are reported.
    isolates_rng: bool = False
    truncates_on_error: bool = False
    in_caller: bool = False
    returns_references: bool = False  # Whether generic commands return the envs' own objects.


class Phase(Enum):
    NEEDS_RESET = auto()
    RUNNING = auto()
    ENDED = auto()
    LOST = auto()  # Rebuilt after a crash that no step has reported yet.


class Ending(NamedTuple):
    """The frozen last row of an episode."""

    obs: Frozen
    reward: Frozen
    flags: int
    info: Frozen
    extras: Extras


RUNNING, ENDED = Phase.RUNNING, Phase.ENDED  # Looking a member up is slow.
_FLAGS = {
    (False, False): 0,
    (True, False): DONE | TERMINATED,
    (False, True): DONE | TRUNCATED,
    (True, True): DONE | TERMINATED | TRUNCATED,
}


class EnvRunner:
    """Each method that gives the env a new row adds it to `out`.

    For an async env, it returns a coroutine that does so: see `awaiting.py`.
    """

    api: Api
    is_native: bool  # The dialect has nothing to translate in a step.

    def __init__(
        self, env: Any, env_id: int, config: EnvConfig, host: Host, is_first: bool
    ) -> None:
        self.env, self.id, self.phase = env, env_id, Phase.NEEDS_RESET
        self.unseedable = self.uses_globals = self.was_watched = False
        self.timer = StepTimer()
        self.latest: tuple[Results, ObsBuffer | None] | None = None  # To repeat if a step raises.
        self._config, self._host, self._local = config, host, config.in_caller
        self._seeds_globals = is_first and config.seeds_globals and not config.in_caller
        self._streams_key: int | None = None  # If set, they are yet to follow `last_seed`.
        self._kept_options: Frozen = None
        self._required: dict[str, None] | None = None  # Arguments of `reset`, once known.
        self._rebuild_errors: dict[str, Exception] = {}  # By the path of a setting.
        self._ending: Ending | None = None  # To replay if ENDED, or to report if LOST.
        self._no_reward: Frozen = 0.0
        self.last_seed: Any = None
        self.seed_is_new = False  # No reset has used it yet.
        self._seed_is_due = False  # The next reset uses it: it is new, or the env has forgotten it.
        self._use_dialect(config.dialect() if config.dialect else detect(env))

    def seed(self, seed: int | None) -> None:
        """Keep `seed` for the next reset."""
        if seed is not None:
            self.last_seed, self.seed_is_new, self._seed_is_due = seed, True, True
            self.unseedable = self._dialect.seeded_by(self.env) is None
            if self._config.isolates_rng or self._seeds_globals:
                self._streams_key = 0 if self._config.isolates_rng else self.id

    def seed_streams_if_due(self) -> None:
        if self._streams_key is not None and self._seed_is_due:
            seed_global_streams(self.last_seed, self._streams_key)
        self._streams_key = None

    def reset(self, out: ResultsWriter, options: Frozen, keep: bool) -> Any:
        self.phase, self._kept_options = Phase.NEEDS_RESET, options if keep else None
        return then(self._reset_env(options), partial(self._begin, out))

    def step(self, out: ResultsWriter, action: Any) -> Any:
        """What to `record`: a `Transition`, a coroutine, or the `Failure` of the env's `step`."""
        start = perf_counter()
        try:
            result = self._dialect.step(self.env, action)
        except Exception as error:
            if not self._config.truncates_on_error:
                raise
            return Failure(error)
        return result if type(result) is CoroutineType else self._read_timed(out, result, start)

    async def _await_step(self, out: ResultsWriter, coroutine: Any) -> None:
        start = perf_counter()
        try:
            result = await coroutine
        except Exception as error:
            if not self._config.truncates_on_error:
                raise
            await settled(self._truncate(out, error))
        else:
            await settled(self.record(out, self._read_timed(out, result, start)))

    def _read_timed(self, out: ResultsWriter, result: Any, start: float) -> Any:
        if weight := out.timing_weight:
            out.timings[self.id] = (perf_counter() - start) * weight, weight
        return result if self.is_native else self._read_step(out, result)

    def _read_step(self, out: ResultsWriter, result: Any) -> Transition:
        transition = tuple(self._dialect.read_step(self.env, result))
        if self.api.name is None:
            self._learn_dialect(out)
        return transition

    def record(self, out: ResultsWriter, result: Any) -> Any:
        """Follow a step that may have ended the episode, or that has unusual flags or reward."""
        if type(result) is not tuple or len(result) != 5:
            if type(result) is CoroutineType:
                return self._await_step(out, result)
            if type(result) is Failure:
                return self._truncate(out, result.error)
            expect(result, 5, "step")
        obs, reward, terminated, truncated, info = result
        extras: Extras = {}
        if type(terminated) is not bool or type(truncated) is not bool:
            flags, extras = self._read_flags(terminated, truncated)
        else:
            flags = _FLAGS[terminated, truncated]
        if flags & DONE:
            self.phase, self._ending = ENDED, None
        if type(reward) not in NUMBERS:
            reward = self._freeze_reward(reward)
        if flags & DONE and self._config.auto_reset != "next_step":
            # Copied first: it will be replayed, or the env may reuse these objects in reset().
            obs, info = freeze(obs, self._local), freeze(as_dict(info), self._local)
            return self._end(out, Ending(obs, reward, flags, info, extras))
        return out.add(self.id, obs, reward, flags, info, extras)

    def _truncate(self, out: ResultsWriter, error: Exception) -> Any:
        if self.latest is None:  # It was reset through an inner layer, and has no row to repeat.
            raise error
        log.warning("step() of env %d raised, so its episode is truncated", self.id, exc_info=error)
        results, buffer = self.latest
        row = results.row(self.id)
        if buffer and (slot := row.slots[0]) != NO_SLOT:
            obs = buffer.read_one(slot, self.id, thaw(row.obs.get(self.id)))
            row = row._replace(obs={self.id: freeze(obs, self._local)})
        ending = self._cut_short(row, RAISED, self.api.tells_truncation)
        ending.extras["error"] = freeze(Failure(error))
        return self._end(out, ending)

    def step_between_episodes(self, out: ResultsWriter) -> Any:
        ending = self._ending
        if self.phase is ENDED and self._config.auto_reset:
            if type(result := self._reset_env(self._kept_options)) is CoroutineType:
                return then(result, partial(self._begin, out))
            return self._begin(out, result)
        if self.phase is Phase.LOST:
            return self.report_crash(out)
        if self.phase is not ENDED or ending is None:
            raise RuntimeError(f"env {self.id} needs a reset() before step()")
        reward = ending.reward if self._config.replay_rewards else self._no_reward
        return self._add_ending(out, ending._replace(reward=reward, flags=ending.flags | REPLAYED))

    def effect_of(self, verb: Verb, path: str) -> Effect | None:
        """Whether a generic command loads, seeds, resets or steps the env. Only this decides."""
        parent, _, name = path.rpartition(".")
        if verb not in CALLING or name not in get_args(Effect):
            return None
        if parent:
            owner = get_path(self.env, parent) if has_path(self.env, parent) else None
            if not any(owner is layer for layer in layers(self.env)):
                return None
        return name  # type: ignore[return-value]

    def run(self, out: ResultsWriter, command: EnvCommand, effect: Effect | None) -> Any:
        """Run a generic command, and follow its effect on the episode."""
        verb, path, (args, kwargs) = command.verb, command.path, thaw(command.arguments)
        if effect == "step" and self.phase is Phase.LOST:
            raise RuntimeError(f"env {self.id} was rebuilt after a crash, and needs a reset()")
        if path == effect == "reset" or (effect == "load" and has_path(self.env, path)):
            self.phase = Phase.NEEDS_RESET
        own_seed = kwargs.get("seed")
        if path == effect == "reset" and not args and own_seed is None:
            kwargs |= self._apply_seed()
        elif effect == "reset" and own_seed is not None and self._config.isolates_rng:
            seed_global_streams(own_seed, 0)
        follow = partial(self._follow, out, path, effect, args, kwargs, own_seed)
        return then(run(self.env, verb, path, args, kwargs), follow)

    def _follow(
        self,
        out: ResultsWriter,
        path: str,
        effect: Effect | None,
        args: Args,
        kwargs: Kwargs,
        own_seed: Any,
        result: Any,
    ) -> Any:
        if effect == "load":
            self._rebuild_errors.pop(path, None)  # The former game no longer matters.
            self._seed_is_due |= self._dialect.forgets_seed_on_load and self.last_seed is not None
        elif effect == "seed" and (args or kwargs):  # It replaces a seed that was waiting.
            self.last_seed = [*args, *kwargs.values()][0]
            self.seed_is_new, self._seed_is_due = True, False
        elif effect == "reset":
            if own_seed is not None:
                self.last_seed, self.seed_is_new, self._seed_is_due = own_seed, False, False
            if path == "reset":
                self._begin(out, result)
            self.phase = RUNNING  # An inner layer's result need not be the env's, so it has no row.
        elif path == effect == "step":
            self.phase, out.defers_reset = RUNNING, True
            self.record(out, self._read_step(out, result))
        return result

    def rebuild(self, state: EnvState) -> None:
        """Give a new env the settings of one that was lost, and that one's episode to report."""
        for command in state.commands:
            verb, path = command.verb, command.path
            try:
                if verb == "set":  # An earlier one, which this replaced, may have created the name.
                    (value, _), _ = thaw(command.arguments)
                    set_path(self.env, path, value, create=True)
                else:
                    out, effect = ResultsWriter(1, self._local), self.effect_of(verb, path)
                    self._host.awaited(self.run(out, command, effect))
            except Exception as error:
                add_note(error, f"Raised while repeating {path} after a restart.")
                self._rebuild_errors[path] = error
        self.seed(state.seed)
        self._kept_options = state.kept_options
        if state.last is not None:
            self._freeze_reward(thaw(state.last.rewards[0]))  # For the shape of a reward of 0.
            self._ending = self._cut_short(state.last, CRASHED, state.tells_truncation)
            self.phase = ENDED if state.has_ended else Phase.LOST

    def report_crash(self, out: ResultsWriter) -> Any:
        self._raise_rebuild_error()
        if self.phase is not Phase.LOST or self._ending is None:
            raise WorkerDied(f"env {self.id} lost this step with its worker", ids=[self.id])
        return self._end(out, self._ending)

    def _cut_short(self, last: Results, cause: int, tells_truncation: bool) -> Ending:
        """The ending of an episode that has no step after the row `last`."""
        obs, info, extras = last.obs.get(self.id), last.infos.get(self.id, {}), Extras()
        if not tells_truncation:
            info = freeze(thaw(info) | {"TimeLimit.truncated": True}, self._local)
        if self.api.by_agent:
            extras["truncated"] = freeze(dict.fromkeys(thaw(obs), True))
        return Ending(obs, self._no_reward, DONE | TRUNCATED | cause, info, extras)

    def _end(self, out: ResultsWriter, ending: Ending) -> Any:
        self.phase, self._ending = ENDED, ending
        if self._config.auto_reset != "same_step" or out.defers_reset:
            return self._add_ending(out, ending)
        try:
            if type(result := self._reset_env(self._kept_options)) is CoroutineType:
                return self._await_reset(out, ending, result)
            return self._begin_after(out, ending, result)
        except BaseException:
            self._add_ending(out, ending)  # The episode did end, and its reward must not be lost.
            raise

    async def _await_reset(self, out: ResultsWriter, ending: Ending, coroutine: Any) -> None:
        try:
            self._begin_after(out, ending, await coroutine)
        except BaseException:
            self._add_ending(out, ending)
            raise

    def _begin_after(self, out: ResultsWriter, ending: Ending, result: Any) -> None:
        obs, info = self._read_reset(out, result)
        extras = ending.extras | Extras(final_obs=ending.obs, final_info=ending.info)
        out.add(self.id, obs, ending.reward, ending.flags | WAS_RESET, info, extras)
        self.phase, self._ending = RUNNING, None

    def _add_ending(self, out: ResultsWriter, ending: Ending) -> None:
        out.add(self.id, thaw(ending.obs), ending.reward, ending.flags, {}, ending.extras)
        if ending.info:
            out.infos[self.id] = ending.info

    def _begin(self, out: ResultsWriter, result: Any) -> None:
        obs, info = self._read_reset(out, result)
        out.add(self.id, obs, self._no_reward, WAS_RESET, info)
        self.phase, self._ending = RUNNING, None

    def _reset_env(self, options: Frozen) -> Any:
        if self._rebuild_errors:
            self._raise_rebuild_error()
        kwargs = self._apply_seed() if self._seed_is_due else {}
        if options is not None:
            kwargs["options"] = thaw(options)
        if self._required is None:
            is_default = type(self._dialect).reset is Dialect.reset
            self._required = required_by_reset(self.env) if is_default else {}
        return self._dialect.reset(self.env, **self._required | kwargs)

    def _apply_seed(self) -> Kwargs:
        """Seed the env if that is due, or return the argument with which its `reset` will."""
        if self.last_seed is None or not self._seed_is_due:
            return {}
        self.seed_streams_if_due()
        route = self._dialect.seeded_by(self.env)
        if route == "seed":
            try:
                self._host.awaited(get_path(self.env, "seed")(self.last_seed))
            except NotImplementedError:
                self.unseedable = True
        return {"seed": self.last_seed} if route == "reset" else {}

    def _read_reset(self, out: ResultsWriter, result: Any) -> tuple[Any, Any]:
        obs, info = self._dialect.read_reset(self.env, result)
        if self.seed_is_new or self._seed_is_due:
            self.seed_is_new, self._seed_is_due, out.needs_report = False, False, True
        if self.api.name is None:
            self._learn_dialect(out)
        return obs, info

    def _learn_dialect(self, out: ResultsWriter) -> None:
        assert isinstance(self._dialect, Undecided)
        self._use_dialect(self._dialect.found or self._dialect)
        out.needs_report = True

    def _use_dialect(self, dialect: Dialect) -> None:
        kind = type(dialect)
        is_native = kind.step is Dialect.step and kind.read_step is Dialect.read_step
        self._dialect, self.api, self.is_native = dialect, api_of(dialect, self.env), is_native

    def _read_flags(self, terminated: Any, truncated: Any) -> tuple[int, Extras]:
        if self.api.by_agent:
            return 0 if self.env.agents else DONE, Extras(
                terminated=freeze({a: bool(flag) for a, flag in terminated.items()}, self._local),
                truncated=freeze({a: bool(flag) for a, flag in truncated.items()}, self._local),
            )
        if isinstance(terminated, (list, tuple, np.ndarray)):  # An old multi-agent env.
            if not np.logical_or(terminated, truncated).all():
                return 0, {}
            terminated, truncated = np.all(terminated), np.any(truncated)
        return _FLAGS[bool(terminated), bool(truncated)], {}

    def _freeze_reward(self, reward: Any) -> Frozen:
        if not self.api.by_agent:
            try:
                shape = np.asarray(reward, np.float64).shape
            except (TypeError, ValueError):
                raise TypeError(f"the reward must be a number, not {reward!r:.80}") from None
            if shape:  # One for each agent: `rewards` keeps that shape through a reset.
                self._no_reward = np.zeros(shape).tolist()
        return freeze(reward, self._local)

    def _raise_rebuild_error(self) -> None:
        for error in self._rebuild_errors.values():
            self._rebuild_errors, self.phase = {}, Phase.NEEDS_RESET
            raise error
