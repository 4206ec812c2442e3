"""`Reset` and `Step`: results as users want them. Each is the caller's own copy."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._batch.agents import AgentMask, flags_by_agent
from remoteobj._errors import CallTimeout, WorkerDied
from remoteobj._step.collate import dict_of_lists
from remoteobj._step.frozen import are_records, join_records, thaw
from remoteobj._step.records import Form
from remoteobj._step.rows import CRASHED, DONE, REPLAYED, WAS_RESET, Rows, flag_array

_RESET_FIELDS = "obs", "infos"
_FOUR_FIELDS = "obs", "rewards", "dones", "infos"
_FIVE_FIELDS = "obs", "rewards", "terminated", "truncated", "infos"
_GETTERS: dict[tuple[str, ...], Callable[[Any], tuple[Any, ...]]] = {
    names: attrgetter(*names) for names in (_RESET_FIELDS, _FOUR_FIELDS, _FIVE_FIELDS)
}

if not TYPE_CHECKING:

    class cached_property:
        """That of Python 3.11 takes a lock, which costs more than most of these do."""

        def __init__(self, method: Callable[[Any], Any]) -> None:
            self._method, self.__doc__ = method, method.__doc__

        def __get__(self, result: Any, _: Any = None) -> Any:
            if result is None:
                return self
            setattr(result, self._method.__name__, value := self._method(result))
            return value

else:  # Last, for the reference goes by the last definition.
    from functools import cached_property


class _Result:
    obs: Any
    """Arrays and numbers stacked, also inside dicts and tuples; all else a tuple by env."""

    agent_mask: AgentMask | None
    """For PettingZoo, which envs have an observation for each agent."""

    _unpacks_as: tuple[str, ...] = _RESET_FIELDS

    def __init__(self, rows: Rows, obs: Any, agent_mask: AgentMask | None) -> None:
        self._rows, self.obs, self.agent_mask = rows, obs, agent_mask
        self._read_infos()

    @cached_property
    def ids(self) -> NDArray[np.intp]:
        """Which env each row is from."""
        return np.array(self._rows.ids, np.intp)

    @cached_property
    def _records(self) -> tuple[Form, bytes] | None:
        """The infos, if they are all records of one form."""
        frozen = self._rows.infos
        if not frozen or len(frozen) < len(self._rows.ids):
            return None
        return join_records([frozen[env] for env in self._rows.ids])

    @cached_property
    def infos(self) -> dict[Any, list[Any]]:
        """A list for each key, with `None` where an env lacks it."""
        if self._records is None:
            return dict_of_lists(self._thaw_infos())
        form, data = self._records
        return form.lists_of(data)

    @cached_property
    def env_infos(self) -> list[dict[Any, Any]]:
        """Each env's own info."""
        return self._thaw_infos()

    def _thaw_infos(self) -> list[dict[Any, Any]]:
        frozen = self._rows.infos
        return [thaw(frozen[env]) if env in frozen else {} for env in self._rows.ids]

    def _read_infos(self) -> None:
        """Records are left for later, for they can neither change nor fail to be read."""
        if not are_records(self._rows.infos.values()):
            self.env_infos = self._thaw_infos()
            self.infos = dict_of_lists(self.env_infos)

    def __getstate__(self) -> dict[str, Any]:
        return {"infos": self.infos, "env_infos": self.env_infos} | vars(self) | {"_records": None}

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

    rewards: NDArray[np.float64]
    """What each env returned. For PettingZoo, this and the next two are dicts of such by agent."""

    terminated: NDArray[np.bool_]
    """Whether the episode has come to its own end."""

    truncated: NDArray[np.bool_]
    """Whether it was cut short: by a time limit, a crash or an error."""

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
        if rows.infos:
            self._read_infos()
        else:
            self.infos = {}
            """A list for each key, with `None` where an env lacks it."""
        if rows.extras:
            self._extras = thaw(rows.extras)
        if not tells_truncation:
            self._unpacks_as = _FOUR_FIELDS
        if agent_mask is not None:
            for name in "terminated", "truncated":
                setattr(self, name, flags_by_agent(self._extra(name), agent_mask))

    @cached_property
    def dones(self) -> NDArray[np.bool_]:
        """Whether the env's episode is over: one flag for each env, however many agents."""
        return flag_array(DONE, self._rows.data)

    @cached_property
    def replayed(self) -> NDArray[np.bool_]:
        """Whether the row repeats the last one of a finished env, which was not called."""
        return flag_array(REPLAYED, self._rows.data)

    @cached_property
    def was_reset(self) -> NDArray[np.bool_]:
        """Whether the observation is the first of a new episode."""
        return flag_array(WAS_RESET, self._rows.data)

    @cached_property
    def crashed(self) -> NDArray[np.bool_]:
        """Whether the episode ended because its worker was lost."""
        return flag_array(CRASHED, self._rows.data)

    @cached_property
    def crashes(self) -> tuple[WorkerDied | CallTimeout | None, ...]:
        """For a row that `crashed`, how its worker was lost; otherwise `None`."""
        return self._extra("crash")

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
