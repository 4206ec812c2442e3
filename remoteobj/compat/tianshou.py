"""Drop-ins for Tianshou's `SubprocVectorEnv` and `ShmemVectorEnv`."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from gymnasium import spaces
from tianshou.env import venvs

from remoteobj import Step
from remoteobj._batch.drop_in import (
    Backend,
    Batch,
    BatchMethods,
    DropInBatch,
    DropInGymnasium,
    EitherGym,
    OnCrash,
    Workers,
    env_rewards,
    is_integer,
    name_envs,
    one_per_env,
    unusual_rows,
)
from remoteobj.compat._in_worker import set_unwrapped
from remoteobj.compat._observations import fit, fit_all, part_of, refuse_none

__all__ = ["ShmemVectorEnv", "SubprocVectorEnv"]


class SubprocVectorEnv(venvs.SubprocVectorEnv, BatchMethods):
    """Tianshou's `SubprocVectorEnv`.

    `env_fns`, `wait_num`, `timeout`, `share_memory` and `context` are as in the original.
    `workers`, `backend`, `on_crash`, `use_caller` and `isolate_rng` are as for `AsyncBatch`.
    `call_timeout` is its `timeout`: how long a worker may take before it is killed.
    """

    _batch: DropInBatch

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: Any = None,
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        call_timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        self.env_num = len(env_fns)
        self.wait_num, self.timeout = wait_num or self.env_num, timeout
        if self.env_num and not (is_integer(self.wait_num) and 1 <= self.wait_num <= self.env_num):
            raise ValueError(f"wait_num must be from 1 to {self.env_num}, not {wait_num!r}")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, not {timeout!r}")
        self.is_async, self.is_closed = self.wait_num != self.env_num or timeout is not None, False
        self._batch = DropInBatch(
            env_fns,
            api=DropInGymnasium,
            workers=workers,
            backend=backend,
            start_method=context.get_start_method() if hasattr(context, "Pipe") else context,
            timeout=call_timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self._all_ids = list(range(self.env_num))
        # Each id as the user last passed it, in the order in which the envs last answered.
        self._given_ids: dict[int, Any] = {env: env for env in self._all_ids}
        # The original's shared memory has the dtypes and shapes of each env's space.
        self._spaces = self.get_env_attr("observation_space") if share_memory else []
        layouts = set(map(_layout, self._spaces))
        self._common_layout = layouts.pop() if len(layouts) == 1 else (None, None)

    # The original's is written in Python, and would take a tenth of a small step.
    __getattribute__ = object.__getattribute__

    def __getattr__(self, name: str) -> Any:
        if name not in venvs.GYM_RESERVED_KEYS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.get_env_attr(name)

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override]
        """The envs whose steps have been sent and not collected."""
        return self._batch.in_flight()

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override]
        """The envs that have no step under way, in the order in which they last answered."""
        waiting = set(self.waiting_id)
        return [given for env, given in self._given_ids.items() if env not in waiting]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        envs: list[Any] = [self._batch.envs[env] for env in self._idle_ids(id)]
        return [future.result() for future in [env.apply(getattr, key, None) for env in envs]]

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        ids = list(dict.fromkeys(self._idle_ids(id)))
        self._batch.apply_setting(set_unwrapped, key, [value] * len(ids), ids)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        ids = self._idle_ids(env_id)
        results = self._view(ids).call("reset", **kwargs)
        obs, infos = zip(*(EitherGym().read_reset(None, each) for each in results), strict=True)
        obs = self._fitted(obs, ids)
        if isinstance(obs[0], tuple):
            raise TypeError("Tianshou takes no tuple observations; make them an array or a dict")
        return _stacked(obs, ids), _objects(infos)

    def step(self, action: Any, id: Any = None) -> Any:
        if isinstance(action, Mapping):  # Its keys are positions, and not the actions.
            action = [action[row] for row in range(len(action))]
        elif action is not None:
            action = action if isinstance(action, np.ndarray) else list(action)
        elif not self.is_async:
            raise ValueError("an action of None needs wait_num or timeout")
        # Each `env_id` is the very object that was passed, as in the original.
        is_one = is_integer(id) or getattr(id, "ndim", None) == 0
        given = self._all_ids if id is None else [id] if is_one else id
        if not self.is_async:
            ids = self._ids(id)
            return self._unpack(self._view(ids).step(action), ids, given)
        if action is not None and len(action):
            ids = self._idle_ids(id)
            self._view(ids).send(action)
            for env, own in zip(ids, given, strict=True):
                self._given_ids[env % self.env_num] = own
        elif not self.is_closed and not self.waiting_id:
            raise RuntimeError("step() would wait for ever: it got no action, and no env is busy")
        return self._collect()

    def seed(self, seed: Any = None) -> list[Any]:
        """As in the original, this spends a reset on an env that has no `seed` method."""
        if seed is None or is_integer(seed):
            seed = [None if seed is None else int(seed) + env for env in self._all_ids]
        seeds, has_method = (
            one_per_env(seed, self.env_num, "seeds"),
            self._batch.apply(hasattr, "seed"),
        )
        futures = []
        for env, own, is_old in zip(self._batch.envs, seeds, has_method, strict=True):
            if not is_old:
                env.call_sync("action_space.seed", own)
            futures.append(env.call("seed", own) if is_old else env.call("reset", seed=own))
        results = [future.result() for future in futures]
        return [
            result if is_old else None for result, is_old in zip(results, has_method, strict=True)
        ]

    def render(self, **kwargs: Any) -> list[Any]:
        self._idle_ids(None)
        pairs = zip(self._batch.envs, self._batch.hasattr("render"), strict=True)
        return [env.call_sync("render", **kwargs) if can else None for env, can in pairs]

    def close(self, timeout: float | None = None) -> None:
        self.is_closed = True
        self._batch.close(timeout)

    def _ids(self, id: Any) -> list[int]:
        if id is None:
            return self._all_ids
        # NumPy takes a set, or the keys of a dict, for one object.
        return np.atleast_1d(list(id) if isinstance(id, Set) else id).tolist()  # type: ignore[no-any-return]

    def _idle_ids(self, id: Any) -> list[int]:
        ids = self._ids(id)
        if self.is_async and (busy := sorted({*ids}.intersection(self.waiting_id))):
            raise RuntimeError(f"{name_envs(busy)} must first be collected by step()")
        return ids

    def _view(self, ids: list[int]) -> Batch:
        return self._batch if ids == self._all_ids else self._batch[ids]

    def _collect(self) -> tuple[Any, ...]:
        step = self._batch.recv_ready(self.wait_num, self.timeout)
        ids = step.ids.tolist()
        # They move to the end, so that `ready_id` has the order of the rows.
        answered = {env: self._given_ids.pop(env) for env in ids}
        self._given_ids |= answered
        return self._unpack(step, ids, answered.values())

    def _unpack(self, step: Step, ids: list[int], given: Iterable[Any]) -> tuple[Any, ...]:
        infos = step.env_infos
        for info, env in zip(infos, given, strict=True):
            info["env_id"] = env
        for row in unusual_rows(step):
            if step.crashed[row]:
                infos[row]["crashed"] = True
        obs = _stacked(self._fitted(step.obs, ids), ids)
        rewards = np.array(env_rewards(step))
        return obs, rewards, step.terminated, step.truncated, _objects(infos)

    def _fitted(self, obs: Any, ids: list[int]) -> Any:
        """`obs` as it would come out of the original's shared memory, if that is asked for."""
        if not self._spaces:
            return obs
        dtype, shape = self._common_layout
        if isinstance(obs, np.ndarray) and obs.shape[1:] == shape:
            if obs.dtype == dtype:
                return obs
            return fit_all(obs, self._spaces[0], ids, ignores_unit_axes=True)
        return [_fit(each, self._spaces[env], env) for each, env in zip(obs, ids, strict=True)]


class ShmemVectorEnv(SubprocVectorEnv, venvs.ShmemVectorEnv):
    """Tianshou's `ShmemVectorEnv`, with its `env_fns`, `wait_num` and `timeout`.

    `options` are the keyword-only arguments of `SubprocVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, share_memory=True, **options)


def _stacked(obs: Any, ids: list[int]) -> Any:
    """`obs` is one array already, or else has an item for each env."""
    if isinstance(obs, np.ndarray):
        return obs
    refuse_none(obs, ids)
    try:
        return np.stack(obs)
    except ValueError:  # They differ in shape.
        return _objects(obs)


def _layout(space: Any) -> tuple[Any, Any]:
    return getattr(space, "dtype", None), getattr(space, "shape", None)


def _objects(items: Sequence[Any]) -> Any:
    return np.fromiter(items, object, len(items))


def _fit(obs: Any, space: Any, env: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _fit(part_of(obs, key, env), part, env) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        parts = enumerate(space.spaces)
        return tuple(_fit(part_of(obs, index, env), part, env) for index, part in parts)
    if getattr(space, "shape", None) is None:
        return obs
    return fit(obs, space, env, ignores_unit_axes=True)
