"""Train a small agent on a pool of TextWorld games, and test it on games that it has never seen.

In each game the agent is given a recipe. It must find the ingredients, cut and cook them as the
recipe says, and eat the meal. The test games have foods, or ways to prepare them, that no training
game has.

After Ctrl-C or SIGTERM the run is saved, and the same command resumes it.
"""

import argparse
import math
import pickle
import random
import re
import signal
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import textworld
from games import make_env, make_games
from matplotlib.figure import Figure
from tqdm import tqdm

from remoteobj import AsyncBatch, Episode, Episodes, Reset, Step

Info = dict[str, Any]
Features = list[str]
Policy = Callable[[Info, Sequence[str]], str]  # From an info and the commands so far, a command.

COOKING_LEVELS = {  # From easy to hard, with the arguments of `tw-make tw-cooking`.
    "one-food": "--recipe 1 --take 1 --cut --cook",
    "two-foods": "--recipe 2 --take 2 --cut --cook --open",
    "three-foods": "--recipe 3 --take 3 --cut --cook --open",
}
GAMES_PER_LEVEL = {"train": 10, "test": 6}
TEST_ROUNDS = 2  # How often each test game is played.

# The next level opens when the agent has won GOAL of its last WINDOW episodes on the newest level.
WINDOW = 20
GOAL = 0.8

FORESIGHT = 0.5  # What a better choice at the next step is worth, beside a point now.
LEARNING_RATE = 0.1
MEMORY = 4000  # How many steps the agent remembers.
REPLAYS = 20  # How many of them it learns from after each step.
TRAINING_TEMPERATURE = 0.07
TEST_TEMPERATURE = 0.02

INFOS = textworld.EnvInfos(
    admissible_commands=True,
    inventory=True,
    objective=True,
    score=True,
    won=True,
    lost=True,
    extras=["recipe"],
)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass
class Level:
    name: str
    training_games: list[Path]
    test_games: list[Path]


def cooking_levels() -> list[Level]:
    recipes: dict[str, str] = {}
    for level, arguments in COOKING_LEVELS.items():
        for split, count in GAMES_PER_LEVEL.items():
            for number in range(count):
                seed = len(recipes) + 1
                recipe = f"tw-cooking {arguments} --split {split} --seed {seed}"
                recipes[f"{level}-{split}-{number}"] = recipe
    games = make_games(recipes)

    def named(prefix: str) -> list[Path]:
        return [game for game in games if game.name.startswith(prefix)]

    return [Level(name, named(f"{name}-train"), named(f"{name}-test")) for name in COOKING_LEVELS]


def levels_from(games: list[Path]) -> list[Level]:
    """Divide the user's games into at most four levels, and keep every third game for the test."""
    count = min(4, len(games) // 3)
    levels = []
    for index in range(count):
        part = games[index * len(games) // count : (index + 1) * len(games) // count]
        test_games = part[2::3]
        training_games = [game for game in part if game not in test_games]
        levels.append(Level(f"level {index + 1}", training_games, test_games))
    return levels


def useful_commands(info: Info) -> list[str]:
    """The commands that change something. The random agent chooses from the same ones."""
    only_looking = "examine", "inventory", "look"
    commands = [each for each in info["admissible_commands"] if not each.startswith(only_looking)]
    return commands or ["look"]


def features_of(command: str, info: Info, history: Sequence[str]) -> Features:
    """Describe a command by what the texts say about its object, so that it carries to new objects.

    For "cook carrot with oven", one feature is that "cook oven" meets the word "roast" in a line
    of the recipe that mentions the object. The agent has to learn what that is worth.
    """
    verb, _, rest = command.partition(" ")
    thing = re.split(" (?:with|from|on|into) ", rest)[0]
    tool = rest.partition(" with ")[2]
    action = f"{verb} {tool}"

    if command in history[-1:]:
        return ["just done"]
    if any(earlier.startswith(f"{verb} {thing}") for earlier in history):
        return [f"{action}: done before"]

    features = [action]
    mission = re.split(r"[.!\n]", info["extra.recipe"] or info["objective"])
    inventory = re.split(r"[:,.]| and ", info["inventory"])
    for source, phrases in ("mission", mission), ("inventory", inventory):
        mentions = [phrase.replace(thing, "") for phrase in phrases if thing in phrase]
        words = re.findall(r"\w{3,}", " ".join(mentions))
        features += [f"{action}: {word} in the {source}" for word in words]
    if any(verb in phrase.split() and thing in phrase for phrase in mission):
        features.append("asked for in the mission")
    if not any(thing in phrase for phrase in mission):
        # Only an object that the mission leaves out, such as the knife, is known by its name.
        features += [f"{action}: not in the mission", f"{action}: called {thing}"]
    return list(dict.fromkeys(features))


@dataclass
class Transition:
    choices: list[Features]
    chosen: Features
    reward: float
    next_choices: list[Features]  # Empty if the game is over.


class Agent:
    """A linear model of the advantage of each command, learned from replayed steps.

    A command is worth the points that it earns, plus a share of how much it raises the value of the
    best choice. So opening the fridge earns nothing, but is worth more than an idle move.
    """

    def __init__(self, seed: int) -> None:
        self.weights: dict[str, float] = defaultdict(float)
        self.memory: deque[Transition] = deque(maxlen=MEMORY)
        self.random = random.Random(seed)

    def value(self, features: Features) -> float:
        return sum(self.weights[feature] for feature in features)

    def act(self, info: Info, history: Sequence[str], temperature: float) -> str:
        commands = useful_commands(info)
        values = [self.value(features_of(command, info, history)) for command in commands]
        best = max(values)
        odds = [math.exp((value - best) / temperature) for value in values]
        return self.random.choices(commands, odds)[0]

    def learn(self, before: Info, history: Sequence[str], after: Info) -> None:
        """Remember one step, whose command is the last in `history`, and replay some steps."""
        *earlier, command = history
        choices = [features_of(each, before, earlier) for each in useful_commands(before)]
        chosen = features_of(command, before, earlier)
        reward = after["score"] - before["score"]
        next_choices = []
        if not (after["won"] or after["lost"]):
            next_choices = [features_of(each, after, history) for each in useful_commands(after)]
        self.memory.append(Transition(choices, chosen, reward, next_choices))

        for transition in self.random.choices(self.memory, k=REPLAYS):
            self._update(transition)

    def _update(self, transition: Transition) -> None:
        best = max(map(self.value, transition.choices))
        next_best = max(map(self.value, transition.next_choices), default=0.0)
        target = transition.reward + FORESIGHT * (next_best - best)
        error = target - self.value(transition.chosen)
        for feature in transition.chosen:
            self.weights[feature] += LEARNING_RATE * error / len(transition.chosen)


class Curriculum:
    """Picks each episode's game, and opens the next level once the agent wins the newest."""

    def __init__(self, levels: list[Level], seed: int) -> None:
        self.levels = levels
        self.newest = 0
        self.random = random.Random(seed)
        self.wins: deque[bool] = deque(maxlen=WINDOW)  # On the newest level.
        # For each level, pairs of the env steps so far and the win rate.
        self.curves: dict[str, list[tuple[int, float]]] = defaultdict(list)

    @property
    def level(self) -> Level:
        return self.levels[self.newest]

    @property
    def win_rate(self) -> float:
        return sum(self.wins) / max(1, len(self.wins))

    def pick(self, number: int) -> Path:
        """Usually a game of the newest level. The other games keep old skills in practice."""
        level = self.level
        if self.random.random() < 0.25:
            level = self.random.choice(self.levels[: self.newest + 1])
        return self.random.choice(level.training_games)

    def update(self, episode: Episode, steps: int) -> None:
        if episode.game not in self.level.training_games:
            return
        self.wins.append(episode.info["won"])
        self.curves[self.level.name].append((steps, self.win_rate))
        is_mastered = len(self.wins) == WINDOW and self.win_rate >= GOAL
        if is_mastered and self.newest + 1 < len(self.levels):
            self.newest += 1
            self.wins.clear()


@dataclass
class Run:
    """All that a checkpoint holds."""

    settings: dict[str, Any]
    agent: Agent
    curriculum: Curriculum
    steps: int = 0
    episodes_state: Any = None

    def save(self, path: Path) -> None:
        """Replace the checkpoint in one step, so that a kill cannot leave half of a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_file = path.with_name(f"{path.name}.partial")
        partial_file.write_bytes(pickle.dumps(self))
        partial_file.replace(path)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, and raise `KeyboardInterrupt` only after the block."""
    received: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def choose_commands(policy: Policy, episodes: Episodes, step: Reset | Step) -> list[str]:
    commands = []
    for episode, info in zip(episodes.running, step.env_infos, strict=True):
        if episode is None:  # No game is left for this env, so its command is ignored.
            commands.append("look")
        else:
            commands.append(policy(info, episode.actions))
    return commands


def train(batch: AsyncBatch, run: Run, options: argparse.Namespace) -> None:
    """Train until the steps are used up or a signal arrives, and then save the run."""
    curriculum = run.curriculum
    policy = partial(run.agent.act, temperature=TRAINING_TEMPERATURE)
    episodes = Episodes(batch, games=curriculum.pick, seed=options.seed)
    step: Reset | Step
    if run.episodes_state is None:
        step = episodes.reset()
    else:
        step = episodes.load_state_dict(run.episodes_state)

    progress = tqdm(desc="training", total=options.steps, initial=run.steps, unit="step")
    with deferred_stop() as signals, progress:
        while run.steps < options.steps and not signals:
            before = step.env_infos
            step = episodes.step(choose_commands(policy, episodes, step))
            run.steps += batch.num_envs

            # An env whose episode has ended already shows its next game.
            ended = {episode.env: episode for episode in episodes.ended}
            for env, running in enumerate(episodes.running):
                episode = ended.get(env, running)
                assert episode is not None  # The games never run out.
                run.agent.learn(before[env], episode.actions, episode.info)
            for episode in episodes.ended:
                curriculum.update(episode, run.steps)

            won = f"{curriculum.win_rate:.0%}"
            progress.set_postfix(level=curriculum.level.name, won=won, refresh=False)
            progress.update(min(batch.num_envs, options.steps - progress.n))

        run.episodes_state = episodes.state_dict()
        run.save(options.checkpoint)
        if signals:
            progress.close()
            print(f"Saved at step {run.steps}.")


def evaluate(batch: AsyncBatch, policy: Policy, games: list[Path], name: str) -> list[Episode]:
    episodes = Episodes(batch, games=games * TEST_ROUNDS, seed=0)
    played = episodes.play(partial(choose_commands, policy, episodes))
    return list(tqdm(played, f"testing the {name}", len(games) * TEST_ROUNDS, unit="episode"))


def win_rate(episodes: list[Episode], games: list[Path]) -> float:
    wins = [episode.info["won"] for episode in episodes if episode.game in games]
    return float(sum(wins) / len(wins))


def report(batch: AsyncBatch, run: Run, seed: int) -> None:
    """Print the win rates of the agent, and of a random agent, on the test games."""
    rows = {level.name: level.test_games for level in run.curriculum.levels}
    test_games = [game for games in rows.values() for game in games]
    rows[f"all {len(test_games)} games"] = test_games
    dice = random.Random(seed)

    def guess(info: Info, history: Sequence[str]) -> str:
        return dice.choice(useful_commands(info))

    act = partial(run.agent.act, temperature=TEST_TEMPERATURE)
    trained = evaluate(batch, act, test_games, "agent")
    baseline = evaluate(batch, guess, test_games, "random agent")

    print(f"\n{'win rate on unseen games':<26}{'trained':>8}{'random':>8}")
    for name, games in rows.items():
        print(f"{name:<26}{win_rate(trained, games):>8.0%}{win_rate(baseline, games):>8.0%}")


def plot(curriculum: Curriculum, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for level in curriculum.levels:
        curve = curriculum.curves[level.name]
        axes.plot([steps for steps, _ in curve], [rate for _, rate in curve], label=level.name)
    axes.set(xlabel="env steps", ylabel=f"win rate in the last {WINDOW} episodes", ylim=(0, 1.02))
    figure.legend(title="level", loc="outside right upper")
    figure.savefig(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", type=Path, help="your own games, easiest first")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--max-steps", type=int, default=40, help="for each episode")
    parser.add_argument("--steps", type=int, default=4000, help="env steps of training")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("learning_curve.png"))
    parser.add_argument("--checkpoint", type=Path, default=Path(".cache/text_agent.pickle"))
    options = parser.parse_args()

    for name in "envs", "max_steps", "steps":
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    for game in options.games:
        if not (game.is_file() and game.with_suffix(".json").is_file()):
            parser.error(f"{game} must be a game from tw-make, with its .json file beside it")
    options.games = list(dict.fromkeys(game.resolve() for game in options.games))
    if 0 < len(options.games) < 3:
        parser.error("give at least three different games: every third is kept for the test")
    return options


def start_or_resume(options: argparse.Namespace) -> Run:
    settings = {name: getattr(options, name) for name in ("games", "envs", "max_steps", "seed")}
    levels = levels_from(options.games) if options.games else cooking_levels()
    if not options.checkpoint.exists():
        return Run(settings, Agent(options.seed), Curriculum(levels, options.seed))

    run: Run = pickle.loads(options.checkpoint.read_bytes())
    for name, saved in run.settings.items():
        if settings[name] != saved:
            sys.exit(
                f"{options.checkpoint} holds an unfinished run with {name}={saved}. Resume it with "
                "the same arguments, or delete the file to start again."
            )
    print(f"Resuming from step {run.steps}.")
    return run


def main() -> None:
    options = parse_options()
    # With a handler in place before they start, workers live through a SIGTERM to the whole job.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    env_fns = [partial(make_env, options.max_steps, INFOS)] * options.envs
    try:
        run = start_or_resume(options)
        with AsyncBatch(env_fns, workers="auto") as batch:
            train(batch, run, options)
            report(batch, run, options.seed)
        plot(run.curriculum, options.plot)
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to resume.")
    options.checkpoint.unlink()
    print(f"\nThe learning curve is in {options.plot}")


if __name__ == "__main__":
    main()
