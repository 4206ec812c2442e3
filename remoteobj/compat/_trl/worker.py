"""The worker of one isolated env. It serves many rollouts, and is replaced when it is lost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from remoteobj import CallTimeout, WorkerDied
from remoteobj._batch.drop_in import Backend, DropInProxy, Proxy
from remoteobj.compat._trl.scores import Scores

# The errors that tell of a lost worker. They do not prove it: a soft timeout raises `CallTimeout`
# too, and an env that has a proxy of its own can pass on either error.
WORKER_LOST = (WorkerDied, CallTimeout)

# How long a tool has to stop after its soft timeout, if the user gave no `timeout`. Without this
# limit, a tool that ignores the interrupt would block the training for ever.
_SECONDS_TO_STOP = 5.0


@dataclass(frozen=True)
class IsolationConfig:
    """The arguments of `isolated`, which all envs of one factory share."""

    make_env: Callable[[], object]
    timeout: float | None
    soft_timeout: float | None
    backend: Backend
    scores: Scores


class EnvWorker:
    """Has the proxy of the env's current worker, and builds the env again in a new worker."""

    # This attribute is missing until a worker has started. A `ChildProxy` would not do, because
    # its errors advise a `restart()`, which an isolated env does not have.
    proxy: DropInProxy

    def __init__(self, config: IsolationConfig) -> None:
        self.config = config
        # The attributes that the user has set on the env, which each new worker gets too.
        self._settings: dict[str, Any] = {}

    def start(self) -> None:
        """Build the env in a new worker, and repeat the user's settings on it."""
        if hasattr(self, "proxy"):
            self.proxy.close()  # Unlike a restart, this ends all processes that the env started.
        config = self.config
        self.proxy = DropInProxy(config.make_env, config.backend, config.timeout)
        for name, value in self._settings.items():
            self.proxy.apply_sync(setattr, name, value)

    def is_alive(self) -> bool:
        return hasattr(self, "proxy") and self.proxy.alive

    def proxy_for_tools(self) -> Proxy:
        """Return a proxy that has the soft timeout, which applies to tools only."""
        soft_timeout = self.config.soft_timeout
        if soft_timeout is None:
            return self.proxy
        timeout = self.config.timeout
        if timeout is None:
            timeout = soft_timeout + _SECONDS_TO_STOP
        return self.proxy.with_options(timeout=timeout, soft_timeout=soft_timeout)

    def record_setting(self, name: str, value: Any) -> None:
        """Remember that the user has set an attribute, so that later workers get it too."""
        self._settings.pop(name, None)  # So that settings are repeated in their latest order.
        self._settings[name] = value
