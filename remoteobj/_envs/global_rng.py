"""The global `random` and `numpy.random` streams: seeing their use, and one pair for each env."""

import itertools
import pickle
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.seeds import seed_global_streams

_roots = defaultdict[str, Iterator[int]](itertools.count)


class StreamStates(NamedTuple):
    python: Any
    numpy: Any


def read_streams() -> StreamStates:
    return StreamStates(random.getstate(), np.random.get_state(legacy=False))


def fingerprint_streams() -> bytes:
    return pickle.dumps(read_streams())


def root_from_streams(purpose: str) -> int:
    """A new seed that follows from the streams, without drawing from them."""
    return random.Random(pickle.dumps((next(_roots[purpose]), read_streams()))).getrandbits(63)


class IsolatedStreams:
    """Swaps states in and out, but only when the env that runs is another than before."""

    def __init__(self, ids: Iterable[int]) -> None:
        self._states: dict[int | None, StreamStates] = {}
        self._owner: int | None = None
        # Until an env is seeded, its streams follow from the process's.
        root = root_from_streams("shard")
        self._unused_seeds = {env: root + env for env in ids}

    def switch_to(self, env: int | None) -> None:
        """`None` stands for the process itself."""
        if env == self._owner:
            return
        self._states[self._owner] = read_streams()
        self._owner = env
        if env in self._unused_seeds:
            seed_global_streams(self._unused_seeds.pop(env), 0)
        else:
            random.setstate(self._states[env].python)
            np.random.set_state(self._states[env].numpy)

    def renumber(self, old: int, new: int) -> None:
        self.switch_to(None)
        self._states[new] = self._states.pop(old)
