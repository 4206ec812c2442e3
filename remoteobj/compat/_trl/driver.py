"""What each use of an isolated env does, while its worker lives and after the worker is lost.

| use | in a failed rollout |
|---|---|
| a tool, or another method | raises one line, which TRL shows to the model |
| `reset` | begins a new rollout, in a new worker |
| `get_reward()`, `reward` | gives the `failed_reward` |
| reading another attribute | gives its value after the last completed call |
| setting an attribute | is remembered, for later reads and for the next worker |

Each kind of method call has a twin whose name begins with `a`, for an `async def` method.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from remoteobj import CallTimeout, RemoteError, SerializationError
from remoteobj._batch.drop_in import Proxy
from remoteobj.compat._trl import in_worker
from remoteobj.compat._trl.attribute_copies import MethodPlaceholder, is_dunder, read_attribute
from remoteobj.compat._trl.rollout import Rollout, SentCall
from remoteobj.compat._trl.worker import WORKER_LOST, EnvWorker, IsolationConfig

FAILED_NAME_IS_TAKEN = (
    "the env has its own `failed`, but on an isolated env that name says whether the worker was "
    "lost; rename the env's own"
)
# TRL shows a tool's error to the model, so this is written for the model to read.
_INTERRUPTED = "The tool took too long and was interrupted. You can go on."


class EnvDriver:
    """Does the work of one `IsolatedEnv`, which may not have public methods of its own."""

    def __init__(self, config: IsolationConfig) -> None:
        self._scores = config.scores
        self._worker = EnvWorker(config)
        self._rollout = Rollout(self._worker)  # Each `reset` replaces it.

    def start(self) -> in_worker.EnvDescription:
        """Build the env in its first worker, and return a description of its class."""
        self._worker.start()
        return self._worker.proxy.apply_sync(in_worker.describe_env)

    def fail(self, error: Exception) -> None:
        """Fail the current rollout, because its worker was lost with `error`."""
        self._rollout.fail(error)

    # Methods that are not tools, such as private ones

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._rollout.send(in_worker.call, (name, *args), kwargs)
        return self._rollout.finish(sent)

    async def acall(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._rollout.send(in_worker.call, (name, *args), kwargs)
        await sent.until_finished()
        return self._rollout.finish(sent)

    # Tools

    def use_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._rollout.send(in_worker.use_tool, (name, *args), kwargs, is_tool=True)
        return self._finish_tool(name, sent)

    async def ause_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._rollout.send(in_worker.use_tool, (name, *args), kwargs, is_tool=True)
        await sent.until_finished()
        return self._finish_tool(name, sent)

    def _finish_tool(self, name: str, sent: SentCall) -> Any:
        """Return a tool's result, or raise an error whose text is fit to show to the model."""
        try:
            result: in_worker.ToolResult = self._rollout.finish(sent)
        except CallTimeout as error:
            if sent.attributes.exception() is not None:  # The worker is lost: not a soft timeout.
                raise
            # Raised and not returned, or a reward function would take the line for a result.
            raise CallTimeout(_INTERRUPTED, killed=error.killed) from error
        except RemoteError as error:
            # The text of a `RemoteError` is "ClassName: message". Without isolation, the model
            # would read only the message.
            _, _, message = str(error).partition(": ")
            raise RemoteError(message) from error.__cause__
        return _load_tool_result(name, result)

    # `reset` and `get_reward`. An error from these would end the training.

    def reset(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_rollout()
        with self._suppress_failure():
            return self.call(name, *args, **kwargs)
        return None

    async def areset(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_rollout()
        with self._suppress_failure():
            return await self.acall(name, *args, **kwargs)
        return None

    def score(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._suppress_failure():
            reward = self.call(name, *args, **kwargs)
            self._scores.record_reward(reward)
            return reward
        return self._scores.score_failure()

    async def ascore(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._suppress_failure():
            reward = await self.acall(name, *args, **kwargs)
            self._scores.record_reward(reward)
            return reward
        return self._scores.score_failure()

    def _begin_rollout(self) -> None:
        # A crash in an abandoned call must count against the old rollout, and not the new one.
        self._rollout.wait_for_pending_calls()
        self._rollout = Rollout(self._worker)
        if not self._worker.is_alive():
            try:
                self._worker.start()
            except Exception as error:
                self._rollout.fail(error)  # Whatever the error, this rollout has no worker.
                if not isinstance(error, WORKER_LOST):
                    raise

    @contextmanager
    def _suppress_failure(self) -> Iterator[None]:
        """Suppress the error of a failed rollout, so that the code after the block runs."""
        try:
            yield
        except WORKER_LOST:
            if not self._rollout.has_failed:  # The error is from a proxy that the env has.
                raise

    # Attributes

    def attribute_names(self) -> list[str]:
        names: list[str] = self._rollout.query(lambda proxy: proxy.apply_sync(dir))
        if self._rollout.has_failed:
            return self._rollout.saved_attributes.names()
        return names

    def check_failed(self) -> bool:
        """Return `env.failed`. Asking for the names also finds a worker that died while idle."""
        if "failed" in self.attribute_names():
            raise TypeError(FAILED_NAME_IS_TAKEN)
        return self._rollout.has_failed

    def read(self, name: str) -> Any:
        """Return an attribute of the env. For a method, return a function that calls it."""
        value = self._rollout.query(lambda proxy: _read_from_worker(proxy, name))
        if self._rollout.has_failed:
            if name == "reward":
                return self._scores.score_failure()
            value = self._rollout.saved_attributes.read(name)
        elif name == "reward":
            self._scores.record_reward(value)

        if not isinstance(value, MethodPlaceholder):
            return value
        if value.is_async:
            return partial(self.acall, name)
        return partial(self.call, name)

    def write(self, name: str, value: Any) -> None:
        """Set an attribute of the env, in this worker and in later ones."""
        if name == "failed":
            raise AttributeError("failed cannot be set: it says whether the worker was lost")
        rollout = self._rollout
        rollout.query(lambda proxy: proxy.apply_sync(id))  # Finds a worker that died while idle.
        if not rollout.has_failed:
            sent = rollout.send(setattr, (name, value), {})
            rollout.finish(sent)
        elif rollout.saved_attributes.is_computed(name):
            raise rollout.failure_error()  # A property's setter is a method, which cannot run.
        else:
            rollout.saved_attributes.set_after_failure[name] = value
        self._worker.record_setting(name, value)


def _read_from_worker(proxy: Proxy, name: str) -> Any:
    """Return a copy of an attribute, or a live value if the attribute cannot be copied."""
    try:
        return proxy.apply_sync(read_attribute, name)
    except SerializationError:
        return getattr(proxy.live, name)


def _load_tool_result(name: str, result: in_worker.ToolResult) -> Any:
    """Return what the tool `name` returned. If that could not be copied, fall back on its text."""
    try:
        return result.value.load()
    except SerializationError as error:
        message = f"the result of {name}() has no copy, because {error}"
        if result.text is None:
            raise SerializationError(message) from None
        return TextOnly(result.text, message)


class TextOnly:
    """Takes the place of a tool's result that could not be copied.

    TRL needs only `str(result)`, so that works. Any other use raises a `SerializationError`, so
    that a reward function cannot compute a wrong score from this object.
    """

    def __init__(self, text: str, error_message: str) -> None:
        self._text = text
        self._error_message = error_message

    def __str__(self) -> str:
        return self._text

    def _refuse(self, *args: object) -> NoReturn:
        raise SerializationError(self._error_message)

    __bool__ = __eq__ = __float__ = __getitem__ = __iter__ = __len__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if is_dunder(name):  # Libraries probe for these, and expect an AttributeError.
            raise AttributeError(name)
        self._refuse()
