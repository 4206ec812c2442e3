"""`SyncBatch` and `AsyncBatch`, which differ only in where their envs live."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from remoteobj._batch import arguments
from remoteobj._batch.handles import EnvHandle
from remoteobj._batch.interface import Batch
from remoteobj._batch.reader import Reader
from remoteobj._batch.scheduler import Scheduler
from remoteobj._envs.config import EnvConfig
from remoteobj._envs.detection import check_api
from remoteobj._envs.dialects import Dialect
from remoteobj._proxy.owning import Closing, choose_backend
from remoteobj._workers.backend import Backend, Factory, check_limit
from remoteobj._workers.group import KeepAlive
from remoteobj._workers.options import OnCrash, restart_limit


def _config(
    auto_reset: Any, api: Any, replay_rewards: bool, on_error: Any, isolate_rng: Any
) -> EnvConfig:
    return EnvConfig(
        arguments.reset_mode(auto_reset),
        replay_rewards,
        check_api(api),
        isolates_rng=arguments.check_flag("isolate_rng", isolate_rng),
        truncates_on_error=arguments.truncates(on_error),
    )


class _WholeBatch(Batch, Closing):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._group, self._keep_alive = scheduler.group, KeepAlive(scheduler.group)
        self._selection = scheduler.whole
        self._handles = [EnvHandle(scheduler, self._keep_alive, env) for env in scheduler.whole.ids]


class SyncBatch(_WholeBatch):
    """Envs stepped one after another in this process.

    `env_fns`, `auto_reset`, `api`, `stack`, `replay_rewards`, `on_error` and `isolate_rng` are as
    for `AsyncBatch`, which has the same methods.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        auto_reset: arguments.AutoReset = False,
        *,
        api: str | type[Dialect] | None = None,
        stack: bool = True,
        replay_rewards: bool = True,
        on_error: arguments.OnError = "raise",
        isolate_rng: bool = True,
    ) -> None:
        factories = arguments.check_factories(env_fns)
        config = _config(auto_reset, api, replay_rewards, on_error, isolate_rng)
        config = replace(config, seeds_globals=True, in_caller=True, returns_references=True)
        reader = Reader(len(factories), stack, is_local=True)
        super().__init__(Scheduler(factories, [range(len(factories))], config, reader))


class AsyncBatch(_WholeBatch):
    """Envs stepped in parallel, in worker processes.

    Args:
        env_fns: A function for each env that builds it.
        auto_reset: What follows an episode's end. `False` replays its last result; `True` or
            `"next_step"` resets at the next step; `"same_step"` resets at once.
        api: The envs' API by name, or a `Dialect` subclass. By default it is detected.
        stack: Whether to stack observations, or leave them a tuple with one item for each env.
        replay_rewards: Whether a replayed row repeats the last reward, or has 0.
        workers: How many processes share the envs. `None` is one each, `"auto"` one per core.
        backend: Where the workers run. By default, `ProcessBackend()`.
        timeout: Seconds that a worker may spend on one command before it is killed.
        on_crash: Whether a lost worker raises, or is rebuilt with its games and settings.
        max_restarts: How often in a row, with no good command, a worker may be rebuilt; or `None`.
        copy: `False` returns observations as read-only views, valid until that env next steps.
        use_caller: Whether this process steps a share of the envs too, while the workers do.
        on_error: Whether an exception from an env's `step` is raised, or truncates its episode.
        isolate_rng: Whether each env has its own global streams of `random`, `numpy.random` and
            torch. With `False`, the envs of one process share that process's.
        recycle_after: After how many episodes a worker is replaced, to give back leaked memory.
        soft_timeout: Seconds after which one env's call is interrupted, and raises `CallTimeout`.
    """

    # A drop-in batches observations itself, and an env's seed does not seed its global streams.
    _is_drop_in = False

    def __init__(
        self,
        env_fns: Iterable[Factory],
        auto_reset: arguments.AutoReset = False,
        *,
        api: str | type[Dialect] | None = None,
        stack: bool = True,
        replay_rewards: bool = True,
        workers: arguments.Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        max_restarts: int | None = 5,
        copy: bool = True,
        use_caller: bool = False,
        on_error: arguments.OnError = "raise",
        isolate_rng: bool = True,
        recycle_after: int | None = None,
        soft_timeout: float | None = None,
    ) -> None:
        factories = arguments.check_factories(env_fns)
        config = _config(auto_reset, api, replay_rewards, on_error, isolate_rng)
        is_plain = not self._is_drop_in
        use_caller = arguments.check_use_caller(
            use_caller,
            on_crash,
            timeout=timeout,
            soft_timeout=soft_timeout,
            recycle_after=recycle_after,
        )
        shards = arguments.count_shards(len(factories), workers, use_caller)
        episodes = arguments.check_recycle_after(recycle_after)
        backend = choose_backend(backend)
        backend._check_room(shards - use_caller)
        backend._check_batch(use_caller)
        scheduler = Scheduler(
            factories,
            arguments.spread(len(factories), shards),
            replace(
                config,
                seeds_globals=is_plain,
                recycle_after=episodes,
                soft_timeout=check_limit("soft_timeout", soft_timeout),
            ),
            Reader(len(factories), stack, copy, stacks_parts=is_plain),
            backend,
            check_limit("timeout", timeout),
            restart_limit(on_crash, max_restarts),
            use_caller,
        )
        super().__init__(scheduler)
