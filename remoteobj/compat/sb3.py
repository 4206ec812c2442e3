"""A drop-in for Stable-Baselines3's `SubprocVecEnv`."""

import warnings
from collections.abc import Callable, Sequence
from operator import index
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
from remoteobj.compat._in_worker import (
    attribute,
    call,
    full_name,
    has_attribute,
    is_wrapped,
    set_attribute,
)
from remoteobj.compat._observations import as_rows, column, refuse_none

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(subproc_vec_env.SubprocVecEnv, BatchMethods):
    """Stable-Baselines3's `SubprocVecEnv`, with its `env_fns` and `start_method`.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`.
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
        self.waiting = self.closed = False
        self._batch = batch = DropInBatch(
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
        observation_space = _gymnasium_space(batch.single_observation_space)
        action_space = _gymnasium_space(batch.single_action_space)
        VecEnv.__init__(self, len(batch), observation_space, action_space)

    def reset(self) -> Any:
        self.waiting = False
        options = [
            ResetKeywords(seed=None, options=each) if each else ResetKeywords(seed=None)
            for each in self._options
        ]
        result = self._batch.reset(seed=self._seeds, options=options)
        self.reset_infos = result.env_infos
        self._reset_seeds()
        self._reset_options()
        return _as_arrays(result.obs, self.observation_space)

    def step_async(self, actions: Any) -> None:
        if self.waiting:
            raise RuntimeError("call step_wait() or reset() before another step_async()")
        self._step = self._batch.start_step(as_rows(actions, self.num_envs))
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self.waiting:
            raise RuntimeError("call step_async() before step_wait()")
        self.waiting = False
        self._step.finish()
        step = self._step.value
        infos, self.reset_infos = list(step.env_infos), list(self.reset_infos)
        for env in unusual_rows(step):
            if (final_info := step.final_infos[env]) is not None:
                self.reset_infos[env] = infos[env]
                infos[env] = {**final_info, "terminal_observation": step.final_obs[env]}
            if step.crashed[env]:
                infos[env]["crashed"] = True
        for info, cut in zip(infos, (step.truncated & ~step.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut
        obs = _as_arrays(step.obs, self.observation_space)
        return obs, np.array(env_rewards(step)), step.dones, tuple(infos)  # type: ignore[return-value]

    def close(self, timeout: float | None = None) -> None:
        self.closed = True
        self._batch.close(timeout)

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need render_mode 'rgb_array', not {self.render_mode!r}", stacklevel=2
            )
            return [None] * self.num_envs
        return self._batch.render()

    def has_attr(self, attr_name: str) -> bool:
        return all(self._batch.apply(has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each(indices, lambda envs: envs.apply(attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        ids = list(dict.fromkeys(self._ids(indices)))
        self._batch.apply_setting(set_attribute, attr_name, [value] * len(ids), ids)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        if method_name == "reset":  # Which the batch must know of.
            return self._each(
                indices, lambda envs: envs.call("reset", *method_args, **method_kwargs)
            )
        self._batch.record_call(method_name, has_arguments=bool(method_args or method_kwargs))
        return self._each(
            indices, lambda envs: envs.apply(call, method_name, *method_args, **method_kwargs)
        )

    def env_is_wrapped(
        self, wrapper_class: type[Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        # By name: sending a class such as Monitor would make each worker import torch.
        return self._each(indices, lambda envs: envs.apply(is_wrapped, full_name(wrapper_class)))

    def _ids(self, indices: Any) -> list[int]:
        return [indices] if is_integer(indices) else list(map(index, self._get_indices(indices)))

    def _each(self, indices: Any, command: Callable[[Batch], list[Any]]) -> list[Any]:
        ids = self._ids(indices)
        if len(set(ids)) == len(ids):
            return command(self._batch[ids])
        return [value for env in ids for value in command(self._batch[env])]


def _as_arrays(obs: Any, space: Any) -> Any:
    """Stable-Baselines3 stacks everything, text and mixed dtypes included."""
    if isinstance(space, spaces.Dict):
        return {key: _stack(column(obs, key)) for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(_stack(column(obs, index)) for index in range(len(space.spaces)))
    return obs if isinstance(obs, np.ndarray) else _stack(obs)


def _stack(obs: Sequence[Any]) -> Any:
    try:
        stacked = np.stack(obs)
    except ValueError:
        refuse_none(obs, range(len(obs)))
        shapes = list(map(np.shape, obs))
        env = next(env for env, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"the observation of env {env} has the shape {shapes[env]}, and that of env 0 has "
            f"{shapes[0]}. Make reset() and step() return the shape of the observation_space."
        ) from None
    if stacked.dtype.hasobject:
        refuse_none(obs, range(len(obs)))
    return stacked


def _gymnasium_space(space: Any) -> Any:
    """The algorithms take only Gymnasium's spaces, so the original converts those of old Gym."""
    names = {cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym.")}
    if "Box" in names:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in names:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in names:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in names:
        return spaces.MultiBinary(space.n)
    if "Tuple" in names:
        return spaces.Tuple(map(_gymnasium_space, space.spaces))
    if "Dict" in names:
        return spaces.Dict({key: _gymnasium_space(part) for key, part in space.spaces.items()})
    return space
