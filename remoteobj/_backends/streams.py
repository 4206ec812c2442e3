"""The global random streams of new workers.

They follow from the caller's without drawing from them. So a seeded program gives the same draws in
every run, and yet no two workers have the same.
"""

import itertools
import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from remoteobj._backends.imports import after_import

Seeds = dict[str, int]  # By module.

_STATE_OF: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: module.get_state(legacy=False),
    "torch": lambda module: module.get_rng_state().tolist(),
}
_launches = itertools.count()


def roots_for_launch() -> Seeds:
    states = {
        name: get(sys.modules[name]) for name, get in _STATE_OF.items() if name in sys.modules
    }
    launch = next(_launches)
    return {name: _derive(launch, state) for name, state in states.items()}


def seeds_for_worker(roots: Seeds, index: int, starts: int) -> Seeds:
    return {name: _derive(root, index, starts) for name, root in roots.items()}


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
