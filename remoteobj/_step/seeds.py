"""Seeds: one for each env, for each restart, and for each worker's global random streams."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.random  # Now, and so once for all workers: NumPy 2 would leave it to each.

_LARGEST = 2**31 - 1  # Some envs hand their seed to C as an int, and some read 0 as "no seed".
_ENVS, _RESTARTS, _WORKERS = range(3)

# The constants of `numpy.random.SeedSequence`, whose output NumPy promises never to change.
_POOL_HASH, _POOL_STEP, _OUTPUT_HASH, _OUTPUT_STEP = 0x43B0D7E5, 0x931E8875, 0x8B51F9DD, 0x58F38DED
_MIX_LEFT, _MIX_RIGHT, _WORD = 0xCA01F9DD, 0x4973F715, 2**32


def env_seeds(root: int | None, ids: Sequence[int]) -> list[int]:
    """Env i gets the i-th draw from `root` that repeats no earlier one."""
    entropy: Any = np.random.SeedSequence(root).entropy
    count = needed = max(ids, default=-1) + 1
    while True:
        seeds = _first_draws(entropy, count)
        if not np.diff(np.sort(seeds)).all():
            seeds = seeds[np.sort(np.unique(seeds, return_index=True)[1])]
        if len(seeds) >= needed:
            return [int(seed) for seed in seeds[list(ids)]]
        count += needed - len(seeds)


def _first_draws(entropy: int, count: int) -> Any:
    """`_draw(entropy, _ENVS, i)` for each i below `count`, all at once.

    A view of one env needs every draw before its own. They differ only in the last word that is
    mixed into the pool, so only that step is done here.
    """
    pool = np.random.SeedSequence(entropy, spawn_key=(_ENVS,)).pool
    earlier_hashes = 4 * (max(4, (entropy.bit_length() + 31) // 32) + 1)
    indices, draws = np.arange(count, dtype=np.uint32), np.zeros(count, np.uint64)
    for half in 0, 1:
        hashed = _hash(indices, _POOL_HASH, _POOL_STEP, earlier_hashes + half)
        mixed = np.uint32(_MIX_LEFT * int(pool[half]) % _WORD) - np.uint32(_MIX_RIGHT) * hashed
        word = _hash(mixed ^ mixed >> 16, _OUTPUT_HASH, _OUTPUT_STEP, half)
        draws |= word.astype(np.uint64) << np.uint64(32 * half)
    return (draws % np.uint64(_LARGEST)).astype(np.uint32) + 1


def _hash(words: Any, first: int, step: int, earlier: int) -> Any:
    constant = first * pow(step, earlier, _WORD) % _WORD
    words = (words ^ np.uint32(constant)) * np.uint32(constant * step % _WORD)
    return words ^ words >> 16


def _draw(entropy: int, *key: int) -> int:
    word = np.random.SeedSequence(entropy, spawn_key=key).generate_state(1, np.uint64)[0]
    return int(word) % _LARGEST + 1


def restart_seed(seed: int, env: int, restarts: int) -> int:
    """A seed that follows from `seed` but does not repeat the episodes already played."""
    return _draw(abs(seed), _RESTARTS, env, restarts)


def seed_global_streams(seed: int, env: int) -> None:
    # The env's id keeps workers apart even when the user gives them all one seed.
    state = np.random.SeedSequence(abs(seed), spawn_key=(_WORKERS, env)).generate_state(8)
    np.random.seed(state[:4])
    random.seed(state[4:].tobytes())
