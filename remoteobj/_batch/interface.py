"""`Batch`: the methods that whole batches and views of them share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NoReturn

from remoteobj._batch import arguments, snapshots
from remoteobj._batch.handles import EnvHandle, EnvHandles
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._batch.snapshots import Snapshot
from remoteobj._batch.stats import Stats, gather_stats
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.interface import function_name
from remoteobj._step.frozen import map_distinct
from remoteobj._workers import aio
from remoteobj._workers.group import KeepAlive, Unique
from remoteobj._workers.wait import Operation, deadline_after, drive


class Batch(Unique):
    """Some envs, stepped together. Ids are always those of the whole batch."""

    _scheduler: Scheduler
    _keep_alive: KeepAlive
    _handles: Sequence[EnvHandle]
    _selection: Selection

    def seed(self, seed: Any = None) -> list[int]:
        """Give each env a seed for its next reset, and return the seeds.

        If `seed` is an integer or `None`, each env gets a different one. A list is used as given.
        """
        seeds = arguments.seeds_for(seed, self._selection.ids)
        drive(self._scheduler.seed(self._selection, seeds))
        return seeds

    def load(self, game_files: Any) -> None:
        """Load one of `game_files` in each env. A `reset` must follow before a `step`."""
        self.call_each("load", arguments.game_paths(game_files, len(self)))

    def reset(self, *, seed: Any = None, options: Any = None, keep_options: bool = False) -> Reset:
        """Start a new episode in each env, discarding any step in flight.

        Args:
            seed: An integer from which each env's is derived, or a list with one for each env.
            options: One dict for the envs' `reset`, or one for each env. As in Gymnasium, a
                `reset_mask` in it picks the envs to reset. The others show their last observation.
            keep_options: Whether automatic resets get those too, until the next explicit one.
        """
        return drive(self._reset(seed, options, keep_options))

    def step(self, actions: Any) -> Step:
        """Step each env with its item of `actions`: a list, an array, or a dict of arrays."""
        return self._scheduler.stepper.step(self._selection, actions)

    def send(self, actions: Any, ids: Any = None) -> None:
        """Start a step with `actions` in the envs `ids` (by default all), for `recv` to collect."""
        selection = self._selection if ids is None else self._select(ids)
        drive(self._scheduler.first_ready.send(selection, actions))

    def recv(self, count: int | None = None, timeout: float | None = None) -> Step:
        """Return the first `count` steps to finish (by default all), in the order sent.

        After `timeout` seconds raise `TimeoutError`, and consume nothing.
        """
        return drive(self._recv(count, timeout))

    def snapshot(self) -> Snapshot:
        """Copy each env exactly as it is, by forking its worker, which it must have to itself."""
        return drive(snapshots.take(self._scheduler, self._selection))

    def restore(self, snapshot: Snapshot, *, seed: Any = None) -> Step:
        """Put copies of a snapshot's envs in place of these, and return what `last` was then.

        Steps in flight are discarded.

        Args:
            snapshot: A snapshot of as many envs, or of one env for all.
            seed: Gives each copy its own luck at once, without a reset. It is an integer from
                which each env's seed is derived, or a list with one for each env. With `None`,
                each copy draws the same numbers as its source would have.
        """
        return drive(self._restore(snapshot, seed))

    def recycle(self) -> None:
        """Close the envs and build them again in new workers, with their games and settings.

        This gives back memory that they have leaked. A `reset` must follow before a `step`.
        """
        drive(self._scheduler.recycle(self._selection))

    def stats(self) -> Stats:
        """Each env's steps, episodes, returns, speed and memory."""
        return gather_stats(self._scheduler, self._selection)

    async def aload(self, game_files: Any) -> None:
        """`load`, without blocking the event loop."""
        await aio.drive(self._run_each("call", "load", arguments.game_paths(game_files, len(self))))

    async def asnapshot(self) -> Snapshot:
        """`snapshot`, without blocking the event loop."""
        return await aio.drive(snapshots.take(self._scheduler, self._selection))

    async def arestore(self, snapshot: Snapshot, *, seed: Any = None) -> Step:
        """`restore`, without blocking the event loop."""
        return await aio.drive(self._restore(snapshot, seed))

    async def arecycle(self) -> None:
        """`recycle`, without blocking the event loop."""
        await aio.drive(self._scheduler.recycle(self._selection))

    async def areset(
        self, *, seed: Any = None, options: Any = None, keep_options: bool = False
    ) -> Reset:
        """`reset`, without blocking the event loop."""
        return await aio.drive(self._reset(seed, options, keep_options))

    async def astep(self, actions: Any) -> Step:
        """`step`, without blocking the event loop. If cancelled, the step still happens."""
        return await aio.drive(self._scheduler.stepper.stepping(self._selection, actions))

    async def arecv(self, count: int | None = None, timeout: float | None = None) -> Step:
        """`recv`, without blocking the event loop. If cancelled, it consumes nothing."""
        return await aio.drive(self._recv(count, timeout))

    async def acall(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """`call`, without blocking the event loop."""
        return await aio.drive(self._run("call", path, args, kwargs))

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method at `path` in each env, with `args` and `kwargs`."""
        return drive(self._run("call", path, args, kwargs))

    def call_each(self, path: str, values: Any) -> list[Any]:
        """Call `path` in each env with its own item of `values`. Repeated after a restart."""
        return drive(self._run_each("call", path, values))

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Like `call`, and repeated after a restart: for settings such as a curriculum."""
        return drive(self._set("call", path, args, kwargs))

    def get(self, path: str) -> list[Any]:
        """Read the attribute at `path` in each env."""
        return drive(self._run("get", path, (), {}))

    def set(self, path: str, value: Any, *, create: bool = False) -> list[None]:
        """Write `value` to the attribute at `path` in each env. Repeated after a restart.

        The attribute must exist, unless `create` is true.
        """
        return drive(self._set("set", path, (value, create), {}))

    def hasattr(self, path: str) -> list[bool]:
        """Ask each env whether every part of `path` exists."""
        return drive(self._run("hasattr", path, (), {}))

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run `fn` beside each env, with the env and then `args` and `kwargs`."""
        return drive(self._run("apply", function_name(fn), (fn, *args), kwargs))

    def render(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Call each env's `render`, with `args` and `kwargs`."""
        return self.call("render", *args, **kwargs)

    @property
    def envs(self) -> EnvHandles:
        """`envs[i]` is env `i` alone, with the proxy interface."""
        return EnvHandles(self._handles, self._selection)

    @property
    def last(self) -> Step:
        """Each env's latest result, also after an error or `close`."""
        return self._scheduler.last(self._selection)

    @property
    def num_envs(self) -> int:
        """How many envs there are. This is Gymnasium's name for `len(batch)`."""
        return len(self)

    @property
    def batch_size(self) -> int:
        """How many envs there are. This is TextWorld's name for `len(batch)`."""
        return len(self)

    @property
    def ids(self) -> tuple[int, ...]:
        """Each env's id in the whole batch, in the order of the rows of a result."""
        return tuple(self._selection.ids)

    @property
    def single_observation_space(self) -> Any:
        """Env 0's observation space, or `None`. For PettingZoo, a dict by agent."""
        return self._scheduler.reader.observation_space

    @property
    def single_action_space(self) -> Any:
        """Env 0's action space, or `None`. For PettingZoo, a dict by agent."""
        return self._scheduler.reader.action_space

    def __len__(self) -> int:
        return len(self._selection.ids)

    def __getitem__(self, ids: Any) -> "View":
        """A view of some envs, chosen by id, ids, slice or mask."""
        return View(self, self._select(ids))

    def __iter__(self) -> Iterator["View"]:
        return (self[env] for env in self._selection.ids)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {arguments.name_envs(self._selection.ids)}>"

    def _select(self, key: Any) -> Selection:
        own = self._selection
        ids = arguments.select(key, own.ids, own.members, len(self._handles))
        return self._scheduler.select(ids)

    def _reset(self, seed: Any, options: Any, keep_options: bool) -> Operation[Reset]:
        ids = self._selection.ids
        seeds = [None] * len(ids) if seed is None else arguments.seeds_for(seed, ids)
        mask, options = arguments.split_reset_mask(options, len(ids))
        if mask is not None:
            return self._reset_masked(mask, seeds, options, keep_options)
        each = arguments.options_for(options, len(ids))
        return self._scheduler.reset(self._selection, seeds, each, keep_options)

    def _reset_masked(
        self, mask: list[bool], seeds: list[Any], options: Any, keep_options: bool
    ) -> Operation[Reset]:
        chosen = self._select(mask)
        seeds = list(compress(seeds, mask))
        yield from self._scheduler.reset(chosen, seeds, [options] * len(seeds), keep_options)
        return self._scheduler.reader.make_partial_reset(self._selection.ids, chosen.ids)

    def _restore(self, snapshot: Snapshot, seed: Any) -> Operation[Step]:
        seeds = None if seed is None else arguments.seeds_for(seed, self._selection.ids)
        if seeds and any(each is not None and each < 0 for each in seeds):
            raise ValueError(f"a seed must not be negative, got {seeds!r:.200}")
        return snapshots.restore(self._scheduler, self._selection, snapshot, seeds)

    def _recv(self, count: int | None, timeout: float | None) -> Operation[Step]:
        if count is not None and (not arguments.is_integer(count) or count < 1):
            raise ValueError(f"count must be 1 or more, or None for all, not {count!r}")
        return self._scheduler.first_ready.recv(self._selection, count, deadline_after(timeout))

    def _run(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Operation[list[Any]]:
        return self._scheduler.query(self._selection, verb, path, args, kwargs)

    def _set(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Operation[list[Any]]:
        return self._scheduler.run_same(
            self._selection, verb, path, (args, kwargs), is_setting=True
        )

    def _run_each(self, verb: Verb, path: str, values: Any) -> Operation[list[Any]]:
        each = arguments.one_per_env(values, len(self), "values")
        pairs = map_distinct(lambda value: ((value,), {}), each)
        commands = self._scheduler.commands(verb, path, pairs, is_setting=True)
        return self._scheduler.run(self._selection, commands)


class View(Batch):
    """Part of a batch. Views of different envs can be used from different threads or tasks."""

    def __init__(self, batch: Batch, selection: Selection) -> None:
        self._scheduler, self._selection = batch._scheduler, selection
        self._keep_alive, self._handles = batch._keep_alive, batch._handles

    def close(self, timeout: float | None = None) -> NoReturn:
        raise TypeError("a view cannot close its workers; close the whole batch instead")
