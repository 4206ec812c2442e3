"""The global random streams of new workers.

They follow from the caller's without drawing from them. So a seeded program gives the same draws in
every run, and yet no two workers have the same.
"""

import itertools
import pickle
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from remoteobj._wire.modules import after_import, imported

Seeds = dict[str, int]  # By module.

_STATE_OF: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: module.get_state(legacy=False),
    "torch": lambda module: module.get_rng_state().tolist(),
}
_launches = itertools.count()


class LaunchSeeds:
    """Those of one group of workers, from the caller's streams as they are now."""

    def __init__(self) -> None:
        launch, self._starts = next(_launches), Counter[int]()
        self._roots = {
            name: _derive(launch, get_state(module))
            for name, get_state in _STATE_OF.items()
            if (module := imported(name))
        }

    def for_worker(self, index: int) -> Seeds:
        self._starts[index] += 1
        starts = self._starts[index]
        return {name: _derive(root, index, starts) for name, root in self._roots.items()}


def seed_streams(seeds: Seeds) -> None:
    """A module that the caller has not imported gets a seed from the system."""
    for name in _STATE_OF:
        seed = seeds[name] if name in seeds else random.SystemRandom().getrandbits(63)
        after_import(name, partial(_seed, seed))


def _seed(seed: int, module: Any) -> None:
    if module.__name__ == "torch":
        module.manual_seed(seed)
    else:
        module.seed(seed if module is random else divmod(seed, 2**32))


def _derive(*parts: Any) -> int:
    return random.Random(pickle.dumps(parts)).getrandbits(63)
