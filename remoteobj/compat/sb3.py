"""A drop-in for Stable-Baselines3's `SubprocVecEnv`.

Stable-Baselines3 resets an env in the step that ends its episode, so the batch runs with
`"same_step"`. The drop-in moves the results to where the original has them: the last observation
goes into the info as `terminal_observation`, and the reset's info goes into `reset_infos`.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from stable_baselines3.common.vec_env import subproc_vec_env
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvStepReturn,
)

from remoteobj._batch.drop_in import (
    Backend,
    Batch,
    BatchMethods,
    DropInBatch,
    OnCrash,
    ResetKeywords,
    SeededByReset,
    Workers,
    env_rewards,
    is_integer,
    unusual_rows,
)
from remoteobj.compat._actions import actions_by_env
from remoteobj.compat._in_worker import (
    call,
    full_name,
    get_attribute,
    has_attribute,
    is_wrapped,
    set_attribute,
)
from remoteobj.compat._observations import column, refuse_none

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(subproc_vec_env.SubprocVecEnv, BatchMethods):
    """A drop-in for Stable-Baselines3's `SubprocVecEnv`.

    `env_fns` and `start_method` are Stable-Baselines3's own. The keyword-only arguments, from
    `workers` on, are remoteobj's, and mean the same as in `AsyncBatch`.

    Args:
        env_fns: Each of these functions builds one env.
        start_method: With `"fork"`, the workers are forks of this process. With `"spawn"`,
            `"forkserver"` or `None`, they start afresh. A `backend` overrides this argument.
        workers: The envs are shared among this many processes. `None` gives each env a process of
            its own, and `"auto"` starts one process for each core.
        backend: The backend says where the workers run. The default is a `ProcessBackend`.
        timeout: A worker is killed if it spends more than this many seconds on one command. By
            default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, its envs are
            rebuilt, and their episodes end as truncated, with `"crashed"` in their infos.
        use_caller: If this is true, this process steps a share of the envs while the workers do.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
    """

    _batch: DropInBatch

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        start_method: str | None = None,
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        self.waiting = False  # Whether `step_async` has started a step that is not yet taken.
        self.closed = False
        self._batch = DropInBatch(
            env_fns,
            "same_step",
            api=SeededByReset,
            workers=workers,
            backend=backend,
            start_method=start_method,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        observation_space = _to_gymnasium_space(self._batch.single_observation_space)
        action_space = _to_gymnasium_space(self._batch.single_action_space)
        # This skips the original's `__init__`, which would start processes of its own.
        VecEnv.__init__(self, len(self._batch), observation_space, action_space)

    def reset(self) -> Any:
        """Reset the envs with what `seed` and `set_options` gave, and return the observations."""
        self.waiting = False
        all_keywords = []
        for options in self._options:
            # The original always passes `seed`, and passes `options` only if there are any.
            keywords = ResetKeywords(seed=None)
            if options:
                keywords["options"] = options
            all_keywords.append(keywords)
        result = self._batch.reset(seed=self._seeds, options=all_keywords)
        self.reset_infos = result.env_infos
        # Seeds and options apply to one reset only.
        self._reset_seeds()
        self._reset_options()
        return _stack_observations(result.obs, self.observation_space)

    def step_async(self, actions: Any) -> None:
        """Start a step. `actions` has an action for each env, and `step_wait` gives the result."""
        if self.waiting:
            raise RuntimeError("call step_wait() or reset() before another step_async()")
        actions = actions_by_env(actions, self.num_envs)
        self._started_step = self._batch.start_step(actions)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step, and return its observations, rewards, dones and infos."""
        if not self.waiting:
            raise RuntimeError("call step_async() before step_wait()")
        # Ctrl-C: this comes before the wait, so that an interrupted step does not block the next.
        self.waiting = False
        self._started_step.finish()
        step = self._started_step.value

        infos = list(step.env_infos)
        self.reset_infos = list(self.reset_infos)  # The user may still have the previous list.
        for env in unusual_rows(step):
            final_info = step.final_infos[env]
            if final_info is not None:  # The env was reset, so the batch gave the reset's info.
                self.reset_infos[env] = infos[env]
                infos[env] = {**final_info, "terminal_observation": step.final_obs[env]}
            if step.crashed[env]:
                infos[env]["crashed"] = True
        only_truncated = step.truncated & ~step.terminated
        for info, is_truncated in zip(infos, only_truncated.tolist(), strict=True):
            info["TimeLimit.truncated"] = is_truncated

        obs = _stack_observations(step.obs, self.observation_space)
        rewards = np.array(env_rewards(step))
        # The original also returns the infos as a tuple, although its annotation says a list.
        return obs, rewards, step.dones, tuple(infos)  # type: ignore[return-value]

    def close(self, timeout: float | None = None) -> None:
        """Close the envs and end the workers. `timeout` is as for `AsyncBatch.close`."""
        self.closed = True
        self._batch.close(timeout)

    def get_images(self) -> Sequence[Any]:
        """Return an image from each env. The envs' `render_mode` must be `"rgb_array"`."""
        if self.render_mode != "rgb_array":
            message = f"images need render_mode 'rgb_array', not {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self._batch.render()

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has the attribute `attr_name`."""
        return all(self._batch.apply(has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return the attribute `attr_name` of the envs `indices`, or by default of all envs."""
        return self._run_on(indices, lambda envs: envs.apply(get_attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set the attribute `attr_name` to `value` in the envs `indices`, or by default in all.

        The value goes to the wrapper or env that has the attribute, and again after a restart.
        """
        ids = self._ids(indices)
        distinct_ids = list(dict.fromkeys(ids))
        values = [value] * len(distinct_ids)
        self._batch.apply_setting(set_attribute, attr_name, values, distinct_ids)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Call a method of the envs, and return the results.

        Args:
            method_name: This is the method's name.
            *method_args: Each env's method gets these positional arguments.
            indices: This is an env's index, or several indices. By default all envs are called.
            **method_kwargs: Each env's method gets these keyword arguments.
        """
        if method_name == "reset":
            # The batch must know that a new episode begins, and only its `call` records that.
            return self._run_on(
                indices, lambda envs: envs.call("reset", *method_args, **method_kwargs)
            )
        self._batch.record_call(method_name, has_arguments=bool(method_args or method_kwargs))
        return self._run_on(
            indices, lambda envs: envs.apply(call, method_name, *method_args, **method_kwargs)
        )

    def env_is_wrapped(
        self, wrapper_class: type[Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """Return whether each of the envs `indices` has a wrapper of the class `wrapper_class`."""
        # Sending a class such as `Monitor` would make each worker import torch, so send its name.
        wrapper_name = full_name(wrapper_class)
        return self._run_on(indices, lambda envs: envs.apply(is_wrapped, wrapper_name))

    def _ids(self, indices: Any) -> list[int]:
        """Return `indices` as a list. It may be `None`, one integer or several."""
        if is_integer(indices):  # The original's `_get_indices` does not know NumPy's integers.
            return [indices]
        return [operator.index(env) for env in self._get_indices(indices)]

    def _run_on(self, indices: Any, command: Callable[[Batch], list[Any]]) -> list[Any]:
        """Run `command` on a view of the envs `indices`, and return a result for each index."""
        ids = self._ids(indices)
        if len(set(ids)) == len(ids):
            return command(self._batch[ids])
        # The original allows a repeated index, and a view does not. So go env by env.
        results = []
        for env in ids:
            results += command(self._batch[env])
        return results


def _stack_observations(obs: Any, space: Any) -> Any:
    """Batch observations as the original does. It stacks everything, even text and mixed dtypes."""
    if isinstance(space, spaces.Dict):
        return {key: _stack(column(obs, key)) for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(_stack(column(obs, index)) for index in range(len(space.spaces)))
    if isinstance(obs, np.ndarray):  # The batch has stacked them already.
        return obs
    return _stack(obs)


def _stack(obs: Sequence[Any]) -> Any:
    """Like `np.stack`, but it refuses `None`, and its errors name the env."""
    try:
        stacked = np.stack(obs)
    except ValueError:
        refuse_none(obs, range(len(obs)))
        shapes = [np.shape(observation) for observation in obs]
        odd_env = next(env for env, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"the observation of env {odd_env} has the shape {shapes[odd_env]}, and that of env 0 "
            f"has {shapes[0]}. Make reset() and step() return the shape of the observation_space."
        ) from None
    if stacked.dtype.hasobject:
        refuse_none(obs, range(len(obs)))
    return stacked


def _to_gymnasium_space(space: Any) -> Any:
    """Convert a space of old Gym, as the original does. The algorithms take only Gymnasium's."""
    # Gym's classes are recognised by name, so that Gym need not be installed.
    gym_classes = {cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym.")}
    if "Box" in gym_classes:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in gym_classes:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in gym_classes:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in gym_classes:
        return spaces.MultiBinary(space.n)
    if "Tuple" in gym_classes:
        return spaces.Tuple([_to_gymnasium_space(subspace) for subspace in space.spaces])
    if "Dict" in gym_classes:
        subspaces = {key: _to_gymnasium_space(subspace) for key, subspace in space.spaces.items()}
        return spaces.Dict(subspaces)
    return space
