"""The rollouts of one isolated env: a worker, and what is answered once that is lost.

A rollout lasts from one `reset` to the next, and has failed if its worker was lost. Every call is
followed by a second command, which copies the env's attributes. The copy is a command of its own so
that it also follows a call that raised or was interrupted. A call counts as completed once that
copy has arrived.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from remoteobj import CallTimeout, Future, RemoteError, SerializationError, WorkerDied
from remoteobj._batch.drop_in import Backend, DropInProxy
from remoteobj.compat._trl.attribute_copies import (
    COMPUTED,
    Attributes,
    NoCopy,
    Uncalled,
    copy_attributes,
    is_special,
    read,
)
from remoteobj.compat._trl.in_worker import EnvClass, ToolResult, call, describe_env, use_tool

log = logging.getLogger("remoteobj")

CRASHED = "The environment crashed, and this episode is over."
TIMED_OUT = "The environment took too long, and this episode is over."
INTERRUPTED = "The tool took too long and was interrupted. You can go on."
NAME_IS_TAKEN = (
    "the env has its own `failed`, but on an isolated env that name says whether the worker was "
    "lost; rename the env's own"
)

# With no `timeout`, a tool that ignores its interrupt would hold up the training for ever.
_SECONDS_TO_STOP = 5.0
_WORKER_LOST = (WorkerDied, CallTimeout)


class Scores:
    """Gives failed rollouts their reward, and sees that the default does not favour a crash."""

    def __init__(self, failed_reward: float, is_default: bool) -> None:
        self.failed_reward = failed_reward
        self._is_default = is_default
        self._lowest = failed_reward
        self._has_scored_failure = False

    def of_failed(self) -> float:
        self._has_scored_failure = True
        self._check()
        return self.failed_reward

    def of_completed(self, reward: Any) -> Any:
        if isinstance(reward, Real):
            self._lowest = min(self._lowest, float(reward))
        self._check()
        return reward

    def _check(self) -> None:
        if self._is_default and self._has_scored_failure and self._lowest < self.failed_reward:
            raise ValueError(
                f"a failed rollout scores {self.failed_reward:g} by default, and a completed one "
                f"has scored {self._lowest:g}, so the model would learn to crash the env; pass "
                "isolated() a failed_reward that is no higher than the env's lowest reward"
            )


@dataclass(frozen=True)
class Recipe:
    """What the envs of one factory share."""

    make_env: Callable[[], object]
    timeout: float | None
    soft_timeout: float | None
    backend: Backend
    scores: Scores


class SentCall(NamedTuple):
    result: Future
    attributes: Future[Attributes]


class TextOnly:
    """A tool's result that could not be copied. It has the text for TRL, and refuses other uses."""

    def __init__(self, text: str, refusal: str) -> None:
        self._text = text
        self._refusal = refusal

    def __str__(self) -> str:
        return self._text

    def _refuse(self, *args: object) -> NoReturn:
        raise SerializationError(self._refusal)

    __bool__ = __eq__ = __float__ = __getitem__ = __iter__ = __len__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if is_special(name):
            raise AttributeError(name)
        self._refuse()


class Rollouts:
    """The present rollout of one env, and the worker that lasts from one rollout to the next."""

    _proxy: DropInProxy  # Missing until a worker has started.

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._settings: dict[str, Any] = {}  # What the caller has set, for the next worker.
        self._lock = threading.RLock()  # Keeps `_pending` in the order of the worker's commands.
        self._forget_rollout()

    def _forget_rollout(self) -> None:
        self._failure: type[Exception] | None = None
        self._pending: deque[SentCall] = deque()
        # As after the rollout's last completed call, and so never from an earlier rollout.
        self._kept: Attributes | NoCopy = NoCopy("the rollout's reset did not complete")
        self._set_after_failure: dict[str, Any] = {}

    # Workers, and their loss

    def start(self) -> EnvClass:
        self._start_worker()
        return self._proxy.apply_sync(describe_env)

    def _start_worker(self) -> None:
        if hasattr(self, "_proxy"):
            self._proxy.close()  # Unlike a restart, this ends all that the env had started.
        recipe = self._recipe
        self._proxy = DropInProxy(recipe.make_env, recipe.backend, recipe.timeout)
        for name, value in self._settings.items():
            self._proxy.apply_sync(setattr, name, value)

    def _is_alive(self) -> bool:
        return hasattr(self, "_proxy") and self._proxy.alive

    def fail(self, error: Exception) -> None:
        if self._failure:
            return
        self._failure = type(error)
        log.warning(
            "a rollout has failed. Its own reward is %g, and a reward function that reads its "
            "other attributes should test env.failed. The cause: %s",
            self._recipe.scores.failed_reward,
            str(error),  # A log record that held the error would keep the env's worker alive.
        )

    def _failure_error(self) -> Exception:
        if self._failure is CallTimeout:
            return CallTimeout(TIMED_OUT)
        return WorkerDied(CRASHED)

    def _ask(self, question: Callable[[DropInProxy], Any]) -> Any:
        """Send a command that changes nothing. Its answer is `None` if the rollout has failed."""
        if self._failure:
            return None
        try:
            return question(self._proxy)
        except _WORKER_LOST as error:
            if self._is_alive():  # The error is from a proxy that the env has.
                raise
            self._collect_finished_calls()
            self.fail(error)
            return None

    # Calls

    def _send(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: Any = None
    ) -> SentCall:
        if self._failure:
            raise self._failure_error()
        proxy = self._proxy
        soft_timeout = self._recipe.soft_timeout
        if function is use_tool and soft_timeout is not None:
            timeout = self._recipe.timeout or soft_timeout + _SECONDS_TO_STOP
            proxy = proxy.with_options(timeout=timeout, soft_timeout=soft_timeout)
        with self._lock:
            result = proxy.apply(function, name, *args, **(kwargs or {}))
            sent = SentCall(result, self._proxy.apply(copy_attributes))
            self._pending.append(sent)
        return sent

    def _collect_finished_calls(self) -> None:
        """Go by the order of sending, for the tasks that await calls may wake in any order."""
        with self._lock:
            while self._pending and self._pending[0].attributes.done():
                sent = self._pending.popleft()
                call_error = sent.result.exception()
                copy_error = sent.attributes.exception()
                if copy_error is None:
                    self._kept = sent.attributes.result()
                elif not isinstance(copy_error, _WORKER_LOST):
                    self._kept = NoCopy(f"copying the attributes raised {copy_error!r}")
                elif isinstance(call_error, _WORKER_LOST):
                    self.fail(call_error)
                else:
                    self.fail(copy_error)

    def _finish(self, sent: SentCall) -> Any:
        """Wait for a call, and return its result."""
        copy_error = sent.attributes.exception()
        self._collect_finished_calls()
        if isinstance(copy_error, _WORKER_LOST):
            raise self._failure_error()
        return sent.result.result()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._finish(self._send(call, name, args, kwargs))

    async def acall(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._send(call, name, args, kwargs)
        await _until_finished(sent)
        return self._finish(sent)

    def use_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._finish_tool(name, self._send(use_tool, name, args, kwargs))

    async def ause_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._send(use_tool, name, args, kwargs)
        await _until_finished(sent)
        return self._finish_tool(name, sent)

    def _finish_tool(self, name: str, sent: SentCall) -> Any:
        try:
            result: ToolResult = self._finish(sent)
        except CallTimeout as error:
            if sent.attributes.exception() is not None:
                raise
            # Raised and not returned, or a reward function would take the line for a result.
            raise CallTimeout(INTERRUPTED, killed=error.killed) from error
        except RemoteError as error:  # The name of its class comes before its message.
            raise RemoteError(str(error).partition(": ")[2]) from error.__cause__
        try:
            return result.value.open()
        except SerializationError as error:
            refusal = f"the result of {name}() has no copy, because {error}"
            if result.text is None:
                raise SerializationError(refusal) from None
            return TextOnly(result.text, refusal)

    # The methods that TRL calls by name. An error from these would end the training.

    def reset(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_rollout()
        with self._unless_failed():
            return self.call(name, *args, **kwargs)
        return None

    async def areset(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_rollout()
        with self._unless_failed():
            return await self.acall(name, *args, **kwargs)
        return None

    def _begin_rollout(self) -> None:
        for sent in list(self._pending):  # A crash in an abandoned call is not the new rollout's.
            sent.attributes.exception()
        self._collect_finished_calls()
        self._forget_rollout()
        if not self._is_alive():
            try:
                self._start_worker()
            except _WORKER_LOST as error:
                self.fail(error)

    def score(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._unless_failed():
            return self._recipe.scores.of_completed(self.call(name, *args, **kwargs))
        return self._recipe.scores.of_failed()

    async def ascore(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._unless_failed():
            return self._recipe.scores.of_completed(await self.acall(name, *args, **kwargs))
        return self._recipe.scores.of_failed()

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        """Suppress the error of a failed rollout."""
        try:
            yield
        except _WORKER_LOST:
            if not self._failure:  # The error is from a proxy that the env has.
                raise

    # Attributes

    def names(self) -> list[str]:
        names: list[str] = self._ask(lambda proxy: proxy.apply_sync(dir))
        if not self._failure:
            return names
        if isinstance(self._kept, NoCopy):
            return list(self._set_after_failure)
        return [*self._kept.by_name, *self._set_after_failure]

    def has_failed(self) -> bool:
        if "failed" in self.names():  # Asking also finds a worker that has died while idle.
            raise TypeError(NAME_IS_TAKEN)
        return self._failure is not None

    def read(self, name: str) -> Any:
        """Return a copy of an attribute; or a live value, if it cannot be copied."""

        def read_in_worker(proxy: DropInProxy) -> Any:
            try:
                return proxy.apply_sync(read, name)
            except SerializationError:
                return getattr(proxy.live, name)

        value = self._ask(read_in_worker)
        if self._failure:
            value = self._read_kept(name)
        elif name == "reward":
            self._recipe.scores.of_completed(value)
        if isinstance(value, Uncalled):
            method = self.acall if value.is_async else self.call
            return partial(method, name)
        return value

    def _read_kept(self, name: str) -> Any:
        if name == "reward":
            return self._recipe.scores.of_failed()
        if name in self._set_after_failure:
            return self._set_after_failure[name]
        if is_special(name):
            raise AttributeError(name)
        if isinstance(self._kept, NoCopy):
            raise _not_kept(name, self._kept.reason)
        attribute = self._kept.by_name.get(name)
        if attribute is None and self._kept.has_getattr:
            attribute = COMPUTED
        if attribute is None:
            raise AttributeError(f"the env had no attribute {name!r} when its rollout failed")
        if isinstance(attribute, Uncalled):
            return attribute
        try:
            return attribute.open()
        except SerializationError as error:
            raise _not_kept(name, str(error)) from error.__cause__

    def write(self, name: str, value: Any) -> None:
        if name == "failed":
            raise AttributeError("failed cannot be set: it says whether the worker was lost")
        self._ask(lambda proxy: proxy.apply_sync(id))  # Finds a worker that has died while idle.
        if not self._failure:
            self._finish(self._send(setattr, name, [value]))
        elif isinstance(self._kept, Attributes) and self._kept.by_name.get(name) == COMPUTED:
            raise self._failure_error()  # A property's setter is a method.
        else:
            self._set_after_failure[name] = value
        self._settings.pop(name, None)  # So that settings are repeated in their latest order.
        self._settings[name] = value


async def _until_finished(sent: SentCall) -> None:
    with suppress(Exception):  # `_finish` deals with the error.
        await sent.attributes


def _not_kept(name: str, reason: str) -> Exception:
    # Not an AttributeError, which `getattr(env, name, default)` would turn into a score.
    return RuntimeError(
        f"env.{name} of a failed rollout was not kept, because {reason}; "
        "test env.failed before you read it"
    )
