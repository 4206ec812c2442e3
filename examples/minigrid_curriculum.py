"""An agent learns to go to the object that its mission names, in ever harder BabyAI rooms."""

import argparse
import contextlib
import io
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from matplotlib.figure import Figure
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from tqdm import tqdm

from remoteobj import AsyncBatch

LEVELS = [(4, 1), (5, 1), (6, 2), (7, 3), (8, 4)]  # Room size, objects.
ENVS, WINDOW, GOAL = 16, 100, 0.85


class Curriculum(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each episode is played at the level that was last set."""

    def __init__(self) -> None:
        self.level = self._built_level = 0
        super().__init__(self._build())

    def set_level(self, level: int) -> None:
        self.level = level

    def get_mission(self) -> str:
        return str(self.env.get_wrapper_attr("mission"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self.level != self._built_level:
            random = self.np_random
            self.env.close()
            self.env, self._built_level = self._build(), self.level
            self.np_random = random
        with contextlib.redirect_stdout(io.StringIO()):  # BabyAI reports each room it discards.
            return self.env.reset(seed=seed, options=options)

    def _build(self) -> gymnasium.Env[Any, Any]:
        size, objects = LEVELS[self.level]
        return gymnasium.make("BabyAI-GoToLocal-v0", room_size=size, num_dists=objects)


def state_of(image: Any, mission: str) -> tuple[Any, ...]:
    """Where the target is in the agent's view, and which neighbouring cells are free."""
    *_, colour, kind = mission.split()
    target = (image[..., 0] == OBJECT_TO_IDX[kind]) & (image[..., 1] == COLOR_TO_IDX[colour])
    free = image[[2, 3, 4], [6, 5, 6], 0] == OBJECT_TO_IDX["empty"]
    return *np.flatnonzero(target)[:1].tolist(), *free.tolist()


def train(batch: AsyncBatch, most_steps: int) -> list[tuple[int, float, int]]:
    """Q-learning over left, right and forward. Return steps, success and level over time."""
    values: dict[Any, Any] = defaultdict(lambda: np.ones(3))
    random = np.random.default_rng(0)
    successes: deque[bool] = deque(maxlen=WINDOW)
    level, history = 0, []
    images = batch.reset(seed=0).obs["image"]
    missions = batch.call("get_mission")
    states = list(map(state_of, images, missions))
    for steps in (progress := tqdm(range(0, most_steps, ENVS), "training", unit_scale=ENVS)):
        actions = [
            random.integers(3) if random.random() < 0.1 else values[s].argmax() for s in states
        ]
        step = batch.step(actions)
        restarted = step.ids[step.was_reset]
        for env, mission in zip(restarted, batch[restarted].call("get_mission"), strict=True):
            missions[env] = mission
        following = list(map(state_of, step.obs["image"], missions))
        for env in step.ids[~step.was_reset]:
            target = 1.0 if step.terminated[env] else 0.9 * values[following[env]].max()
            old = values[states[env]]
            old[actions[env]] += 0.2 * (target - old[actions[env]])
        states = following
        successes.extend(step.terminated[step.dones].tolist())
        if len(successes) == WINDOW:
            history.append((steps, sum(successes) / WINDOW, level))
            progress.set_postfix(level=level, success=f"{history[-1][1]:.0%}", refresh=False)
            if history[-1][1] >= GOAL and level + 1 < len(LEVELS):
                level += 1
                batch.broadcast("set_level", level)
                successes.clear()
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--plot", type=Path, default=Path("curriculum.png"))
    options = parser.parse_args()
    with AsyncBatch([Curriculum] * ENVS, auto_reset=True, workers="auto") as batch:
        history = train(batch, options.steps)
    if not history:
        parser.error(f"too few --steps to finish {WINDOW} episodes")
    steps, success, level = zip(*history, strict=True)
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(steps, success)
    top.set(ylabel=f"success, last {WINDOW} episodes", ylim=(0, 1.02))
    bottom.step(steps, level, where="post")
    bottom.set(xlabel="env steps", ylabel="level", yticks=range(len(LEVELS)))
    figure.savefig(options.plot)
    print(f"reached level {level[-1]} with {success[-1]:.0%} success; see {options.plot}")


if __name__ == "__main__":
    main()
