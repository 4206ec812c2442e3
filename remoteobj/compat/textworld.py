"""Drop-ins for the classes of `textworld.envs.batch`, and for TextWorld's batch gym env.

TextWorld's gym env calls `close` on its batch at every reset, and then loads the next games. So
here `close` closes only the games, and a separate `shutdown` ends the workers.
"""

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
    DropInSyncBatch,
    DropInTextWorld,
    OnCrash,
    Workers,
    env_rewards,
    is_integer,
)

__all__ = ["AsyncBatchEnv", "SyncBatchEnv", "make_gym_env"]

_Infos = dict[str, list[Any]]  # For each key, a value for each env.
_Column = tuple[Any, ...]  # A value for each env.

# TextWorld draws each game's seed below this number. It is not 65535, and must stay as it is.
_SEED_LIMIT = 65635


class _BatchEnv(textworld.Environment, BatchMethods):  # type: ignore[misc]
    """What `AsyncBatchEnv` and `SyncBatchEnv` share. They differ in their `batch_class`."""

    def __init__(
        self,
        batch_class: Any,
        env_fns: Iterable[Callable[[], Any]],
        auto_reset: bool,
        **options: Any,
    ) -> None:
        self.env_fns = list(env_fns)
        self.auto_reset = auto_reset
        self.batch_size = len(self.env_fns)
        self._batch: AsyncBatch | SyncBatch = batch_class(
            self.env_fns, bool(auto_reset), api=DropInTextWorld, stack=False, **options
        )
        self._is_shut_down = False

    def load(self, game_files: Sequence[str]) -> None:
        """Load a game in each env. `game_files` has a path for each env."""
        self._batch.load(game_files)

    def seed(self, seed: Any = None) -> Any:
        """Seed the games from their next reset on, and return the list of their seeds.

        Args:
            seed: A list has a seed for each env. From an integer or `None`, the seeds are drawn by
                TextWorld's own formula, so that existing experiments reproduce.
        """
        if seed is None or is_integer(seed):
            generator = np.random.RandomState(seed)
            seed = list(generator.randint(_SEED_LIMIT, size=self.batch_size))
        self._batch.seed(seed)
        return seed

    def reset(self) -> tuple[_Column, _Infos]:
        """Begin each game anew, and return the observations and infos."""
        result = self._batch.reset()
        return result.obs, result.infos

    def step(self, actions: Sequence[str]) -> tuple[_Column, _Column, _Column, _Infos]:
        """Give each game its item of `actions`. Return observations, scores, dones and infos."""
        step = self._batch.step(actions)
        scores = tuple(env_rewards(step))
        dones = tuple(step.dones.tolist())
        return step.obs, scores, dones, step.infos

    def render(self, mode: str = "human") -> list[Any]:
        """Call each env's `render` with `mode`, and return the results."""
        return self._batch.render(mode)

    def close(self) -> None:
        """Close the games and keep the workers. TextWorld's gym env does this at every reset."""
        if self._is_shut_down:
            return
        # The game of a dead worker needs no closing, and the next command reports the death.
        with suppress(WorkerDied):
            self._batch.call("close")

    def shutdown(self, timeout: float | None = None) -> None:
        """End the workers. That also happens at garbage collection, and when the program exits.

        `timeout` is as for `AsyncBatch.close`.
        """
        self._is_shut_down = True
        self._batch.close(timeout)

    def __del__(self) -> None:
        """Do nothing. The batch closes itself, and the base class would first send it a command."""


class AsyncBatchEnv(_BatchEnv):
    """A drop-in for TextWorld's `AsyncBatchEnv`, which plays its games in worker processes.

    `env_fns` and `auto_reset` are TextWorld's own. The keyword-only arguments, from `workers` on,
    are remoteobj's, and mean the same as in `AsyncBatch`.

    Args:
        env_fns: Each of these functions builds one env.
        auto_reset: If this is true, a game that has ended is reset at its next step. Otherwise
            its last result is repeated until you call `reset`.
        workers: The envs are shared among this many processes. `None` gives each env a process of
            its own, and `"auto"` starts one process for each core.
        backend: The backend says where the workers run. The default is a `ProcessBackend`.
        timeout: A worker is killed if it spends more than this many seconds on one command. By
            default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, its envs are
            rebuilt with their games, and their episodes end.
        use_caller: If this is true, this process steps a share of the envs while the workers do.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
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
        self.envs = list(self._batch.envs)  # A proxy for each env.


class SyncBatchEnv(_BatchEnv):
    """A drop-in for TextWorld's `SyncBatchEnv`, which plays its games in this process.

    `env_fns` and `auto_reset` are TextWorld's own. The keyword-only arguments are remoteobj's. Only
    `isolate_rng` has an effect: the others let you pass the same arguments as to `AsyncBatchEnv`.

    Args:
        env_fns: Each of these functions builds one env.
        auto_reset: If this is true, a game that has ended is reset at its next step. Otherwise
            its last result is repeated until you call `reset`.
        workers: This is ignored, because there are no workers.
        backend: This is ignored, because there are no workers.
        timeout: This is ignored, because there is no worker to kill.
        on_crash: This is ignored, because there is no worker to restart.
        use_caller: This is ignored, because all envs run in this process.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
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
        super().__init__(DropInSyncBatch, env_fns, auto_reset, isolate_rng=isolate_rng)
        # The envs themselves, as in the original: a `SyncBatch` does not copy what `apply` returns.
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

    The arguments from `gamefiles` to `wrappers` are those of TextWorld's class. The keyword-only
    arguments, from `workers` on, are remoteobj's, and mean the same as in `AsyncBatch`.

    Args:
        gamefiles: These are the paths of the games. Each reset loads the next `batch_size` games.
        request_infos: This `textworld.EnvInfos` says what the infos are to contain.
        batch_size: This many games are played at once.
        asynchronous: If this is true, the games run in workers, even in a batch of one. Otherwise
            they run in this process, and of remoteobj's arguments only `isolate_rng` has an effect.
        auto_reset: If this is true, a game that has ended is reset at its next step. Otherwise
            its last result is repeated until you call `reset`.
        max_episode_steps: An episode ends after this many steps. By default there is no limit.
        wrappers: Each env is wrapped in these TextWorld wrappers.
        workers: The envs are shared among this many processes. `None` gives each env a process of
            its own, and `"auto"` starts one process for each core.
        backend: The backend says where the workers run. The default is a `ProcessBackend`.
        timeout: A worker is killed if it spends more than this many seconds on one command. By
            default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, its envs are
            rebuilt with their games, and their episodes end.
        use_caller: If this is true, this process steps a share of the envs while the workers do.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
    """
    if isinstance(gamefiles, str | os.PathLike) or len(gamefiles) == 0:
        raise TypeError(f"gamefiles must be a list of one or more files, not {gamefiles!r}")
    # With no envs to build, the original sets up everything but its batch.
    env = _GymEnv(list(gamefiles), request_infos, batch_size=0)
    factory = partial(_make_env, env.request_infos, max_episode_steps, list(wrappers))
    batch_env_class = AsyncBatchEnv if asynchronous else SyncBatchEnv
    env.batch_size = batch_size
    env.batch_env = batch_env_class(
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
    """TextWorld's gym env, with the methods that every drop-in for a batch has."""

    batch_env: _BatchEnv

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method at `path` in each env, now and after any restart."""
        return self.batch_env.broadcast(path, *args, **kwargs)

    def stats(self) -> Stats:
        """Return each env's steps, episodes, returns, speed and memory."""
        return self.batch_env.stats()

    def close(self, timeout: float | None = None) -> None:
        """Close the games and end the workers. `timeout` is as for `AsyncBatch.close`."""
        self.batch_env.shutdown(timeout)
