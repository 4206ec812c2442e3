"""The proxies that own their object."""

from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, overload

from remoteobj._copying.orders import CopyOrder, copy_workers, new_copies
from remoteobj._host.host import Host
from remoteobj._host.paths import check_path
from remoteobj._host.running import resolve
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.future import T
from remoteobj._proxy.interface import Proxy
from remoteobj._proxy.owning import Closing, choose_backend, start_group
from remoteobj._proxy.sending import record_success, send
from remoteobj._workers.backend import Backend, Factory, cannot_copy
from remoteobj._workers.group import KeepAlive, started
from remoteobj._workers.options import SAME, USUAL, OnCrash, restart_limit
from remoteobj._workers.wait import drive
from remoteobj._workers.worker import Call, Reason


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
            call.on_reply = record_success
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
