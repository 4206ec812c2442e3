"""Drop-ins for `textworld.envs.batch` and for TextWorld's batch gym env."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import textworld
from textworld.gym.envs.textworld_batch import TextworldBatchGymEnv, _make_env

from remoteobj import AsyncBatch, Stats, SyncBatch, WorkerDied
from remoteobj._batch.drop_in import (
    Backend,
    BatchMethods,
    DropInBatch,
    DropInTextWorld,
    OnCrash,
    Workers,
    env_rewards,
    is_integer,
)

__all__ = ["AsyncBatchEnv", "SyncBatchEnv", "make_gym_env"]

_Infos = dict[str, list[Any]]
_Column = tuple[Any, ...]


class _BatchEnv(textworld.Environment, BatchMethods):  # type: ignore[misc]
    def __init__(
        self, kind: Any, env_fns: Iterable[Callable[[], Any]], auto_reset: bool, **options: Any
    ) -> None:
        self.env_fns = list(env_fns)
        self.auto_reset = auto_reset
        self.batch_size = len(self.env_fns)
        self._batch: AsyncBatch | SyncBatch = kind(
            self.env_fns, bool(auto_reset), api=DropInTextWorld, stack=False, **options
        )
        self._is_shut_down = False

    def load(self, game_files: Sequence[str]) -> None:
        self._batch.load(game_files)

    def seed(self, seed: Any = None) -> Any:
        """Seed the games by TextWorld's own formula, so that existing experiments reproduce."""
        if seed is None or is_integer(seed):
            seed = list(np.random.RandomState(seed).randint(65635, size=self.batch_size))
        self._batch.seed(seed)
        return seed

    def reset(self) -> tuple[_Column, _Infos]:
        result = self._batch.reset()
        return result.obs, result.infos

    def step(self, actions: Sequence[str]) -> tuple[_Column, _Column, _Column, _Infos]:
        step = self._batch.step(actions)
        return step.obs, tuple(env_rewards(step)), tuple(step.dones.tolist()), step.infos

    def render(self, mode: str = "human") -> list[Any]:
        return self._batch.render(mode)

    def close(self) -> None:
        """Close the games and keep the workers: TextWorld's gym env does this at every reset."""
        if not self._is_shut_down:
            with suppress(WorkerDied):  # Its game is closed, and the next command will tell.
                self._batch.call("close")

    def shutdown(self, timeout: float | None = None) -> None:
        """End the workers, which get `timeout` seconds. Garbage collection and exit do so too."""
        self._is_shut_down = True
        self._batch.close(timeout)

    def __del__(self) -> None:
        """The batch closes itself; the base class would send it one more command first."""


class AsyncBatchEnv(_BatchEnv):
    """TextWorld's `AsyncBatchEnv`, with its `env_fns` and `auto_reset`.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        auto_reset: bool = False,
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        super().__init__(
            DropInBatch,
            env_fns,
            auto_reset,
            workers=workers,
            backend=backend,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self.envs = list(self._batch.envs)


class SyncBatchEnv(_BatchEnv):
    """TextWorld's `SyncBatchEnv`, with its `env_fns` and `auto_reset`.

    `isolate_rng` is as for `AsyncBatch`.
    It ignores `workers`, `backend`, `timeout`, `on_crash` and `use_caller`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        auto_reset: bool = False,
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        super().__init__(SyncBatch, env_fns, auto_reset, isolate_rng=isolate_rng)
        self.envs = self._batch.apply(lambda env: env)


def make_gym_env(
    gamefiles: Sequence[Any],
    request_infos: Any = None,
    batch_size: int = 1,
    asynchronous: bool = True,
    auto_reset: bool = False,
    max_episode_steps: int | None = None,
    wrappers: Sequence[Any] = (),
    *,
    workers: Workers = None,
    backend: Backend | None = None,
    timeout: float | None = None,
    on_crash: OnCrash = "raise",
    use_caller: bool = False,
    isolate_rng: bool = True,
) -> Any:
    """Return a `TextworldBatchGymEnv` that runs on remoteobj. Its `close` ends the workers.

    `gamefiles`, `request_infos`, `batch_size`, `asynchronous`, `auto_reset`, `max_episode_steps`
    and `wrappers` are as in the original.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`.
    """
    if isinstance(gamefiles, str | os.PathLike) or not len(gamefiles):
        raise TypeError(f"gamefiles must be a list of one or more files, not {gamefiles!r}")
    # With no envs to build, the original sets up everything but its batch.
    env = _GymEnv(list(gamefiles), request_infos, batch_size=0)
    factory = partial(_make_env, env.request_infos, max_episode_steps, list(wrappers))
    env.batch_size = batch_size
    env.batch_env = (AsyncBatchEnv if asynchronous else SyncBatchEnv)(
        [factory] * batch_size,
        auto_reset,
        workers=workers,
        backend=backend,
        timeout=timeout,
        on_crash=on_crash,
        use_caller=use_caller,
        isolate_rng=isolate_rng,
    )
    return env


class _GymEnv(TextworldBatchGymEnv):  # type: ignore[misc]
    batch_env: _BatchEnv

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.batch_env.broadcast(path, *args, **kwargs)

    def stats(self) -> Stats:
        return self.batch_env.stats()

    def close(self, timeout: float | None = None) -> None:
        self.batch_env.shutdown(timeout)
