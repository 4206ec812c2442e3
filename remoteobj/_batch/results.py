"""`Reset` and `Step`: results as users want them. Each is the caller's own copy."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._batch.agents import AgentMask, by_agent
from remoteobj._step.collate import dict_of_lists
from remoteobj._step.frozen import thaw, thaw_columns
from remoteobj._step.rows import CRASHED, DONE, REPLAYED, WAS_RESET, Rows, having

_RESET_FIELDS = "obs", "infos"
_FOUR_FIELDS = "obs", "rewards", "dones", "infos"
_FIVE_FIELDS = "obs", "rewards", "terminated", "truncated", "infos"
_GETTERS: dict[tuple[str, ...], Callable[[Any], tuple[Any, ...]]] = {
    names: attrgetter(*names) for names in (_RESET_FIELDS, _FOUR_FIELDS, _FIVE_FIELDS)
}


class _Result:
    obs: Any
    """Arrays and numbers stacked, also inside dicts and tuples; all else a tuple by env."""

    infos: dict[Any, list[Any]]
    """A list for each key, with `None` where an env lacks it."""

    agent_mask: AgentMask | None
    """For PettingZoo, which envs have an observation for each agent."""

    _unpacks_as: tuple[str, ...] = _RESET_FIELDS
    # The infos by key, as arrays and as lists, if all envs have the same keys and kinds of number.
    _arrays: dict[str, Any] | None = None
    _columns: Mapping[str, list[Any]] = {}

    def __init__(self, rows: Rows, obs: Any, agent_mask: AgentMask | None) -> None:
        self._rows, self.obs, self.agent_mask = rows, obs, agent_mask
        self.infos = self._read_infos()

    @cached_property
    def ids(self) -> NDArray[np.intp]:
        """Which env each row is from."""
        return np.array(self._rows.ids, np.intp)

    @cached_property
    def env_infos(self) -> list[dict[Any, Any]]:
        """Each env's own info."""
        rows = zip(*self._columns.values(), strict=True) if self._columns else [()] * len(self.ids)
        return [dict(zip(self._columns, row, strict=True)) for row in rows]

    def _read_infos(self) -> dict[Any, list[Any]]:
        frozen = list(map(self._rows.infos.get, self._rows.ids, repeat({})))
        if not frozen or (columns := thaw_columns(frozen)) is None:
            self.env_infos = thaw(frozen)
            return dict_of_lists(self.env_infos)
        self._arrays, self._columns = columns
        return {key: column.copy() for key, column in self._columns.items()}

    def __iter__(self) -> Iterator[Any]:
        return iter(_GETTERS[self._unpacks_as](self))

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

    _unpacks_as: tuple[str, ...] = _FIVE_FIELDS
    _extras: Mapping[int, Any] = {}

    def __init__(
        self,
        rows: Rows,
        obs: Any,
        agent_mask: AgentMask | None,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        tells_truncation: bool,
    ) -> None:
        self._rows, self.obs, self.agent_mask, self.rewards = rows, obs, agent_mask, rewards
        self.terminated, self.truncated = terminated, truncated
        self.infos = self._read_infos() if rows.infos else {}
        if rows.extras:
            self._extras = thaw(rows.extras)
        if not tells_truncation:
            self._unpacks_as = _FOUR_FIELDS
        if agent_mask is not None:
            self.terminated = by_agent(self._extra("terminated"), agent_mask, np.bool_)
            self.truncated = by_agent(self._extra("truncated"), agent_mask, np.bool_)

    @cached_property
    def dones(self) -> NDArray[np.bool_]:
        """Whether the env's episode is over: one flag for each env, however many agents."""
        return having(DONE, self._rows.data)

    @cached_property
    def replayed(self) -> NDArray[np.bool_]:
        """Whether the row repeats the last one of a finished env, which was not called."""
        return having(REPLAYED, self._rows.data)

    @cached_property
    def was_reset(self) -> NDArray[np.bool_]:
        """Whether the observation is the first of a new episode."""
        return having(WAS_RESET, self._rows.data)

    @cached_property
    def crashed(self) -> NDArray[np.bool_]:
        """Whether the episode ended because its worker was lost."""
        return having(CRASHED, self._rows.data)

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

    def _extra(self, name: str) -> tuple[Any, ...]:
        extras = self._extras
        return tuple([extras[env].get(name) if env in extras else None for env in self._rows.ids])
