"""What must be remembered of an env in order to rebuild it in a new worker."""

from remoteobj._step.frozen import Frozen
from remoteobj._step.messages import Effect, EnvCommand, SeedState
from remoteobj._step.seeds import restart_seed
from remoteobj._workers.worker import Call


class Journal:
    def __init__(self, env: int) -> None:
        self.commands: dict[str, EnvCommand] = {}  # One for each path, ordered by last write.
        self.kept_options: Frozen = None
        self._env, self._rebuilds = env, 0  # A copy keeps both, and so derives the same seeds.
        self._seed: SeedState | None = None
        self._derived_seed: int | None = None
        self._seed_on_its_way: tuple[int, Call] | None = None

    def note_command(self, command: EnvCommand, effect: Effect | None, is_setting: bool) -> None:
        # Repeating a seed, reset or step would replay the past instead of restoring a setting.
        if effect == "load" or (effect is None and (is_setting or command.verb == "set")):
            others = {path: each for path, each in self.commands.items() if path != command.path}
            self.commands = others | {command.path: command}

    def note_sent_seed(self, seed: int, call: Call) -> None:
        self._seed_on_its_way = seed, call

    def note_seed(self, seed: SeedState) -> None:
        if seed.value != self._derived_seed:
            self._seed = seed

    def seed_for_rebuild(self) -> int | None:
        """A seed that was never used is given again, and any other leads to a new one."""
        self._rebuilds += 1
        if self._seed_on_its_way:
            (sent, call), self._seed_on_its_way = self._seed_on_its_way, None
            self._seed = SeedState(sent, is_new=True) if call.lost else self._seed
        if self._seed is None or self._seed.is_new:
            return self._seed.value if self._seed else None
        self._derived_seed = restart_seed(self._seed.value, self._env, self._rebuilds)
        return self._derived_seed
