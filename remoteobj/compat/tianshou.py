"""Drop-ins for Tianshou's `SubprocVectorEnv` and `ShmemVectorEnv`.

Tianshou never resets an env by itself, and most of its methods take the ids of the envs to use. So
each method runs on a view of the batch.

With `wait_num` or `timeout`, the vector env is *asynchronous*: `step` sends its actions, and
returns the results of whichever envs are ready, which may include envs from an earlier `step`. An
env is *busy* from when its action is sent until a `step` has returned its result.
"""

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
from remoteobj.compat._observations import fit, fit_all, item_of, refuse_none

__all__ = ["ShmemVectorEnv", "SubprocVectorEnv"]


class SubprocVectorEnv(venvs.SubprocVectorEnv, BatchMethods):
    """A drop-in for Tianshou's `SubprocVectorEnv`.

    The arguments from `env_fns` to `context` are Tianshou's own, and that includes `timeout`. The
    keyword-only arguments, from `workers` on, are remoteobj's, and mean the same as in
    `AsyncBatch`. What `AsyncBatch` calls `timeout` is `call_timeout` here.

    Args:
        env_fns: Each of these functions builds one env.
        wait_num: `step` returns as soon as this many envs have finished their steps. By default it
            waits for all of them.
        timeout: After this many seconds, `step` returns the envs that have finished, as soon as
            there is at least one. The other envs go on with their steps, and nothing is killed.
        share_memory: If this is true, observations get the dtypes and shapes of their space, as
            in the original's shared memory. They use shared memory whenever they can, whatever
            you pass.
        context: This is a start method, or a `multiprocessing` context. With `"fork"`, the workers
            are forks of this process. Otherwise they start afresh. A `backend` overrides it.
        workers: The envs are shared among this many processes. `None` gives each env a process of
            its own, and `"auto"` starts one process for each core.
        backend: The backend says where the workers run. The default is a `ProcessBackend`.
        call_timeout: A worker is killed if it spends more than this many seconds on one command.
            By default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, its envs are
            rebuilt, and their episodes end as truncated, with `"crashed"` in their infos.
        use_caller: If this is true, this process steps a share of the envs while the workers do.
        isolate_rng: If this is true, each env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise the envs of one process share its streams.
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
        self.wait_num = wait_num or self.env_num
        self.timeout = timeout
        is_wait_num_valid = is_integer(self.wait_num) and 1 <= self.wait_num <= self.env_num
        if self.env_num and not is_wait_num_valid:  # The batch has its own error for no envs.
            raise ValueError(f"wait_num must be from 1 to {self.env_num}, not {wait_num!r}")
        if timeout is not None and not timeout > 0:  # Written so that NaN is refused too.
            raise ValueError(f"timeout must be above 0, or None, not {timeout!r}")
        self.is_async = self.wait_num != self.env_num or timeout is not None
        self.is_closed = False

        start_method = context
        if hasattr(context, "Pipe"):  # It is a context of `multiprocessing`, or that module.
            start_method = context.get_start_method()
        self._batch = DropInBatch(
            env_fns,
            api=DropInGymnasium,
            workers=workers,
            backend=backend,
            start_method=start_method,
            timeout=call_timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self._all_ids = list(range(self.env_num))
        # The original gives back the very object that the user passed as an env's id, such as a
        # NumPy integer. This has the latest one for each env, in the order in which the envs last
        # answered.
        self._given_ids: dict[int, Any] = {env: env for env in self._all_ids}

        # With `share_memory`, each env's observations are fitted to its space in this list.
        self._spaces: list[Any] = []
        if share_memory:
            self._spaces = self.get_env_attr("observation_space")
        self._common_dtype, self._common_shape = _common_dtype_and_shape(self._spaces)

    # Hot path: the original's `__getattribute__` is written in Python, and would take a tenth of a
    # small step. `__getattr__` does its job instead, and runs only for names that are missing.
    __getattribute__ = object.__getattribute__

    def __getattr__(self, name: str) -> Any:
        """Read one of Gym's standard attributes, such as `action_space`, from every env."""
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
        busy = set(self.waiting_id)
        return [given_id for env, given_id in self._given_ids.items() if env not in busy]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        """Return the attribute `key` of the envs `id`, or by default of all envs.

        An env that lacks the attribute gives `None`.
        """
        proxies: list[Any] = [self._batch.envs[env] for env in self._idle_ids(id)]
        futures = [proxy.apply(getattr, key, None) for proxy in proxies]
        return [future.result() for future in futures]

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        """Set the attribute `key` to `value` in the envs `id`, or by default in all envs.

        The value goes to the unwrapped env, and goes there again after a restart.
        """
        ids = self._idle_ids(id)
        distinct_ids = list(dict.fromkeys(ids))
        values = [value] * len(distinct_ids)
        self._batch.apply_setting(set_unwrapped, key, values, distinct_ids)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        """Reset some envs, and return their observations and infos.

        Args:
            env_id: This is an env's id, or several ids. By default all envs are reset.
            **kwargs: Each env's `reset` gets these keyword arguments.
        """
        ids = self._idle_ids(env_id)
        results = self._view(ids).call("reset", **kwargs)
        # An env of old Gym may return an observation with no info.
        pairs = [EitherGym().read_reset(None, result) for result in results]
        obs, infos = zip(*pairs, strict=True)
        obs = self._fit_to_spaces(obs, ids)
        if isinstance(obs[0], tuple):
            raise TypeError("Tianshou takes no tuple observations; make them an array or a dict")
        return _stack(obs, ids), _object_array(infos)

    def step(self, action: Any, id: Any = None) -> Any:
        """Step some envs, and return observations, rewards, terminations, truncations and infos.

        With `wait_num` or `timeout`, the rows are those of the envs that have finished. The
        `env_id` in each info says which env its row is from.

        Args:
            action: This has an action for each env in `id`. With `wait_num` or `timeout` it may be
                `None`, to collect only the results of earlier steps.
            id: This is an env's id, or several ids. By default all envs are stepped.
        """
        if action is None:
            if not self.is_async:
                raise ValueError("an action of None needs wait_num or timeout")
        elif isinstance(action, Mapping):  # Iterating would give its keys, which are positions.
            action = [action[row] for row in range(len(action))]
        elif not isinstance(action, np.ndarray):
            action = list(action)

        # Each `env_id` in the infos is the very object that was passed, as in the original.
        if id is None:
            given_ids = self._all_ids
        elif is_integer(id) or getattr(id, "ndim", None) == 0:
            given_ids = [id]
        else:
            given_ids = id

        if not self.is_async:
            ids = self._ids(id)
            step = self._view(ids).step(action)
            return self._convert_step(step, ids, given_ids)

        if action is not None and len(action):
            ids = self._idle_ids(id)
            self._view(ids).send(action)
            for env, given_id in zip(ids, given_ids, strict=True):
                self._given_ids[env % self.env_num] = given_id  # An id may be negative.
        elif not self.is_closed and not self.waiting_id:
            raise RuntimeError("step() would wait for ever: it got no action, and no env is busy")
        return self._collect_ready()

    def seed(self, seed: Any = None) -> list[Any]:
        """Seed the envs, and return what each env's `seed` method returned, or `None`.

        As in the original, an env that has no `seed` method is reset with its seed, and its action
        space is seeded too.

        Args:
            seed: An integer gives env `i` the seed `seed + i`. A list has a seed for each env.
        """
        if seed is None:
            seed = [None] * self.env_num
        elif is_integer(seed):
            seed = [int(seed) + env for env in self._all_ids]
        seeds = one_per_env(seed, self.env_num, "seeds")
        has_seed_method = self._batch.apply(hasattr, "seed")

        futures = []
        for env, proxy in enumerate(self._batch.envs):
            if has_seed_method[env]:
                future = proxy.call("seed", seeds[env])
            else:
                proxy.call_sync("action_space.seed", seeds[env])
                future = proxy.call("reset", seed=seeds[env])
            futures.append(future)

        results = []
        for env, future in enumerate(futures):
            result = future.result()  # Also waits for a reset, and raises its error.
            results.append(result if has_seed_method[env] else None)
        return results

    def render(self, **kwargs: Any) -> list[Any]:
        """Call each env's `render` with `kwargs`. An env without that method gives `None`."""
        self._check_idle(self._all_ids)
        can_render = self._batch.hasattr("render")
        results = []
        for env, proxy in enumerate(self._batch.envs):
            if can_render[env]:
                results.append(proxy.call_sync("render", **kwargs))
            else:
                results.append(None)
        return results

    def close(self, timeout: float | None = None) -> None:
        """Close the envs and end the workers. `timeout` is as for `AsyncBatch.close`."""
        self.is_closed = True
        self._batch.close(timeout)

    def _ids(self, id: Any) -> list[int]:
        """Return the user's `id` as a list. It may be `None`, one id or several."""
        if id is None:
            return self._all_ids
        if isinstance(id, Set):  # NumPy would take a set, or the keys of a dict, for one object.
            id = list(id)
        ids: list[int] = np.atleast_1d(id).tolist()
        return ids

    def _idle_ids(self, id: Any) -> list[int]:
        """Like `_ids`, but refuse envs that are busy."""
        ids = self._ids(id)
        self._check_idle(ids)
        return ids

    def _check_idle(self, ids: list[int]) -> None:
        if not self.is_async:
            return
        busy = set(ids).intersection(self.waiting_id)
        if busy:
            raise RuntimeError(
                f"{name_envs(sorted(busy))} must first be collected by step(): an env cannot be "
                "used until step() has returned the result of its last action"
            )

    def _view(self, ids: list[int]) -> Batch:
        """Return a view of the envs `ids`. For all envs this is the batch, which steps faster."""
        if ids == self._all_ids:
            return self._batch
        return self._batch[ids]

    def _collect_ready(self) -> tuple[Any, ...]:
        """Wait as `wait_num` and `timeout` say, and return the results of the finished steps."""
        step = self._batch.recv_ready(self.wait_num, self.timeout)
        ids = step.ids.tolist()
        # These envs move to the end of `_given_ids`, so that `ready_id` has the order of the rows.
        answered = {env: self._given_ids.pop(env) for env in ids}
        self._given_ids |= answered
        return self._convert_step(step, ids, answered.values())

    def _convert_step(
        self, step: Step, ids: list[int], given_ids: Iterable[Any]
    ) -> tuple[Any, ...]:
        """Return the step of the envs `ids` in Tianshou's form."""
        infos = step.env_infos
        for info, given_id in zip(infos, given_ids, strict=True):
            info["env_id"] = given_id
        for row in unusual_rows(step):
            if step.crashed[row]:
                infos[row]["crashed"] = True
        obs = self._fit_to_spaces(step.obs, ids)
        obs = _stack(obs, ids)
        rewards = np.array(env_rewards(step))
        return obs, rewards, step.terminated, step.truncated, _object_array(infos)

    def _fit_to_spaces(self, obs: Any, ids: list[int]) -> Any:
        """With `share_memory`, return `obs` as the original's shared memory would give it."""
        if not self._spaces:
            return obs
        if isinstance(obs, np.ndarray) and obs.shape[1:] == self._common_shape:
            if obs.dtype == self._common_dtype:
                return obs
            return fit_all(obs, self._spaces[0], ids, ignore_unit_axes=True)
        return [
            _fit_nested(observation, self._spaces[env], env)
            for observation, env in zip(obs, ids, strict=True)
        ]


class ShmemVectorEnv(SubprocVectorEnv, venvs.ShmemVectorEnv):
    """A drop-in for Tianshou's `ShmemVectorEnv`: a `SubprocVectorEnv` with `share_memory=True`.

    `env_fns`, `wait_num` and `timeout` are Tianshou's own. The `options` are remoteobj's.

    Args:
        env_fns: Each of these functions builds one env.
        wait_num: `step` returns as soon as this many envs have finished their steps. By default it
            waits for all of them.
        timeout: After this many seconds, `step` returns the envs that have finished, as soon as
            there is at least one. Nothing is killed: for that, pass `call_timeout`.
        **options: These are the keyword-only arguments of `SubprocVectorEnv`: `workers`,
            `backend`, `call_timeout`, `on_crash`, `use_caller` and `isolate_rng`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, share_memory=True, **options)


def _stack(obs: Any, ids: list[int]) -> Any:
    """Return the observations of the envs `ids` as one array, of objects if their shapes differ."""
    if isinstance(obs, np.ndarray):  # The batch has stacked them already.
        return obs
    refuse_none(obs, ids)
    try:
        return np.stack(obs)
    except ValueError:
        return _object_array(obs)


def _object_array(items: Sequence[Any]) -> Any:
    """Return an array with one element for each item. `np.array` would look inside the items."""
    return np.fromiter(items, object, len(items))


def _common_dtype_and_shape(env_spaces: list[Any]) -> tuple[Any, Any]:
    """Return the dtype and the shape that all the spaces have, or `None` for both."""
    found = set()
    for space in env_spaces:
        dtype = getattr(space, "dtype", None)
        shape = getattr(space, "shape", None)
        found.add((dtype, shape))
    if len(found) == 1:
        return found.pop()
    return None, None


def _fit_nested(observation: Any, space: Any, env: int) -> Any:
    """Give each array in one env's observation the dtype and shape of its subspace."""
    if isinstance(space, spaces.Dict):
        return {
            key: _fit_nested(item_of(observation, key, env), subspace, env)
            for key, subspace in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            _fit_nested(item_of(observation, index, env), subspace, env)
            for index, subspace in enumerate(space.spaces)
        )
    if getattr(space, "shape", None) is None:  # The space is not one of arrays.
        return observation
    return fit(observation, space, env, ignore_unit_axes=True)
