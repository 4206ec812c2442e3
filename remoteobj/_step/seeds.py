"""Derives seeds from the user's: for each env, for each restart, and for the global random streams.

Each is a draw from a `numpy.random.SeedSequence`, with a key that says what it is for. So the seeds
do not depend on how the envs are spread over workers, and neighbouring roots share none.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.random  # Now, and so once for all workers: NumPy 2 would leave it to each.

# Seeds go from 1 to this. Some envs hand their seed to C as an int, and some read 0 as "no seed".
_LARGEST = 2**31 - 1

# The first word of a key.
_FOR_ENVS = 0
_FOR_RESTARTS = 1
_FOR_GLOBAL_STREAMS = 2

# The constants of `numpy.random.SeedSequence`, whose output NumPy promises never to change.
_POOL_WORDS = 4
_POOL_HASH = 0x43B0D7E5
_POOL_STEP = 0x931E8875
_OUTPUT_HASH = 0x8B51F9DD
_OUTPUT_STEP = 0x58F38DED
_MIX_LEFT = 0xCA01F9DD
_MIX_RIGHT = 0x4973F715
_WORD_BITS = 32
_WORD_MODULUS = 2**_WORD_BITS


def env_seeds(root: int | None, ids: Sequence[int]) -> list[int]:
    """Env i gets the i-th draw from `root` that repeats no earlier draw."""
    entropy: Any = np.random.SeedSequence(root).entropy
    needed = max(ids, default=-1) + 1
    draws = needed
    while True:
        seeds = _without_repeats(_first_draws(entropy, draws))
        if len(seeds) >= needed:
            return [int(seed) for seed in seeds[list(ids)]]
        draws += needed - len(seeds)


def restart_seed(seed: int, env: int, restarts: int) -> int:
    """A seed that follows from `seed` but does not repeat the episodes already played."""
    return _draw(abs(seed), _FOR_RESTARTS, env, restarts)


def seed_global_streams(seed: int, env: int) -> None:
    """Seed `numpy.random` and `random`. The `env` keeps workers apart that all get one `seed`."""
    sequence = np.random.SeedSequence(abs(seed), spawn_key=(_FOR_GLOBAL_STREAMS, env))
    state = sequence.generate_state(8)
    np.random.seed(state[:4])
    random.seed(state[4:].tobytes())


def _draw(entropy: int, *key: int) -> int:
    (number,) = np.random.SeedSequence(entropy, spawn_key=key).generate_state(1, np.uint64)
    return int(number) % _LARGEST + 1


def _without_repeats(seeds: Any) -> Any:
    has_repeats = not np.diff(np.sort(seeds)).all()
    if not has_repeats:
        return seeds
    _, first_places = np.unique(seeds, return_index=True)
    return seeds[np.sort(first_places)]


def _first_draws(entropy: int, count: int) -> Any:
    """`_draw(entropy, _FOR_ENVS, i)` for each i below `count`, computed as one array.

    Even a view of one env needs every draw before its own, and a `SeedSequence` for each would be
    slow. The draws differ only in the last word that is mixed into the sequence's pool. So this
    repeats NumPy's algorithm from that step on.
    """
    pool = np.random.SeedSequence(entropy, spawn_key=(_FOR_ENVS,)).pool
    entropy_words = max(_POOL_WORDS, (entropy.bit_length() + _WORD_BITS - 1) // _WORD_BITS)
    earlier_hashes = _POOL_WORDS * (entropy_words + 1)
    indices = np.arange(count, dtype=np.uint32)
    draws = np.zeros(count, np.uint64)
    for half in 0, 1:  # The low and the high word of each draw.
        hashed = _hash(indices, _POOL_HASH, _POOL_STEP, earlier_hashes + half)
        from_pool = np.uint32(_MIX_LEFT * int(pool[half]) % _WORD_MODULUS)
        mixed = _fold(from_pool - np.uint32(_MIX_RIGHT) * hashed)
        words = _hash(mixed, _OUTPUT_HASH, _OUTPUT_STEP, half)
        draws |= words.astype(np.uint64) << np.uint64(_WORD_BITS * half)
    return (draws % np.uint64(_LARGEST)).astype(np.uint32) + 1


def _hash(words: Any, first: int, step: int, earlier: int) -> Any:
    """NumPy's hash. Its constant begins as `first`, and each `earlier` hash multiplies it."""
    constant = first * pow(step, earlier, _WORD_MODULUS) % _WORD_MODULUS
    next_constant = constant * step % _WORD_MODULUS
    return _fold((words ^ np.uint32(constant)) * np.uint32(next_constant))


def _fold(words: Any) -> Any:
    return words ^ (words >> _WORD_BITS // 2)
