"""The drop-in for Gymnasium's `AsyncVectorEnv`.

As in the original, `reset`, `step` and `call` each have two halves. `x_async` starts an operation
on the batch, and `x_wait` finishes it and puts its result in Gymnasium's form. At most one
operation is pending at a time.
"""

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)
from gymnasium.vector import AutoresetMode, async_vector_env
from gymnasium.vector.utils import iterate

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
    is_integer,
    name_envs,
    one_per_env,
)
from remoteobj.compat._gymnasium.infos import merge_infos, step_infos
from remoteobj.compat._gymnasium.spaces import (
    check_observation_mode,
    combine_action_spaces,
    combine_observation_spaces,
)
from remoteobj.compat._in_worker import EnvInterface, call_or_get, get_env_interface, set_attribute
from remoteobj.compat._observations import ARRAY_SPACES, NOT_YET_RESET, batch_by_space

# The batch's `auto_reset` for each of Gymnasium's modes.
_AUTO_RESET: dict[AutoresetMode, Any] = {
    AutoresetMode.NEXT_STEP: "next_step",
    AutoresetMode.SAME_STEP: "same_step",
    AutoresetMode.DISABLED: False,
}


# Only some versions of Gymnasium make their class generic. Type checkers get the generic class as
# our base. At run time, `_Original[...]` gives the plain class, which every version has.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    ObsType = TypeVar("ObsType", default=Any)
    ActType = TypeVar("ActType", default=Any)
    _Original = async_vector_env.AsyncVectorEnv[ObsType, ActType]
else:
    ObsType = Any
    ActType = Any

    class _Original:
        """Subscripting this class gives Gymnasium's class, with no subclass in between.

        Gymnasium's class must be a direct base, because that is how skrl recognises a vector env.
        """

        def __class_getitem__(cls, _):
            return async_vector_env.AsyncVectorEnv


class AsyncVectorEnv(_Original[ObsType, ActType], BatchMethods):
    """A drop-in for `gymnasium.vector.AsyncVectorEnv`.

    The arguments from `env_fns` to `max_concurrency` are Gymnasium's own. The keyword-only
    arguments, from `workers` on, are remoteobj's, and mean the same as in `AsyncBatch`.

    Args:
        env_fns: Each of these functions builds one env.
        shared_memory: If this is true, an observation's shape may differ from its space's by axes
            of length 1, as in the original. Observations use shared memory whenever they can,
            whatever you pass.
        copy: If this is false, observations may be read-only views, valid until the next step.
        context: This is the start method. With `"fork"`, the workers are forks of this process.
            With `"spawn"`, `"forkserver"` or `None`, they start afresh. A `backend` overrides it.
        daemon: This changes nothing, because envs may always start processes.
        worker: This must be `None`, because a custom worker depends on Gymnasium's pipe protocol.
        observation_mode: With `"same"`, all envs must have equal observation spaces. With
            `"different"`, the spaces need only share a shape and dtype. You may also pass a pair
            of the batched space and the single space.
        autoreset_mode: This `AutoresetMode` says whether an env whose episode has ended is reset
            at the next step, in the same step, or not at all.
        max_concurrency: This must be 1 or more, or `None`, and changes nothing.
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

    if not TYPE_CHECKING:
        # So that `AsyncVectorEnv[Obs, Act]` works with every version of Gymnasium.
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
        check_observation_mode(observation_mode)
        _check_max_concurrency(max_concurrency)

        # The original has all of these as attributes.
        self.env_fns = env_fns
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        self.autoreset_mode = AutoresetMode(autoreset_mode)

        # The operation that an `x_async` has started, and that `x_wait` has not yet taken.
        self._pending: Started[Any] | None = None
        self._pending_name = ""  # "reset", "step" or "call". It is stale if nothing is pending.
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
            self._read_spaces_and_metadata()
        except BaseException:
            self._batch.close()
            raise

    def _read_spaces_and_metadata(self) -> None:
        envs: list[EnvInterface] = self._batch.apply(get_env_interface)
        self.metadata = {**envs[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs[0].render_mode

        observation_spaces = [env.observation_space for env in envs]
        observation = combine_observation_spaces(observation_spaces, self.observation_mode)
        self.observation_space = observation.batched
        self.single_observation_space = observation.single

        action = combine_action_spaces([env.action_space for env in envs])
        self.action_space = action.batched
        self.single_action_space = action.single

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's random generator."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's random generator."""
        return self.get_attr("np_random")

    # Resetting

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, and return their observations and infos.

        Args:
            seed: An integer gives env `i` the seed `seed + i`. A list has a seed for each env.
            options: Each env's `reset` gets these options. If they include `"reset_mask"`, an
                array with a bool for each env, only the envs that it selects are reset.
        """
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        """Start a `reset` with `seed` and `options`. `reset_wait` gives the result."""
        self._check_idle("reset_async")
        ids = list(range(self.num_envs))
        if seed is None:
            seed = [None] * self.num_envs
        elif is_integer(seed):
            seed = [seed + env for env in ids]
        all_seeds = one_per_env(seed, self.num_envs, "seeds")

        if options is not None and "reset_mask" in options:
            options = dict(options)  # The user's dict keeps its mask.
            mask = options.pop("reset_mask")
            ids = _ids_in_mask(mask, self.num_envs)
        seeds = [all_seeds[env] for env in ids]
        # The original passes both keywords, even if they are `None`. An env's seed replaces this.
        keywords = ResetKeywords(seed=None, options=options)
        self._pending_name = "reset"
        self._pending = self._batch.start_reset(ids, seeds, keywords)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Return the result of `reset_async`, waiting for at most `timeout` seconds."""
        result: Reset = self._finish("reset", timeout)
        obs = result.obs
        if len(result.ids) != self.num_envs:
            obs = self._latest_obs()  # Gymnasium also returns the envs that the mask left out.
        info_by_env = dict(zip(result.ids.tolist(), result.env_infos, strict=True))
        infos = merge_infos([info_by_env.get(env, {}) for env in range(self.num_envs)])
        return batch_by_space(obs, self.single_observation_space, self.shared_memory), infos

    def _latest_obs(self) -> Any:
        """Return each env's latest observation, or `NOT_YET_RESET` if the env has given none."""
        obs = self._batch.last.obs
        never_reset = self._batch.without_result()
        if never_reset:
            obs = list(obs)
            for env in never_reset:
                obs[env] = NOT_YET_RESET
        return obs

    # Stepping

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the envs, and return observations, rewards, terminations, truncations and infos.

        Args:
            actions: This is a value of `action_space`, which has an action for each env.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a `step` with `actions`. `step_wait` gives the result."""
        self._check_idle("step_async")
        needing_reset = self._batch.needing_reset()
        if needing_reset:
            raise ResetNeeded(f"reset {name_envs(needing_reset)} before a step")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = self._batch.ended()
            if ended:
                raise ResetNeeded(
                    f"{name_envs(ended)} finished and auto-reset is disabled: call "
                    'reset(options={"reset_mask": ...}) before the next step'
                )
        if not isinstance(self.single_action_space, ARRAY_SPACES):
            actions = list(iterate(self.action_space, actions))  # Gives an action for each env.
        self._pending_name = "step"
        self._pending = self._batch.start_step(actions)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Return the result of `step_async`, waiting for at most `timeout` seconds."""
        step: Step = self._finish("step", timeout)
        obs = batch_by_space(step.obs, self.single_observation_space, self.shared_memory)
        return obs, step.rewards, step.terminated, step.truncated, step_infos(step, self.num_envs)

    # Other methods and attributes of the envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each env with `args` and `kwargs`, and return the results.

        An attribute that is not callable is returned as it is.
        """
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call` of `name`, with `args` and `kwargs`. `call_wait` gives the results."""
        self._check_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use {name}() itself, not call({name!r})")
        self._batch.record_call(name, has_arguments=bool(args or kwargs))
        self._pending_name = "call"
        self._pending = self._batch.start_apply(call_or_get, name, *args, **kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Return the results of `call_async`, waiting for at most `timeout` seconds."""
        return tuple(self._finish("call", timeout))

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method at `path` in each env, with `args` and `kwargs`.

        The call is repeated after a restart, so use this for settings such as a curriculum.
        """
        self._check_idle("broadcast")
        return super().broadcast(path, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return the attribute `name` of each env. As in the original, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each env. It is set again after a restart.

        Args:
            name: This is the attribute's name.
            values: A list or tuple has a value for each env. Any other value goes to every env.
        """
        self._check_idle("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        self._batch.apply_setting(set_attribute, name, values)

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render` returns."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """End the workers. Gymnasium's `close` calls this method with its keyword arguments.

        Args:
            timeout: A pending call may go on for this many seconds, and is then interrupted.
            terminate: If this is true, the workers are killed at once, and the envs are not closed.
        """
        if not terminate:
            deadline_after(timeout)  # This refuses a bad `timeout` before anything has changed.
        operation = self._pending
        self._pending = None
        try:
            if operation is not None:
                message = f"Calling `close` while a call to `{self._pending_name}` is pending."
                warnings.warn(message, stacklevel=3)
        finally:  # The user's filters may turn the warning into an error.
            if terminate:
                self._batch.terminate()
            else:
                self._batch.close_after(timeout)

    # The pending operation

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this AsyncVectorEnv is closed")

    def _check_idle(self, method: str) -> None:
        """Refuse to run `method` if the vector env is closed, or an operation is pending."""
        self._check_open()
        if self._pending is not None:
            name = self._pending_name
            raise AlreadyPendingCallError(f"call {name}_wait() before {method}()", name)

    def _finish(self, name: str, timeout: float | None) -> Any:
        """Wait for the pending operation, which must be the one called `name`, for its result."""
        self._check_open()
        operation = self._pending
        if operation is None or self._pending_name != name:
            raise NoAsyncCallError(f"call {name}_async() before {name}_wait()", name)
        # Ctrl-C: this comes before the wait. However the wait ends, nothing is pending afterwards,
        # so `reset` and `close` work, and a late reply reaches no one.
        self._pending = None
        if not operation.finish(timeout):
            raise multiprocessing.TimeoutError(f"{name}_wait() timed out after {timeout} s")
        return operation.value


def _check_max_concurrency(max_concurrency: Any) -> None:
    if max_concurrency is None:
        return
    if not is_integer(max_concurrency) or max_concurrency < 1:
        raise ValueError(f"max_concurrency must be 1 or more, or None, not {max_concurrency!r}")


def _ids_in_mask(mask: Any, num_envs: int) -> list[int]:
    """Check the user's `reset_mask`, and return the envs that it selects."""
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError(f"reset_mask must be a NumPy array of bools, not {mask!r}")
    if mask.shape != (num_envs,) or not mask.any():
        raise ValueError(
            f"reset_mask must have {num_envs} flags, of which at least one is true, not {mask}"
        )
    return [int(env) for env in np.flatnonzero(mask)]
