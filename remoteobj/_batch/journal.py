"""What must be remembered of an env in order to rebuild it in a new worker."""

import copy

from remoteobj._step.frozen import Frozen
from remoteobj._step.messages import Effect, EnvCommand, SeedState
from remoteobj._step.seeds import restart_seed
from remoteobj._workers.call import LOST
from remoteobj._workers.settings import Settings
from remoteobj._workers.worker import Call


class Journal:
    kept_options: Frozen = None
    derived_seed: int | None = None
    _rebuilds = 0
    _seed: SeedState | None = None
    _seed_on_its_way: tuple[int, Call] | None = None

    def __init__(self) -> None:
        self.settings = Settings[EnvCommand]()

    def copy(self) -> "Journal":
        """A journal that is the same now, and changes independently."""
        other = copy.copy(self)
        other.settings = self.settings.copy()
        return other

    def note_command(self, command: EnvCommand, effect: Effect | None) -> None:
        """Remember a command that has succeeded, if it is a load or a setting."""
        # Repeating a seed, reset or step would replay the past instead of restoring a setting.
        if effect == "load":
            self.settings.replace(command._replace(topic=command.path, size=0))
        elif effect is None and command.topic:
            self.settings.add(command)

    def note_sent_seed(self, seed: int, call: Call) -> None:
        self._seed_on_its_way = seed, call

    def note_seed(self, seed: SeedState) -> None:
        if seed.value != self.derived_seed:
            self._seed = seed

    def seed_for_rebuild(self, env: int, root: int) -> int:
        """A seed that was never used is given again. Any other, or else `root`, leads to a new one.

        Even an env that nobody seeds needs one, for its factory may give it the same each time.
        """
        self._rebuilds += 1
        if self._seed_on_its_way and self._seed_on_its_way[1].done:
            (sent, call), self._seed_on_its_way = self._seed_on_its_way, None
            self._seed = SeedState(sent, is_new=True) if call.state is LOST else self._seed
        if self._seed and self._seed.is_new:
            return self._seed.value
        self.derived_seed = restart_seed(
            self._seed.value if self._seed else root, env, self._rebuilds
        )
        return self.derived_seed
