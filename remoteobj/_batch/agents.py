"""Observations by agent, from envs in which agents come and go."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remoteobj._step.collate import DICTS, OnMixed, stack
from remoteobj._step.spaces import is_a

AgentMask = dict[Any, NDArray[np.bool_]]


class Agents:
    """Every agent that the envs declare or have shown, with the zeros that stand in for it."""

    def __init__(self, spaces: Mapping[Any, Any]) -> None:
        self._spaces = dict(spaces)
        self._examples: dict[Any, Any] = {}

    def mask(self, observations: Sequence[Any]) -> AgentMask:
        for obs in observations:
            for agent, value in (obs or {}).items():
                self._spaces.setdefault(agent, None)
                if agent not in self._examples:
                    self._examples[agent] = _zeros_like(value)
        return {
            agent: np.array([agent in (obs or ()) for obs in observations], np.bool_)
            for agent in list(self._spaces)
        }

    def stack(
        self, observations: Sequence[Any], mask: AgentMask, on_mixed: OnMixed | None
    ) -> dict[Any, Any]:
        stacked = {}
        for agent, present in mask.items():
            space = self._spaces[agent]
            if present.any():
                example = observations[int(present.argmax())][agent]
            else:
                example = self._examples[agent] if agent in self._examples else _example_of(space)
            pairs = zip(observations, present, strict=True)
            column = [obs[agent] if here else _zeros_like(example) for obs, here in pairs]
            stacked[agent] = stack(column, space, on_mixed)
        return stacked


def flags_by_agent(flags: Sequence[Any], mask: AgentMask) -> AgentMask:
    """From each env's dict of flags, an array for each agent."""
    dicts = [each or {} for each in flags]  # A reset has none.
    agents = dict.fromkeys([*mask, *(agent for each in dicts for agent in each)])
    return {agent: np.array([each.get(agent, False) for each in dicts], bool) for agent in agents}


def _zeros_like(value: Any) -> Any:
    if type(value) in DICTS:
        return {key: _zeros_like(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_zeros_like, value))
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    return type(value)() if isinstance(value, int | float | str | np.number | np.bool_) else None


def _example_of(space: Any) -> Any:
    if is_a(space, "Dict"):
        return {key: _example_of(each) for key, each in space.spaces.items()}
    if is_a(space, "Tuple"):
        return tuple(map(_example_of, space.spaces))
    shape = getattr(space, "shape", None)
    return None if shape is None else np.zeros(shape, space.dtype)
