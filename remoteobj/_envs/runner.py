"""One env and the state of its episode. Replay and auto-reset live here and nowhere else."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from types import CoroutineType, SimpleNamespace
from typing import Any

import numpy as np

from remoteobj._envs.awaiting import settled, then
from remoteobj._envs.detection import Undecided, api_of, dialect_of
from remoteobj._envs.dialects import Dialect, DropInGymnasium, Transition, check_flags, expect
from remoteobj._envs.global_rng import IsolatedStreams, Streams
from remoteobj._envs.seeding import Seeder
from remoteobj._envs.signatures import required_by_reset
from remoteobj._envs.soft_limit import Limit, SoftLimiter
from remoteobj._envs.writer import RowWriter, as_dict
from remoteobj._errors import WorkerDied
from remoteobj._host.host import Host
from remoteobj._host.live import Outcome
from remoteobj._host.paths import get_path, has_path, layers, set_path
from remoteobj._host.verbs import CALLING, Args, Kwargs, Verb, describe, run
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.loop import add_row
from remoteobj._step.messages import (
    EFFECTS,
    Api,
    Effect,
    Ending,
    EnvCommand,
    EnvState,
    Phase,
    Progress,
    thaw_arguments,
)
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer
from remoteobj._step.records import RecordForm
from remoteobj._step.rows import (
    CRASHED,
    DONE,
    RAISED,
    REPLAYED,
    REWARD_TYPES,
    ROW,
    SECONDS_AT,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
    Extras,
    Row,
    Rows,
)
from remoteobj._system.root_seeds import Seeds
from remoteobj._wire.exceptions import Failure, add_note

log = logging.getLogger("remoteobj")


@dataclass(frozen=True)
class EnvConfig:
    auto_reset: str | None
    replay_rewards: bool
    dialect: type[Dialect] | None
    seeds_globals: bool = False  # Whether an env's seed also seeds the global streams that it uses.
    isolates_rng: bool = False
    # From these, isolated streams begin. With `None`, they begin from those of the worker.
    stream_roots: Seeds | None = None
    truncates_on_error: bool = False
    reports_broken_envs: bool = False  # Whether an env that keeps failing gets a new worker.
    soft_timeout: float = math.inf
    recycle_after: int | None = None
    in_caller: bool = False
    returns_references: bool = False  # Whether generic commands return the envs' own objects.


NEEDS_RESET, RUNNING, ENDING, ENDED = Phase  # Looking a member up is slow.
_NUMBERS = frozenset(REWARD_TYPES)
_BOOLS = frozenset([bool, np.bool_])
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

    def __init__(
        self,
        env: Any,
        env_id: int,
        row: memoryview,
        config: EnvConfig,
        host: Host,
        streams: IsolatedStreams | None,
        limiter: SoftLimiter,
        is_first: bool,
    ) -> None:
        self.env, self.id, self.phase = env, env_id, NEEDS_RESET
        self.row, self.floats, self.integers = row, row.cast("d"), row.cast("q")
        row[:] = Row(env=env_id).pack()
        self.plain_env: Any = None  # For these, see `_step/loop_py.py`.
        self.info_form: RecordForm | None = None
        self._reset_info_form: RecordForm | None = None  # A reset's info is often of another form.
        self.latest: tuple[Rows, ObsBuffer | None] | None = None  # To repeat if a step raises.
        self._config, self._host, self._local = config, host, config.in_caller
        self.streams: Streams | None = None  # Its own global ones, which the shard gives it.
        self._streams = streams
        self._limiter = limiter
        self._is_limited = config.soft_timeout < math.inf
        seeds_globals = is_first and config.seeds_globals and not config.in_caller
        self.seeder = Seeder(
            env, streams if config.seeds_globals else None, env_id if seeds_globals else None
        )
        self.context: Context | None = None
        self._kept_options: Frozen = None
        self._required: dict[str, None] | None = None  # Arguments of `reset`, once known.
        self._rebuild_errors: dict[str, Exception] = {}  # By the topic of a setting.
        self._beginning: Effect | None = None  # A "load" or "reset" that has not succeeded yet.
        self._has_failed = False  # A step or a reset has raised since its last good reset.
        self._ending: Ending | None = None  # To report if ENDING, or to replay if ENDED.
        self._no_reward: Frozen = 0.0
        self._use_dialect(dialect_of(env, config.dialect))
        if isinstance(self._dialect, DropInGymnasium):  # The env may be in mid-episode.
            self._enter(RUNNING)

    def own_context(self, given: Context | None = None) -> Context:
        """Once it is known to be async, all of an env's code runs in a context of its own."""
        if self.context is None:
            self.context = copy_context() if given is None else given
            vars(self)["step"] = partial(self.enter, self.step)  # So that no other env pays.
            self._use_dialect(self._dialect)
        return self.context

    def enter(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.context is None else self.context.run(function, *args)

    def seed(self, seed: int | None) -> None:
        self.seeder.keep(seed, self._dialect)

    def reseed(self, seed: int | None) -> Any:
        return None if seed is None else self.seeder.seed_now(seed, self._dialect)

    def reset(self, out: RowWriter, options: Frozen, keep: bool) -> Any:
        self._enter(NEEDS_RESET)
        self._kept_options = options if keep else None
        return then(self._reset_env(options), partial(self._begin, out))

    def step(self, out: RowWriter, action: Any) -> Any:
        """What the loop does for a `plain_env`, and all that it does not."""
        if self.phase is ENDED and self._config.auto_reset:
            if type(result := self._reset_env(self._kept_options)) is CoroutineType:
                return then(result, partial(self._begin, out))
            return self._begin(out, result)
        if self.phase is not RUNNING and not self._go_past_ending():
            return self._give_ending(out)
        start = perf_counter()
        try:
            result = self._step_env(action)
        except BaseException as error:
            return self._truncate(out, error)
        self.floats[SECONDS_AT] += perf_counter() - start
        return self.record(out, result)

    async def _await_step(self, out: RowWriter, coroutine: Any) -> None:
        start = perf_counter()
        try:
            result = await coroutine
        except BaseException as error:
            await settled(self._truncate(out, error))
        else:
            self.floats[SECONDS_AT] += perf_counter() - start
            await settled(self.record(out, result))

    def record(self, out: RowWriter, result: Any) -> Any:
        """Follow a step, whatever it returned."""
        if type(result) is CoroutineType:
            return self._await_step(out, result)
        if not self._is_native or type(result) is not tuple or len(result) != 5:
            result = self._read_step(out, result)
        obs, reward, terminated, truncated, info = result
        if type(terminated) is not bool or type(truncated) is not bool:
            flags, extras = self._read_flags(terminated, truncated)
        else:
            flags, extras = _FLAGS[terminated, truncated], {}
        if flags & DONE:
            self._enter(ENDED)
        if type(reward) not in _NUMBERS:
            reward = self._freeze_reward(reward)
        if flags & DONE and self._config.auto_reset != "next_step":
            # Copied first: it will be replayed, or the env may reuse these objects in reset().
            obs, info = freeze(obs, self._local), freeze(as_dict(info), self._local)
            return self._end(out, Ending(obs, reward, flags, info, extras))
        return self._add(out, obs, reward, flags, info, extras)

    def resume(self, out: RowWriter) -> Any:
        """Answer for a step that was lost with the former worker."""
        self._raise_rebuild_error()
        if self.phase is not ENDING:
            raise WorkerDied(f"env {self.id} lost this step with its worker", ids=[self.id])
        return self._give_ending(out)

    def effect_of(self, verb: Verb, path: str) -> Effect | None:
        """Whether a generic command loads, seeds, resets or steps the env. Only this decides."""
        parent, _, name = path.rpartition(".")
        if verb not in CALLING or name not in EFFECTS:
            return None
        if parent:
            owner = get_path(self.env, parent) if has_path(self.env, parent) else None
            if not any(owner is layer for layer in layers(self.env)):
                return None
        return name  # type: ignore[return-value]

    def run(self, out: RowWriter, command: EnvCommand, effect: Effect | None) -> Any:
        """Run a generic command, and follow its effect on the episode."""
        verb, path = command.verb, command.path
        args, kwargs = thaw_arguments(command.arguments)
        if effect == "step" and self.phase is ENDING:
            raise RuntimeError(f"env {self.id} was rebuilt after a crash, and needs a reset()")
        if path == effect == "reset" or (effect == "load" and has_path(self.env, path)):
            self._enter(NEEDS_RESET)
            self._beginning = effect
        if effect and self._streams:
            self._streams.include_torch()
        own_seed = kwargs.get("seed")
        seeding = {}
        if path == effect == "reset" and not args and own_seed is None:
            seeding = self.seeder.apply(self._dialect)
        elif effect == "reset" and own_seed is not None and self._streams:
            self.seeder.seed_streams(own_seed)
        limited = self._limited(run, describe(verb, path), command.soft_timeout)
        if effect and verb == "invoke":  # A wrapper's plain method may return the env's coroutine.
            verb = "invoke_async"

        def run_with(seed_argument: Kwargs) -> Any:
            kwargs.update(seed_argument)
            return limited(self.env, verb, path, args, kwargs)

        result = then(seeding, run_with)
        return then(result, partial(self._follow, out, path, effect, args, kwargs, own_seed))

    def _follow(
        self,
        out: RowWriter,
        path: str,
        effect: Effect | None,
        args: Args,
        kwargs: Kwargs,
        own_seed: Any,
        result: Any,
    ) -> Any:
        value = result.box[0] if type(result) is Outcome else result
        if effect == "load":
            self._beginning = None
            self._rebuild_errors.pop(path, None)  # The former game no longer matters.
            if self._dialect.forgets_seed_on_load:
                self.seeder.note_forgotten()
        elif effect == "seed" and (args or kwargs):
            self.seeder.note_given([*args, *kwargs.values()][0], is_new=True)
        elif effect == "reset":
            if own_seed is not None:
                self.seeder.note_given(own_seed, is_new=False)
            if path == "reset":
                self._begin(out, value)
            self._enter(RUNNING)  # An inner layer's result need not be the env's, so it has no row.
        elif path == effect == "step":
            self._enter(RUNNING)
            out.holds_endings = True  # The user resets it, or else the next step does.
            self.record(out, value)
            if self.phase is ENDING and (ending := self._ending):
                self._enter(ENDED, ending)
                self._add_ending(out, ending)
        return result

    def abandon_episode(self) -> None:
        self._enter(NEEDS_RESET)

    def renumber(self, env_id: int) -> None:
        self.id = env_id
        if self.seeder.streams_key is not None:
            self.seeder.streams_key = env_id

    def progress(self) -> Progress:
        return Progress(self.phase, self._ending, self._kept_options, self.floats[SECONDS_AT])

    def take_over(self, state: EnvState) -> None:
        """From another env. Unless this is its copy, `repeat` and `carry_on` follow."""
        self.latest, self.row[:] = (state.latest, None), state.latest.data
        self._use_dialect(self._dialect)

    def repeat(self, command: EnvCommand | None) -> Any:
        """Apply one remembered setting to a rebuilt env. `None` pads a shard's shorter lists."""
        if command is None:
            return None
        if command.verb == "set":  # An earlier one, now forgotten, may have created the name.
            (value, _), _ = thaw(command.arguments)
            set_path(self.env, command.path, value, create=True)
            return self._note_repeated(command, None)
        effect = self.effect_of(command.verb, command.path)
        result = self.run(RowWriter(self._local), command, effect)
        return then(result, partial(self._note_repeated, command))

    def _note_repeated(self, command: EnvCommand, _result: Any) -> None:
        # An earlier setting that this one overwrites may have needed a game that is gone.
        self._rebuild_errors.pop(command.topic, None)

    def note_rebuild_error(self, command: EnvCommand, error: Exception) -> None:
        add_note(error, f"Raised while repeating {command.path} after a restart.")
        self._rebuild_errors[command.topic] = error

    def note_error(self) -> bool:
        """Follow a command that has failed, and return whether the env is broken.

        It is broken if it cannot begin an episode, after a step or a reset has already failed.
        """
        beginning = self._beginning
        self._beginning = None
        is_broken = self._has_failed and beginning is not None
        if beginning == "reset":
            self._has_failed = True
        return is_broken

    def carry_on(self, state: EnvState) -> None:
        if state.progress is None:
            return
        self.seed(state.seed)
        if self._streams and state.seed is not None:  # Or they would repeat the former env's.
            self._streams.seed(state.seed)
        phase, ending, self._kept_options, seconds = state.progress
        self.floats[SECONDS_AT] = max(self.floats[SECONDS_AT], seconds)
        self._freeze_reward(state.latest.own_rewards()[0])  # For the shape of a reward of 0.
        if phase is RUNNING:  # Its episode was lost with its process.
            phase, ending = ENDING, self._cut_short(state.latest, CRASHED, state.tells_truncation)
            ending.extras["crash"] = state.crash
        self._enter(phase, ending)

    def _enter(self, phase: Phase, ending: Ending | None = None) -> None:
        is_plain = phase is RUNNING and self._is_plain
        self.phase, self._ending, self.plain_env = phase, ending, self._plain if is_plain else None

    def _go_past_ending(self) -> bool:
        """A drop-in does not replay an ending, unless the env was lost with its worker."""
        if self.phase is not ENDED or not isinstance(self._dialect, DropInGymnasium):
            return False
        if self._ending and self._ending.flags & CRASHED:
            return False
        self._enter(RUNNING)
        return True

    def _give_ending(self, out: RowWriter) -> Any:
        if (ending := self._ending) is None:
            raise RuntimeError(f"env {self.id} needs a reset() before step()")
        if self.phase is ENDING:
            if ending.flags & CRASHED:
                self._raise_rebuild_error()
            return self._end(out, ending)
        reward = ending.reward if self._config.replay_rewards else self._no_reward
        return self._add_ending(out, ending._replace(reward=reward, flags=ending.flags | REPLAYED))

    def _truncate(self, out: RowWriter, error: BaseException) -> Any:
        # After a reset through an inner layer, it may have no row to repeat.
        if not self._config.truncates_on_error or self.latest is None:
            raise error
        if self._host.is_from_outside(error):
            raise error
        log.warning("step() of env %d raised, so its episode is truncated", self.id, exc_info=error)
        self._has_failed = True
        rows, buffer = self.latest
        last = rows.only(self.id)
        if buffer and (slot := last.row(self.id).slot) != NO_SLOT:
            obs = buffer.read_one(slot, self.id, thaw(last.obs.get(self.id)))
            last = last._replace(obs={self.id: freeze(obs, self._local)})
        ending = self._cut_short(last, RAISED, self.api.tells_truncation)
        ending.extras["error"] = freeze(Failure(error))
        return self._end(out, ending)

    def _cut_short(self, last: Rows, cause: int, tells_truncation: bool) -> Ending:
        """The ending of an episode that has no step after `last`."""
        obs, info, extras = last.obs.get(self.id), last.infos.get(self.id, {}), Extras()
        if not tells_truncation:
            info = freeze(thaw(info) | {"TimeLimit.truncated": True}, self._local)
        if self.api.by_agent:
            extras["truncated"] = freeze(dict.fromkeys(thaw(obs), True))
        return Ending(obs, self._no_reward, DONE | TRUNCATED | cause, info, extras)

    def _end(self, out: RowWriter, ending: Ending) -> Any:
        if out.holds_endings:
            return self._enter(ENDING, ending)
        self._enter(ENDED, ending)
        if self._config.auto_reset != "same_step":
            return self._add_ending(out, ending)
        try:
            if type(result := self._reset_env(self._kept_options)) is CoroutineType:
                return self._await_reset(out, ending, result)
            return self._begin(out, result, ending)
        except BaseException:
            self._add_ending(out, ending)  # The episode did end, and its reward must not be lost.
            raise

    async def _await_reset(self, out: RowWriter, ending: Ending, coroutine: Any) -> None:
        try:
            self._begin(out, await coroutine, ending)
        except BaseException:
            self._add_ending(out, ending)
            raise

    def _begin(self, out: RowWriter, result: Any, ending: Ending | None = None) -> None:
        """Add the first result of an episode, which may share its row with the last's `ending`."""
        if not self._is_native or type(result) is not tuple or len(result) != 2:
            result = self._dialect.read_reset(self.env, result)
        obs, info = result
        self._beginning = None
        self._has_failed = False
        if self.seeder.is_new or self.seeder.is_due:
            self.seeder.is_new, self.seeder.is_due, out.needs_report = False, False, True
        if self.api.name is None:
            self._learn_dialect(out)
        step_info_form = self.info_form
        self.info_form = self._reset_info_form
        if ending is None:
            self._add(out, obs, self._no_reward, WAS_RESET, info)
        else:
            extras = ending.extras | Extras(final_obs=ending.obs, final_info=ending.info)
            self._add(out, obs, ending.reward, ending.flags | WAS_RESET, info, extras)
        self._reset_info_form = self.info_form
        self.info_form = step_info_form
        out.episodes_begun += 1
        self._enter(RUNNING)

    def _add_ending(self, out: RowWriter, ending: Ending) -> None:
        self._add(out, thaw(ending.obs), ending.reward, ending.flags, {}, ending.extras)
        if ending.info:
            out.infos[self.id] = ending.info

    def _add(
        self, out: RowWriter, obs: Any, reward: Any, flags: int, info: Any, extras: Any = None
    ) -> None:
        """`reward` is a number, or else frozen."""
        info = info if type(info) is dict else as_dict(info)
        if not add_row(out, self, obs, reward, flags, info):
            reward = freeze(reward, self._local) if type(reward) in _NUMBERS else reward
            add_row(out, self, obs, _as_float(reward), flags, info)
            extras = (extras or {}) | {"reward": reward}
        out.added[self.id] = True
        if extras:
            out.extras[self.id] = extras

    def _reset_env(self, options: Frozen) -> Any:
        if self._rebuild_errors:
            self._raise_rebuild_error()
        self._beginning = "reset"
        if self._streams:
            self._streams.include_torch()
        if self.seeder.is_due:
            return then(self.seeder.apply(self._dialect), partial(self._call_reset, options))
        return self._call_reset(options, {})

    def _call_reset(self, options: Frozen, kwargs: Kwargs) -> Any:
        if options is not None:
            kwargs["options"] = thaw(options)
        if self._required is None:
            is_default = type(self._dialect).reset is Dialect.reset
            self._required = required_by_reset(self.env) if is_default else {}
        if self._is_plain and not (kwargs or self._required or self._is_limited):
            return self.env.reset()
        reset = partial(self._dialect.reset, self.env, **self._required | kwargs)
        return self._limited(reset, "reset()", self._config.soft_timeout)()

    def _limited(self, function: Callable[..., Any], name: str, seconds: float) -> Any:
        """`function`, with a soft timeout."""
        if seconds == math.inf:
            return function
        return partial(self._limiter.run, Limit(self.id, name, seconds), function)

    def _read_step(self, out: RowWriter, result: Any) -> Transition:
        transition = tuple(self._dialect.read_step(self.env, result))
        if self.api.name is None:
            self._learn_dialect(out)
        return expect(self._dialect, transition, 5, "step")  # type: ignore[no-any-return]

    def _learn_dialect(self, out: RowWriter) -> None:
        assert isinstance(self._dialect, Undecided)
        self._use_dialect(self._dialect.found or self._dialect)
        out.needs_report = True

    def _use_dialect(self, dialect: Dialect) -> None:
        kind, self._dialect, self.api = type(dialect), dialect, api_of(dialect, self.env)
        row = Row(*ROW.unpack(self.row))
        self.row[:] = row._replace(reward_is_total=bool(dialect.reward_is_total)).pack()
        methods = "step", "read_step", "reset", "read_reset"
        self._is_native = all(getattr(kind, name) is getattr(Dialect, name) for name in methods)
        needs_runner = self._config.truncates_on_error or self.context is not None
        self._is_plain = self._is_native and not needs_runner
        step = partial(dialect.step, self.env)
        self._step_env = self._limited(step, "step()", self._config.soft_timeout)
        self._plain = SimpleNamespace(step=self._step_env) if self._is_limited else self.env
        self._enter(self.phase, self._ending)

    def _read_flags(self, terminated: Any, truncated: Any) -> tuple[int, Extras]:
        if self.api.by_agent:
            return 0 if self.env.agents else DONE, Extras(
                terminated=freeze({a: bool(flag) for a, flag in terminated.items()}, self._local),
                truncated=freeze({a: bool(flag) for a, flag in truncated.items()}, self._local),
            )
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            check_flags(self._dialect, terminated, truncated)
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
        if not self._rebuild_errors:
            return
        first, *others = self._rebuild_errors.values()
        for other in others[:3]:
            add_note(first, f"Another setting could not be repeated either: {other!r:.200}")
        self._rebuild_errors = {}
        self._enter(NEEDS_RESET)
        raise first


def _as_float(frozen: Frozen) -> float:
    """What a reward adds to the return. That of several agents is their sum."""
    reward = thaw(frozen)
    try:
        values = [*reward.values()] if type(reward) is dict else reward
        return float(np.sum(np.asarray(values, float)))
    except (OverflowError, TypeError, ValueError):
        return math.nan
