"""What must be remembered of an env in order to rebuild it after its worker is lost."""

from remoteobj._data.messages import Effect, EnvCommand
from remoteobj._data.seeds import restart_seed
from remoteobj._wire.copies import Frozen


class Journal:
    def __init__(self, env: int) -> None:
        self.commands: dict[str, EnvCommand] = {}  # One for each path, ordered by last write.
        self.kept_options: Frozen = None
        self.unused_seed: int | None = None
        self._env = env
        self._used_seed: int | None = None
        self._derived_seed: int | None = None

    def note_command(self, command: EnvCommand, effect: Effect | None, is_setting: bool) -> None:
        # Repeating a seed, reset or step would replay the past instead of restoring a setting.
        if effect == "load" or (effect is None and (is_setting or command.verb == "set")):
            others = {path: each for path, each in self.commands.items() if path != command.path}
            self.commands = others | {command.path: command}

    def note_used_seed(self, seed: int, by_command: bool) -> None:
        """A seed that a generic command gave the env replaces any that was waiting."""
        if seed != self._derived_seed:
            self._used_seed = seed
        if by_command or seed == self.unused_seed:
            self.unused_seed = None

    def seed_after(self, restarts: int) -> int | None:
        if self.unused_seed is not None or self._used_seed is None:
            return self.unused_seed
        self._derived_seed = restart_seed(self._used_seed, self._env, restarts)
        return self._derived_seed
