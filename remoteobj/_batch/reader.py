"""What the caller knows about each env, and the results that are made from it."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from remoteobj._batch.agents import Agents
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.latest import Latest
from remoteobj._batch.results import AgentMask, Reset, Step
from remoteobj._data.collate import DICTS, read_only, stack
from remoteobj._data.messages import NO_SLOT, OBS, SLOT, Api, Row, ShardReport, with_own_obs
from remoteobj._data.obs_buffer import ObsBuffer, learn_layout
from remoteobj._data.sheets import Sheet, row_of
from remoteobj._wire.copies import freeze, thaw
from remoteobj._wire.shm import Memory


class Records:
    def __init__(self, envs: int, local: bool, stack: bool, copy: bool) -> None:
        self.envs, self.latest = envs, Latest(envs)
        self.needs_reset = set(range(envs))
        self.unseedable: set[int] = set()
        self.api = Api(None, True, False)
        self.observation_space: Any = None
        self.action_space: Any = None
        self.board: ObsBuffer | None = None
        self.has_seen_obs = False
        self.stacks_parts = True  # If not, a tuple always means one item for each env.
        self.local, self._stack, self._copy = local, stack, copy
        self._api_examples: dict[str, int] = {}
        self._agents = Agents({})
        self._lock = threading.Lock()

    def note(self, news: ShardReport) -> None:
        for env, ready in news.ready.items():
            (self.needs_reset.discard if ready else self.needs_reset.add)(env)
        self.unseedable.update(news.unseedable)
        for env, api in news.apis.items():
            if api.name is not None:
                self._api_examples.setdefault(api.name, env)
            if api.name is not None or self.api.name is None:
                self.api = api

    def note_spaces(self, descriptions: Sequence[Any]) -> None:
        spaces = [[thaw(space) for space in pair] for pair in descriptions if pair]
        self.observation_space, self.action_space = spaces[0]
        if self.api.by_agent:
            self._agents = Agents({a: s for obs, _ in spaces for a, s in (obs or {}).items()})

    def check_one_api(self) -> None:
        if len(self._api_examples) > 1:
            found = ", ".join(f"env {e} is {name!r}" for name, e in self._api_examples.items())
            raise TypeError(f"a batch takes envs of one API, but {found}; wrap them to agree")

    def check_ready(self, ids: Sequence[int]) -> None:
        if waiting := [env for env in ids if env in self.needs_reset]:
            raise RuntimeError(
                f"call reset() before step(): {name_envs(waiting)} had no successful reset "
                "since the start, a load() or a failed reset()"
            )

    def open_board(self, row: Row, memory: Memory | None) -> bool:
        """Lay out the board after the first observation; return whether there now is one."""
        with self._lock:
            if self.has_seen_obs:
                return False
            self.has_seen_obs = True
            layout = learn_layout(thaw(row[OBS]), self.observation_space)
            if layout is not None and memory is not None:
                with suppress(OSError):  # No room to map it: rows carry observations as well.
                    self.board = ObsBuffer(memory, layout, self.envs)
            return self.board is not None

    def close_board(self) -> None:
        if self.board is not None:
            self.latest.keep_rows(map(self.detached, range(self.envs)))
            self.board = None

    def detached(self, env: int) -> Row:
        """The env's latest row, with no part on the board."""
        while True:
            board, sheet = self.board, self.latest.sheet(env)
            row = row_of(sheet, env)
            if row[SLOT] == NO_SLOT:
                return row
            assert board is not None
            obs = board.read_one(row[SLOT], env, row[OBS])
            if self.latest.sheet(env) is sheet:  # Or another thread may have reused the slot.
                return with_own_obs(row, freeze(obs, self.local))

    def make_reset(self, sheet: Sheet) -> Reset:
        return Reset(sheet, *self._read(sheet))

    def make_step(self, sheet: Sheet) -> Step:
        obs, mask = self._read(sheet)
        return Step(sheet, obs, mask, self.api.tells_truncation)

    def _read(self, sheet: Sheet) -> tuple[Any, AgentMask | None]:
        if len(self._api_examples) > 1:
            self.check_one_api()
        envs, slot, _, _, _, odd = sheet
        board, space, mask = self.board, self.observation_space, None
        stacks = self._stack and bool(envs)
        if stacks and not odd and board and board.is_one_array:
            obs = board.read_block(slot, envs, self._copy)
            return obs if self._copy else read_only(obs), None
        slots = [odd[env][SLOT] if env in odd else slot for env in envs]
        frozen = [odd[env][OBS] if env in odd else None for env in envs]
        on_board = stacks and NO_SLOT not in slots and not self.api.by_agent
        if on_board and board and (self.stacks_parts or board.is_one_array):
            obs = board.read_stacked(slots, envs, frozen, space, self._copy)
        else:
            obs = tuple(map(self._observation, envs, slots, frozen))
            if self.api.by_agent:
                mask = self._agents.mask(obs)
            if stacks and (self.stacks_parts or type(obs[0]) not in (tuple, *DICTS)):
                obs = stack(obs, space) if mask is None else self._agents.stack(obs, mask)
        return obs if self._copy else read_only(obs), mask

    def _observation(self, env: int, slot: int, frozen: Any) -> Any:
        if slot == NO_SLOT:
            return thaw(frozen)
        if (board := self.board) is None:  # Another thread has just closed the batch.
            return thaw(self.latest.row(env)[OBS])
        return board.read_one(slot, env, frozen)
