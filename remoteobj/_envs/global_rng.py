"""The global random streams: seeing their use, and a set of them for each env."""

from __future__ import annotations

import itertools
import pickle
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from remoteobj._step.seeds import seed_global_streams
from remoteobj._wire.modules import after_import, imported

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
    """Swaps states in and out, but only when the env that runs is another than before.

    torch's stream is among them from the moment that anything imports torch.
    """

    _latest: ClassVar[IsolatedStreams | None] = None  # The last to have switched.

    def __init__(self, ids: Iterable[int]) -> None:
        self._states: dict[int | None, StreamStates] = {}
        self._torch_states: dict[int | None, Any] = {}
        self._owner: int | None = None
        # Until an env is seeded, its streams follow from the process's.
        root = root_from_streams("shard")
        self._seeds = {env: root + env for env in ids}
        _watch_for_torch()

    def switch_to(self, env: int | None) -> None:
        """`None` stands for the process itself."""
        if env == self._owner:
            return
        IsolatedStreams._latest, self._states[self._owner] = self, read_streams()
        if torch := imported("torch"):
            self._torch_states[self._owner] = torch.get_rng_state()
        self._owner = env
        if env is not None and env not in self._states:
            return self.seed(self._seeds[env])
        random.setstate(self._states[env].python)
        np.random.set_state(self._states[env].numpy)
        if torch and env in self._torch_states:
            torch.set_rng_state(self._torch_states[env])
        elif torch:
            self._seed_torch(torch)

    def seed(self, seed: int) -> None:
        """The streams of the env that is running."""
        assert self._owner is not None
        self._seeds[self._owner] = seed
        seed_global_streams(seed, 0)
        if torch := imported("torch"):
            self._seed_torch(torch)

    def renumber(self, old: int, new: int) -> None:
        self.switch_to(None)
        by_env: list[dict[Any, Any]] = [self._states, self._torch_states, self._seeds]
        for each in by_env:
            if old in each:
                each[new] = each.pop(old)

    def _seed_torch(self, torch: Any) -> None:
        if self._owner is not None:  # Not `torch.manual_seed`, which would seed the GPUs too.
            torch.default_generator.manual_seed(int(self._seeds[self._owner]) % 2**64)

    @classmethod
    def _note_torch(cls, torch: Any) -> None:
        if (streams := cls._latest) and streams._owner is not None:
            streams._torch_states[None] = torch.get_rng_state()
            streams._seed_torch(torch)


@cache
def _watch_for_torch() -> None:
    after_import("torch", IsolatedStreams._note_torch)
