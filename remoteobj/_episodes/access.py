"""All that `Episodes` asks of a batch. No other module of this package touches the batch's parts.

The commands are `Operation`s, so that the blocking and the async methods share them.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, repeat, takewhile
from operator import is_
from typing import Any

import numpy as np

from remoteobj._batch.actions import per_env
from remoteobj._batch.arguments import plain_path
from remoteobj._batch.interface import Batch
from remoteobj._batch.reader import readable
from remoteobj._batch.results import Reset, Step
from remoteobj._episodes.plan import Start
from remoteobj._errors import CallTimeout, WorkerDied
from remoteobj._host.verbs import Arguments
from remoteobj._step.frozen import ARRAY_CODES, Frozen, freeze, freeze_each, thaw
from remoteobj._step.layout import Leaf
from remoteobj._step.messages import EnvCommand, thaw_arguments
from remoteobj._step.obs_buffer import NO_SLOT, SLOTS, ObsBuffer
from remoteobj._step.rows import SLOT_COLUMN, Rows, join, rows_from
from remoteobj._wire.exceptions import add_note
from remoteobj._workers.wait import Operation

Setting = EnvCommand  # A `broadcast`, `call_each`, `set` or `load`, as the batch remembers it.
# An env's *version* is the `Rows` object that has its latest result. Each new result comes in a new
# object, so comparing two versions by identity tells whether the env has had a result in between.
Version = Rows


class BatchAccess:
    def __init__(self, batch: Any, on_setting: Callable[[int, Setting], None]) -> None:
        """`on_setting` is called for each setting that succeeds, as long as the caller keeps it."""
        if not isinstance(batch, Batch):
            raise TypeError(
                f"Episodes takes an AsyncBatch, a SyncBatch or a view of one, not {batch!r:.80}"
            )
        self._batch = batch  # A batch that nobody refers to closes itself.
        self._scheduler = batch._scheduler
        self._reader = self._scheduler.reader
        if self._scheduler.config.auto_reset:
            raise ValueError(
                "Episodes begins each episode itself: build the batch without auto_reset"
            )
        if not batch.ids:
            raise ValueError("Episodes needs at least one env, and this view has none")
        self.ids = list(batch.ids)
        self.replays_rewards = self._scheduler.config.replay_rewards
        self.max_restarts = self._scheduler.group.max_restarts
        self._settings_before_games: dict[int, list[Setting]] = {}
        for shard in batch._selection.shards:
            shard.setting_listeners.add(on_setting)

    # Commands.

    def begin(self, starts: dict[int, Start], has_games: bool) -> Operation[Rows]:
        """Load and reset some envs."""
        scheduler = self._scheduler
        selection = scheduler.select(list(starts))
        if has_games:
            self._record_first_load(starts)
            games = [start.game for start in starts.values()]
            arguments: list[Arguments] = [(_load_arguments(game), {}) for game in games]
            yield from scheduler.run(selection, scheduler.commands("call", "load", arguments))
        seeds: list[int | None] = [start.seed for start in starts.values()]
        options = [start.options for start in starts.values()]
        reset = yield from scheduler.reset(selection, seeds, options, keep=False)
        return self.rows_of(reset)

    def step(self, ids: list[int], actions: Any) -> Operation[Step]:
        return self._scheduler.stepper.stepping(self._scheduler.select(ids), actions)

    def send_setting(self, ids: list[int], setting: dict[str, Any]) -> Operation[Any]:
        """`setting` is in the form that `plain_setting` gives."""
        selection = self._scheduler.select(ids)
        path = setting["path"]
        if setting["kind"] == "set":
            # The setting that created the attribute may have been overwritten and forgotten.
            return self._scheduler.run_same(
                selection, "set", path, ((setting["value"], True), {}), is_setting=True
            )
        if setting["kind"] == "load":
            self._record_first_load(ids)
        arguments = tuple(setting["args"]), setting["kwargs"]
        return self._scheduler.run_same(selection, "call", path, arguments, is_setting=True)

    def catch_up(self, ids: list[int]) -> Operation[None]:
        """Wait until the envs have answered all that was sent, and lost workers are replaced."""
        selection = self._scheduler.select(ids)
        tries_left = len(selection.shards)  # Each worker may be found lost once.
        while True:
            restarts = [self.restarts(env) for env in ids]
            try:
                yield from self._scheduler.query(selection, "hasattr", "step", (), {})
                return
            except (WorkerDied, CallTimeout):
                if not tries_left or restarts == [self.restarts(env) for env in ids]:
                    raise
                tries_left -= 1

    # What the batch knows of its envs.

    def check_open(self) -> None:
        self._scheduler.group.check_open()

    def versions(self, ids: Iterable[int]) -> list[Version]:
        """`Latest.holding` for each env. Every step asks twice, so this makes no call for each."""
        latest = self._reader.latest
        return list(map(latest._newer.get, ids, repeat(latest._whole)))

    def have_versions(self, ids: Iterable[int], versions: Iterable[Version]) -> bool:
        """Whether the envs have had no result since `versions` were taken."""
        return all(map(is_, self.versions(ids), versions))

    def latest(self, env: int) -> Rows:
        return readable(self._reader.latest_of(env))

    def steps_taken(self, env: int) -> int:
        """In all its episodes."""
        return self._reader.latest.holding(env).row(env).steps

    def needs_reset(self, ids: list[int]) -> bool:
        """Whether any of the envs has lost its episode, as after `recycle`."""
        shard_of = self._scheduler.shard_of
        for env in ids:  # noqa: SIM110  # A generator is slower.
            if env in shard_of[env].needs_reset:
                return True
        return False

    def worker_of(self, env: int) -> object:
        return self._scheduler.shard_of[env]

    def restarts(self, env: int) -> int:
        return self._scheduler.shard_of[env].worker.restarts

    def runs_in_caller(self, env: int) -> bool:
        return not self._scheduler.shard_of[env].worker.is_remote

    def settings(self, env: int) -> list[Setting]:
        """What a new env needs in order to be like this one, in order.

        A batch remembers only an env's last `load`. Here that stands where the first one stood,
        because the settings that were sent after the first may need a game.
        """
        commands = self._scheduler.shard_of[env].journals[env].settings.commands()
        if env not in self._settings_before_games:
            return commands
        early = set(map(id, self._settings_before_games[env]))
        # The sort is stable: first the early settings, then the load, then the other settings.
        return sorted(commands, key=lambda each: (id(each) not in early, not _is_load(each)))

    def _record_first_load(self, ids: Iterable[int]) -> None:
        for env in ids:
            if env not in self._settings_before_games:
                early = takewhile(lambda each: not _is_load(each), self.settings(env))
                self._settings_before_games[env] = list(early)

    # Actions and results.

    def split_actions(self, actions: Any, count: int) -> Any:
        """An array or a list, with an item for each env."""
        try:
            return per_env(actions, count, self._reader.action_space)
        except ValueError as error:
            if count < len(self.ids):
                unused = f"There are so few episodes that only {count} of the envs are used."
                add_note(error, f"{unused} Give one action for each row of the latest result.")
            raise

    def rows_of(self, result: Reset | Step) -> Rows:
        """The rows of the latest result, with observations that later steps do not overwrite."""
        rows = result._rows
        ids = rows.ids
        slots = rows.data[SLOT_COLUMN]
        if slots.count(slots[0]) < len(ids):
            return join(map(self._reader.latest_of, ids))
        buffer = self._reader.buffers.of_slot(slots[0])
        if buffer is None:
            return rows

        data = bytearray(rows.data)
        data[SLOT_COLUMN] = bytes([NO_SLOT]) * len(ids)
        obs = dict(zip(ids, self._freeze_observations(rows, buffer, slots[0]), strict=True))
        return rows_from((ids, bytes(data), obs, rows.infos, rows.extras))

    def _freeze_observations(self, rows: Rows, buffer: ObsBuffer, slot: int) -> Iterable[Frozen]:
        """For rows that are all in one slot."""
        envs = slice(None) if rows.ids == self._reader.latest.ids else rows.ids
        if type(buffer.layout) is Leaf and buffer.layout.shape:
            # The usual case takes one copy, for an array that nobody else has is frozen as it is.
            return islice(buffer.whole(slot)[envs].copy(), len(rows.ids))
        other_parts = thaw([rows.obs[env] for env in rows.ids]) if rows.obs else []
        observations = buffer.read_each((slot % SLOTS, envs), zip(*other_parts, strict=True))
        return [freeze(each, local=True) for each in observations]

    def make_step(self, rows: Rows) -> Step:
        return self._reader.make_step(rows, is_new=False)

    def make_reset(self, rows: Rows) -> Reset:
        return self._reader.make_reset(rows)


def freeze_actions(actions: Any) -> Sequence[Frozen]:
    """A copy of each env's action, from what `split_actions` gives."""
    if type(actions) is np.ndarray and id(actions.dtype) in ARRAY_CODES:
        if actions.ndim == 1:
            return list(actions)
        return list(map(np.ndarray.copy, actions))
    return freeze_each(actions, local=True)


def plain_setting(setting: Setting) -> dict[str, Any]:
    """A setting in the form in which it is saved."""
    args, kwargs = thaw_arguments(setting.arguments)
    if setting.verb == "set":
        return {"kind": "set", "path": setting.path, "value": args[0]}
    kind = "load" if _is_load(setting) else "call"
    return {"kind": kind, "path": setting.path, "args": list(args), "kwargs": kwargs}


def _is_load(setting: Setting) -> bool:
    return setting.topic == setting.path  # See `Journal.record_command`.


def _load_arguments(game: Any) -> tuple[Any, ...]:
    """Paths become plain strings, as in `Batch.load`."""
    arguments = game if isinstance(game, tuple) else (game,)
    return tuple(plain_path(each) for each in arguments)
