"""An env whose results follow from all that it was sent, and ways to play and compare runs."""

import os
import pickle
import random
import signal
import time
import zlib

import gymnasium
import numpy as np

from tests.support.compare import fields


class Quest(gymnasium.Env):
    """A game is its length, or a name in `LENGTHS`. Its state depends on every input, in order."""

    LENGTHS = dict.fromkeys(["crash in load", "crash in reset", "crash in step", "hang"], 2)

    def __init__(self):
        self.game = 4
        self.extra_steps = 0
        self.level = 0
        self.bonus = 0
        self.missing = set()  # Games that cannot be loaded.
        self.log = []

    def load(self, game, extra_steps=0):
        if game in self.missing:
            raise FileNotFoundError(game)
        self.log.append(("load", game))
        self._crash_if(game == "crash in load")
        if game == "hang":
            time.sleep(60)
        self.game = game
        self.extra_steps = extra_steps

    def set_level(self, level):
        self.level = level

    def add_bonus(self, bonus):
        self.bonus += bonus

    def reset(self, *, seed=None, options=None):
        self.dice = random.Random(seed)  # Its numbers are the same in every release of Python.
        self._crash_if(self.game == "crash in reset")
        self.log.append(("reset", seed, options))
        self.length = self.LENGTHS.get(self.game, self.game) + self.extra_steps
        self.time = 0
        self.state = 0
        return self._observe(options)

    def step(self, action):
        if isinstance(action, str):
            raise ValueError(action)
        assert self.time < self.length, "stepped after the end"
        self._crash_if(self.game == "crash in step" and self.time == 1)
        self.log.append(("step", action))
        self.time += 1
        obs, info = self._observe(np.asarray(action).tolist())
        return obs, float(self.state % 7), self.time == self.length, False, info

    def _observe(self, given):
        luck = self.dice.random()
        inputs = self.state, self.game, self.level, self.bonus, given, luck
        self.state = zlib.crc32(repr(inputs).encode())
        return np.array([self.time, self.state], np.int64), {"time": self.time}

    def _crash_if(self, condition):
        if condition:
            os.kill(os.getpid(), signal.SIGKILL if os.name == "posix" else signal.SIGTERM)


def policy(step):
    return np.array([obs[1] % 5 for obs in step.obs])


def game_of(number):
    return 2 + number * 7 % 5


def pickled(state):
    return pickle.loads(pickle.dumps(state))


def by_number(episodes):
    """All that does not depend on which env played each episode."""
    return [vars(each) | {"env": None} for each in sorted(episodes, key=lambda each: each.number)]


def go_on(episodes, step, steps, choose=policy):
    """All that a user sees during some more steps."""
    seen = []
    for _ in range(steps):
        step = episodes.step(choose(step))
        running = [each and vars(each) for each in episodes.running]
        seen.append((fields(step), list(map(vars, episodes.ended)), running, episodes.done))
    return seen
