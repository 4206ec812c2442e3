"""The proxies that own their object."""

import math
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Self, overload

from remoteobj._backends.process import ProcessBackend
from remoteobj._copying.orders import CopyOrder, copy_workers, new_copies
from remoteobj._host.host import Host
from remoteobj._host.paths import check_path
from remoteobj._host.running import resolve
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._logs.replay import log_settings, replay
from remoteobj._proxy.future import T
from remoteobj._proxy.interface import Proxy
from remoteobj._proxy.kept import note_success, send
from remoteobj._proxy.loans import answer_question, pickle_now
from remoteobj._workers.backend import Backend, Factory, cannot_copy, check_limit
from remoteobj._workers.closing import OrderlyClose
from remoteobj._workers.connection import USUAL_LIMITS, CloseLimits, Label
from remoteobj._workers.group import KeepAlive, WorkerGroup, started
from remoteobj._workers.hooks import Hooks
from remoteobj._workers.options import SAME, USUAL, OnCrash, restart_limit
from remoteobj._workers.wait import drive
from remoteobj._workers.worker import Call, Reason

# Every `WorkerGroup` gets these.
WORKER_HOOKS = Hooks(
    log_settings=log_settings,
    replay_log=replay,
    pickle_arguments=pickle_now,
    answer_question=answer_question,
)


def choose_backend(backend: object) -> Backend:
    if backend is None:
        return ProcessBackend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be ProcessBackend(...) or RayBackend(...), not {backend!r}")
    return backend


def start_group(
    factory: Factory, names: list[str], backend: Backend | None, timeout: float | None, limit: float
) -> WorkerGroup:
    """A worker for each name. Each may be restarted `limit` times in a row."""
    if not callable(factory):
        raise TypeError(
            f"expected a function that builds the object, not a {type(factory).__name__}; "
            "pass the class, or wrap its construction in a lambda"
        )
    advice = "Call restart() to carry on with a new worker."
    if limit:
        advice = f"It is replaced up to max_restarts={limit} times in a row; then call restart()."
    if limit == math.inf:
        advice = "The next command gets a new worker."
    labels = [Label(name, (), advice) for name in names]
    seconds = check_limit("timeout", timeout)
    return WorkerGroup([factory] * len(names), labels, backend, WORKER_HOOKS, seconds, limit)


class Closing:
    """`close`, `with` and `async with` for the owner of a group."""

    _group: WorkerGroup

    def close(self, timeout: float | None = None) -> None:
        """Finish the commands that have futures, close each object, and end the workers.

        Everything is ended even if something goes wrong, and the error is raised afterwards: that
        of an object's `close`, a `WorkerDied` that nobody has heard of, or a `ClosedError` if
        commands were dropped. While another exception is being handled, it is only logged.

        Args:
            timeout: Seconds for all the commands together, and as many for each object's `close`
                and its worker's exit. By default each command gets 60, and so does the `close`.
        """
        OrderlyClose(self._group, CloseLimits(close=timeout)).run()

    def __enter__(self) -> Self:
        self._group.check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        OrderlyClose(self._group, USUAL_LIMITS, error).run()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await OrderlyClose(self._group, USUAL_LIMITS, error).run_async()


class WorkerProxy(Proxy[T]):
    """For the object that one worker of a group was built with."""

    def restart(self) -> None:
        """Close the object, if it still lives, and build a new one with the same factory."""
        self._group.check_open()
        drive(started([self._worker.replace(Reason.RESTART)]))

    def _restart_if_lost(self) -> None:
        if self._worker.max_restarts:  # So that a command is not lost to a death before it.
            self._worker.catch_up()
            self._worker.restart_if_lost()

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        if type(path) is not str or self._group.closed:
            check_path(path)
            self._group.check_open()
        call = Call(worker := self._worker, verb, path, (args, kwargs))
        call.keep = keep
        if worker.max_restarts:
            self._restart_if_lost()
            call.on_reply = note_success
        return send(call, self._options)

    def _reduce_to_object(self) -> Any:
        return resolve, (-(self._worker.connection.pid or 0),)

    def _object_in(self, host: Host) -> Any:
        return host.obj


class ChildProxy(WorkerProxy[T], Closing):
    """Runs an object in another process. `live` and the commands are those of any `Proxy`.

    Args:
        factory: A function of no arguments that builds the object. It may be `async def`.
        timeout: Seconds that a command may run before the worker is killed, and `CallTimeout`
            raised.
        backend: Where the worker runs. By default, `ProcessBackend()`.
        on_crash: With `"restart"`, commands that are sent after a worker was lost reach a new
            object.
        max_restarts: How often in a row that may happen without a command that succeeds; or `None`.
        soft_timeout: Seconds after which a command is only interrupted, as by Ctrl-C.
        cancel_with_task: Whether a command is cancelled when the task that awaits it is.

    Examples:
        >>> with ChildProxy(lambda: [3, 1, 2]) as numbers:
        ...     sorting = numbers.call("sort")
        ...     numbers.call_sync("pop")
        3
    """

    @overload
    def __init__(
        self,
        factory: Callable[[], Coroutine[Any, Any, T]],
        *,
        timeout: float | None = ...,
        backend: Backend | None = ...,
        on_crash: OnCrash = ...,
        max_restarts: int | None = ...,
        soft_timeout: float | None = ...,
        cancel_with_task: bool = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        factory: Callable[[], T],
        *,
        timeout: float | None = ...,
        backend: Backend | None = ...,
        on_crash: OnCrash = ...,
        max_restarts: int | None = ...,
        soft_timeout: float | None = ...,
        cancel_with_task: bool = ...,
    ) -> None: ...
    def __init__(
        self,
        factory: Factory,
        *,
        timeout: float | None = None,
        backend: Backend | None = None,
        on_crash: OnCrash = "raise",
        max_restarts: int | None = 5,
        soft_timeout: float | None = None,
        cancel_with_task: bool = False,
    ) -> None:
        limit, backend = restart_limit(on_crash, max_restarts), choose_backend(backend)
        options = USUAL.changed(SAME, soft_timeout, cancel_with_task).check_possible(backend)
        group = start_group(factory, ["the worker"], backend, timeout, limit)
        super().__init__(group, KeepAlive(group), group.workers[0], options)

    def clone(self) -> "ChildProxy[T]":
        """An exact and independent copy of the object as it is now, by a fork of its worker."""
        self._group.check_can_copy(source := self._worker)
        self._restart_if_lost()
        group = self._group.empty_twin()
        clone: ChildProxy[T] = object.__new__(ChildProxy)
        WorkerProxy.__init__(clone, group, KeepAlive(group), group.workers[0], self._options)
        try:
            with new_copies(group) as copies:
                drive(copy_workers(group, [CopyOrder(source, source.connection.label)], copies))
                group.workers[0].replace(Reason.RESTORE, copy=copies[0])
        except BaseException:
            group.close()
            raise
        return clone


class LocalProxy(WorkerProxy[T], Closing):
    """The interface of `ChildProxy` on the object that `factory` builds in this process.

    Each command runs at once, by reference, and its error is held until collected.
    """

    @overload
    def __init__(self, factory: Callable[[], Coroutine[Any, Any, T]]) -> None: ...
    @overload
    def __init__(self, factory: Callable[[], T]) -> None: ...
    def __init__(self, factory: Factory) -> None:
        group = start_group(factory, ["the worker"], None, None, 0)
        super().__init__(group, KeepAlive(group), group.workers[0])

    def clone(self) -> NoReturn:
        """Raises `RuntimeError`, for only a worker can be copied."""
        raise cannot_copy("it lives in your own process")
