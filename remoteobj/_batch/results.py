"""`Reset` and `Step`: results as users want them. Each is the caller's own copy."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._batch.agents import AgentMask, by_agent
from remoteobj._step.collate import dict_of_lists
from remoteobj._step.frozen import thaw, thaw_columns
from remoteobj._step.messages import (
    CRASHED,
    DONE,
    REPLAYED,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
    Results,
)

_BOOL = np.dtype(np.bool_)
# For each flag, a table that translates bytes of flags into bytes of bools.
_HAS = {
    flag: bytes(bool(flags & flag) for flags in range(256))
    for flag in (DONE, TERMINATED, TRUNCATED, REPLAYED, WAS_RESET, CRASHED)
}


class _Result:
    obs: Any
    """Arrays and numbers stacked, also inside dicts and tuples; all else a tuple by env."""

    infos: dict[Any, list[Any]]
    """A list for each key, with `None` where an env lacks it."""

    agent_mask: AgentMask | None
    """For PettingZoo, which envs have an observation for each agent."""

    _unpacks_as: tuple[str, ...] = ("obs", "infos")
    # The infos by key, as arrays and as lists, if all envs have the same keys and kinds of number.
    _arrays: dict[str, Any] | None = None
    _columns: Mapping[str, list[Any]] = {}

    def __init__(self, results: Results, obs: Any, agent_mask: AgentMask | None) -> None:
        self._results, self.obs, self.agent_mask = results, obs, agent_mask
        self.infos = self._read_infos()

    @cached_property
    def ids(self) -> NDArray[np.intp]:
        """Which env each row is from."""
        return np.array(self._results.ids, np.intp)

    @cached_property
    def env_infos(self) -> list[dict[Any, Any]]:
        """Each env's own info."""
        rows = zip(*self._columns.values(), strict=True) if self._columns else [()] * len(self.ids)
        return [dict(zip(self._columns, row, strict=True)) for row in rows]

    def _read_infos(self) -> dict[Any, list[Any]]:
        frozen = list(map(self._results.infos.get, self._results.ids, repeat({})))
        if not frozen or (columns := thaw_columns(frozen)) is None:
            self.env_infos = thaw(frozen)
            return dict_of_lists(self.env_infos)
        self._arrays, self._columns = columns
        return {key: column.copy() for key, column in self._columns.items()}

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
        self,
        results: Results,
        obs: Any,
        agent_mask: AgentMask | None,
        rewards: Any,
        tells_truncation: bool,
    ) -> None:
        self._results, self.obs, self.agent_mask, self.rewards = results, obs, agent_mask, rewards
        self.infos = self._read_infos() if results.infos else {}
        self._extras = thaw(results.extras) if results.extras else {}
        if not tells_truncation:
            self._unpacks_as = ("obs", "rewards", "dones", "infos")
        if agent_mask is None:
            flags = bytearray(results.flags)
            self.terminated = np.frombuffer(flags.translate(_HAS[TERMINATED]), _BOOL)
            self.truncated = np.frombuffer(flags.translate(_HAS[TRUNCATED]), _BOOL)
        else:
            self.terminated = by_agent(self._extra("terminated"), agent_mask, np.bool_)
            self.truncated = by_agent(self._extra("truncated"), agent_mask, np.bool_)

    @cached_property
    def dones(self) -> NDArray[np.bool_]:
        """Whether the env's episode is over: one flag for each env, however many agents."""
        return self._has(DONE)

    @cached_property
    def replayed(self) -> NDArray[np.bool_]:
        """Whether the row repeats the last one of a finished env, which was not called."""
        return self._has(REPLAYED)

    @cached_property
    def was_reset(self) -> NDArray[np.bool_]:
        """Whether the observation is the first of a new episode."""
        return self._has(WAS_RESET)

    @cached_property
    def crashed(self) -> NDArray[np.bool_]:
        """Whether the episode ended because its worker was lost."""
        return self._has(CRASHED)

    @cached_property
    def errors(self) -> tuple[Exception | None, ...]:
        """With `on_error="truncate"`, the exception that ended the env's episode, or `None`."""
        return tuple(failure and failure.error for failure in self._extra("error"))

    @cached_property
    def final_obs(self) -> tuple[Any, ...]:
        """The last observation of an episode that was ended and reset in this step, or `None`."""
        return self._extra("final_obs")

    @cached_property
    def final_infos(self) -> tuple[dict[Any, Any] | None, ...]:
        """The info that goes with `final_obs`."""
        return self._extra("final_info")

    def _has(self, flag: int) -> NDArray[np.bool_]:
        return np.frombuffer(bytearray(self._results.flags).translate(_HAS[flag]), _BOOL)

    def _extra(self, name: str) -> tuple[Any, ...]:
        extras = self._extras
        return tuple(
            [extras[env].get(name) if env in extras else None for env in self._results.ids]
        )
