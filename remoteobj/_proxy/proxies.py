"""The proxies that own their object."""

import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Self, overload

from remoteobj._backends.base import Backend, Factory, cannot_copy, check_limit
from remoteobj._backends.process import ProcessBackend
from remoteobj._host.paths import check_path
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.future import T
from remoteobj._proxy.interface import Proxy
from remoteobj._proxy.kept import send
from remoteobj._workers import aio
from remoteobj._workers.copying import CopyOrder, copy_workers
from remoteobj._workers.group import Lease, WorkerGroup, built, retire
from remoteobj._workers.restarts import OnCrash, Restarts, restart_limit
from remoteobj._workers.wait import drive
from remoteobj._workers.worker import Call, Worker, WorkerLabel


def choose_backend(backend: object) -> Backend:
    if backend is None:
        return ProcessBackend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be ProcessBackend(...) or RayBackend(...), not {backend!r}")
    return backend


def start_group(
    factory: Factory, names: list[str], backend: Backend | None, timeout: float | None, limit: int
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
    labels = [WorkerLabel(name, (), advice) for name in names]
    return WorkerGroup([factory] * len(names), labels, backend, check_limit("timeout", timeout))


class Closing:
    """`close`, `with` and `async with` for the owner of a group."""

    _group: WorkerGroup

    def close(self, timeout: float | None = None) -> None:
        """Call the `close` of each object, then end the workers and what they started.

        A worker gets `timeout` seconds, by default 60, for that `close` and its own exit.
        """
        self._group.close(timeout)

    def __enter__(self) -> Self:
        self._group.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await aio.drive(self._group.closing())


class WorkerProxy(Proxy[T]):
    """For the object that one worker of a group was built with."""

    def __init__(self, group: WorkerGroup, lease: Lease, index: int, max_restarts: int) -> None:
        super().__init__(group, lease)
        self._index, self._restarts = index, Restarts(group, index, max_restarts)
        self._restarting = threading.RLock()

    def restart(self) -> None:
        """Close the object, if it still lives, and build a new one with the same factory."""
        with self._restarting:
            self._group.check_open()
            drive(retire([self._worker()]))
            drive(built([self._group.start(self._index)]))
            self._restarts.in_a_row = 0

    def _worker(self) -> Worker:
        return self._group.workers[self._index]

    def _next_worker(self) -> Worker:
        if self._restarts.limit:
            # So that a command is not lost to a death that came before it.
            (worker := self._worker()).catch_up()
            if worker.exit:
                with self._restarting:
                    self._restarts.replace_if_lost()
        return self._worker()

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        return send(self._new_call(verb, path, keep), args, kwargs)

    def _new_call(self, verb: Verb, path: str, keep: int = 0) -> Call:
        if type(path) is not str or self._group.closed:
            check_path(path)
            self._group.check_open()
        restarts = self._restarts
        worker = self._next_worker() if restarts.limit else self._group.workers[self._index]
        call = Call(worker, verb, path)
        call.keep = keep
        if restarts.in_a_row:
            call.on_value = restarts.note_success
        return call


class ChildProxy(WorkerProxy[T], Closing):
    """Runs the object that `factory()` builds in another process.

    `timeout` limits each command: past it the worker is killed, and `CallTimeout` raised. With
    `on_crash="restart"`, commands that are sent after a worker was lost reach a new object, up to
    `max_restarts` times in a row without a command that succeeds.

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
        max_restarts: int = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        factory: Callable[[], T],
        *,
        timeout: float | None = ...,
        backend: Backend | None = ...,
        on_crash: OnCrash = ...,
        max_restarts: int = ...,
    ) -> None: ...
    def __init__(
        self,
        factory: Factory,
        *,
        timeout: float | None = None,
        backend: Backend | None = None,
        on_crash: OnCrash = "raise",
        max_restarts: int = 5,
    ) -> None:
        limit = restart_limit(on_crash, max_restarts)
        group = start_group(factory, ["the worker"], choose_backend(backend), timeout, limit)
        super().__init__(group, Lease(group), 0, limit)

    def clone(self) -> "ChildProxy[T]":
        """An exact and independent copy of the object as it is now, by a fork of its worker."""
        self._group.check_can_copy(source := self._next_worker())
        group = self._group.empty_twin()
        lease = Lease(group)
        try:
            (group.workers[0],) = drive(copy_workers(group, [CopyOrder(source, source.label)]))
        except BaseException:
            group.close()
            raise
        group.spares.clear()
        clone: ChildProxy[T] = object.__new__(ChildProxy)
        WorkerProxy.__init__(clone, group, lease, 0, self._restarts.limit)
        return clone


class LocalProxy(WorkerProxy[T], Closing):
    """The interface of `ChildProxy` on an object in this process, by reference.

    Each command runs at once, and its error is held until collected.
    """

    @overload
    def __init__(self, factory: Callable[[], Coroutine[Any, Any, T]]) -> None: ...
    @overload
    def __init__(self, factory: Callable[[], T]) -> None: ...
    def __init__(self, factory: Factory) -> None:
        group = start_group(factory, ["the worker"], None, None, 0)
        super().__init__(group, Lease(group), 0, 0)

    def clone(self) -> NoReturn:
        raise cannot_copy("it lives in your own process")
