"""`ChildProxy` and `LocalProxy`: the proxies that build their object, and later close it.

Each owns a `WorkerGroup` of one worker. A `LocalProxy`'s worker has its host in this process, so
both run the same code.
"""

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
    """A proxy for the object that a worker was built with. A pool's replicas are such proxies."""

    def restart(self) -> None:
        """Close the object, if it still lives, and build a new one with the same factory.

        Use this after `WorkerDied` or `CallTimeout`, or to get a fresh object. It waits until the
        new object is built. In a worker, commands that are still unfinished get 2 seconds, and are
        then interrupted. The former object's references, streams and live values end.

        If the factory raises an exception, you get that exception.

        Raises:
            ClosedError: The proxy is closed.
            WorkerDied: The new worker ended before the object was built.
            CallTimeout: Building the object took longer than the backend's `start_timeout`.
        """
        self._group.check_open()
        replacement = self._worker.replace(Reason.RESTART)
        drive(started([replacement]))

    def _restart_if_lost(self) -> None:
        if self._worker.max_restarts:  # So that no command is lost to a death that came before it.
            self._worker.catch_up()
            self._worker.restart_if_lost()

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        # Hot path: the checks are called only if they may fail.
        if type(path) is not str or self._group.closed:
            check_path(path)
            self._group.check_open()
        worker = self._worker
        call = Call(worker, verb, path, (args, kwargs))
        call.keep = keep
        if worker.max_restarts:
            self._restart_if_lost()
            call.on_reply = record_success
        return send(call, self._options)

    def _reduce_to_object(self) -> Any:
        pid = self._worker.connection.pid or 0
        return resolve, (-pid,)  # That is the number of a worker's own object.

    def _object_in(self, host: Host) -> Any:
        """Return the object itself, given its host in this process: see `local_arguments.py`."""
        return host.obj


class ChildProxy(WorkerProxy[T], Closing):
    """Builds an object in another process, the *worker*, and lets you use it from this one.

    A crash or a hang of the object cannot take your program with it. Use the object through `live`,
    or through commands such as `call`: see `Proxy`. Call `close` when you are done, or use the
    proxy in a `with` or `async with` block. Otherwise it is closed when it is garbage, or at exit.

    The constructor waits until the object is built. If the factory raises an exception, you get
    that exception.

    Args:
        factory: A function of no arguments that builds the object, such as a class or a lambda. It
            runs in the worker, and may be `async def`.
        timeout: The seconds that a command may run. After that the worker is killed, and the
            command raises `CallTimeout`. Time in the queue does not count. By default there is no
            limit.
        backend: Where the worker runs. The default is `ProcessBackend()`, a process on this
            machine.
        on_crash: What happens after the worker has died or was killed. With `"raise"`, the default,
            every command fails until you call `restart`. With `"restart"`, later commands reach a
            new object. The command that was running fails either way, and is not tried again.
        max_restarts: How often in a row `on_crash="restart"` may replace the worker, without a
            command that succeeds in between. The default is 5, and `None` means no limit.
        soft_timeout: The seconds after which a command is interrupted, as by Ctrl-C, and raises
            `CallTimeout`. The object lives on. By default there is no limit.
        cancel_with_task: Whether cancelling a task also cancels the command that it awaits. By
            default the command goes on running.

    Raises:
        TypeError: `factory` is not callable, or another argument has the wrong type.
        ValueError: An argument has a value that is not allowed, or the backend cannot interrupt
            commands, as `soft_timeout` and `cancel_with_task` need.
        SerializationError: The factory could not be pickled or unpickled.
        WorkerDied: The worker ended before the object was built.
        CallTimeout: Building the object took longer than the backend's `start_timeout`.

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
        limit = restart_limit(on_crash, max_restarts)
        backend = choose_backend(backend)
        # `timeout` goes to the group, which applies it to every command that has no other.
        options = USUAL.changed(SAME, soft_timeout, cancel_with_task)
        options.check_possible(backend)
        group = start_group(factory, ["the worker"], backend, timeout, limit)
        super().__init__(group, KeepAlive(group), group.workers[0], options)

    def clone(self) -> "ChildProxy[T]":
        """Return a new proxy for an exact and independent copy of the object as it is now.

        The copy is a fork of the worker, so the object need not be picklable. The new proxy has the
        same factory and options, and you close it separately.

        Raises:
            RuntimeError: The worker cannot be forked, as on Ray or outside Linux; or it has
                something that cannot be copied, such as a thread or a socket.
            ClosedError: The proxy is closed.
            WorkerDied: The worker has died.
        """
        source = self._worker
        self._group.check_can_copy(source)
        self._restart_if_lost()
        group = self._group.empty_twin()
        clone: ChildProxy[T] = object.__new__(ChildProxy)  # The constructor would start a worker.
        WorkerProxy.__init__(clone, group, KeepAlive(group), group.workers[0], self._options)
        try:
            with new_copies(group) as copies:
                order = CopyOrder(source, source.connection.label)
                drive(copy_workers(group, [order], copies))
                group.workers[0].replace(Reason.RESTORE, copy=copies[0])
        except BaseException:
            group.close()
            raise
        return clone


class LocalProxy(WorkerProxy[T], Closing):
    """Builds an object in your own process, and gives it the interface of a `ChildProxy`.

    Use it to debug, or to write code that works with or without a worker. Each command runs as soon
    as you send it, and arguments and results are not copied. If a command raises an exception, you
    get that when you collect the reply. For an `async def` method, `call` and `apply` give you the
    coroutine to await. There are no time limits, and nothing protects you from a crash.

    If the factory raises an exception, the constructor raises it.

    Args:
        factory: A function of no arguments that builds the object. It may be `async def`.

    Raises:
        TypeError: `factory` is not callable.
    """

    @overload
    def __init__(self, factory: Callable[[], Coroutine[Any, Any, T]]) -> None: ...
    @overload
    def __init__(self, factory: Callable[[], T]) -> None: ...
    def __init__(self, factory: Factory) -> None:
        group = start_group(factory, ["the worker"], backend=None, timeout=None, max_restarts=0)
        super().__init__(group, KeepAlive(group), group.workers[0])

    def clone(self) -> NoReturn:
        """Raise `RuntimeError`, because only an object in a worker can be cloned."""
        raise cannot_copy("it lives in your own process")
