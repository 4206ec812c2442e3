"""Stacking rewards that are not plain numbers: vectors, and dicts by agent."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from remoteobj._step.rows import COUNTED, Rows, was_stepped


def stack_rewards(rows: Rows, rewards: Sequence[Any]) -> Any:
    """The reward of each row as float64."""
    arrays = [np.asarray(reward, np.float64) for reward in rewards]
    if len({array.shape for array in arrays}) < 2:
        return np.array(arrays)
    # The 0 of a reset or a crash is our own, so it takes the shape that the envs use.
    earned = {
        env: array
        for env, array in zip(rows.ids, arrays, strict=True)
        if array.any() or _was_returned_by_env(rows, env)
    }
    return _stack(rows.ids, earned or {rows.ids[0]: max(arrays, key=np.ndim)}, "a reward")


def stack_by_agent(ids: Sequence[int], rewards: Sequence[Any], agents: Iterable[Any]) -> Any:
    """For each agent, its reward in each env. That is 0 where the agent is absent."""
    by_agent: dict[Any, dict[int, Any]] = {agent: {} for agent in agents}
    for env, own in zip(ids, rewards, strict=True):
        for agent, reward in (own or {}).items():  # A reset has none.
            by_agent.setdefault(agent, {})[env] = np.asarray(reward, np.float64)
    return {
        agent: _stack(ids, earned, f"for the agent {agent!r} a reward")
        for agent, earned in by_agent.items()
    }


def _was_returned_by_env(rows: Rows, env: int) -> bool:
    row = rows.row(env)
    return row.steps > 0 and was_stepped(row.flags & ~COUNTED)


def _stack(ids: Sequence[int], earned: dict[int, Any], what: str) -> Any:
    if not earned:
        return np.zeros(len(ids))
    first = next(iter(earned))
    shape = earned[first].shape
    for env, reward in earned.items():
        if reward.shape != shape:
            raise ValueError(
                f"env {env} returned {what} of the shape {reward.shape}, and env {first} one of "
                f"the shape {shape}. Make every step() return a reward of one shape."
            )
    nothing = np.zeros(shape)
    return np.array([earned.get(env, nothing) for env in ids])
