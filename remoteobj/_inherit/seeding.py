"""Seeding the global random streams of new workers: those of `random`, NumPy and torch.

The seeds are derived from the state of the caller's streams, without drawing from them. So a seeded
program gives the same draws in every run, and yet no two workers have the same draws.
"""

import random
from collections import Counter
from functools import partial
from typing import Any

from remoteobj._system.modules import after_import
from remoteobj._system.root_seeds import Seeds, derive_seed, new_root_seeds

_STREAM_MODULES = ("random", "numpy.random", "torch")
_SEED_BITS = 63


class LaunchSeeds:
    """The seeds for one group of workers, derived from the caller's streams as they are now."""

    def __init__(self) -> None:
        self._roots = new_root_seeds()
        self._starts = Counter[int]()  # How many processes each worker has had.

    def for_worker(self, index: int) -> Seeds:
        """Return the seeds for a worker's next process. A restart gets new seeds."""
        self._starts[index] += 1
        starts = self._starts[index]
        return {name: derive_seed(root, index, starts) for name, root in self._roots.items()}


def seed_streams(seeds: Seeds) -> None:
    """In a worker, seed each module's stream now, or else when the module is imported."""
    for name in _STREAM_MODULES:
        seed = seeds.get(name)
        if seed is None:  # The caller has not imported the module, so it has no stream to follow.
            seed = random.SystemRandom().getrandbits(_SEED_BITS)
        after_import(name, partial(_seed, seed))


def _seed(seed: int, module: Any) -> None:
    if module.__name__ == "torch":
        module.manual_seed(seed)
    elif module is random:
        module.seed(seed)
    else:
        module.seed(divmod(seed, 2**32))  # NumPy takes a long seed only as 32-bit words.
