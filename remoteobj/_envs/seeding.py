"""One env's seed, from when it is given until a reset has used it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import CoroutineType
from typing import Any

from remoteobj._envs.dialects import Dialect
from remoteobj._envs.global_rng import IsolatedStreams
from remoteobj._host.paths import get_path
from remoteobj._host.verbs import Kwargs
from remoteobj._step.seeds import seed_global_streams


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
        if route == "seed":
            with self._noting_refusal():
                rest = get_path(self._env, "seed")(self.last)
                if type(rest) is CoroutineType:
                    return self._await_seed(rest)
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
