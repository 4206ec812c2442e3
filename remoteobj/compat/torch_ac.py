"""A drop-in for torch-ac's `ParallelEnv`."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from gymnasium import Env

from remoteobj._batch.drop_in import (
    Backend,
    BatchMethods,
    DropInBatch,
    DropInGymnasium,
    OnCrash,
    Workers,
    env_rewards,
    unusual_rows,
)
from remoteobj.compat._in_worker import Borrowed, attribute, call_inner, has_attribute
from remoteobj.compat._observations import as_rows

__all__ = ["ParallelEnv"]


class ParallelEnv(Env[Any, Any], BatchMethods):
    """torch-ac's `ParallelEnv`, over the instances in `envs`.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`. As in the original, workers are forks of this process, and env 0 stays here:
    `use_caller` is true by default, unless `timeout` or `on_crash` needs every env in a worker.
    """

    _batch: DropInBatch

    def __init__(
        self,
        envs: Sequence[Any],
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool | None = None,
        isolate_rng: bool = True,
    ) -> None:
        for index, env in enumerate(envs):
            if isinstance(env, type) or not hasattr(env, "step"):
                raise TypeError(f"ParallelEnv takes envs, not factories: envs[{index}] is {env!r}")
        if use_caller is None:
            use_caller = timeout is None and on_crash == "raise"
        # Pickling would lose the state of many envs, such as MuJoCo's and Box2D's.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        self._batch = DropInBatch(
            [partial(Borrowed, env, os.getpid()) for env in envs],
            "same_step",
            api=DropInGymnasium,
            stack=False,
            workers=workers,
            backend=backend,
            start_method="fork" if can_fork else None,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self.envs, self._has_first_env = envs, use_caller
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._read_curriculum()

    def reset(self) -> list[Any]:  # type: ignore[override]
        return list(self._batch.reset().obs)

    def step(self, actions: Any) -> Iterator[tuple[Any, ...]]:  # type: ignore[override]
        step = self._batch.step(as_rows(actions, len(self._batch)))
        infos = list(step.env_infos)
        for env in unusual_rows(step):
            infos[env] = (step.final_infos[env] or {}) | (
                {"crashed": True} if step.crashed[env] else {}
            )
        flags = step.terminated.tolist(), step.truncated.tolist()
        return map(tuple, (step.obs, env_rewards(step), *flags, infos))

    def render(self) -> Any:
        raise NotImplementedError('a ParallelEnv does not render: use call("render")')

    def close(self, timeout: float | None = None) -> None:
        """Close the workers and their copies of the envs. Your own instances stay open."""
        self._batch.close(timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of each env, with `args` and `kwargs`."""
        if name == "reset":  # Which the batch must know of.
            return self._batch.call(name, *args, **kwargs)
        self._batch.record_call(name, has_arguments=bool(args or kwargs))
        return self._batch.apply(call_inner, name, *args, **kwargs)

    def get_mission(self) -> list[Any]:
        """What each env's `get_mission` returns."""
        return self.call("get_mission")

    def broadcast_curriculum_parameters(self, data: Any) -> None:
        """Give `data` to each env's `set_curriculum_parameters`; again after a restart."""
        self._batch.broadcast("set_curriculum_parameters", data)
        if not self._has_first_env:  # So that `curriculum` follows.
            attribute(self.envs[0], "set_curriculum_parameters")(data)
        self._read_curriculum()  # The env may have replaced it.

    def _read_curriculum(self) -> None:
        if has_attribute(self.envs[0], "curriculum"):
            self.curriculum = attribute(self.envs[0], "curriculum")
