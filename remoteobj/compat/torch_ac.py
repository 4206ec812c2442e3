"""A drop-in for torch-ac's `ParallelEnv`.

The original differs from other vector envs in two ways. It takes envs that the user has already
built, and it steps the first of them in the user's own process. So by default the drop-in forks its
workers, which copies the envs, and keeps env 0 in the caller.
"""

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
from remoteobj.compat._actions import actions_by_env
from remoteobj.compat._in_worker import (
    UserOwnedEnv,
    call,
    call_user_env,
    get_attribute,
    has_attribute,
)

__all__ = ["ParallelEnv"]


class ParallelEnv(Env[Any, Any], BatchMethods):
    """A drop-in for torch-ac's `ParallelEnv`.

    `envs` is torch-ac's own argument. The keyword-only arguments, from `workers` on, are
    remoteobj's, and mean the same as in `AsyncBatch`. But `backend` and `use_caller` have other
    defaults, so that the workers are forks and env 0 stays in this process, as in the original.

    Args:
        envs: These are the envs themselves, and not functions that build them. The workers get
            copies.
        workers: The envs are shared among this many processes. `None` gives each env a process of
            its own, and `"auto"` starts one process for each core.
        backend: The backend says where the workers run. By default they are forks of this process,
            where the system allows that. Other backends pickle the envs.
        timeout: A worker is killed if it spends more than this many seconds on one command. By
            default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, its envs are
            rebuilt, and their episodes end as truncated, with `"crashed"` in their infos.
        use_caller: If this is true, this process steps a share of the envs, beginning with env 0.
            By default it does, unless `timeout` or `on_crash` needs every env to be in a worker.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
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
        # Pickling would lose the state of many envs, such as MuJoCo's and Box2D's, so try to fork.
        start_method = None
        if "fork" in multiprocessing.get_all_start_methods():
            start_method = "fork"

        factories = [partial(UserOwnedEnv, env, os.getpid()) for env in envs]
        self._batch = DropInBatch(
            factories,
            "same_step",
            api=DropInGymnasium,
            stack=False,
            workers=workers,
            backend=backend,
            start_method=start_method,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self.envs = envs
        self._steps_users_first_env = use_caller  # Otherwise a worker steps a copy of `envs[0]`.
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self._read_curriculum()

    def reset(self) -> list[Any]:  # type: ignore[override]
        """Reset the envs, and return a list of their observations."""
        return list(self._batch.reset().obs)

    def step(self, actions: Any) -> Iterator[tuple[Any, ...]]:  # type: ignore[override]
        """Step each env with its item of `actions`, and reset the envs whose episodes end.

        As in the original, the result is an iterator over five tuples: the observations, rewards,
        terminations, truncations and infos.
        """
        actions = actions_by_env(actions, len(self._batch))
        step = self._batch.step(actions)
        infos = list(step.env_infos)
        for env in unusual_rows(step):
            # The original gives the info of an episode's last step, and drops that of the reset.
            infos[env] = dict(step.final_infos[env] or {})
            if step.crashed[env]:
                infos[env]["crashed"] = True
        columns = (
            tuple(step.obs),
            tuple(env_rewards(step)),
            tuple(step.terminated.tolist()),
            tuple(step.truncated.tolist()),
            tuple(infos),
        )
        return iter(columns)

    def render(self) -> Any:
        """Raise `NotImplementedError`, as the original does."""
        raise NotImplementedError('a ParallelEnv does not render: use call("render")')

    def close(self, timeout: float | None = None) -> None:
        """End the workers, and close their copies of the envs. Your own instances stay open.

        `timeout` is as for `AsyncBatch.close`.
        """
        self._batch.close(timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of each env with `args` and `kwargs`, and return the results."""
        if name == "reset":
            # The batch must know that a new episode begins, and only its `call` records that.
            return self._batch.call(name, *args, **kwargs)
        self._batch.record_call(name, has_arguments=bool(args or kwargs))
        return self._batch.apply(call_user_env, name, *args, **kwargs)

    def get_mission(self) -> list[Any]:
        """Return what each env's `get_mission` returns."""
        return self.call("get_mission")

    def broadcast_curriculum_parameters(self, data: Any) -> None:
        """Give `data` to each env's `set_curriculum_parameters`, now and after any restart."""
        self._batch.broadcast("set_curriculum_parameters", data)
        if not self._steps_users_first_env:
            # The broadcast reached only a copy, and `self.curriculum` comes from the user's env.
            call(self.envs[0], "set_curriculum_parameters", data)
        self._read_curriculum()  # The env may have replaced its curriculum by a new object.

    def _read_curriculum(self) -> None:
        """Make the curriculum of env 0, if it has one, available as `self.curriculum`."""
        if has_attribute(self.envs[0], "curriculum"):
            self.curriculum = get_attribute(self.envs[0], "curriculum")
