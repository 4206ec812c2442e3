"""Train a tabular agent on TextWorld games, moving on to harder ones as it improves.

A table cannot generalise, so the agent is evaluated on the games that it trained on.
"""

import argparse
import random
from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from games import make_env, make_games
from matplotlib.figure import Figure
from tqdm import tqdm

from remoteobj import AsyncBatch

State = tuple[str, ...]
WINDOW, GOAL = 24, 0.9  # Move on after winning this share of so many episodes in a row.
EVALUATION_ROUNDS = 2


class Agent:
    """Q-learning over admissible commands. Untried ones look best, so it explores by itself."""

    def __init__(self, seed: int) -> None:
        self.values: dict[State, dict[str, float]] = defaultdict(dict)
        self.random = random.Random(seed)

    def act(self, info: dict[str, Any]) -> str:
        values = self._values_at(info)
        best = max(values.values())
        return self.random.choice([command for command in values if values[command] == best])

    def learn(self, before: dict[str, Any], command: str, after: dict[str, Any]) -> None:
        # The games are deterministic, so each new estimate replaces the old one.
        future = 0.0 if after["lost"] else 0.9 * max(self._values_at(after).values())
        self._values_at(before)[command] = 1.0 if after["won"] else future

    def _values_at(self, info: dict[str, Any]) -> dict[str, float]:
        commands = info["admissible_commands"] or ["look"]
        values = self.values[info["objective"], info["description"], info["inventory"], *commands]
        for command in () if values else commands:
            only_looks = command.split()[0] in ("examine", "inventory", "look")
            values[command] = 0.0 if only_looks else 1.0
        return values


def train(batch: AsyncBatch, agent: Agent, games: list[Path], budget: int) -> list[Any]:
    """Return the learning curve of each game: env steps so far, and the recent win rate."""
    curves, steps = [], 0
    with tqdm(games, "training", unit="game") as progress:
        for game in progress:
            batch.load([game] * len(batch))
            infos = batch.reset().env_infos
            wins: deque[bool] = deque(maxlen=WINDOW)
            curve, give_up = [], steps + budget
            while sum(wins) < GOAL * WINDOW and steps < give_up:
                commands = [agent.act(info) for info in infos]
                step = batch.step(commands)
                steps += len(batch)
                for env, after in enumerate(step.env_infos):
                    if not step.was_reset[env]:
                        agent.learn(infos[env], commands[env], after)
                    if step.dones[env]:
                        wins.append(after["won"])
                        curve.append((steps, sum(wins) / WINDOW))
                        progress.set_postfix(game=game.stem, steps=steps, won=f"{curve[-1][1]:.0%}")
                infos = step.env_infos
            curves.append(curve)
    return curves


def evaluate(batch: AsyncBatch, policy: Any, games: list[Path], name: str) -> list[float]:
    """The win rate on each game. Finished envs are replayed, so the last step tells of all."""
    rates = []
    for game in tqdm(games, f"evaluating the {name}", unit="game"):
        batch.load([game] * len(batch))
        wins = []
        for _ in range(EVALUATION_ROUNDS):
            step = batch.step([policy(info) for info in batch.reset().env_infos])
            while not step.dones.all():
                step = batch.step([policy(info) for info in step.env_infos])
            wins += step.infos["won"]
        rates.append(float(np.mean(wins)))
    return rates


def plot(curves: list[Any], games: list[Path], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for curve, game in zip(curves, games, strict=True):
        axes.plot(*np.reshape(curve, (-1, 2)).T, label=game.stem)
    axes.set(xlabel="env steps", ylabel=f"share of the last {WINDOW} episodes won", ylim=(0, 1))
    figure.legend(title="game", loc="outside right upper")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", type=Path, help="your own games, easiest first")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--max-steps", type=int, default=30, help="per episode")
    parser.add_argument("--budget", type=int, default=20_000, help="most env steps per game")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("learning_curve.png"))
    options = parser.parse_args()
    for game in options.games:
        if not (game.is_file() and game.with_suffix(".json").is_file()):
            parser.error(f"{game} must be a game from tw-make, with its .json file beside it")
    games = options.games or make_games()
    env_fns = [partial(make_env, options.max_steps)] * options.envs
    agent, dice = Agent(options.seed), random.Random(options.seed)

    def guess(info: dict[str, Any]) -> str:
        return str(dice.choice(info["admissible_commands"] or ["look"]))

    with AsyncBatch(env_fns, auto_reset=True, workers="auto") as batch:
        batch.seed(options.seed)
        curves = train(batch, agent, games, options.budget)
    with AsyncBatch(env_fns, workers="auto") as batch:
        batch.seed(options.seed + 1)
        trained = evaluate(batch, agent.act, games, "agent")
        baseline = evaluate(batch, guess, games, "random agent")

    print(f"\n{'win rate':<20}{'trained':>8}{'random':>8}")
    for game, ours, theirs in zip(games, trained, baseline, strict=True):
        print(f"{game.stem:<20}{ours:>8.0%}{theirs:>8.0%}")
    print(f"{'all games':<20}{np.mean(trained):>8.0%}{np.mean(baseline):>8.0%}")
    plot(curves, games, options.plot)
    print(f"\nThe learning curve is in {options.plot}")


if __name__ == "__main__":
    main()
