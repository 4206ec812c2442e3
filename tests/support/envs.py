"""Small envs whose every result says where it came from."""

import random
from functools import partial

import gymnasium
import numpy as np

from tests.support.objects import Thing

ID, EPISODE, TIME, ACTION, NOISE = range(5)


class Echo(Thing, gymnasium.Env):
    """Observes its id, episode, time, last action and a random number. Reuses its objects.

    An action that is a function is called first, which is how tests inject faults.
    A `quiet` one has no infos, so that most of its steps take the uneventful path.
    """

    observation_space = gymnasium.spaces.Box(-1, 2**31, (5,), np.int64)
    action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, env_id=0, length=3, log=None, quiet=False):
        super().__init__(log)
        self.id, self.length, self.quiet = env_id, length, quiet
        self.level, self.game = 0, None
        self.episode = self.time = self.steps = 0
        self.resets = []
        self._obs, self._info = np.zeros(5, np.int64), {"times": []}

    def load(self, game):
        if game == "missing":
            raise FileNotFoundError(game)
        self.game = game

    def set_level(self, level):
        self.level = level
        self.items.append(level)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.episode, self.time = self.episode + 1, 0
        self._info["times"].clear()
        return self._observe(-1)

    def step(self, action):
        if callable(action):
            action = action() or 0
        assert self.time < self.length, "stepped after the end"
        self.time += 1
        self.steps += 1
        obs, info = self._observe(action)
        return obs, float(self.time), self.time == self.length, False, info

    def render(self):
        return f"env {self.id}"

    def _observe(self, action):
        self._obs[:] = self.id, self.episode, self.time, action, self.np_random.integers(2**31)
        self._info["times"].append(self.time)
        self._info["level"] = self.level
        return self._obs, {} if self.quiet else self._info


def echoes(*lengths, **options):
    """Factories of `Echo`s with these episode lengths; by default four long ones."""
    lengths = lengths or [1000] * 4
    return [partial(Echo, index, length, **options) for index, length in enumerate(lengths)]


def draw_from_global_streams(_env):
    return random.random(), np.random.randn()


class Scripted(gymnasium.Env):
    """Returns the observation, and the info, that it is given as its action or options."""

    def __init__(self, space=None):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return options["obs"], {}

    def step(self, action):
        return action["obs"], action.get("reward", 0.0), False, False, action.get("info", {})


class Recorder(gymnasium.Env):
    """Keeps the actions that it gets."""

    def __init__(self, space):
        self.action_space, self.actions = space, []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        return 0, 0.0, False, False, {}


class OldGym:
    """A plain class with the old Gym API."""

    def __init__(self, length=2, info=None):
        self.length, self.info, self.calls = length, info or {}, []

    def seed(self, seed=None):
        self.calls.append(("seed", seed))

    def reset(self):
        self.calls.append("reset")
        self.time = 0
        return np.array([0.0])

    def step(self, action):
        self.calls.append("step")
        self.time += 1
        done = self.time == self.length
        return np.array([float(self.time)]), 1, done, dict(self.info) if done else {}


class PlainText:
    """A plain class with TextWorld's API, and its habits around seeds."""

    game = current_seed = None

    def load(self, game):
        self.game, self.current_seed = game, None

    def seed(self, seed):
        assert self.game, "seed before load"
        self.current_seed = seed

    def reset(self):
        self.score = 0
        return f"{self.game} starts", {"seed": self.current_seed}

    def step(self, command):
        self.score += 1
        return f"you {command}", self.score, self.score == 2, {"seed": self.current_seed}


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=15)
