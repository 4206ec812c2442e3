"""Stacking observations by agent, for envs in which agents come and go, as in PettingZoo.

An agent may be present in some envs and absent in others. Its stacked observation still has a row
for every env, with zeros where it is absent, and an `AgentMask` says which rows are real.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._step.collate import DICTS, OnMixed, stack
from remoteobj._step.spaces import is_a

AgentMask = dict[Any, NDArray[np.bool_]]  # For each agent, a flag for each env.


class Agents:
    """Every agent that the envs declare or have shown, with the zeros that stand in for it."""

    def __init__(self, spaces: Mapping[Any, Any]) -> None:
        self._spaces = dict(spaces)  # By agent. It is `None` for an agent that was not declared.
        self._zeros: dict[Any, Any] = {}  # By agent, in the form of its first observation.

    def mask(self, observations: Sequence[Any]) -> AgentMask:
        """Say which of the envs' `observations` have each agent, and remember any new agent."""
        by_env = [obs or {} for obs in observations]  # An env that was never reset has `None`.
        for obs in by_env:
            for agent, value in obs.items():
                self._spaces.setdefault(agent, None)
                if agent not in self._zeros:
                    self._zeros[agent] = _zeros_like(value)
        agents = list(self._spaces)  # A copy, because another thread may add to them.
        return {agent: np.array([agent in obs for obs in by_env], np.bool_) for agent in agents}

    def stack(
        self, observations: Sequence[Any], mask: AgentMask, on_mixed: OnMixed | None
    ) -> dict[Any, Any]:
        """For each agent in `mask`, stack its observations from all the envs."""
        stacked = {}
        for agent, presence in mask.items():
            space = self._spaces[agent]
            if presence.any():
                first_present = int(presence.argmax())
                example = observations[first_present][agent]
            elif agent in self._zeros:
                example = self._zeros[agent]
            else:
                example = _zeros_of_space(space)
            column = [
                obs[agent] if is_present else _zeros_like(example)
                for obs, is_present in zip(observations, presence, strict=True)
            ]
            stacked[agent] = stack(column, space, on_mixed)
        return stacked


def flags_by_agent(flags: Sequence[Any], mask: AgentMask) -> AgentMask:
    """From each env's dict of flags by agent, make an array for each agent."""
    by_env = [env_flags or {} for env_flags in flags]  # A reset has none.
    agents = dict.fromkeys(mask)  # An ordered set.
    for env_flags in by_env:
        agents.update(dict.fromkeys(env_flags))
    return {
        agent: np.array([env_flags.get(agent, False) for env_flags in by_env], bool)
        for agent in agents
    }


def _zeros_like(value: Any) -> Any:
    if type(value) in DICTS:
        return {key: _zeros_like(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_zeros_like(item) for item in value)
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, int | float | str | np.number | np.bool_):
        return type(value)()
    return None


def _zeros_of_space(space: Any) -> Any:
    if is_a(space, "Dict"):
        return {key: _zeros_of_space(subspace) for key, subspace in space.spaces.items()}
    if is_a(space, "Tuple"):
        return tuple(_zeros_of_space(subspace) for subspace in space.spaces)
    shape = getattr(space, "shape", None)
    if shape is None:
        return None
    return np.zeros(shape, space.dtype)
