"""One Gymnasium env in a process of its own."""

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
    get_all,
    get_unless_method,
    has_attribute,
    set_attribute,
)


class ChildEnv(Env[Any, Any]):
    """A `gymnasium.Env` that runs `env_fn()` in a worker. `proxy` reaches the rest of it.

    `workers`, `backend`, `timeout`, `on_crash`, `use_caller` and `isolate_rng` are as for
    `AsyncBatch`. With `on_crash="restart"`, a crash ends the episode as truncated, with
    `info["crashed"]`.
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
        names = "observation_space", "action_space", "metadata", "render_mode"
        described = self.proxy.apply_sync(get_all, *names)
        self.observation_space, self.action_space, self.metadata, self.render_mode = described

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        keywords = None if options is None else ResetKeywords(options=options)
        result = self._batch.reset(seed=[seed], options=keywords)
        return result.obs[0], result.env_infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._batch.needing_reset() or self._batch.ended():
            raise ResetNeeded("no episode is running: call reset() before step()")
        step = self._batch.step([action])
        info = step.env_infos[0] | ({"crashed": True} if step.crashed[0] else {})
        flags = bool(step.terminated[0]), bool(step.truncated[0])
        return step.obs[0], env_rewards(step)[0], *flags, info

    def render(self) -> Any:
        return self.proxy.call_sync("render")

    def close(self, timeout: float | None = None) -> None:
        self._batch.close(timeout)

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or self.proxy.apply_sync(has_attribute, name)

    def get_wrapper_attr(self, name: str) -> Any:
        """The attribute here, or else in the worker, where a method also runs."""
        if hasattr(self, name):
            return getattr(self, name)
        is_method, value = self.proxy.apply_sync(get_unless_method, name)
        return partial(self.proxy.apply_sync, call, name) if is_method else value

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if hasattr(self, name):
            setattr(self, name, value)
        elif not force and not self.proxy.apply_sync(has_attribute, name):
            return False
        self._batch.apply_setting(set_attribute, name, [value])
        return True
