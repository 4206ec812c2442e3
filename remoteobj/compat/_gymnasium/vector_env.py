"""Gymnasium's `AsyncVectorEnv`, as a translation of a batch."""

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, async_vector_env
from gymnasium.vector.utils import (
    batch_differing_spaces,
    batch_space,
    iterate,
)

from remoteobj import Reset, Step
from remoteobj._batch.drop_in import (
    Backend,
    BatchMethods,
    DropInBatch,
    OnCrash,
    ResetKeywords,
    SeededByReset,
    Started,
    Workers,
    deadline_after,
    info_arrays,
    is_integer,
    name_envs,
    one_per_env,
    unusual_rows,
)
from remoteobj.compat._gymnasium.infos import masked_infos, with_full_masks
from remoteobj.compat._in_worker import call_or_get, get_all, set_attribute
from remoteobj.compat._observations import ARRAY_SPACES, NOT_YET_RESET, batch_by_space

_AUTO_RESET: dict[AutoresetMode, Any] = {
    AutoresetMode.NEXT_STEP: "next_step",
    AutoresetMode.SAME_STEP: "same_step",
    AutoresetMode.DISABLED: False,
}


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    ObsType = TypeVar("ObsType", default=Any)
    ActType = TypeVar("ActType", default=Any)
    _Original = async_vector_env.AsyncVectorEnv[ObsType, ActType]
else:

    class _Original:
        """Subscripting this gives the original, which only some Gymnasiums make generic.

        The original must be a direct base, because that is how skrl recognises a vector env.
        """

        def __class_getitem__(cls, _):
            return async_vector_env.AsyncVectorEnv

    ObsType = ActType = Any


class AsyncVectorEnv(_Original[ObsType, ActType], BatchMethods):
    """Gymnasium's `AsyncVectorEnv`.

    `env_fns`, `copy`, `context`, `observation_mode` and `autoreset_mode` are as in the original,
    and `worker` is refused. `daemon` and `max_concurrency` change nothing: envs may start
    processes. Observations use shared memory whenever they can. As in the original, they may differ
    from their space by axes of length 1 only if `shared_memory` is true.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`.
    """

    _batch: DropInBatch

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Any = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "worker= is not supported: it depends on Gymnasium's pipe protocol. Put that "
                "logic in a wrapper, and reach its methods with call(). Did you mean workers=?"
            )
        if not isinstance(observation_mode, tuple) and observation_mode not in (
            "same",
            "different",
        ):
            raise ValueError(
                'observation_mode must be "same", "different" or a pair of the batched and the '
                f"single space, not {observation_mode!r}"
            )
        if max_concurrency is not None and not (
            is_integer(max_concurrency) and max_concurrency > 0
        ):
            raise ValueError(f"max_concurrency must be 1 or more, or None, not {max_concurrency!r}")
        self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
        self.context, self.daemon, self.worker = context, daemon, worker
        self.observation_mode, self.max_concurrency = observation_mode, max_concurrency
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._pending: tuple[str, Started[Any]] | None = None
        self._batch = DropInBatch(
            env_fns,
            _AUTO_RESET[self.autoreset_mode],
            api=SeededByReset,
            workers=workers,
            backend=backend,
            start_method=context,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
            copy=copy,
        )
        self.num_envs = len(self._batch)
        try:
            self._describe()
        except BaseException:
            self._batch.close()
            raise

    def _describe(self) -> None:
        names = "observation_space", "action_space", "metadata", "render_mode"
        observation, action, metadata, render_mode = zip(
            *self._batch.apply(get_all, *names), strict=True
        )
        self.metadata = {**metadata[0], "autoreset_mode": self.autoreset_mode}
        self.render_mode = render_mode[0]
        self.single_action_space = action[0]
        self.action_space = batch_space(action[0], self.num_envs)
        single = self.single_observation_space = observation[0]
        if isinstance(self.observation_mode, tuple):
            if not all(isinstance(space, Space) for space in self.observation_mode):
                raise TypeError(f"observation_mode must hold two spaces: {self.observation_mode}")
            self.observation_space, single = self.observation_mode
            self.single_observation_space = single
        elif self.observation_mode == "same":
            self.observation_space = batch_space(single, self.num_envs)
        else:
            self.observation_space = batch_differing_spaces(observation)
        if self.observation_mode == "same":
            if not all(space == single for space in observation[1:]):
                raise RuntimeError(
                    'observation spaces differ; if they should, pass observation_mode="different"'
                )
        elif not all(is_space_dtype_shape_equiv(single, space) for space in observation):
            raise RuntimeError("the observation spaces do not share a shape and dtype")
        if not all(space == action[0] for space in action[1:]):
            raise RuntimeError(f"every env must have the same action space, {action[0]}")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._check_idle("reset_async")
        if seed is None or is_integer(seed):
            seed = [None if seed is None else seed + env for env in range(self.num_envs)]
        seeds = one_per_env(seed, self.num_envs, "seeds")
        ids = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)
            ids = self._ids_in(options.pop("reset_mask"))
        seeds = [seeds[env] for env in ids]
        keywords = ResetKeywords(seed=None, options=options)
        self._pending = "reset", self._batch.start_reset(ids, seeds, keywords)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        result: Reset = self._finish("reset", timeout)
        obs = result.obs if len(result.ids) == self.num_envs else self._latest_obs()
        by_env = dict(zip(result.ids.tolist(), result.env_infos, strict=True))
        infos = masked_infos([by_env.get(env, {}) for env in range(self.num_envs)])
        return batch_by_space(obs, self.single_observation_space, self.shared_memory), infos

    def _latest_obs(self) -> Any:
        obs = self._batch.last.obs
        if blank := set(self._batch.without_result()):
            return [NOT_YET_RESET if env in blank else each for env, each in enumerate(obs)]
        return obs

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._check_idle("step_async")
        if waiting := self._batch.needing_reset():
            raise ResetNeeded(f"reset {name_envs(waiting)} before a step")
        if self.autoreset_mode is AutoresetMode.DISABLED and (ended := self._batch.ended()):
            raise ResetNeeded(
                f"{name_envs(ended)} finished and auto-reset is disabled: call "
                'reset(options={"reset_mask": ...}) before the next step'
            )
        if not isinstance(self.single_action_space, ARRAY_SPACES):
            actions = list(iterate(self.action_space, actions))
        self._pending = "step", self._batch.start_step(actions)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step: Step = self._finish("step", timeout)
        obs = batch_by_space(step.obs, self.single_observation_space, self.shared_memory)
        return obs, step.rewards, step.terminated, step.truncated, self._infos(step)

    def _infos(self, step: Step) -> dict[str, Any]:
        rows = unusual_rows(step)
        if not rows and (arrays := info_arrays(step)) is not None and "final_obs" not in arrays:
            return with_full_masks(arrays, self.num_envs) if arrays else {}
        infos = step.env_infos
        for env in rows:
            if (final_info := step.final_infos[env]) is not None:
                final = {"final_info": final_info, "final_obs": step.final_obs[env]}
                infos[env] = final | infos[env]
            if step.crashed[env]:
                infos[env]["crashed"] = True
        return masked_infos(infos)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._check_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use {name}() itself, not call({name!r})")
        self._batch.record_call(name, has_arguments=bool(args or kwargs))
        self._pending = "call", self._batch.start_apply(call_or_get, name, *args, **kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._finish("call", timeout))

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `path` in each env, with `args` and `kwargs`. It is repeated after a restart."""
        self._check_idle("broadcast")
        return super().broadcast(path, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        self._check_idle("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        self._batch.apply_setting(set_attribute, name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """`timeout` is how long a pending call may go on. `terminate` kills the workers at once."""
        if not terminate:
            deadline_after(timeout)  # Which checks it.
        pending, self._pending = self._pending, None
        try:
            if pending:
                message = f"Calling `close` while a call to `{pending[0]}` is pending."
                warnings.warn(message, stacklevel=3)
        finally:
            self._batch.terminate() if terminate else self._batch.close_after(timeout)

    def _ids_in(self, mask: Any) -> list[int]:
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
            raise TypeError(f"reset_mask must be a NumPy array of bools, not {mask!r}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have {self.num_envs} flags, some true, not {mask}")
        return [int(env) for env in np.flatnonzero(mask)]

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this AsyncVectorEnv is closed")

    def _check_idle(self, method: str) -> None:
        self._check_open()
        if self._pending:
            name = self._pending[0]
            raise AlreadyPendingCallError(f"call {name}_wait() before {method}()", name)

    def _finish(self, name: str, timeout: float | None) -> Any:
        self._check_open()
        if not self._pending or self._pending[0] != name:
            raise NoAsyncCallError(f"call {name}_async() before {name}_wait()", name)
        # However this ends, nothing is pending afterwards, and a late reply reaches no one.
        (_, started), self._pending = self._pending, None
        if not started.finish(timeout):
            raise multiprocessing.TimeoutError(f"{name}_wait() timed out after {timeout} s")
        return started.value
