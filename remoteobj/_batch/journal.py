"""What the caller must remember of an env, in order to rebuild it in a new worker.

A factory builds a blank env. To take a former env's place, the new env also needs that env's game,
its settings, its options for automatic resets, and a seed.
"""

import copy
from typing import NamedTuple

from remoteobj._step.frozen import Frozen
from remoteobj._step.messages import Effect, EnvCommand, SeedState
from remoteobj._step.seeds import restart_seed
from remoteobj._workers.call import LOST
from remoteobj._workers.settings import Settings
from remoteobj._workers.worker import Call


class _SentSeed(NamedTuple):
    """A seed from the user, which the worker may not live to confirm."""

    value: int
    call: Call


class Journal:
    """The record for one env."""

    def __init__(self) -> None:
        self.settings = Settings[EnvCommand]()  # The last `load` is among them.
        self.kept_options: Frozen = None  # From `reset(keep_options=True)`.
        self.derived_seed: int | None = None  # The last seed that was made up for a rebuild.
        # A row whose `steps` is below this number is from an episode that the env has left. The
        # latest row can be such a row, because a `load` or a `reset` of an inner layer gives none.
        # The number is infinite while a `load` or any `reset` is waiting for its answer.
        self.first_current_step: float = 0
        self._rebuilds = 0
        self._seed: SeedState | None = None  # The user's last seed, as the worker has reported it.
        self._sent_seed: _SentSeed | None = None

    def copy(self) -> "Journal":
        """A journal that is the same now, and changes independently."""
        other = copy.copy(self)
        other.settings = self.settings.copy()
        return other

    def record_command(self, command: EnvCommand, effect: Effect | None) -> None:
        """Remember a command that has succeeded, if it is a load or a setting."""
        # Repeating a seed, reset or step would replay the past instead of restoring a setting.
        if effect == "load":
            self.settings.replace(command._replace(topic=command.path, size=0))
        elif effect is None and command.topic:
            self.settings.add(command)

    def record_sent_seed(self, seed: int, call: Call) -> None:
        """Remember a seed as it is sent, so that it is not lost if `call` is."""
        self._sent_seed = _SentSeed(seed, call)

    def record_seed(self, seed: SeedState) -> None:
        """Remember the seed that the worker reports, unless it is one that was made up here."""
        if seed.value != self.derived_seed:
            self._seed = seed

    def seed_for_rebuild(self, env: int, root: int) -> int:
        """Choose the seed of a rebuilt env.

        A seed that no reset has used is given again. Otherwise a new seed is derived from the last
        one, so that the env does not repeat its episodes. If nobody has seeded the env, the new
        seed is derived from `root`, for its factory may give it the same seed each time.
        """
        self._rebuilds += 1
        sent = self._sent_seed
        if sent and sent.call.done:
            if sent.call.state is LOST:
                self._seed = SeedState(sent.value, is_new=True)
            if self._sent_seed is sent:  # Another thread may have sent a newer seed just now.
                self._sent_seed = None
        if self._seed and self._seed.is_new:
            return self._seed.value
        base = self._seed.value if self._seed else root
        self.derived_seed = restart_seed(base, env, self._rebuilds)
        return self.derived_seed
