"""Compare two policies on PettingZoo's simple_spread, with arrays that cover all the envs."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from mpe2 import simple_spread_v4
from tqdm import tqdm

from remoteobj import AsyncBatch

ENVS, ROUNDS = 16, 4
dice = np.random.default_rng(0)


def wander(index: int, obs: Any) -> Any:
    return dice.integers(5, size=len(obs))


def seek(index: int, obs: Any) -> Any:
    """Push agent `index` towards landmark `index`, braking on the way."""
    x, y = (obs[:, 4 + 2 * index : 6 + 2 * index] - 0.4 * obs[:, :2]).T
    return np.where(abs(x) > abs(y), np.where(x < 0, 1, 2), np.where(y < 0, 3, 4))


def mean_return(batch: AsyncBatch, policy: Callable[[int, Any], Any]) -> float:
    total = np.zeros(ENVS)
    for seed in tqdm(range(ROUNDS), policy.__name__):
        obs, done = batch.reset(seed=seed).obs, False
        while not done:
            step = batch.step({agent: policy(i, obs[agent]) for i, agent in enumerate(obs)})
            total += sum(cast(dict[str, Any], step.rewards).values())  # They are by agent.
            obs, done = step.obs, bool(step.dones.all())
    return float(total.mean() / ROUNDS)


if __name__ == "__main__":
    env_fns = [simple_spread_v4.parallel_env] * ENVS
    with AsyncBatch(env_fns, replay_rewards=False, workers="auto") as batch:
        returns = mean_return(batch, wander), mean_return(batch, seek)
    print("mean team return: {:.0f} wandering, {:.0f} seeking".format(*returns))
