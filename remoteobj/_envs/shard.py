"""The envs of one worker: an ordinary object, which a batch reaches by ordinary calls.

Arguments arrive frozen, so each env gets its own copy wherever the group lives. One env's error
never stops the others.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from remoteobj._backends.base import Factory
from remoteobj._data.messages import NO_SLOT, Row, ShardReport
from remoteobj._data.obs_buffer import ObsBuffer
from remoteobj._data.sheets import EMPTY, INFOS, ODD, Answer, fill_sheet, sheet_of
from remoteobj._envs.detection import Undecided
from remoteobj._envs.runner import EnvConfig, EnvRunner, State
from remoteobj._host.host import close_object, escapes
from remoteobj._host.paths import get_path, layers
from remoteobj._wire.copies import freeze, thaw
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import Plain
from remoteobj._wire.shm import Memory

# A command whose arguments and keyword arguments are frozen together.
FrozenCommand = tuple[str, str, Any]


class EnvState(NamedTuple):
    """What a rebuilt env needs in order to carry on."""

    commands: list[FrozenCommand]
    seed: int | None
    kept_options: Any
    last: Row | None
    tells_truncation: bool  # A rebuilt plain class has yet to show that again.


class EnvShard:
    def __init__(self, factories: Sequence[Factory], ids: Sequence[int], rules: EnvConfig) -> None:
        self._local, self._escapes = rules.local, escapes(rules.local)
        self._episodes: dict[int, EnvRunner] = {}
        self._closers = ExitStack()
        owners: dict[int, int] = {}
        for env_id, factory in zip(ids, factories, strict=True):
            try:
                env = factory()
                if (owner := owners.setdefault(id(layers(env)[-1]), env_id)) != env_id:
                    raise ValueError(
                        f"envs {owner} and {env_id} are the same instance: "
                        "each call of a factory must build a new env"
                    )
                self._closers.callback(close_object, env)
                self._episodes[env_id] = EnvRunner(
                    env, env_id, rules, leads_worker=env_id == ids[0]
                )
            except BaseException as error:
                add_note(error, f"Raised while building env {env_id}.")
                with suppress(Exception):
                    self.close()
                raise
        self._undecided = True

    def close(self) -> None:
        self._closers.close()

    def describe(self, ids: Sequence[int]) -> Answer:
        """Each env's observation and action space: those of the first, and all by agent."""

        def spaces(episode: EnvRunner, _: Any) -> tuple[Any, None]:
            if episode.id and not episode.dialect._by_agent:
                return None, None
            return [self._space(episode, name) for name in ("observation", "action")], None

        return self._each(ids, ids, spaces)

    def _space(self, episode: EnvRunner, name: str) -> Any:
        # A space is optional, and one that cannot travel must not stop the batch.
        with suppress(Exception):
            space = get_path(episode.env, f"{name}_space")
            if episode.dialect._by_agent:
                space = {agent: space(agent) for agent in episode.env.possible_agents}
            return freeze(space, self._local)
        return None

    def share(self, memory: Memory, layout: Any, envs: int) -> None:
        board = ObsBuffer(memory, layout, envs)
        for episode in self._episodes.values():
            episode.use_board(board)

    def step(self, ids: tuple[int, ...], actions: Any, slot: int) -> Answer:
        episodes, rows, failures = self._episodes, [], {}
        # Not strict, because running an array to its end raises a slow IndexError.
        for env, action in zip(ids, thaw(actions)):  # noqa: B905
            try:
                rows.append(episodes[env].step(action, slot))
            except self._escapes:
                raise
            except BaseException as error:
                failures[env] = Failure(error)
        if failures or self._undecided:
            stepped = tuple(env for env in ids if env not in failures)
            return fill_sheet(stepped, slot, rows), self._news(ids, {}, failures)
        sheet = fill_sheet(ids, slot, rows)
        return (sheet, None) if sheet[INFOS] or sheet[ODD] else Plain((sheet, None))

    def seed(self, ids: Sequence[int], seeds: Sequence[int | None]) -> Answer:
        for env, seed in zip(ids, seeds, strict=True):
            self._episodes[env].seed(seed)
        return EMPTY, self._news(ids, {}, {})

    def reset(self, ids: Sequence[int], starts: Sequence[Any], keep: bool, slot: int) -> Answer:
        def reset(episode: EnvRunner, start: tuple[int | None, Any]) -> tuple[None, Row]:
            return None, episode.reset(*start, keep, slot)

        return self._each(ids, starts, reset)

    def run(self, ids: Sequence[int], commands: Sequence[FrozenCommand]) -> Answer:
        return self._each(ids, commands, _run)

    def restore(self, ids: Sequence[int], pasts: Sequence[EnvState]) -> None:
        for env, past in zip(ids, pasts, strict=True):
            episode = self._episodes[env]
            for command in past.commands:
                verb, path, (args, kwargs) = *command[:2], thaw(command[2])
                try:
                    # An earlier `set`, which this one replaced, may have created the name.
                    episode.run((verb, path, (args[0], True) if verb == "set" else args, kwargs))
                except Exception as error:
                    add_note(error, f"Raised while repeating {path} after a restart.")
                    episode.restore_error = error
            episode.seed(past.seed)
            episode.kept_options = past.kept_options
            if past.last is not None:
                episode.lose(past.last, past.tells_truncation)

    def report_crash(self, ids: Sequence[int]) -> Answer:
        """Answer for a step that was lost with the previous worker."""
        return self._each(ids, ids, lambda episode, _: (None, episode.report_crash(NO_SLOT)))

    def _each(
        self,
        ids: Sequence[int],
        arguments: Sequence[Any],
        action: Callable[[EnvRunner, Any], tuple[Any, Row | None]],
    ) -> Answer:
        rows, values, failures = [], {}, {}
        for env, argument in zip(ids, arguments, strict=True):
            try:
                value, row = action(self._episodes[env], argument)
                if row is not None:
                    rows.append(row)
                # Now, before the next env can reuse it; and an unpicklable value fails one env.
                values[env] = value if self._local else freeze(value)
            except self._escapes:
                raise
            except BaseException as error:
                failures[env] = Failure(error)
        return sheet_of(rows), self._news(ids, values, failures)

    def _news(
        self, ids: Sequence[int], values: dict[int, Any], failures: dict[int, Failure]
    ) -> ShardReport:
        episodes = [self._episodes[env] for env in ids]
        ready = {episode.id: episode.state is not State.NEEDS_RESET for episode in episodes}
        apis = {e.id: e.api() for e in self._episodes.values()} if self._undecided else {}
        if self._undecided:
            self._undecided = any(type(e.dialect) is Undecided for e in self._episodes.values())
        return ShardReport(values, failures, ready, apis, [e.id for e in episodes if e.unseedable])


def _run(episode: EnvRunner, command: FrozenCommand) -> tuple[Any, Row | None]:
    verb, path, arguments = command
    args, kwargs = thaw(arguments)
    return episode.run((verb, path, args, kwargs))
