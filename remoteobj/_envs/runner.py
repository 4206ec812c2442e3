"""One env and the state of its episode. Replay and auto-reset live here and nowhere else.

An env is always in one `Phase`:

    NEEDS_RESET ── reset ──> RUNNING ── a step that is done ──> ENDED ── any reset ──> RUNNING
                                └── crash, recycling ──> ENDING ──┘ once a row has said so

What a step does depends on that phase:

    RUNNING       It steps the env. With "same_step", an ending is followed by a reset at once.
    ENDING        It reports the ending that is waiting, as if the step had just ended the episode.
    ENDED         With auto-reset, it resets the env. Otherwise it replays the ending.
    NEEDS_RESET   It raises.

Most steps never come here: `_step/loop_py.py` steps a `plain_env` by itself, and calls the runner
only for what is unusual. `commands.py` and `takeover.py` also move an env between phases.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from types import CoroutineType, SimpleNamespace
from typing import Any

import numpy as np

from remoteobj._envs.awaiting import await_if_needed, then
from remoteobj._envs.config import EnvConfig
from remoteobj._envs.detection import Undecided, api_of, dialect_of
from remoteobj._envs.dialects import Dialect, DropInGymnasium, Transition, check_flags, expect
from remoteobj._envs.global_rng import IsolatedStreams, Streams
from remoteobj._envs.seeding import Seeder
from remoteobj._envs.signatures import required_by_reset
from remoteobj._envs.soft_limit import SoftLimiter
from remoteobj._envs.writer import RowWriter, as_dict
from remoteobj._host.host import Host
from remoteobj._host.verbs import Kwargs
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.loop import add_row
from remoteobj._step.messages import Api, Effect, Ending, Phase
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer
from remoteobj._step.records import Form
from remoteobj._step.rows import (
    CRASHED,
    DONE,
    IS_TOTAL_AT,
    RAISED,
    REPLAYED,
    REWARD_TYPES,
    SECONDS_AT,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
    Extras,
    Row,
    Rows,
)
from remoteobj._wire.exceptions import Failure, add_note

log = logging.getLogger("remoteobj")

NEEDS_RESET, RUNNING, ENDING, ENDED = Phase  # Hot path: looking up a member of an enum is slow.

_NUMBERS = frozenset(REWARD_TYPES)
_BOOLS = frozenset([bool, np.bool_])
_FLAGS = {  # By `terminated` and `truncated`.
    (False, False): 0,
    (True, False): DONE | TERMINATED,
    (False, True): DONE | TRUNCATED,
    (True, True): DONE | TERMINATED | TRUNCATED,
}
_DIALECT_METHODS = "step", "read_step", "reset", "read_reset"
_MOST_ERRORS_MENTIONED = 3


class EnvRunner:
    """Resets and steps one env, whatever its API.

    Each method that gives the env a new row adds it to `out`. For an async env, such a method
    returns a coroutine that will do so: see `awaiting.py`.

    Args:
        env: The user's env.
        env_id: Its id in the whole batch.
        row: The memory for its latest packed `Row`.
        config: The batch's options.
        host: The host of its shard.
        isolation: The shard's isolated random streams, with `isolate_rng`.
        limiter: The shard's enforcer of soft timeouts.
        is_first: Whether it is the first env of its shard.
    """

    # `use_dialect` sets these.
    dialect: Dialect
    api: Api
    _is_native: bool  # The dialect calls the env and reads its results just as Gymnasium's does.
    _is_plain: bool  # It is native, and nothing else needs the runner during an ordinary step.
    _step_env: Callable[[Any], Any]  # Steps the env by its dialect, within any soft timeout.
    _env_for_loop: Any  # What `plain_env` is, whenever it is not `None`.

    def __init__(
        self,
        env: Any,
        env_id: int,
        row: memoryview,
        config: EnvConfig,
        host: Host,
        isolation: IsolatedStreams | None,
        limiter: SoftLimiter,
        is_first: bool,
    ) -> None:
        self.env = env
        self.id = env_id
        self.isolation = isolation
        self.limiter = limiter
        self._config = config
        self._host = host
        self._is_local = config.in_caller
        self._has_soft_timeout = config.soft_timeout < math.inf

        # The loop reads these: see `Runner` in `_step/loop_py.py`.
        row[:] = Row(env=env_id).pack()
        self.row = row
        self.floats = row.cast("d")
        self.integers = row.cast("q")
        self.plain_env: Any = None
        self.info_form: Form | None = None
        self.streams: Streams | None = None  # The shard sets this.

        # The episode. Only `set_phase` changes the first two.
        self.phase = NEEDS_RESET
        self.ending: Ending | None = None  # To report if ENDING, or to replay if ENDED.
        self.kept_options: Frozen = None  # For automatic resets.
        # The rows with its latest result, and their buffer. A step that raises repeats that result.
        self.latest: tuple[Rows, ObsBuffer | None] | None = None
        self._zero_reward: Frozen = 0.0  # In the shape of the env's rewards.
        self._reset_info_form: Form | None = None  # It often differs from a step's.
        self._required: dict[str, None] | None = None  # Arguments of `reset`, once they are known.

        # Failures.
        self.attempt: Effect | None = None  # A "load" or "reset" that has not succeeded yet.
        self._has_failed = False  # A step or a reset has raised since the last good reset.
        # By topic, the errors of settings that could not be repeated after a restart. The env's
        # next reset raises them.
        self.rebuild_errors: dict[str, Exception] = {}

        seeds_process = is_first and config.seeds_globals and not config.in_caller
        self.seeder = Seeder(
            env,
            isolation=isolation if config.seeds_globals else None,
            process_key=env_id if seeds_process else None,
        )
        self.context: Context | None = None  # See `own_context`.
        self.use_dialect(dialect_of(env, config.dialect))
        if isinstance(self.dialect, DropInGymnasium):  # The env may be in mid-episode.
            self.set_phase(RUNNING)

    def set_phase(self, phase: Phase, ending: Ending | None = None) -> None:
        # Ctrl-C: no call may come between these stores, or the loop could step an ended env.
        self.phase = phase
        self.ending = ending
        self.plain_env = self._env_for_loop if phase is RUNNING and self._is_plain else None

    def use_dialect(self, dialect: Dialect) -> None:
        """Talk to the env in `dialect`. Call this again if the env's id, row or context changes."""
        config = self._config
        api = api_of(dialect, self.env)
        is_native = all(
            getattr(type(dialect), name) is getattr(Dialect, name) for name in _DIALECT_METHODS
        )
        is_total = bool(dialect.reward_is_total)
        unlimited_step = partial(dialect.step, self.env)
        step = self.limiter.limited(unlimited_step, self.id, "step()", config.soft_timeout)
        env_for_loop = SimpleNamespace(step=step) if self._has_soft_timeout else self.env

        # Ctrl-C: no call may come between these stores, or they would be of two dialects.
        self.dialect = dialect
        self.api = api
        self.row[IS_TOTAL_AT] = is_total
        self._is_native = is_native
        self._is_plain = is_native and not config.truncates_on_error and self.context is None
        self._step_env = step
        self._env_for_loop = env_for_loop
        self.set_phase(self.phase, self.ending)

    def own_context(self, given: Context | None = None) -> Context:
        """Return the env's own `Context`. If it has none yet, it gets `given` or else a new one.

        Once an env is known to be async, all its code runs in that context, as if in one task.
        """
        if self.context is None:
            self.context = copy_context() if given is None else given
            # Hot path: this replaces `step` on the instance, so that other envs need no check.
            run_in_context: Callable[..., Any] = self.context.run
            vars(self)["step"] = partial(run_in_context, self.step)
            self.use_dialect(self.dialect)
        return self.context

    # Resetting.

    def reset(self, out: RowWriter, options: Frozen, keep_options: bool) -> Any:
        """Begin an episode because the user has asked for one."""
        self.set_phase(NEEDS_RESET)
        self.kept_options = options if keep_options else None
        return then(self._reset_env(options), partial(self.record_reset, out))

    def record_reset(self, out: RowWriter, result: Any, ending: Ending | None = None) -> None:
        """Add the row for what the env's `reset` has returned.

        With "same_step", that row also reports the `ending` of the last episode.
        """
        if not self._is_native or type(result) is not tuple or len(result) != 2:
            result = self.dialect.read_reset(self.env, result)
        obs, info = result
        self.attempt = None
        self._has_failed = False
        seeder = self.seeder
        if seeder.is_new or seeder.is_due:
            # Ctrl-C: no call may come between using up the seed and having that reported.
            seeder.is_new = False
            seeder.is_due = False
            out.needs_report = True
        if self.api.name is None:
            self._learn_dialect(out)

        step_info_form = self.info_form
        self.info_form = self._reset_info_form
        if ending is None:
            self._add_row(out, obs, self._zero_reward, WAS_RESET, info)
        else:
            extras = ending.extras | Extras(final_obs=ending.obs, final_info=ending.info)
            self._add_row(out, obs, ending.reward, ending.flags | WAS_RESET, info, extras)
        self._reset_info_form = self.info_form
        self.info_form = step_info_form
        out.episodes_begun += 1
        self.set_phase(RUNNING)

    def _reset_env(self, options: Frozen) -> Any:
        """Seed the env if that is due, and return what its `reset` returns."""
        if self.rebuild_errors:
            self.raise_rebuild_errors()
        self.attempt = "reset"
        if self.isolation:
            self.isolation.include_torch()
        if self.seeder.is_due:
            seed_argument = self.seeder.seed_for_reset(self.dialect)
            return then(seed_argument, partial(self._call_reset, options))
        return self._call_reset(options, {})

    def _call_reset(self, options: Frozen, kwargs: Kwargs) -> Any:
        if options is not None:
            kwargs["options"] = thaw(options)
        if self._required is None:
            has_default_reset = type(self.dialect).reset is Dialect.reset
            self._required = required_by_reset(self.env) if has_default_reset else {}
        if self._is_plain and not (kwargs or self._required or self._has_soft_timeout):
            return self.env.reset()  # Hot path: most automatic resets.
        kwargs = self._required | kwargs
        reset = partial(self.dialect.reset, self.env, **kwargs)
        limited_reset = self.limiter.limited(reset, self.id, "reset()", self._config.soft_timeout)
        return limited_reset()

    # Stepping.

    def step(self, out: RowWriter, action: Any) -> Any:
        """Take one step of the batch in this env, whatever its phase."""
        if self.phase is ENDED:
            if self._config.auto_reset:
                result = self._reset_env(self.kept_options)
                if type(result) is CoroutineType:
                    return then(result, partial(self.record_reset, out))
                return self.record_reset(out, result)
            if self._steps_past_ending():
                self.set_phase(RUNNING)
        if self.phase is not RUNNING:
            return self.report_ending(out)
        start = perf_counter()
        try:
            result = self._step_env(action)
        except BaseException as error:
            return self._truncate_or_raise(out, error)
        self.floats[SECONDS_AT] += perf_counter() - start
        return self.record(out, result)

    def record(self, out: RowWriter, result: Any) -> Any:
        """Add the row for what the env's `step` has returned, whatever that is."""
        if type(result) is CoroutineType:
            return self._await_step(out, result)
        if not self._is_native or type(result) is not tuple or len(result) != 5:
            result = self._read_step(out, result)
        obs, reward, terminated, truncated, info = result
        if type(terminated) is bool and type(truncated) is bool:
            flags = _FLAGS[terminated, truncated]
            extras: Extras = {}
        else:
            flags, extras = self._read_flags(terminated, truncated)
        if flags & DONE:
            self.set_phase(ENDED)  # Now, in case the result cannot be frozen.
        if type(reward) not in _NUMBERS:
            reward = self.freeze_reward(reward)
        if flags & DONE and self._config.auto_reset != "next_step":
            # These will be replayed, or else the env may reuse the objects in its `reset`.
            obs = freeze(obs, self._is_local)
            info = freeze(as_dict(info), self._is_local)
            return self._end_episode(out, Ending(obs, reward, flags, info, extras))
        return self._add_row(out, obs, reward, flags, info, extras)

    async def _await_step(self, out: RowWriter, coroutine: Any) -> None:
        start = perf_counter()
        try:
            result = await coroutine
        except BaseException as error:
            await await_if_needed(self._truncate_or_raise(out, error))
        else:
            self.floats[SECONDS_AT] += perf_counter() - start
            await await_if_needed(self.record(out, result))

    def _steps_past_ending(self) -> bool:
        """A drop-in does not replay an ending, unless the env was lost with its worker."""
        return isinstance(self.dialect, DropInGymnasium) and not self.is_blank()

    def is_blank(self) -> bool:
        """Whether the env was rebuilt after a crash, and has not been reset since."""
        return bool(self.ending and self.ending.flags & CRASHED)

    # Endings.

    def replays_endings(self) -> bool:
        """Whether a step leaves the env alone once its episode has ended."""
        return not self._config.auto_reset and not isinstance(self.dialect, DropInGymnasium)

    def report_ending(self, out: RowWriter) -> Any:
        """Answer a step without calling the env: report the ending that waits, or replay it."""
        ending = self.ending
        if ending is None:
            raise RuntimeError(f"env {self.id} needs a reset() before step()")
        if self.phase is ENDING:
            if ending.flags & CRASHED:
                self.raise_rebuild_errors()
            return self._end_episode(out, ending)
        return self.add_ending_row(out, self.as_replay(ending))

    def as_replay(self, ending: Ending) -> Ending:
        reward = ending.reward if self._config.replay_rewards else self._zero_reward
        return ending._replace(reward=reward, flags=ending.flags | REPLAYED)

    def add_ending_row(self, out: RowWriter, ending: Ending) -> None:
        self._add_row(out, thaw(ending.obs), ending.reward, ending.flags, {}, ending.extras)
        if ending.info:  # It is frozen already.
            out.infos[self.id] = ending.info

    def cut_short(self, last: Rows, cause: int, tells_truncation: bool) -> Ending:
        """The ending of an episode that has no step after `last`, because it RAISED or CRASHED."""
        obs = last.obs.get(self.id)
        info = last.infos.get(self.id, {})
        extras = Extras()
        if not tells_truncation:
            info = freeze(thaw(info) | {"TimeLimit.truncated": True}, self._is_local)
        if self.api.by_agent:
            extras["truncated"] = freeze(dict.fromkeys(thaw(obs), True))
        return Ending(obs, self._zero_reward, DONE | TRUNCATED | cause, info, extras)

    def _end_episode(self, out: RowWriter, ending: Ending) -> Any:
        if out.defers_endings:
            return self.set_phase(ENDING, ending)
        self.set_phase(ENDED, ending)
        if self._config.auto_reset != "same_step":
            return self.add_ending_row(out, ending)
        try:
            result = self._reset_env(self.kept_options)
            if type(result) is CoroutineType:
                return self._await_same_step_reset(out, ending, result)
            return self.record_reset(out, result, ending)
        except BaseException:
            self.add_ending_row(out, ending)  # The episode did end, and its reward must be kept.
            raise

    async def _await_same_step_reset(self, out: RowWriter, ending: Ending, coroutine: Any) -> None:
        try:
            result = await coroutine
            self.record_reset(out, result, ending)
        except BaseException:
            self.add_ending_row(out, ending)
            raise

    # Failures.

    def _truncate_or_raise(self, out: RowWriter, error: BaseException) -> Any:
        """Follow an `error` from the env's `step`."""
        # After a reset through an inner layer, the env may have no result to repeat.
        if not self._config.truncates_on_error or self.latest is None:
            raise error
        if self._host.is_from_outside(error):
            raise error
        log.warning("step() of env %d raised, so its episode is truncated", self.id, exc_info=error)
        self._has_failed = True
        rows, buffer = self.latest
        last = rows.only(self.id)
        slot = last.row(self.id).slot
        if buffer and slot != NO_SLOT:
            obs = buffer.read_one(slot, self.id, thaw(last.obs.get(self.id)))
            last = last._replace(obs={self.id: freeze(obs, self._is_local)})
        ending = self.cut_short(last, RAISED, self.api.tells_truncation)
        ending.extras["error"] = freeze(Failure(error))
        return self._end_episode(out, ending)

    def record_failure(self) -> bool:
        """Follow a command that has failed, and return whether the env is broken.

        An env is broken if it cannot begin an episode, after a step or a reset has already failed.
        """
        attempt = self.attempt
        self.attempt = None
        is_broken = self._has_failed and attempt is not None
        if attempt == "reset":
            self._has_failed = True
        return is_broken

    def raise_rebuild_errors(self) -> None:
        """If settings could not be repeated after a restart, raise the first error, once."""
        if not self.rebuild_errors:
            return
        first, *others = self.rebuild_errors.values()
        for other in others[:_MOST_ERRORS_MENTIONED]:
            add_note(first, f"Another setting could not be repeated either: {other!r:.200}")
        self.rebuild_errors = {}
        self.set_phase(NEEDS_RESET)
        raise first

    # Reading results, and writing rows.

    def _read_step(self, out: RowWriter, result: Any) -> Transition:
        transition = tuple(self.dialect.read_step(self.env, result))
        if self.api.name is None:
            self._learn_dialect(out)
        return expect(self.dialect, transition, 5, "step")  # type: ignore[no-any-return]

    def _learn_dialect(self, out: RowWriter) -> None:
        """Take over what an `Undecided` dialect has learnt from a result, and tell the caller."""
        assert isinstance(self.dialect, Undecided)
        self.use_dialect(self.dialect.found or self.dialect)
        out.needs_report = True

    def _read_flags(self, terminated: Any, truncated: Any) -> tuple[int, Extras]:
        """The row's flags and extras, for a `terminated` and `truncated` that are not two bools."""
        if self.api.by_agent:
            flags = 0 if self.env.agents else DONE
            return flags, Extras(
                terminated=self._freeze_by_agent(terminated),
                truncated=self._freeze_by_agent(truncated),
            )
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            check_flags(self.dialect, terminated, truncated)
        if isinstance(terminated, (list, tuple, np.ndarray)):  # An old multi-agent env.
            if not np.logical_or(terminated, truncated).all():
                return 0, {}
            terminated = np.all(terminated)
            truncated = np.any(truncated)
        return _FLAGS[bool(terminated), bool(truncated)], {}

    def _freeze_by_agent(self, flags: dict[Any, Any]) -> Frozen:
        return freeze({agent: bool(flag) for agent, flag in flags.items()}, self._is_local)

    def freeze_reward(self, reward: Any) -> Frozen:
        """Check and freeze a reward that may not be a number. A reward of 0 takes its shape."""
        if not self.api.by_agent:
            try:
                shape = np.asarray(reward, np.float64).shape
            except (TypeError, ValueError):
                raise TypeError(f"the reward must be a number, not {reward!r:.80}") from None
            if shape:  # It has one for each agent, and `rewards` keeps that shape through a reset.
                self._zero_reward = np.zeros(shape).tolist()
        return freeze(reward, self._is_local)

    def _add_row(
        self,
        out: RowWriter,
        obs: Any,
        reward: Any,
        flags: int,
        info: Any,
        extras: Extras | None = None,
    ) -> None:
        """`reward` is a number, or else frozen."""
        if type(info) is not dict:
            info = as_dict(info)
        if not add_row(out, self, obs, reward, flags, info):  # A float cannot stand for the reward.
            if type(reward) in _NUMBERS:
                reward = freeze(reward, self._is_local)
            add_row(out, self, obs, _as_float(reward), flags, info)
            extras = (extras or Extras()) | Extras(reward=reward)
        out.added.add(self.id)
        if extras:
            out.extras[self.id] = extras


def _as_float(frozen: Frozen) -> float:
    """What a reward adds to the episode's return. For several agents, it is their sum."""
    reward = thaw(frozen)
    if type(reward) is dict:
        reward = list(reward.values())
    try:
        return float(np.sum(np.asarray(reward, float)))
    except (OverflowError, TypeError, ValueError):
        return math.nan
