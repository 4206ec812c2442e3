"""`isolated`, for the `environment_factory` of TRL's GRPO trainers. It needs nothing of TRL."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from remoteobj import CallTimeout, WorkerDied
from remoteobj._batch.drop_in import Backend, check_limit, choose_backend
from remoteobj.compat._trl.driver import Recipe, Rollouts, Scores
from remoteobj.compat._trl.stand_in import IsolatedEnv, look_alike

__all__ = ["isolated"]


class _Default(float):
    """Tells the default `failed_reward` from the same number when the user has chosen it."""


_ZERO = _Default(0.0)


def isolated(
    env_class: Callable[[], object],
    *,
    timeout: float | None = None,
    soft_timeout: float | None = None,
    backend: Backend | None = None,
    failed_reward: float = _ZERO,
) -> Callable[[], Any]:
    """An `environment_factory` whose envs each run in a worker.

    TRL finds the same tools and attributes as on the env. A method is a coroutine only if the
    class's own is. The `async def` tools of different rollouts run at the same time, even if their
    bodies block. Attributes and results are copies.

    A crash fails one rollout. Until the next `reset`, `env.failed` is then true, the attributes are
    as after the last completed call, and methods raise one line, which TRL shows to the model. Only
    a crash while the very first env is built ends the training.

    Args:
        env_class: The env's class, or any function of no arguments that builds one.
        timeout: Seconds after which any call fails its rollout, as a crash does.
        soft_timeout: Seconds after which a tool is interrupted, and the rollout goes on. If it does
            not stop, `timeout` ends it; without one, it has five more seconds.
        backend: Where the workers run. By default, `ProcessBackend()`.
        failed_reward: What `get_reward()` and `reward` are in a failed rollout. The default is for
            rewards that are never negative. If one is, and a rollout fails, scoring raises a
            `ValueError` that asks for this argument.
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
    backend = choose_backend(backend)
    if soft_timeout is not None and not backend._can_interrupt:
        raise ValueError("Ray cannot interrupt a tool, as soft_timeout would; pass only timeout=")
    scores = Scores(float(failed_reward), is_default=failed_reward is _ZERO)
    return _Factory(Recipe(env_class, timeout, soft_timeout, backend, scores))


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
        return _Factory, (self._recipe,)  # Without the class, which cannot be pickled.
