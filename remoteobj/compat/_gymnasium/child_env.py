"""`ChildEnv`: one Gymnasium env that runs in a worker.

It is built on a batch of one env, and not on a proxy, because a batch steps through shared memory,
and can turn a crash into the end of an episode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import Env
from gymnasium.error import ResetNeeded

from remoteobj._batch.drop_in import (
    Backend,
    DropInBatch,
    OnCrash,
    Proxy,
    ResetKeywords,
    SeededByReset,
    Workers,
    env_rewards,
)
from remoteobj.compat._in_worker import (
    call,
    get_env_interface,
    get_unless_method,
    has_attribute,
    set_attribute,
)


class ChildEnv(Env[Any, Any]):
    """A `gymnasium.Env` that runs another env in a worker process.

    Gymnasium has no such class, so all the arguments are remoteobj's. The keyword-only arguments
    mean the same as in `AsyncBatch`.

    Args:
        env_fn: The worker calls this function to build the env.
        workers: This is accepted as in the other drop-ins, but one env needs only one worker.
        backend: The backend says where the worker runs. The default is `ProcessBackend()`.
        timeout: The worker is killed if it spends more than this many seconds on one command. By
            default there is no limit.
        on_crash: With `"raise"`, a lost worker raises an error. With `"restart"`, the env is
            rebuilt, and its episode ends as truncated, with `info["crashed"]`.
        use_caller: If this is true, the env runs in this process, and so is not isolated.
        isolate_rng: If this is true, the env has its own global streams of `random`,
            `numpy.random` and torch. Otherwise it uses the streams of its process.

    Attributes:
        proxy: This `Proxy` reaches all other methods and attributes of the env in the worker.
    """

    def __init__(
        self,
        env_fn: Callable[[], Env[Any, Any]],
        *,
        workers: Workers = None,
        backend: Backend | None = None,
        timeout: float | None = None,
        on_crash: OnCrash = "raise",
        use_caller: bool = False,
        isolate_rng: bool = True,
    ) -> None:
        self._batch = DropInBatch(
            [env_fn],
            api=SeededByReset,
            stack=False,
            workers=workers,
            backend=backend,
            timeout=timeout,
            on_crash=on_crash,
            use_caller=use_caller,
            isolate_rng=isolate_rng,
        )
        self.proxy: Proxy = self._batch.envs[0]
        interface = self.proxy.apply_sync(get_env_interface)
        self.observation_space = interface.observation_space
        self.action_space = interface.action_space
        self.metadata = interface.metadata
        self.render_mode = interface.render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env with `seed` and `options`, and return its observation and info."""
        super().reset(seed=seed)  # This seeds our own `np_random`, which is not the worker's.
        keywords = None
        if options is not None:
            keywords = ResetKeywords(options=options)
        result = self._batch.reset(seed=[seed], options=keywords)
        return result.obs[0], result.env_infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env with `action`. After an episode's end, this raises `ResetNeeded`."""
        if self._batch.needing_reset() or self._batch.ended():
            raise ResetNeeded("no episode is running: call reset() before step()")
        step = self._batch.step([action])
        info = dict(step.env_infos[0])
        if step.crashed[0]:
            info["crashed"] = True
        reward = env_rewards(step)[0]
        terminated = bool(step.terminated[0])
        truncated = bool(step.truncated[0])
        return step.obs[0], reward, terminated, truncated, info

    def render(self) -> Any:
        """Return what the env's `render` returns."""
        return self.proxy.call_sync("render")

    def close(self, timeout: float | None = None) -> None:
        """Close the env and end its worker. `timeout` is as for `AsyncBatch.close`."""
        self._batch.close(timeout)

    def has_wrapper_attr(self, name: str) -> bool:
        """Whether this object, or the env in the worker, has the attribute `name`."""
        return hasattr(self, name) or self.proxy.apply_sync(has_attribute, name)

    def get_wrapper_attr(self, name: str) -> Any:
        """Return the attribute `name` of this object, or else of the env in the worker.

        A value from the worker is a copy. For a method, you get a function that runs the method in
        the worker.
        """
        if hasattr(self, name):
            return getattr(self, name)
        found = self.proxy.apply_sync(get_unless_method, name)
        if found.is_method:
            return partial(self.proxy.apply_sync, call, name)
        return found.value

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of the env in the worker, and return whether it was set.

        Args:
            name: This is the attribute's name. If this object has it too, both are set.
            value: The env gets a copy of this value, and gets it again after a restart.
            force: If this is false, an attribute that does not exist is not created.
        """
        if hasattr(self, name):
            setattr(self, name, value)
        elif not force and not self.proxy.apply_sync(has_attribute, name):
            return False
        self._batch.apply_setting(set_attribute, name, [value])
        return True
