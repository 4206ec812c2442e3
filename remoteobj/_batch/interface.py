"""`Batch`: the public methods that whole batches and views of them share.

Each method checks its arguments, and gets an `Operation` from the `Scheduler`. A blocking method
runs that with `drive`, and its async twin runs the same operation with `aio.drive`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NoReturn

from remoteobj._batch import arguments, snapshots
from remoteobj._batch.handles import EnvHandle, EnvHandles
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection, select_ids
from remoteobj._batch.snapshots import Snapshot
from remoteobj._batch.stats import Stats, gather_stats
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.interface import function_name
from remoteobj._step.frozen import map_distinct
from remoteobj._workers import aio
from remoteobj._workers.group import KeepAlive, Unique
from remoteobj._workers.wait import Operation, deadline_after, drive


class Batch(Unique):
    """Some envs that are stepped together: a whole batch, or a view of some of its envs.

    An env's id is always its index in the whole batch, also in a view. Lists of arguments and of
    results have an item for each env, in the order of `ids`.
    """

    _scheduler: Scheduler
    _keep_alive: KeepAlive
    _handles: Sequence[EnvHandle]  # Those of the whole batch.
    _selection: Selection

    def seed(self, seed: Any = None) -> list[int]:
        """Give each env a seed for its next reset, and return the seeds.

        Args:
            seed: An integer, from which a different seed is derived for each env; or a list with a
                seed for each env, which is used as given. By default the seeds are random.
        """
        seeds = arguments.seeds_for(seed, self._selection.ids)
        drive(self._scheduler.seed(self._selection, seeds))
        return seeds

    def load(self, game_files: Any) -> None:
        """Call each env's `load` with its own game. A `reset` must follow before a `step`.

        After a restart, each env loads its last game again.

        Args:
            game_files: A list with a game for each env. A path is passed as a plain string.
        """
        self.call_each("load", arguments.game_paths(game_files, len(self)))

    def reset(self, *, seed: Any = None, options: Any = None, keep_options: bool = False) -> Reset:
        """Start a new episode in each env, and return the first observations and infos.

        A step that was sent to these envs and not received is discarded.

        Args:
            seed: An integer, from which a different seed is derived for each env; or a list with a
                seed or `None` for each env. By default no new seed is given.
            options: One dict for every env's `reset`, or a list with a dict for each env. As in
                Gymnasium, a `"reset_mask"` in the one dict picks the envs to reset, and the others
                show their latest observation. By default there are no options.
            keep_options: Whether automatic resets get these options too, until the next call of
                `reset`. By default they get none.
        """
        return drive(self._reset(seed, options, keep_options))

    def step(self, actions: Any) -> Step:
        """Step each env with its own action, wait for them all, and return their results.

        If an env raises, the others still take their steps, and their results are in `last`.

        Args:
            actions: A list, an array or a tensor with an action for each env. Actions of a Dict or
                Tuple space may also come as one dict or tuple of such columns.
        """
        return self._scheduler.stepper.step(self._selection, actions)

    def send(self, actions: Any, ids: Any = None) -> None:
        """Start a step, and leave its results for `recv` to collect.

        The step is *in flight* until it is received. Meanwhile its envs cannot be stepped again.

        Args:
            actions: An action for each env in `ids`, in any form that `step` takes.
            ids: The envs to step, as an id, a list of ids, a slice or a mask. By default all are.
        """
        selection = self._selection if ids is None else self._select(ids)
        drive(self._scheduler.first_ready.send(selection, actions))

    def recv(self, count: int | None = None, timeout: float | None = None) -> Step:
        """Wait for steps that `send` has started, and return the first ones to finish.

        The rows are in the order in which their steps were sent. The result's `ids` says which env
        each row is from.

        Args:
            count: How many envs' results to return. By default it is all that are in flight.
            timeout: After how many seconds to raise `TimeoutError`, which consumes no result. By
                default there is no limit.
        """
        return drive(self._recv(count, timeout))

    def snapshot(self) -> Snapshot:
        """Copy each env exactly as it is, for `restore`.

        This forks the env's worker, so it needs Linux, and each env must have a worker to itself.
        """
        return drive(snapshots.take(self._scheduler, self._selection))

    def restore(self, snapshot: Snapshot, *, seed: Any = None) -> Step:
        """Replace these envs by copies of a snapshot's, and return the snapshot's latest `Step`.

        The results of steps in flight are discarded. A step that is still running gets two seconds
        to finish, and is then interrupted. The snapshot is unchanged, and can be restored again.

        Args:
            snapshot: A snapshot from this batch. It has either as many envs as are to be replaced,
                or one env, which is copied for all of them.
            seed: Seeds the copies at once, without a reset, so that their futures differ. It is an
                integer, from which a different seed is derived for each env; or a list with a seed
                for each env. By default each copy draws the same numbers as its source would have.
        """
        return drive(self._restore(snapshot, seed))

    def recycle(self) -> None:
        """Close the envs, and build them again in new workers, with their games and settings.

        This gives back memory that they have leaked. A `reset` must follow before a `step`. Envs
        that share a worker can only be recycled together.
        """
        drive(self._scheduler.recycle(self._selection))

    def stats(self) -> Stats:
        """Return each env's steps, episodes, returns, speed and memory.

        This sends no command, so it also works while a worker is stuck, and after `close`.
        """
        return gather_stats(self._scheduler, self._selection)

    async def aload(self, game_files: Any) -> None:
        """Like `load`, with the same `game_files`, but it does not block the event loop."""
        games = arguments.game_paths(game_files, len(self))
        await aio.drive(self._run_each("call", "load", games))

    async def asnapshot(self) -> Snapshot:
        """Like `snapshot`, but it does not block the event loop."""
        return await aio.drive(snapshots.take(self._scheduler, self._selection))

    async def arestore(self, snapshot: Snapshot, *, seed: Any = None) -> Step:
        """Like `restore`, with the same `snapshot` and `seed`, but it does not block the loop."""
        return await aio.drive(self._restore(snapshot, seed))

    async def arecycle(self) -> None:
        """Like `recycle`, but it does not block the event loop."""
        await aio.drive(self._scheduler.recycle(self._selection))

    async def areset(
        self, *, seed: Any = None, options: Any = None, keep_options: bool = False
    ) -> Reset:
        """Like `reset`, but it does not block the event loop.

        It takes the same `seed`, `options` and `keep_options`.
        """
        return await aio.drive(self._reset(seed, options, keep_options))

    async def astep(self, actions: Any) -> Step:
        """Like `step`, with the same `actions`, but it does not block the event loop.

        If you cancel it, the step still happens, and its result goes to `last`.
        """
        return await aio.drive(self._scheduler.stepper.stepping(self._selection, actions))

    async def arecv(self, count: int | None = None, timeout: float | None = None) -> Step:
        """Like `recv`, with the same `count` and `timeout`, but it does not block the event loop.

        If you cancel it, it consumes no result.
        """
        return await aio.drive(self._recv(count, timeout))

    async def acall(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Like `call`, with the same `path`, `args` and `kwargs`, but it does not block."""
        return await aio.drive(self._run("call", path, args, kwargs))

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, and return a list of the results.

        The call is not repeated after a restart, so send a setting with `broadcast` instead. But
        a call of `load`, `seed`, `reset` or `step` counts like the batch's method of that name.

        Args:
            path: The method's name, or a dotted path to it such as `"curriculum.advance"`.
            *args: The method's positional arguments, which are the same for every env.
            **kwargs: The method's keyword arguments, which are the same for every env.
        """
        return drive(self._run("call", path, args, kwargs))

    def call_each(self, path: str, values: Any) -> list[Any]:
        """Call a method of each env with that env's own argument, and return a list of the results.

        The call counts as a setting, and is repeated after a restart.

        Args:
            path: The method's name, or a dotted path to it.
            values: A list that has the method's one argument for each env.
        """
        return drive(self._run_each("call", path, values))

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Like `call`, but the call is repeated after a restart. Use it for settings.

        Args:
            path: The method's name, or a dotted path to it such as `"curriculum.set_level"`.
            *args: The method's positional arguments, which are the same for every env.
            **kwargs: The method's keyword arguments, which are the same for every env.
        """
        return drive(self._run_setting("call", path, args, kwargs))

    def get(self, path: str) -> list[Any]:
        """Read an attribute of each env, and return a list of the values.

        Args:
            path: The attribute's name, or a dotted path to it. It is also looked for in wrappers.
        """
        return drive(self._run("get", path, (), {}))

    def set(self, path: str, value: Any, *, create: bool = False) -> list[None]:
        """Write an attribute of each env. This is repeated after a restart.

        Args:
            path: The attribute's name, or a dotted path to it.
            value: The new value, which is the same for every env.
            create: Whether the attribute is created if it does not exist. By default that is an
                error, so that a misspelt name does not pass unnoticed.
        """
        return drive(self._run_setting("set", path, (value, create), {}))

    def hasattr(self, path: str) -> list[bool]:
        """Return for each env whether it has an attribute.

        Args:
            path: The attribute's name, or a dotted path, of which every name must exist.
        """
        return drive(self._run("hasattr", path, (), {}))

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run `fn(env, *args, **kwargs)` in each env's process, and return a list of the results.

        This is not repeated after a restart, and the batch does not know if `fn` resets the env.

        Args:
            fn: The function, whose first argument is the env. It may be a lambda.
            *args: Its further positional arguments.
            **kwargs: Its keyword arguments.
        """
        return drive(self._run("apply", function_name(fn), (fn, *args), kwargs))

    def render(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Call each env's `render`, and return a list of the results.

        Args:
            *args: The positional arguments for `render`.
            **kwargs: The keyword arguments for `render`.
        """
        return self.call("render", *args, **kwargs)

    @property
    def envs(self) -> EnvHandles:
        """The envs one by one: `envs[i]` is a proxy for the env whose id is `i`."""
        return EnvHandles(self._handles, self._selection)

    @property
    def last(self) -> Step:
        """Each env's latest result, as a `Step`. It can be read after an error or `close`, too."""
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
        """The observation space of env 0, or `None`. For PettingZoo, it is a dict by agent."""
        return self._scheduler.reader.observation_space

    @property
    def single_action_space(self) -> Any:
        """The action space of env 0, or `None`. For PettingZoo, it is a dict by agent."""
        return self._scheduler.reader.action_space

    def __len__(self) -> int:
        return len(self._selection.ids)

    def __getitem__(self, ids: Any) -> "View":
        """Return a view of some envs, which has the same methods as the batch.

        Args:
            ids: An id, a list of ids, a slice of ids, or a mask with a flag for each env.
        """
        return View(self, self._select(ids))

    def __iter__(self) -> Iterator["View"]:
        return (self[env] for env in self._selection.ids)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {arguments.name_envs(self._selection.ids)}>"

    def _select(self, key: Any) -> Selection:
        ids = select_ids(key, self._selection, len(self._handles))
        return self._scheduler.select(ids)

    def _reset(self, seed: Any, options: Any, keep_options: bool) -> Operation[Reset]:
        ids = self._selection.ids
        seeds = [None] * len(ids) if seed is None else arguments.seeds_for(seed, ids)
        mask, options = arguments.split_reset_mask(options, len(ids))
        if mask is not None:
            return self._reset_masked(mask, seeds, options, keep_options)
        options_by_env = arguments.options_for(options, len(ids))
        return self._scheduler.reset(self._selection, seeds, options_by_env, keep_options)

    def _reset_masked(
        self, mask: list[bool], seeds: list[Any], options: Any, keep_options: bool
    ) -> Operation[Reset]:
        chosen = self._select(mask)
        chosen_seeds = list(compress(seeds, mask))
        options_by_env = [options] * len(chosen.ids)
        yield from self._scheduler.reset(chosen, chosen_seeds, options_by_env, keep_options)
        return self._scheduler.reader.make_partial_reset(self._selection.ids, chosen.ids)

    def _restore(self, snapshot: Snapshot, seed: Any) -> Operation[Step]:
        seeds = None
        if seed is not None:
            seeds = arguments.seeds_for(seed, self._selection.ids)
            # An env would refuse such a seed only after the batch has changed.
            if any(each is not None and each < 0 for each in seeds):
                raise ValueError(f"a seed must not be negative, got {seeds!r:.200}")
        return snapshots.restore(self._scheduler, self._selection, snapshot, seeds)

    def _recv(self, count: int | None, timeout: float | None) -> Operation[Step]:
        if count is not None and (not arguments.is_integer(count) or count < 1):
            raise ValueError(f"count must be 1 or more, or None for all, not {count!r}")
        return self._scheduler.first_ready.recv(self._selection, count, deadline_after(timeout))

    def _run(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Operation[list[Any]]:
        """Run the same command in each env, once."""
        return self._scheduler.query(self._selection, verb, path, args, kwargs)

    def _run_setting(
        self, verb: Verb, path: str, args: Args, kwargs: Kwargs
    ) -> Operation[list[Any]]:
        """Run the same command in each env, and again after a restart."""
        return self._scheduler.run_same(
            self._selection, verb, path, (args, kwargs), is_setting=True
        )

    def _run_each(self, verb: Verb, path: str, values: Any) -> Operation[list[Any]]:
        """Run a command in each env with its own item of `values`, and again after a restart."""
        values = arguments.one_per_env(values, len(self), "values")
        # Envs that get the same value share one `(args, kwargs)`, so that it is frozen only once.
        arguments_by_env = map_distinct(lambda value: ((value,), {}), values)
        commands = self._scheduler.commands(verb, path, arguments_by_env, is_setting=True)
        return self._scheduler.run(self._selection, commands)


class View(Batch):
    """Some envs of a batch. Views of different envs can be used from different threads or tasks."""

    def __init__(self, batch: Batch, selection: Selection) -> None:
        self._scheduler = batch._scheduler
        self._keep_alive = batch._keep_alive
        self._handles = batch._handles
        self._selection = selection

    def close(self, timeout: float | None = None) -> NoReturn:
        raise TypeError("a view cannot close its workers; close the whole batch instead")
