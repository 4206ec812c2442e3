"""The rollouts of one isolated env: a worker, and what is answered once that is lost."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from remoteobj import CallTimeout, ChildProxy, RemoteError, SerializationError, WorkerDied
from remoteobj._batch.drop_in import Backend
from remoteobj.compat._beside_tools import EnvClass, Uncalled, call, describe_env, read, use_tool

log = logging.getLogger("remoteobj")

CRASHED = "The environment crashed, and this episode is over."
TIMED_OUT = "The environment took too long, and this episode is over."
INTERRUPTED = "The tool took too long and was interrupted. You can go on."

# With no `timeout`, a tool that ignores its interrupt would hold up the training for ever.
_SECONDS_TO_STOP = 5.0
_ADVICE = " Call restart() to carry on with a new worker."  # A proxy's, and wrong here.

Command = Callable[[ChildProxy[Any]], Any]


@dataclass
class Recipe:
    """What the envs of one factory share."""

    make_env: Callable[[], object]
    timeout: float | None
    soft_timeout: float | None
    backend: Backend | None
    failed_reward: float
    good_reset: Command | None = None  # The latest that has worked, in any of them.


class Rollouts:
    """A rollout lasts from one `reset` to the next, and has failed if its worker was lost."""

    _proxy: ChildProxy[Any]  # Missing until a worker has started.

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._failure: str | None = None  # What its tools say, once it has failed.
        self._good_reset: Command | None = None
        self._is_reset = False

    def start(self) -> EnvClass:
        self._replace_if_lost()
        return self._proxy.apply_sync(describe_env)

    def fail(self, error: Exception) -> None:
        if not self._failure:
            self._failure = TIMED_OUT if isinstance(error, CallTimeout) else CRASHED
            log.warning("a rollout has failed: %s", str(error).replace(_ADVICE, ""))

    def reset(self, /, *args: Any, **kwargs: Any) -> Any:
        def reset(proxy: ChildProxy[Any]) -> Any:
            return proxy.call_sync("reset", *args, **kwargs)

        self._failure = None
        with self._failing_if_lost():
            self._replace_if_lost()
            observation = reset(self._proxy)
            self._good_reset = self._recipe.good_reset = reset
            self._is_reset = True
            return observation
        return None

    async def use_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self._failure:
            try:
                with self._failing_if_lost():
                    return await self._with_tool_limits().apply(use_tool, name, *args, **kwargs)
            except CallTimeout:
                return INTERRUPTED
            except RemoteError as error:  # The name of its class comes before its message.
                raise RemoteError(str(error).partition(": ")[2]) from error.__cause__
        return self._failure

    def score(self, command: Command) -> Any:
        if not self._failure:
            with self._failing_if_lost():
                return command(self._proxy)
        return self._recipe.failed_reward

    async def await_score(self, command: Command) -> Any:
        if not self._failure:
            with self._failing_if_lost():
                return await command(self._proxy)
        return self._recipe.failed_reward

    def read(self, name: str) -> Any:
        """A copy of an attribute; or a live value, if it cannot be copied."""

        def get(proxy: ChildProxy[Any]) -> Any:
            try:
                return proxy.apply_sync(read, name)
            except SerializationError:
                return getattr(proxy.live, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return self.ask(lambda proxy: proxy.apply_sync(call, name, *args, **kwargs))

        async def async_method(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        try:
            value = self.score(get) if name == "reward" else self.ask(get)
        except AttributeError:
            if self._is_reset or not self._failure or name.startswith("__"):
                raise
            return self._recipe.failed_reward  # A `reset` might have set it.
        if isinstance(value, Uncalled):
            return async_method if value.is_async else method
        return value

    def ask(self, command: Command) -> Any:
        """After a failure, a new env answers, as for a rollout in which the model did nothing."""
        if not self._failure:
            with self._failing_if_lost():
                return command(self._proxy)
        with self._failing_if_lost():
            if self._replace_if_lost() and (reset := self._good_reset or self._recipe.good_reset):
                with suppress(Exception):  # It may work only once. A crash shows below.
                    reset(self._proxy)
                    self._is_reset = True
            return command(self._proxy)
        return self._recipe.failed_reward

    def _with_tool_limits(self) -> ChildProxy[Any]:
        if (soft := self._recipe.soft_timeout) is None:
            return self._proxy
        hard = self._recipe.timeout or soft + _SECONDS_TO_STOP
        return self._proxy.with_options(timeout=hard, soft_timeout=soft)

    def _replace_if_lost(self) -> bool:
        if self._is_alive():
            return False
        if hasattr(self, "_proxy"):
            self._proxy.close()  # Unlike a restart, this ends all that the env had started.
        recipe, self._is_reset = self._recipe, False
        self._proxy = ChildProxy(recipe.make_env, timeout=recipe.timeout, backend=recipe.backend)
        return True

    def _is_alive(self) -> bool:
        return hasattr(self, "_proxy") and self._proxy.alive

    @contextmanager
    def _failing_if_lost(self) -> Iterator[None]:
        try:
            yield
        except (WorkerDied, CallTimeout) as error:
            if self._is_alive():
                raise
            self.fail(error)
