"""`Reset` and `Step`: rows as users want them. Each is the caller's own copy."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._data.collate import dict_of_lists, float_array
from remoteobj._data.messages import (
    CRASHED,
    DONE,
    FINAL,
    IS_TERMINATED,
    IS_TRUNCATED,
    REPLAYED,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
)
from remoteobj._data.sheets import ALL_MARKS, IDS, INFOS, ODD, PLAIN_TYPES, REWARDS, Sheet, row_of
from remoteobj._wire.copies import thaw

AgentMask = dict[Any, NDArray[np.bool_]]

_BOOL, _FLOAT = np.dtype(np.bool_), np.dtype(np.float64)
# For each mark, a table that translates bytes of marks into flags.
_HAS = {
    mark: bytes(bool(marks & mark) for marks in range(256))
    for mark in (DONE, REPLAYED, WAS_RESET, CRASHED, IS_TERMINATED, IS_TRUNCATED)
}


class _Result:
    obs: Any
    """Arrays and numbers stacked, also inside dicts and tuples; all else a tuple by env."""

    infos: dict[Any, list[Any]]
    """A list for each key, with `None` where an env lacks it."""

    agent_mask: AgentMask | None
    """For PettingZoo, which envs have an observation for each agent."""

    _unpacks_as: tuple[str, ...] = ("obs", "infos")

    def __init__(self, sheet: Sheet, obs: Any, agent_mask: AgentMask | None) -> None:
        self.obs, self.agent_mask, self._sheet = obs, agent_mask, sheet
        self.infos = dict_of_lists(self.env_infos) if sheet[INFOS] else {}

    @cached_property
    def ids(self) -> NDArray[np.intp]:
        """Which env each row is from."""
        return np.array(self._sheet[IDS], np.intp)

    @cached_property
    def env_infos(self) -> list[dict[Any, Any]]:
        """Each env's own info."""
        infos = self._sheet[INFOS]
        return [thaw(infos[env]) if env in infos else {} for env in self._sheet[IDS]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getattribute__, self._unpacks_as)

    def __len__(self) -> int:
        return len(self._unpacks_as)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("ids", *self._unpacks_as))
        return f"{type(self).__name__}({fields})"


class Reset(_Result):
    """What `reset` returns. Unpacks as `obs, infos`."""


class Step(_Result):
    """What `step` returns. Every name is there for every API.

    Unpacks as `obs, rewards, terminated, truncated, infos` if the envs tell termination from
    truncation, and otherwise as `obs, rewards, dones, infos`.
    """

    rewards: Any
    terminated: Any
    truncated: Any

    _unpacks_as: tuple[str, ...] = ("obs", "rewards", "terminated", "truncated", "infos")

    def __init__(
        self, sheet: Sheet, obs: Any, agent_mask: AgentMask | None, tells_truncation: bool
    ) -> None:
        _Result.__init__(self, sheet, obs, agent_mask)
        if not tells_truncation:
            self._unpacks_as = ("obs", "rewards", "dones", "infos")
        ids, _, rewards, _, _, odd = sheet
        if agent_mask is not None:
            rows = [row_of(sheet, env) for env in ids]
            self.rewards = _by_agent(self._env_rewards, agent_mask, np.float64)
            self.terminated = _by_agent([row[TERMINATED] for row in rows], agent_mask, np.bool_)
            self.truncated = _by_agent([row[TRUNCATED] for row in rows], agent_mask, np.bool_)
            return
        plain = not odd or PLAIN_TYPES.issuperset(map(type, rewards))
        self.rewards = np.array(rewards, _FLOAT) if plain else float_array(self._env_rewards)
        self.terminated, self.truncated = self._marked(IS_TERMINATED), self._marked(IS_TRUNCATED)

    @cached_property
    def dones(self) -> NDArray[np.bool_]:
        """Whether the env's episode is over: one flag for each env, however many agents."""
        return self._marked(DONE)

    @cached_property
    def replayed(self) -> NDArray[np.bool_]:
        """Whether the row repeats the last one of a finished env, which was not called."""
        return self._marked(REPLAYED)

    @cached_property
    def was_reset(self) -> NDArray[np.bool_]:
        """Whether the observation is the first of a new episode."""
        return self._marked(WAS_RESET)

    @cached_property
    def crashed(self) -> NDArray[np.bool_]:
        """Whether the episode ended because its worker was lost."""
        return self._marked(CRASHED)

    @cached_property
    def final_obs(self) -> tuple[Any, ...]:
        """The last observation of an episode that was ended and reset in this step, or `None`."""
        return tuple(final and thaw(final[0]) for final in self._finals())

    @cached_property
    def final_infos(self) -> tuple[dict[Any, Any] | None, ...]:
        """The info that goes with `final_obs`."""
        return tuple(final and thaw(final[1]) for final in self._finals())

    @property
    def _env_rewards(self) -> list[Any]:
        """The rewards in the envs' own types."""
        return list(map(thaw, self._sheet[REWARDS]))

    def _marked_rows(self) -> list[int]:
        """The rows that are more than an ordinary step."""
        return [index for index, marks in enumerate(self._sheet[ALL_MARKS]) if marks]

    def _marked(self, mark: int) -> NDArray[np.bool_]:
        return np.frombuffer(bytearray(self._sheet[ALL_MARKS]).translate(_HAS[mark]), _BOOL)

    def _finals(self) -> list[Any]:
        odd = self._sheet[ODD]
        return [odd[env][FINAL] if env in odd else None for env in self._sheet[IDS]]


def _by_agent(values: Sequence[Any], mask: AgentMask, dtype: Any) -> dict[Any, Any]:
    # A reset has no dicts of rewards and flags, only the zero that stands for them.
    dicts = [value or {} for value in values]
    agents = dict.fromkeys([*mask, *(agent for each in dicts for agent in each)])
    return {a: float_array([each.get(a, 0) for each in dicts]).astype(dtype) for a in agents}
