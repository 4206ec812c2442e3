"""One env and the state of its episode. Replay and auto-reset live here and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from remoteobj._data.messages import (
    CRASHED,
    DONE,
    INFO,
    MARKS,
    NO_SLOT,
    OBS,
    REPLAYED,
    REWARD,
    TERMINATED,
    WAS_RESET,
    Api,
    Row,
)
from remoteobj._data.obs_buffer import ObsBuffer
from remoteobj._data.seeds import seed_global_streams
from remoteobj._envs.detection import Undecided, detect
from remoteobj._envs.dialects import Dialect, Transition, expect
from remoteobj._errors import WorkerDied
from remoteobj._host.host import Command, run
from remoteobj._host.paths import get_path, has_path, layers
from remoteobj._wire.copies import freeze, thaw


@dataclass(frozen=True)
class EnvConfig:
    auto_reset: str | None
    replay_rewards: bool
    dialect: type[Dialect] | None
    local: bool  # The envs live in the caller's process.
    seeds_globals: bool = False


class State(Enum):
    NEEDS_RESET = auto()
    RUNNING = auto()
    ENDED = auto()
    LOST = auto()  # Rebuilt after a crash that no step has reported yet.


_RUNNING, _ENDED = State.RUNNING, State.ENDED  # Looking a member up is slow.
_BY_AGENT = (list, tuple, np.ndarray)
_ARRAY = np.ndarray
_NO_INFO: dict[Any, Any] = {}


class EnvRunner:
    def __init__(self, env: Any, env_id: int, rules: EnvConfig, leads_worker: bool) -> None:
        self.env, self.id = env, env_id
        self.dialect = rules.dialect() if rules.dialect else detect(env)
        self.state = State.NEEDS_RESET
        self.unseedable = False
        self.kept_options: Any = None
        self.restore_error: Exception | None = None
        self._rules, self._local = rules, rules.local
        self._native = False  # The dialect has nothing to translate.
        self._board: ObsBuffer | None = None
        # If observations are one array on the board: their shape and dtype, and a view by slot.
        self._shape: tuple[int, ...] | None = None
        self._dtype: Any = None
        self._cells: list[Any] = []
        self._seeds_globals = leads_worker and rules.seeds_globals
        self._no_reward: Any = 0.0
        self._seed: int | None = None
        self._pending_seed: int | None = None
        self._pending_global_seed: int | None = None
        self._last: Any = None  # The row to replay if ENDED, or to report if LOST.

    def api(self) -> Api:
        if isinstance(self.dialect, Undecided) and self.dialect.found:
            self.dialect = self.dialect.found
        kind = type(self.dialect)
        self._native = kind.step is Dialect.step and kind.read_step is Dialect.read_step
        return Api(self.dialect._name(), self.dialect.tells_truncation, self.dialect._by_agent)

    def use_board(self, board: ObsBuffer) -> None:
        self._board = board
        if board.is_one_array:
            self._cells = board.cells(self.id)
            self._shape, self._dtype = self._cells[0].shape, self._cells[0].dtype

    def seed(self, seed: int | None) -> None:
        """Keep `seed` for the next reset."""
        if seed is not None:
            self._seed = self._pending_seed = self._pending_global_seed = seed
            self.unseedable = self.dialect.seeded_by(self.env) is None

    def reset(self, seed: int | None, options: Any, keep_options: bool, slot: int) -> Row:
        self.state = State.NEEDS_RESET
        self.seed(seed)
        self.kept_options = options if keep_options else None
        return self._begin(options, slot)

    def step(self, action: Any, slot: int) -> Row | float:
        """Return a row, or just the reward if the step was uneventful."""
        if self.state is not _RUNNING:
            return self._step_between_episodes(slot)
        if self._native:
            result = self.env.step(action)
        else:
            result = tuple(self.dialect.read_step(self.env, self.dialect.step(self.env, action)))
        match result:  # The usual case calls nothing more: this runs for every env and step.
            case obs, reward, False, False, info if (
                type(result) is tuple
                and type(obs) is _ARRAY
                and obs.shape == self._shape
                and obs.dtype is self._dtype
                and slot != NO_SLOT
            ):
                self._cells[slot][...] = obs
                if type(reward) is float and type(info) is dict and not info:
                    return reward
                reward, info = self._freeze_reward(reward), self._freeze_info(info)
                return self.id, slot, None, reward, False, False, info, 0, None
        return self._record(expect(result, 5, "step"), slot)

    def lose(self, last: Row, tells_truncation: bool) -> None:
        """Make the next step report that the episode which had reached `last` is over."""
        self._freeze_reward(thaw(last[REWARD]))
        truncated = dict.fromkeys(last[OBS], True) if self.dialect._by_agent else True
        info = last[INFO] if tells_truncation else last[INFO] | {"TimeLimit.truncated": True}
        self.state = State.LOST
        self._last = *last[:REWARD], self._no_reward, False, truncated, info, DONE | CRASHED, None

    def report_crash(self, slot: int) -> Row:
        self._raise_restore_error()
        if self.state is not State.LOST:
            raise WorkerDied(f"env {self.id} lost this step with its worker", ids=[self.id])
        return self._end(self._last, slot)

    def run(self, command: Command) -> tuple[Any, Row | None]:
        """Run a generic command, and follow it if it loads, seeds, resets or steps the env."""
        verb, path, args, kwargs = command
        parent, _, name = path.rpartition(".")
        if (
            verb != "call"
            or name not in ("load", "seed", "reset", "step")
            or not self._owns(parent)
        ):
            return run(self.env, command), None
        if name == "reset" and not parent:
            self.state = State.NEEDS_RESET
            own_seed = args or kwargs.get("seed") is not None
            result = self.env.reset(*args, **kwargs | ({} if own_seed else self._apply_seed()))
            return result, self._start(result, NO_SLOT)
        if name == "step" and self.state is State.LOST:
            raise RuntimeError(f"env {self.id} was rebuilt after a crash, and needs a reset()")
        if name == "load":
            get_path(self.env, path)  # An env that has no `load` keeps its episode.
            self.state = State.NEEDS_RESET
        result = run(self.env, command)
        if name == "load" and self.dialect.forgets_seed_on_load:
            self._pending_seed = self._seed
        elif name == "seed" and (args or kwargs):
            self._seed = [*args, *kwargs.values()][0]
            self._pending_seed = self._pending_global_seed = None
        elif name == "reset":  # An inner layer's result need not be the env's, so it has no row.
            self.state = _RUNNING
        elif name == "step" and not parent:
            self.state = _RUNNING
            transition = self.dialect.read_step(self.env, result)
            return result, self._record(transition, NO_SLOT, may_reset=False)
        return result, None

    def _owns(self, path: str) -> bool:
        """Whether `path` names the env or one of its layers."""
        if not path:
            return True
        target = get_path(self.env, path) if has_path(self.env, path) else None
        return any(target is layer for layer in layers(self.env))

    def _begin(self, options: Any, slot: int) -> Row:
        self._raise_restore_error()
        kwargs = {} if self._pending_seed is None else self._apply_seed()
        if options is not None:
            kwargs["options"] = thaw(options)
        return self._start(self.dialect.reset(self.env, **kwargs), slot)

    def _apply_seed(self) -> dict[str, Any]:
        """Seed the env, or return the argument with which its `reset` will."""
        if self._seeds_globals and self._pending_global_seed is not None:
            seed_global_streams(self._pending_global_seed, self.id)
        if self._pending_seed is not None:
            route = self.dialect.seeded_by(self.env)
            if route == "reset":
                return {"seed": self._pending_seed}
            if route == "seed":
                try:
                    get_path(self.env, "seed")(self._pending_seed)
                except NotImplementedError:
                    self.unseedable = True
        return {}

    def _start(self, result: Any, slot: int) -> Row:
        obs, info = self.dialect.read_reset(self.env, result)
        self._pending_seed = self._pending_global_seed = None
        slot, obs = self._store(obs, slot)
        info = self._freeze_info(info)
        row = self.id, slot, obs, self._no_reward, False, False, info, WAS_RESET, None
        self.state, self._last = _RUNNING, None
        return row

    def _record(self, transition: Transition, slot: int, may_reset: bool = True) -> Row:
        obs, reward, terminated, truncated, info = transition
        marks = 0
        if terminated is not False or truncated is not False:
            terminated, truncated, done = self._read_flags(terminated, truncated)
            if done:
                self.state, self._last, marks = _ENDED, None, DONE
        reward, info = self._freeze_reward(reward), self._freeze_info(info)
        if marks and self._rules.auto_reset != "next_step":
            # Copy first: it will be replayed, or the env may reuse this array in reset().
            obs = freeze(obs, self._local)
            row = self.id, NO_SLOT, obs, reward, terminated, truncated, info, marks, None
            return self._end(row, slot, may_reset)
        slot, obs = self._store(obs, slot)
        return self.id, slot, obs, reward, terminated, truncated, info, marks, None

    def _read_flags(self, terminated: Any, truncated: Any) -> tuple[Any, Any, bool]:
        if type(terminated) is type(truncated) is bool:
            return terminated, truncated, terminated or truncated
        if self.dialect._by_agent:
            flags = [
                {a: bool(flag) for a, flag in each.items()} for each in (terminated, truncated)
            ]
            return flags[0], flags[1], not self.env.agents
        if isinstance(terminated, _BY_AGENT):
            done = bool(np.logical_or(terminated, truncated).all())
            return bool(np.all(terminated)), done and bool(np.any(truncated)), done
        return bool(terminated), bool(truncated), bool(terminated or truncated)

    def _end(self, row: Row, slot: int, may_reset: bool = True) -> Row:
        self.state, self._last = _ENDED, row
        if self._rules.auto_reset != "same_step" or not may_reset:
            return self._on_board(row, slot)
        new = self._begin(self.kept_options, slot)
        marks, final = row[MARKS] | WAS_RESET, (row[OBS], row[INFO])
        return *new[:REWARD], *row[REWARD:INFO], new[INFO], marks, final

    def _step_between_episodes(self, slot: int) -> Row:
        if self.state is _ENDED and self._rules.auto_reset:
            return self._begin(self.kept_options, slot)
        if self.state is State.LOST:
            return self.report_crash(slot)
        last = self._last
        if self.state is State.NEEDS_RESET or last is None:
            raise RuntimeError(f"env {self.id} needs a reset() before step()")
        reward = last[REWARD] if self._rules.replay_rewards else self._no_reward
        row = *last[:REWARD], reward, *last[TERMINATED:MARKS], last[MARKS] | REPLAYED, None
        return self._on_board(row, slot)

    def _raise_restore_error(self) -> None:
        if (error := self.restore_error) is not None:
            self.restore_error, self.state = None, State.NEEDS_RESET
            raise error

    def _store(self, obs: Any, slot: int) -> tuple[int, Any]:
        """Copy `obs` to `slot` if it fits there. Return the row's SLOT and OBS."""
        is_array = type(obs) is _ARRAY  # `ObsBuffer.write` would do, but cost a cheap step 1%.
        if is_array and obs.shape == self._shape and obs.dtype is self._dtype and slot != NO_SLOT:
            self._cells[slot][...] = obs
            return slot, None
        board = self._board
        rest: list[Any] = []
        if board and slot != NO_SLOT and board.write(slot, self.id, obs, rest, board.layout):
            return slot, freeze(rest, self._local) if rest else None
        return NO_SLOT, freeze(obs, self._local)

    def _on_board(self, row: Row, slot: int) -> Row:
        """`row` as new rows are stored, so that the caller can still read them all at once."""
        return self.id, *self._store(thaw(row[OBS]), slot), *row[REWARD:]

    def _freeze_reward(self, reward: Any) -> Any:
        if type(reward) is float or type(reward) is np.float64:
            return float(reward)
        if type(reward) is not int and not self.dialect._by_agent:
            try:
                shape = np.asarray(reward, np.float64).shape
            except (TypeError, ValueError):
                raise TypeError(f"the reward must be a number, not {reward!r:.80}") from None
            if shape:  # One for each agent: `rewards` keeps that shape through a reset.
                self._no_reward = np.zeros(shape).tolist()
        return freeze(reward, self._local)

    def _freeze_info(self, info: Any) -> Any:
        if type(info) is not dict and info is not None:
            # Old multi-agent envs give a list of infos, one for each agent.
            info = dict(info) if isinstance(info, Mapping) else {"agents": info}
        return freeze(info, self._local) if info else _NO_INFO
