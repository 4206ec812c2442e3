"""Gives an env its seed: usually at its next reset, and at once for a restored copy."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import CoroutineType
from typing import Any

import numpy as np

from remoteobj._envs.dialects import Dialect, task_random_state
from remoteobj._envs.global_rng import IsolatedStreams
from remoteobj._envs.signatures import has_seed_method
from remoteobj._host.paths import get_path, has_path, layers
from remoteobj._host.verbs import Kwargs
from remoteobj._step.seeds import seed_global_streams
from remoteobj._system.root_seeds import derive_seed

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class Seeder:
    """The env's own global streams follow the seed too; or, given a key, those of the process."""

    def __init__(self, env: Any, streams: IsolatedStreams | None, streams_key: int | None) -> None:
        self.last: Any = None
        self.is_new = False  # No reset has used it yet.
        self.is_ignored = False  # The env has no way to take it.
        self.streams_key = streams_key
        self._env, self._streams = env, streams
        self.is_due = False  # The next reset uses it: it is new, or the env has forgotten it.
        self._streams_are_due = False

    def keep(self, seed: int | None, dialect: Dialect) -> None:
        """Keep `seed` for the next reset."""
        if seed is not None:
            self.last, self.is_new, self.is_due, self._streams_are_due = seed, True, True, True
            self.is_ignored = dialect.seeded_by(self._env) is None

    def note_given(self, seed: Any, is_new: bool) -> None:
        """A generic call has seeded the env, in place of any seed that was waiting."""
        self.last, self.is_new, self.is_due = seed, is_new, False

    def note_forgotten(self) -> None:
        self.is_due = self.last is not None

    def seed_streams(self, seed: int) -> None:
        if self._streams:
            self._streams.seed(seed)
        elif self.streams_key is not None:
            seed_global_streams(seed, self.streams_key)

    def seed_streams_if_due(self) -> None:
        if self._streams_are_due and self.is_due:
            self.seed_streams(self.last)
        self._streams_are_due = False

    def apply(self, dialect: Dialect) -> Any:
        """Seed the env if that is due. Return the arguments for its `reset`, or a coroutine."""
        if not self.is_due:
            return {}
        self.seed_streams_if_due()
        route = dialect.seeded_by(self._env)
        if route == "reset":
            return {"seed": self.last}
        return self._call_seed_method() if route == "seed" else {}

    def seed_now(self, seed: int, dialect: Dialect) -> Any:
        """Change the env's luck without a reset. Return a coroutine if its `seed` is async."""
        if self.is_due:  # Or the next reset would give every copy the seed that was waiting.
            self.keep(seed, dialect)
        else:
            self.note_given(seed, is_new=False)
        self.seed_streams(seed)
        np_random = get_path(self._env, "np_random") if has_path(self._env, "np_random") else None
        for index, generator in enumerate(_generators_of(self._env)):
            _seed_in_place(generator, derive_seed(seed, index))
        if isinstance(np_random, _GENERATOR_TYPES):
            # Its `seed` is not called as well, because some begin the game again, as Atari's does.
            _seed_in_place(np_random, seed)
        elif has_seed_method(self._env):
            return self._call_seed_method()
        return None

    def _call_seed_method(self) -> Any:
        """Return no arguments for `reset`, or a coroutine that returns none."""
        with self._noting_refusal():
            result = get_path(self._env, "seed")(self.last)
            if type(result) is CoroutineType:
                return self._await_seed(result)
        return {}

    async def _await_seed(self, coroutine: Any) -> Kwargs:
        with self._noting_refusal():
            await coroutine
        return {}

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            self.is_ignored = True


def _generators_of(env: Any) -> list[Any]:
    """The random generators that the env and its wrappers have as attributes."""
    values = [task_random_state(env)]
    for layer in layers(env):
        values.extend(getattr(layer, "__dict__", {}).values())
    return [value for value in values if isinstance(value, _GENERATOR_TYPES)]


def _seed_in_place(generator: Any, seed: int) -> None:
    """The generator is not replaced, because other parts of the env may refer to it too."""
    if isinstance(generator, np.random.Generator):
        bit_generator = generator.bit_generator
        bit_generator.state = type(bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(np.random.SeedSequence(seed).generate_state(4))  # It takes 32-bit words.
    else:
        generator.seed(seed)
