"""`Reset` and `Step`: the results that users get. Each is the user's own copy.

A result keeps the `Rows` that it was made from. Most of its fields are computed from those on first
use, so that a step does not pay for fields that nobody reads.
"""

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

# The ways in which a result unpacks.
_RESET_FIELDS = "obs", "infos"
_FOUR_FIELDS = "obs", "rewards", "dones", "infos"
_FIVE_FIELDS = "obs", "rewards", "terminated", "truncated", "infos"
# Hot path: most steps are unpacked, and an `attrgetter` reads all the fields in one call.
_GETTERS: dict[tuple[str, ...], Callable[[Any], tuple[Any, ...]]] = {
    names: attrgetter(*names) for names in (_RESET_FIELDS, _FOUR_FIELDS, _FIVE_FIELDS)
}

if not TYPE_CHECKING:

    class cached_property:
        """Like `functools.cached_property`, but without a lock.

        Python 3.11's takes one, which costs more than computing most of these fields does.
        """

        def __init__(self, method: Callable[[Any], Any]) -> None:
            self._method = method
            self.__doc__ = method.__doc__

        def __get__(self, result: Any, _owner: Any = None) -> Any:
            if result is None:
                return self
            value = self._method(result)
            setattr(result, self._method.__name__, value)
            return value

else:  # This branch comes last, because the reference manual goes by the last definition.
    from functools import cached_property


class _Result:
    """The fields that `Reset` and `Step` share."""

    obs: Any
    """The observations, with a row for each env.

    Arrays and numbers are stacked, also inside dicts and tuples. Anything else, such as text or
    arrays that differ in shape or dtype, is a tuple with an item for each env. With `stack=False`,
    `obs` is always such a tuple.
    """

    agent_mask: AgentMask | None
    """For PettingZoo, a dict that says for each agent which envs have an observation for it.

    The other rows of that agent's stacked observation are zeros. For other APIs this is `None`.
    """

    _unpacks_as: tuple[str, ...] = _RESET_FIELDS

    def __init__(self, rows: Rows, obs: Any, agent_mask: AgentMask | None) -> None:
        self._rows = rows
        self.obs = obs
        self.agent_mask = agent_mask
        self._read_infos()

    @cached_property
    def ids(self) -> NDArray[np.intp]:
        """The id of the env that each row is from."""
        return np.array(self._rows.ids, np.intp)

    @cached_property
    def infos(self) -> dict[Any, list[Any]]:
        """The infos as a dict with a list for each key. An env that lacks the key has `None`."""
        if self._records is None:
            return dict_of_lists(self._thaw_infos())
        form, data = self._records
        return form.lists_of(data)

    @cached_property
    def env_infos(self) -> list[dict[Any, Any]]:
        """The infos as a list with each env's own dict."""
        return self._thaw_infos()

    @cached_property
    def _records(self) -> tuple[Form, bytes] | None:
        """The packed infos, if they are all records of one form: see `_step/records.py`."""
        frozen = self._rows.infos
        if not frozen or len(frozen) < len(self._rows.ids):
            return None
        return join_records([frozen[env] for env in self._rows.ids])

    def _thaw_infos(self) -> list[dict[Any, Any]]:
        frozen = self._rows.infos
        return [thaw(frozen[env]) if env in frozen else {} for env in self._rows.ids]

    def _read_infos(self) -> None:
        """Thaw the infos now, so that an error is raised by the command that they came from.

        Records are left for later, because they can neither change nor fail to be read.
        """
        if not are_records(self._rows.infos.values()):
            self.env_infos = self._thaw_infos()
            self.infos = dict_of_lists(self.env_infos)

    def __getstate__(self) -> dict[str, Any]:
        # A `Form` cannot be pickled, so the fields that need one are computed first.
        state: dict[str, Any] = {"infos": self.infos, "env_infos": self.env_infos}
        state.update(vars(self))
        state["_records"] = None
        return state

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
    """What `reset` returns, with a row for each env. It unpacks as `obs, infos`."""


class Step(_Result):
    """What `step` returns, with a row for each env. It has every field, whatever the envs' API.

    If the envs tell termination from truncation, as Gymnasium's do, it unpacks as
    `obs, rewards, terminated, truncated, infos`. Otherwise it unpacks as
    `obs, rewards, dones, infos`.
    """

    rewards: NDArray[np.float64]
    """The reward that each env returned. For PettingZoo, this is a dict of such arrays by agent."""

    terminated: NDArray[np.bool_]
    """Whether each episode has come to its own end. For PettingZoo, this is a dict by agent."""

    truncated: NDArray[np.bool_]
    """Whether each episode was cut short by a time limit, a crash or an error.

    For PettingZoo, this is a dict by agent.
    """

    _unpacks_as: tuple[str, ...] = _FIVE_FIELDS
    _extras: Mapping[int, Any] = {}  # By env, its thawed `Extras`.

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
        # Hot path: this does not call `_Result.__init__`, and leaves the defaults to the class.
        self._rows = rows
        self.obs = obs
        self.agent_mask = agent_mask
        self.rewards = rewards
        self.terminated = terminated
        self.truncated = truncated
        if rows.infos:
            self._read_infos()
        else:
            self.infos = {}
            """The infos as a dict with a list for each key. An env that lacks it has `None`."""
        if rows.extras:
            self._extras = thaw(rows.extras)
        if not tells_truncation:
            self._unpacks_as = _FOUR_FIELDS
        if agent_mask is not None:
            # By `setattr`, because the fields' declared types are those for a single agent.
            for name in "terminated", "truncated":
                setattr(self, name, flags_by_agent(self._extra(name), agent_mask))

    @cached_property
    def dones(self) -> NDArray[np.bool_]:
        """Whether each env's episode is over. An env has one flag, however many agents it has."""
        return flag_array(DONE, self._rows.data)

    @cached_property
    def replayed(self) -> NDArray[np.bool_]:
        """Whether each row only repeats the last result of a finished env, which was not called."""
        return flag_array(REPLAYED, self._rows.data)

    @cached_property
    def was_reset(self) -> NDArray[np.bool_]:
        """Whether each observation is the first of a new episode."""
        return flag_array(WAS_RESET, self._rows.data)

    @cached_property
    def crashed(self) -> NDArray[np.bool_]:
        """Whether each env was lost with its worker, and built again by `on_crash="restart"`.

        That ends a running episode. An ending that was being replayed keeps its other values.
        """
        return flag_array(CRASHED, self._rows.data)

    @cached_property
    def crashes(self) -> tuple[WorkerDied | CallTimeout | None, ...]:
        """For each row that `crashed`, the error that says how its worker was lost, or `None`."""
        return self._extra("crash")

    @cached_property
    def errors(self) -> tuple[Exception | None, ...]:
        """With `on_error="truncate"`, the exception that ended each env's episode, or `None`."""
        failures = self._extra("error")
        return tuple(None if failure is None else failure.error for failure in failures)

    @cached_property
    def final_obs(self) -> tuple[Any, ...]:
        """With `auto_reset="same_step"`, the last observation of each episode that has ended.

        `obs` then has the first observation of the next episode. The other envs have `None` here.
        """
        return self._extra("final_obs")

    @cached_property
    def final_infos(self) -> tuple[dict[Any, Any] | None, ...]:
        """The info that goes with each item of `final_obs`, or `None`."""
        return self._extra("final_info")

    def _extra(self, name: str) -> tuple[Any, ...]:
        """For each env, the item `name` of its `Extras`, or `None`."""
        extras = self._extras
        return tuple([extras[env].get(name) if env in extras else None for env in self._rows.ids])
