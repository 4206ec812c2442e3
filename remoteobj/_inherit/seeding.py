"""The global random streams of new workers.

They follow from the caller's without drawing from them. So a seeded program gives the same draws in
every run, and yet no two workers have the same.
"""

import random
from collections import Counter
from functools import partial
from typing import Any

from remoteobj._system.modules import after_import
from remoteobj._system.root_seeds import Seeds, derive_seed, new_root_seeds


class LaunchSeeds:
    """Those of one group of workers, from the caller's streams as they are now."""

    def __init__(self) -> None:
        self._roots = new_root_seeds()
        self._starts = Counter[int]()

    def for_worker(self, index: int) -> Seeds:
        self._starts[index] += 1
        starts = self._starts[index]
        return {name: derive_seed(root, index, starts) for name, root in self._roots.items()}


def seed_streams(seeds: Seeds) -> None:
    """A module that the caller has not imported gets a seed from the system."""
    for name in "random", "numpy.random", "torch":
        seed = seeds[name] if name in seeds else random.SystemRandom().getrandbits(63)
        after_import(name, partial(_seed, seed))


def _seed(seed: int, module: Any) -> None:
    if module.__name__ == "torch":
        module.manual_seed(seed)
    else:
        module.seed(seed if module is random else divmod(seed, 2**32))
