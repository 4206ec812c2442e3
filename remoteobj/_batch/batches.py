"""`SyncBatch` and `AsyncBatch`, which differ only in where their envs run.

Their constructors check the options, and build a `Scheduler`. Their methods are in `interface.py`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from remoteobj._batch.arguments import check_flag, first_items, is_integer
from remoteobj._batch.handles import EnvHandle
from remoteobj._batch.interface import Batch
from remoteobj._batch.reader import Reader
from remoteobj._batch.scheduler import Scheduler
from remoteobj._envs.config import EnvConfig
from remoteobj._envs.detection import check_api
from remoteobj._envs.dialects import Dialect
from remoteobj._proxy.owning import Closing, choose_backend
from remoteobj._system.cores import usable_cores
from remoteobj._workers.backend import Backend, Factory, check_limit
from remoteobj._workers.group import KeepAlive
from remoteobj._workers.options import OnCrash, restart_limit

AutoReset = bool | Literal["next_step", "same_step"]
OnError = Literal["raise", "truncate"]
Workers = int | Literal["auto"] | None

_MOST_ENVS = 1_000_000


class _WholeBatch(Batch, Closing):
    """A batch that owns its workers, unlike a view, and so can be closed."""

    # A drop-in batches nested observations itself, and an env's seed does not seed the env's
    # global random streams there.
    _is_drop_in = False

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._group = scheduler.group
        self._keep_alive = KeepAlive(scheduler.group)
        self._selection = scheduler.whole
        self._handles = [EnvHandle(scheduler, self._keep_alive, env) for env in scheduler.whole.ids]


class SyncBatch(_WholeBatch):
    """A batch of envs that are stepped one after another, in your own process.

    It has the same methods as `AsyncBatch`, and gives the same trajectory for the same seed. But it
    cannot take snapshots, and `call`, `get` and `apply` return the envs' own objects, not copies.

    Args:
        env_fns: For each env, a function of no arguments that builds it. Each call must build a
            new env.
        auto_reset: What follows the end of an episode. With `False`, the default, the env's last
            result is replayed until you reset it. With `True` or `"next_step"`, the env's next
            step resets it instead. With `"same_step"`, it is reset at once.
        api: The envs' API, as a name such as `"gymnasium"` or as a subclass of `Dialect`. By
            default it is detected.
        stack: Whether observations are stacked into arrays, which is the default. With `False`,
            `obs` is a tuple with an item for each env.
        replay_rewards: Whether a replayed row repeats the episode's last reward, which is the
            default. With `False`, its reward is 0.
        on_error: What an exception from an env's `step` does. With `"raise"`, the default, it is
            raised. With `"truncate"`, it is logged and ends that env's episode.
        isolate_rng: Whether each env has its own global streams of `random`, `numpy.random` and
            torch, which is the default. With `False`, the envs draw from your own streams.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        auto_reset: AutoReset = False,
        *,
        api: str | type[Dialect] | None = None,
        stack: bool = True,
        replay_rewards: bool = True,
        on_error: OnError = "raise",
        isolate_rng: bool = True,
    ) -> None:
        factories = _check_factories(env_fns)
        config = _env_config(auto_reset, api, replay_rewards, on_error, isolate_rng)
        config = replace(
            config, seeds_globals=not self._is_drop_in, in_caller=True, returns_references=True
        )
        reader = Reader(len(factories), stack, is_local=True)
        ids_by_shard = [range(len(factories))]
        super().__init__(Scheduler(factories, ids_by_shard, config, reader))


class AsyncBatch(_WholeBatch):
    """A batch of envs that are stepped in parallel, in worker processes.

    The constructor returns once every env is built. Call `reset` before the first `step`. To end
    the workers, call `close`, or use the batch in a `with` block.

    Args:
        env_fns: For each env, a function of no arguments that builds it. It runs in the env's
            worker, and each call must build a new env.
        auto_reset: What follows the end of an episode. With `False`, the default, the env's last
            result is replayed until you reset it. With `True` or `"next_step"`, the env's next
            step resets it instead. With `"same_step"`, it is reset at once.
        api: The envs' API, as a name such as `"gymnasium"` or as a subclass of `Dialect`. By
            default it is detected.
        stack: Whether observations are stacked into arrays, which is the default. With `False`,
            `obs` is a tuple with an item for each env.
        replay_rewards: Whether a replayed row repeats the episode's last reward, which is the
            default. With `False`, its reward is 0.
        workers: How many worker processes share the envs. With `None`, the default, each env has
            its own. With `"auto"`, there is one process for each core.
        backend: Where and how the workers run. The default is `ProcessBackend()`.
        timeout: How many seconds a worker may spend on one command, for all its envs together,
            before it is killed. By default there is no limit.
        on_crash: What happens when a worker dies or is killed for its `timeout`. With `"raise"`,
            the default, commands for its envs raise `WorkerDied` or `CallTimeout`. With
            `"restart"`, its envs are rebuilt with their games and settings, and a step reports
            their episodes as `crashed`.
        max_restarts: How often in a row a worker may be restarted while no command succeeds. The
            default is 5, and `None` means no limit. Even then, one step raises after it has tried
            five new workers.
        copy: Whether each result has its own copy of the observations, which is the default. With
            `False`, they are read-only, and valid only until their env's next step.
        use_caller: Whether your own process steps a share of the envs too, while the workers step
            theirs. The default is `False`. Those envs cannot be killed, so this does not go with
            `timeout`, `soft_timeout`, `recycle_after` or `on_crash="restart"`.
        on_error: What an exception from an env's `step` does. With `"raise"`, the default, it is
            raised. With `"truncate"`, it is logged and ends that env's episode.
        isolate_rng: Whether each env has its own global streams of `random`, `numpy.random` and
            torch, which is the default. With `False`, the envs of one process share its streams.
        recycle_after: After how many episodes a worker is replaced by a new one, to give back
            memory that its envs have leaked. No episode is cut short. By default it never is.
        soft_timeout: After how many seconds a call of one env is interrupted, and fails with
            `CallTimeout`. The worker lives on. By default there is no limit.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        auto_reset: AutoReset = False,
        *,
        api: str | type[Dialect] | None = None,
        stack: bool = True,
        replay_rewards: bool = True,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        max_restarts: int | None = 5,
        copy: bool = True,
        use_caller: bool = False,
        on_error: OnError = "raise",
        isolate_rng: bool = True,
        recycle_after: int | None = None,
        soft_timeout: float | None = None,
    ) -> None:
        factories = _check_factories(env_fns)
        config = _env_config(auto_reset, api, replay_rewards, on_error, isolate_rng)
        use_caller = check_flag("use_caller", use_caller)
        if use_caller:
            _check_caller_can_step(on_crash, timeout, soft_timeout, recycle_after)
        shards = _count_shards(len(factories), workers, use_caller)
        recycle_after = _check_recycle_after(recycle_after)

        backend = choose_backend(backend)
        backend._check_room(shards - 1 if use_caller else shards)
        backend._check_batch(use_caller)

        config = replace(
            config,
            seeds_globals=not self._is_drop_in,
            recycle_after=recycle_after,
            soft_timeout=check_limit("soft_timeout", soft_timeout),
        )
        scheduler = Scheduler(
            factories,
            _spread(len(factories), shards),
            config,
            Reader(len(factories), stack, copy, stacks_nested=not self._is_drop_in),
            backend=backend,
            timeout=check_limit("timeout", timeout),
            max_restarts=restart_limit(on_crash, max_restarts),
            use_caller=use_caller,
        )
        super().__init__(scheduler)


def _check_factories(env_fns: Any) -> list[Factory]:
    factories = first_items(env_fns, _MOST_ENVS, "functions that build an env")
    if not factories:
        raise ValueError("a batch needs at least one env")
    if len(factories) > _MOST_ENVS:
        raise ValueError(f"a batch takes at most {_MOST_ENVS:,} envs, and env_fns has more")
    # There may be very many factories, so only the first of each type is checked.
    kinds = [type(factory) for factory in factories]
    for kind in dict.fromkeys(kinds):
        index = kinds.index(kind)
        # TextWorld's wrappers are callable, so that alone does not make an object a factory.
        is_env = hasattr(kind, "step") and hasattr(kind, "reset")
        if is_env or not callable(factories[index]):
            raise TypeError(
                f"env_fns[{index}] is a {kind.__name__}, not a factory: pass a function "
                "that builds the env, such as `lambda: gymnasium.make(...)`"
            )
    return factories


def _env_config(
    auto_reset: Any, api: Any, replay_rewards: bool, on_error: Any, isolate_rng: Any
) -> EnvConfig:
    """Check the options that both kinds of batch have."""
    return EnvConfig(
        auto_reset=_check_auto_reset(auto_reset),
        replay_rewards=replay_rewards,
        dialect=check_api(api),
        isolates_rng=check_flag("isolate_rng", isolate_rng),
        truncates_on_error=_check_on_error(on_error) == "truncate",
    )


def _check_auto_reset(auto_reset: Any) -> str | None:
    if isinstance(auto_reset, bool | np.bool_):
        return "next_step" if auto_reset else None
    if auto_reset not in ("next_step", "same_step"):
        raise ValueError(
            f'auto_reset must be False, True, "next_step" or "same_step", not {auto_reset!r}'
        )
    return str(auto_reset)


def _check_on_error(on_error: Any) -> str:
    if on_error not in ("raise", "truncate"):
        raise ValueError(f'on_error must be "raise" or "truncate", not {on_error!r}')
    return "truncate" if on_error == "truncate" else "raise"


def _check_recycle_after(episodes: Any) -> int | None:
    if episodes is None:
        return None
    if not is_integer(episodes) or episodes < 1:
        raise ValueError(f"recycle_after must be 1 or more episodes, or None, not {episodes!r}")
    return int(episodes)


def _check_caller_can_step(
    on_crash: Any, timeout: Any, soft_timeout: Any, recycle_after: Any
) -> None:
    """Refuse the options that do not go with `use_caller=True`."""
    is_given = {
        "timeout": timeout is not None,
        "soft_timeout": soft_timeout is not None,
        "recycle_after": recycle_after is not None,
        'on_crash="restart"': on_crash == "restart",
    }
    for option in is_given:
        if is_given[option]:
            raise ValueError(
                f"use_caller=True cannot go with {option}: the envs in your own process can be "
                "neither killed nor restarted. Leave one of the two out"
            )


def _count_shards(envs: int, workers: Any, use_caller: bool) -> int:
    """How many processes get envs. With `use_caller`, the caller is one of them."""
    if workers is None:
        return envs
    if isinstance(workers, str) and workers == "auto":
        return min(usable_cores(), envs)
    if not is_integer(workers) or workers < 1:
        raise ValueError(f'workers must be 1 or more, "auto" or None, not {workers!r}')
    processes = int(workers) + 1 if use_caller else int(workers)
    return min(processes, envs)


def _spread(envs: int, shards: int) -> list[range]:
    """The ids of each shard's envs. If they do not divide evenly, the first shards get one more."""
    size, remainder = divmod(envs, shards)
    ids_by_shard = []
    start = 0
    for index in range(shards):
        stop = start + size
        if index < remainder:
            stop += 1
        ids_by_shard.append(range(start, stop))
        start = stop
    return ids_by_shard
