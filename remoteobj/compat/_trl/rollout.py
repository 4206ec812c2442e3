"""One rollout of an isolated env: its calls, and whether it has failed.

The worker may be lost at any moment, so the caller always needs a recent copy of the env's
attributes. Every call is therefore followed by a second command, which makes that copy. It is a
separate command so that it also follows a call that raised or was interrupted.

A call counts as completed once its copy has arrived. The copy also tells for certain whether the
worker is lost, which the call's own error does not: see `WORKER_LOST`.
"""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj import CallTimeout, Future, WorkerDied
from remoteobj._batch.drop_in import Proxy
from remoteobj._system.locks import new_reentrant_lock
from remoteobj.compat._trl.attribute_copies import AttributeCopies, NoCopy, copy_attributes
from remoteobj.compat._trl.saved_attributes import SavedAttributes
from remoteobj.compat._trl.worker import WORKER_LOST, EnvWorker

log = logging.getLogger("remoteobj")

# TRL shows a tool's error to the model, so these are written for the model to read.
_CRASHED = "The environment crashed, and this episode is over."
_TIMED_OUT = "The environment took too long, and this episode is over."


class SentCall(NamedTuple):
    """The futures of a call, and of the copy of the attributes that follows it."""

    result: Future
    attributes: Future[AttributeCopies]

    async def until_finished(self) -> None:
        """Wait without blocking the event loop. Any error is left for `Rollout.finish`."""
        with suppress(Exception):
            await self.attributes


class Rollout:
    """The state of an env from one `reset` to the next."""

    def __init__(self, worker: EnvWorker) -> None:
        self._worker = worker
        self.saved_attributes = SavedAttributes()
        self._failure_type: type[Exception] | None = None  # Of the error that failed the rollout.
        self._pending: deque[SentCall] = deque()  # Calls whose outcome is not yet recorded.
        self._lock = new_reentrant_lock()  # Keeps `_pending` in the order of the worker's commands.

    @property
    def has_failed(self) -> bool:
        """Whether the worker is known to be lost. This does not ask the worker."""
        return self._failure_type is not None

    def fail(self, error: Exception) -> None:
        """Record and log that the worker was lost. Only the first cause counts."""
        if self.has_failed:
            return
        self._failure_type = type(error)
        log.warning(
            "a rollout has failed. Its own reward is %g, and a reward function that reads its "
            "other attributes should test env.failed. The cause: %s",
            self._worker.config.scores.failed_reward,
            str(error),  # A log record that held the error would keep the env's worker alive.
        )

    def failure_error(self) -> Exception:
        """Return the error that the methods of a failed rollout raise."""
        if self._failure_type is CallTimeout:
            return CallTimeout(_TIMED_OUT)
        return WorkerDied(_CRASHED)

    def query(self, command: Callable[[Proxy], Any]) -> Any:
        """Run a command that does not change the env, and so needs no copy of the attributes.

        Return its result, or `None` if the rollout has failed. The command itself may find that
        the worker is lost, so test `has_failed` afterwards.
        """
        if self.has_failed:
            return None
        try:
            return command(self._worker.proxy)
        except WORKER_LOST as error:
            if self._worker.is_alive():  # The error is from a proxy that the env has.
                raise
            self._record_finished_calls()
            self.fail(error)
            return None

    def send(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_tool: bool = False,
    ) -> SentCall:
        """Have the worker run `function(env, *args, **kwargs)`, and then copy the attributes."""
        if self.has_failed:
            raise self.failure_error()
        proxy: Proxy = self._worker.proxy
        if is_tool:
            proxy = self._worker.proxy_for_tools()
        with self._lock:
            result = proxy.apply(function, *args, **kwargs)
            attributes = self._worker.proxy.apply(copy_attributes)
            sent = SentCall(result, attributes)
            self._pending.append(sent)
        return sent

    def finish(self, sent: SentCall) -> Any:
        """Wait for a call, and return its result or raise its error."""
        copy_error = sent.attributes.exception()
        self._record_finished_calls()
        if isinstance(copy_error, WORKER_LOST):
            raise self.failure_error()
        return sent.result.result()

    def wait_for_pending_calls(self) -> None:
        """Wait for every call that was sent, including those that nobody awaits any more."""
        for sent in list(self._pending):
            sent.attributes.exception()
        self._record_finished_calls()

    def _record_finished_calls(self) -> None:
        """Record outcomes in the order of sending. The tasks that await them wake in any order."""
        with self._lock:
            while self._pending and self._pending[0].attributes.done():
                sent = self._pending.popleft()
                self._record_outcome(sent)

    def _record_outcome(self, sent: SentCall) -> None:
        """Save the attributes that followed a call, or fail the rollout if the worker was lost."""
        call_error = sent.result.exception()
        copy_error = sent.attributes.exception()
        if copy_error is None:
            self.saved_attributes.copies = sent.attributes.result()
        elif not isinstance(copy_error, WORKER_LOST):
            self.saved_attributes.copies = NoCopy(f"copying the attributes raised {copy_error!r}")
        elif isinstance(call_error, WORKER_LOST):
            self.fail(call_error)  # It says whether the call crashed or took too long.
        else:
            self.fail(copy_error)
