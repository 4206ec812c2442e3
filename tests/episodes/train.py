"""A small training run that saves after every step, and resumes if it finds a checkpoint.

Its arguments are the task, the layout, the checkpoint's path, and the step in which to be killed.
"""

import os
import pickle
import signal
import sys
import zlib
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from remoteobj import AsyncBatch, Episodes, SyncBatch

ENVS = 2
STEPS = 26
SETTING_STEPS = 4, 13, 22  # Each is in the middle of an episode.
LAYOUTS = {
    "sync": SyncBatch,
    "each": AsyncBatch,
    "caller": partial(AsyncBatch, workers=1, use_caller=True),
}


class TextTask:
    """The weights are of hashed pairs of a text and a command. The setting is the step limit."""

    def __init__(self):
        from examples.games import make_env, make_games

        self.make_env = partial(make_env, max_steps=9)
        self.pool = make_games()[:3]
        self.weights = np.zeros(256)

    def game(self, dice):
        return self.pool[dice.integers(len(self.pool))]

    def change_setting(self, batch, time):
        batch.broadcast("_wrapped_env.__setattr__", "max_episode_steps", 10 + time // 9)

    def act(self, step, dice):
        self.features = []
        actions = []
        for text, commands in zip(step.obs, step.infos["admissible_commands"], strict=True):
            features = [zlib.crc32((text + command).encode()) % 256 for command in commands]
            choice = np.argmax(self.weights[features] + dice.gumbel(size=len(commands)))
            self.features.append(features[choice])
            actions.append(commands[choice])
        return actions

    def learn(self, step):
        np.add.at(self.weights, self.features, step.rewards - 0.1 - step.truncated)


class WithGravity(gymnasium.Wrapper):
    def set_gravity(self, gravity):
        self.unwrapped.model.opt.gravity[2] = -gravity


class HopperTask:
    """A linear policy, trained by REINFORCE on each step's reward. The setting is gravity."""

    game = None

    def __init__(self):
        self.weights = np.zeros((11, 3))

    @staticmethod
    def make_env():
        return WithGravity(gymnasium.make("Hopper-v5", max_episode_steps=9))

    def change_setting(self, batch, time):
        batch.broadcast("set_gravity", 5 + time / 4)

    def act(self, step, dice):
        self.obs = step.obs
        self.noise = dice.normal(size=(ENVS, 3))
        return np.tanh(self.obs @ self.weights + self.noise)

    def learn(self, step):
        self.weights += 0.01 * self.obs.T @ (self.noise * step.rewards[:, None])


def main(task_name, layout, path, fatal_step):
    task = {"textworld": TextTask, "hopper": HopperTask}[task_name]()
    with LAYOUTS[layout]([task.make_env] * ENVS) as batch:
        dice = np.random.default_rng(0)
        games = task.game and (lambda number: task.game(dice))
        episodes = Episodes(batch, games=games, seed=0)
        if path.exists():
            first, task.weights, dice, ended, state = pickle.loads(path.read_bytes())
            step = episodes.load_state_dict(state)
        else:
            first = 0
            ended = []
            step = episodes.reset()

        for time in range(first, STEPS):
            if time in SETTING_STEPS:
                assert any(episode.length for episode in episodes.running)
                task.change_setting(batch, time)
            step = episodes.step(task.act(step, dice))
            task.learn(step)
            ended += [(each.number, each.length, each.total_reward) for each in episodes.ended]
            if time == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            saved = time + 1, task.weights, dice, ended, episodes.state_dict()
            path.write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
