"""`isolated`, for the `environment_factory` of TRL's GRPO trainers. It needs nothing of TRL."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from remoteobj import CallTimeout, WorkerDied
from remoteobj._batch.drop_in import Backend, check_limit, choose_backend
from remoteobj.compat._look_alike import IsolatedEnv, look_alike
from remoteobj.compat._rollouts import Recipe, Rollouts

__all__ = ["isolated"]


def isolated(
    env_class: Callable[[], object],
    *,
    timeout: float | None = None,
    soft_timeout: float | None = None,
    backend: Backend | None = None,
    failed_reward: float = 0.0,
) -> Callable[[], Any]:
    """An `environment_factory` whose envs each run in a worker.

    TRL finds the same tools and attributes as on the env. The tools are all `async def`, so those
    of different rollouts run at the same time. Attributes are read as copies.

    A crash fails one rollout, whose tools then return one line that says so. Only a crash while the
    very first env is built is raised.

    Args:
        env_class: The env's class, or any function of no arguments that builds one.
        timeout: Seconds after which any call fails its rollout, as a crash does.
        soft_timeout: Seconds after which a tool is interrupted, and the rollout goes on. If it does
            not stop, `timeout` ends it; without one, it has five more seconds.
        backend: Where the workers run. By default, `ProcessBackend()`.
        failed_reward: What `get_reward()` and `reward` are in a failed rollout. Other attributes
            are read from a new env, which has had the last `reset` that worked.
    """
    if not callable(env_class):
        raise TypeError(
            f"isolated() takes the env's class, or a function that builds the env, not a "
            f"{type(env_class).__name__}"
        )
    if isinstance(failed_reward, bool) or not isinstance(failed_reward, Real):
        raise TypeError(f"failed_reward must be a number, not {failed_reward!r}")
    check_limit("timeout", timeout)
    check_limit("soft_timeout", soft_timeout)
    if soft_timeout is not None and not choose_backend(backend)._can_interrupt:
        raise ValueError("Ray cannot interrupt a tool, as soft_timeout would; pass only timeout=")
    return _Factory(
        Recipe(env_class, timeout, soft_timeout, choose_backend(backend), float(failed_reward))
    )


class _Factory:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._class: type[IsolatedEnv] | None = None  # That of its latest env.

    def __call__(self) -> IsolatedEnv:
        rollouts = Rollouts(self._recipe)
        try:
            self._class = look_alike(rollouts.start(), self._recipe.make_env)
        except (WorkerDied, CallTimeout) as error:
            if self._class is None:  # So the tools are not known.
                raise
            rollouts.fail(error)  # TRL builds more envs in the middle of a training.
        return self._class(rollouts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Factory, (replace(self._recipe, good_reset=None),)
