"""The envs and objects that are timed."""

import importlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

COMMANDS = ["look", "inventory", "go north", "go south", "go east", "go west"]


class Target:
    """What a proxy call reaches."""

    def __init__(self) -> None:
        self.array = np.ones(2**20)

    def small(self, number: int) -> int:
        return number

    async def pause(self) -> None:
        pass

    def repeat(self, callback: Callable[[int], object], times: int) -> None:
        for number in range(times):
            callback(number)

    def count(self) -> Iterator[int]:
        yield from range(10**12)

    def large(self, number: int) -> Any:
        return self.array

    def fresh_array(self, number: int) -> Any:
        return self.array.copy()

    def close(self) -> None:
        pass


class Frames(gymnasium.Env[Any, Any]):
    """Costs nothing to step, and observes 100 KB."""

    observation_space = Box(0, 255, (210, 160, 3), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.frame = np.ones((210, 160, 3), np.uint8)
        return self.frame, {}

    def step(self, action: Any) -> Any:
        self.frame[0, 0, 0] = action
        return self.frame, 0.0, False, False, {}


class Dividing(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A CartPole that divides by zero at every step, of which NumPy warns."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._zero = np.zeros(1)

    def step(self, action: Any) -> Any:
        np.reciprocal(self._zero)
        return self.env.step(action)


class Uneven(gymnasium.Env[Any, Any]):
    """Each step waits 1 ms, and one in ten 30 ms."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: Any) -> Any:
        time.sleep(0.030 if self.np_random.random() < 0.1 else 0.001)
        return 0, 0.0, False, False, {}


def text_games() -> Any:
    """The examples' module of games, imported late so that other workers do without TextWorld."""
    return importlib.import_module("examples.games")


def _loaded(make_env: Callable[[], Any], game: str) -> Any:
    env = make_env()
    env.load(game)
    return env


@dataclass(frozen=True)
class Workload:
    factory: Callable[[], Any]
    envs: int
    is_text: bool = False
    policy: Callable[[], Callable[[Any], Any]] | None = None  # Builds what chooses the actions.

    @property
    def factories(self) -> list[Any]:
        return [self.factory] * self.envs

    @property
    def actions(self) -> list[Any]:
        return _actions(self)


@cache
def _actions(workload: Workload) -> list[Any]:
    """The same random actions for every contender."""
    if workload.is_text:
        return list(np.random.default_rng(0).choice(COMMANDS, (256, workload.envs)).tolist())
    with workload.factory() as env:
        env.action_space.seed(0)
        sample = env.action_space.sample
        return [np.array([sample() for _ in range(workload.envs)]) for _ in range(256)]


def gym(name: str, envs: int) -> Workload:
    return Workload(partial(gymnasium.make, name), envs)


def with_policy(name: str, envs: int, threads: int) -> Workload:
    """A small torch network chooses each step's actions from the last observations."""

    def build() -> Callable[[Any], Any]:
        torch = importlib.import_module("torch")

        with gymnasium.make(name) as env:
            (inputs,), space = env.observation_space.shape or (), env.action_space
        outputs = int(space.n) if isinstance(space, Discrete) else space.sample().size
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        net = torch.nn.Sequential(
            linear(inputs, 64), tanh(), linear(64, 64), tanh(), linear(64, outputs)
        )

        def policy(obs: Any) -> Any:
            with torch.no_grad():
                out = net(torch.tensor(obs, dtype=torch.float32))
                if isinstance(space, Discrete):
                    return torch.distributions.Categorical(logits=out).sample().numpy()
                return torch.distributions.Normal(out, 0.5).sample().clamp(-1, 1).numpy()

        return policy

    return Workload(partial(gymnasium.make, name), envs, policy=build)


def textworld(envs: int) -> Workload:
    games = text_games()
    return Workload(partial(_loaded, games.make_env, str(games.make_games()[4])), envs, True)
