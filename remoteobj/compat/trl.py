"""`isolated`, which puts each env of TRL's GRPO trainers in a worker.

A tool that crashes or hangs then costs one rollout, and not the training. This module does not
import TRL. `_trl/__init__.py` describes the parts.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

from remoteobj._batch.drop_in import Backend, check_limit, choose_backend
from remoteobj.compat._trl.driver import EnvDriver
from remoteobj.compat._trl.scores import Scores
from remoteobj.compat._trl.stand_in import IsolatedEnv, stand_in_class
from remoteobj.compat._trl.worker import WORKER_LOST, IsolationConfig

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
    """Return an `environment_factory` for TRL, whose envs each run in a worker.

    TRL finds the same tools and attributes as on the real env. A method is a coroutine function
    only if the real method is. The `async def` tools of different rollouts run at the same time,
    even if their bodies block. Attributes and results are copies.

    A crash fails one rollout. Until the next `reset`, `env.failed` is then true, attributes have
    the values that they had after the last completed call, and methods raise a one-line error,
    which TRL shows to the model. Only a crash while the very first env is built ends the training.

    Args:
        env_class: This is what you would give TRL as `environment_factory`: the env's class, or
            any function of no arguments that builds an env. The other arguments are remoteobj's.
        timeout: A call that takes more than this many seconds fails its rollout, as a crash does.
            By default there is no limit.
        soft_timeout: A tool that takes more than this many seconds is interrupted, and the rollout
            goes on. If the tool does not stop, `timeout` ends it. Without a `timeout`, the tool
            has five more seconds to stop.
        backend: The backend says where the workers run. The default is `ProcessBackend()`.
        failed_reward: In a failed rollout, `get_reward()` and `reward` give this number. The
            default, 0, suits rewards that are never negative. If a reward is negative and a rollout
            fails, scoring raises a `ValueError` that asks for this argument.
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

    config = IsolationConfig(
        make_env=env_class,
        timeout=timeout,
        soft_timeout=soft_timeout,
        backend=backend,
        scores=Scores(float(failed_reward), is_default=failed_reward is _ZERO),
    )
    return _Factory(config)


class _Factory:
    """What `isolated` returns. Each call builds an env in a new worker, and returns a stand-in."""

    def __init__(self, config: IsolationConfig) -> None:
        self._config = config
        # The stand-in class of the latest env that was built. An env whose worker is lost before
        # it can be described gets this class too.
        self._latest_class: type[IsolatedEnv] | None = None

    def __call__(self) -> IsolatedEnv:
        driver = EnvDriver(self._config)
        try:
            description = driver.start()
        except WORKER_LOST as error:
            if self._latest_class is None:  # No env was ever built, so the tools are not known.
                raise
            # TRL builds more envs in the middle of a training, which an error here would end.
            driver.fail(error)
        else:
            self._latest_class = stand_in_class(description, self._config.make_env)
        return self._latest_class(driver)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Factory, (self._config,)  # Without the stand-in class, which cannot be pickled.
