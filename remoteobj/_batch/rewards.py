"""Stacking rewards that are not plain numbers: vectors, and dicts by agent.

A plain reward is a float in its env's row, and never comes here.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from remoteobj._batch.env_warnings import EnvWarnings
from remoteobj._step.rows import COUNTED, Rows, was_stepped


def stack_rewards(rows: Rows, rewards: Sequence[Any]) -> Any:
    """Return one float64 array of `rewards`, which has an item for each of the rows."""
    arrays = [np.asarray(reward, np.float64) for reward in rewards]
    shapes = {array.shape for array in arrays}
    if len(shapes) < 2:
        return np.array(arrays)
    # The reward 0 of a reset or a crash is the batch's own, so it takes the shape of the envs'.
    earned = {}
    for env, array in zip(rows.ids, arrays, strict=True):
        if array.any() or _was_returned_by_env(rows, env):
            earned[env] = array
    if not earned:  # All are zeros, so any of them can stand anywhere to give the shape.
        earned[rows.ids[0]] = max(arrays, key=np.ndim)
    return _stack_with_zeros(rows.ids, earned, "a reward")


def stack_by_agent(ids: Sequence[int], rewards: Sequence[Any], agents: Iterable[Any]) -> Any:
    """For each agent, return an array of its reward in each env. That is 0 where it is absent."""
    by_agent: dict[Any, dict[int, Any]] = {agent: {} for agent in agents}
    for env, env_rewards in zip(ids, rewards, strict=True):
        if not env_rewards:  # A reset has none.
            continue
        for agent, reward in env_rewards.items():
            by_agent.setdefault(agent, {})[env] = np.asarray(reward, np.float64)
    return {
        agent: _stack_with_zeros(ids, earned, f"for the agent {agent!r} a reward")
        for agent, earned in by_agent.items()
    }


def warn_of_non_numbers(ids: Sequence[int], rewards: Sequence[Any], warnings: EnvWarnings) -> None:
    """Warn of a reward that is `None` or text, which NumPy would silently make a float."""
    for env, env_reward in zip(ids, rewards, strict=True):
        values = env_reward.values() if type(env_reward) is dict else [env_reward]
        for value in values:
            if value is None or isinstance(value, str | bytes):
                warnings.reward_is_no_number(env, value)


def _was_returned_by_env(rows: Rows, env: int) -> bool:
    row = rows.row(env)
    return row.steps > 0 and was_stepped(row.flags & ~COUNTED)


def _stack_with_zeros(ids: Sequence[int], earned: dict[int, Any], what: str) -> Any:
    """Stack the rewards that are `earned`, by env, with zeros for the other envs in `ids`."""
    if not earned:
        return np.zeros(len(ids))
    first_env = next(iter(earned))
    shape = earned[first_env].shape
    for env, reward in earned.items():
        if reward.shape != shape:
            raise ValueError(
                f"env {env} returned {what} of the shape {reward.shape}, and env {first_env} one "
                f"of the shape {shape}. Make every step() return a reward of one shape."
            )
    zeros = np.zeros(shape)
    return np.array([earned.get(env, zeros) for env in ids])
