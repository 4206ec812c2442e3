"""Seeds: one for each env, for each restart, and for each worker's global random streams."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from remoteobj._batch.arguments import is_integer, one_per_env

_LARGEST = 2**31 - 1  # Some envs hand their seed to C as an int, and some read 0 as "no seed".
_ENVS, _RESTARTS, _WORKERS = range(3)


def seeds_for(seed: Any, ids: Sequence[int]) -> list[Any]:
    """The seed of each env in `ids`, from a root, from `None`, or from a list of them."""
    if isinstance(seed, np.ndarray) and seed.ndim == 0:
        seed = seed.item()
    if seed is None or is_integer(seed):
        if seed is not None and seed < 0:
            raise ValueError(f"a seed must not be negative, got {seed}")
        derived = _derive(None if seed is None else int(seed), max(ids, default=-1) + 1)
        return [derived[env] for env in ids]
    if not isinstance(seed, Iterable):
        raise TypeError(
            f"a seed is an integer, None, or a list with one for each env: not {seed!r}"
        )
    seeds = one_per_env(seed, len(ids), "seeds")
    if not all(each is None or is_integer(each) for each in seeds):
        raise TypeError(f"seeds must be integers, got {seed!r}")
    return [None if each is None else int(each) for each in seeds]


def _derive(root: int | None, count: int) -> list[int]:
    entropy = np.random.SeedSequence(root).entropy
    seeds: dict[int, None] = {}
    draw = 0
    while len(seeds) < count:  # A repeat is skipped, which moves no earlier seed.
        seeds[_draw(entropy, _ENVS, draw)] = None
        draw += 1
    return list(seeds)


def restart_seed(seed: int, env: int, restarts: int) -> int:
    """A seed that follows from `seed` but does not repeat the episodes already played."""
    return _draw(abs(seed), _RESTARTS, env, restarts)


def seed_global_streams(seed: int, env: int) -> None:
    # The env's id keeps workers apart even when the user gives them all one seed.
    state = np.random.SeedSequence(abs(seed), spawn_key=(_WORKERS, env)).generate_state(8)
    np.random.seed(state[:4])
    random.seed(state[4:].tobytes())


def _draw(entropy: Any, *key: int) -> int:
    word = np.random.SeedSequence(entropy, spawn_key=key).generate_state(1, np.uint64)[0]
    return int(word) % _LARGEST + 1
