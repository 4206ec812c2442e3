"""Envs on which the drop-ins are held against their originals."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import cartpole


def counted_cartpole():
    class Counts(gymnasium.Wrapper):
        def step(self, action):
            *result, _ = super().step(action)
            info = {
                "x": result[0][0],
                "obs": result[0],
                "deep": {"flag": bool(action), "text": "a"},
            }
            return *result, info if action else {"number": 1}

        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"fresh": True}

    return Counts(cartpole())


class Samples(gymnasium.Env):
    """Observes samples of a space, and then the actions that it gets."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0, False, False, {}


BOX = spaces.Box(0, 1, (2,))


class Constant(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, obs):
        self.observation_space, self.obs = space, obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0, False, False, {}


CELL = spaces.MultiDiscrete([9, 9])
LOOSE_OBSERVATIONS = [
    (CELL, [(1, 2), (3, 4)]),
    (spaces.Dict(cell=CELL), [{"cell": (1, 2)}, {"cell": (3, 4)}]),
    (spaces.Box(0, 9, (2,), np.uint8), [np.array([1, 2]), np.array([3.0, 4])]),
    (spaces.Box(0, 9, (1,)), [1, 2]),
    (spaces.Box(0, 9, (2,)), [np.ones((2, 1)), np.zeros((2, 1))]),
]


class HalfPorted(gymnasium.Env):
    """It still has old Gym's `seed`, which no longer decides its episodes."""

    observation_space = gymnasium.spaces.Discrete(10**9)
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(9)] * 2)

    def seed(self, seed):
        self.action_space.seed(seed)

    def reset(self, **kwargs):
        super().reset(**kwargs)
        return int(self.np_random.integers(10**9)), {}

    def step(self, action):
        return 10 * action[0] + action[1], 0.0, False, False, {}


class Told(gymnasium.Env):
    """Returns what its options and its actions say, if those are dicts."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None):
        self.observation_space = space or spaces.Discrete(9)
        self.level = 0

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        return (options or {}).get("obs", 0), {"seed": seed}

    def step(self, action):
        self.action = action
        result = {"obs": 0, "reward": 0.0, "terminated": False, "truncated": False, "info": {}}
        told = action if isinstance(action, dict) else {}
        return tuple(told.get(name, usual) for name, usual in result.items())
