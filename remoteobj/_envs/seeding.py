"""Gives an env its seed: usually at its next reset, and at once for a restored copy.

Envs take a seed by `reset(seed=...)`, by a `seed` method, or not at all. Many also draw from the
global streams of `random` and `numpy.random`, so those are seeded along with the env.
"""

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
    """Remembers the last seed of one env, and gives it to the env when it is due.

    Args:
        env: The user's env.
        isolation: If given, the env's own global streams follow its seed too.
        process_key: Otherwise, if this is given, the global streams of the whole process follow its
            seed. The key is the env's id, which keeps workers apart.
    """

    def __init__(
        self, env: Any, isolation: IsolatedStreams | None, process_key: int | None
    ) -> None:
        self.last: Any = None  # The last seed that the env was given, or is about to be given.
        self.is_new = False  # No reset has used that seed yet.
        self.is_due = False  # The next reset uses it: it is new, or the env has forgotten it.
        self.is_ignored = False  # The env has no way to take it.
        self._env = env
        self._isolation = isolation
        self._process_key = process_key
        self._streams_are_due = False  # They get a new seed once, even if the env gets it again.
        self._routes: dict[tuple[type, ...], str | None] = {}  # The cache of `_route`.

    def keep(self, seed: int | None, dialect: Dialect) -> None:
        """Keep `seed` for the next reset. `None` changes nothing."""
        if seed is None:
            return
        # Ctrl-C: no call may come between these four stores, or the seed would be half due.
        self.last = seed
        self.is_new = True
        self.is_due = True
        self._streams_are_due = True
        self.is_ignored = self._route(dialect) is None

    def record_given(self, seed: Any, is_new: bool) -> None:
        """The env has been given `seed` by another way, which replaces any seed that was due."""
        self.last = seed
        self.is_new = is_new
        self.is_due = False

    def record_forgotten(self) -> None:
        """The env has forgotten its seed, as TextWorld's do on a `load`."""
        self.is_due = self.last is not None

    def renumber(self, env_id: int) -> None:
        """Follow a change of the env's id."""
        if self._process_key is not None:
            self._process_key = env_id

    def seed_streams(self, seed: int) -> None:
        """Seed the global streams that follow this env's seed, if any do."""
        if self._isolation:
            self._isolation.seed(seed)
        elif self._process_key is not None:
            seed_global_streams(seed, self._process_key)

    def seed_for_reset(self, dialect: Dialect) -> Any:
        """Seed the env, if that is due, just before its `reset`.

        Return the keyword arguments to add to that `reset`, or a coroutine for them.
        """
        if not self.is_due:
            return {}
        if self._streams_are_due:
            self.seed_streams(self.last)
            self._streams_are_due = False
        route = self._route(dialect)
        if route == "reset":
            return {"seed": self.last}
        if route == "seed":
            return self._call_seed_method()
        return {}

    def seed_now(self, seed: int, dialect: Dialect) -> Any:
        """Change the env's luck without a reset. Return a coroutine if its `seed` is async."""
        if self.is_due:  # Or the next reset would give every copy the seed that was waiting.
            self.keep(seed, dialect)
        else:
            self.record_given(seed, is_new=False)
        self.seed_streams(seed)
        np_random = None
        if has_path(self._env, "np_random"):
            np_random = get_path(self._env, "np_random")
        for index, generator in enumerate(_generators_of(self._env)):
            _seed_in_place(generator, derive_seed(seed, index))
        if has_path(self._env, "action_space.seed"):  # A random opponent may sample from it.
            get_path(self._env, "action_space.seed")(derive_seed(seed, "action_space") % 2**31)
        if isinstance(np_random, _GENERATOR_TYPES):
            # Its `seed` is not called as well, because some begin the game again, as Atari's does.
            _seed_in_place(np_random, seed)
            innermost = layers(self._env)[-1]
            if hasattr(innermost, "_np_random_seed"):  # Gymnasium shows it as `np_random_seed`.
                innermost._np_random_seed = seed
        elif has_seed_method(self._env):
            return self._call_seed_method()
        return None

    def _route(self, dialect: Dialect) -> str | None:
        """How the env takes a seed. It is cached, as reading signatures is slower than a reset."""
        classes = type(dialect), *map(type, layers(self._env))  # A `load` may change the layers.
        if classes not in self._routes:
            self._routes[classes] = dialect.seeded_by(self._env)
        return self._routes[classes]

    def _call_seed_method(self) -> Any:
        """Return the arguments for `reset`, which are none, or else a coroutine for those."""
        with self._catching_refusal():
            result = get_path(self._env, "seed")(self.last)
            if type(result) is CoroutineType:
                return self._await_seed(result)
        return {}

    async def _await_seed(self, coroutine: Any) -> Kwargs:
        with self._catching_refusal():
            await coroutine
        return {}

    @contextmanager
    def _catching_refusal(self) -> Iterator[None]:
        """Some base classes have a `seed` method that only raises."""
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
