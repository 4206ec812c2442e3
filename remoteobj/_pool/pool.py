"""`ProxyPool`: several replicas of one object, each in a worker of its own.

This file has the public classes. It makes the calls, and leaves it to the `Balancer` to say which
worker gets each of them.
"""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Container,
    Coroutine,
    Iterable,
    Iterator,
)
from typing import Any, Generic, NoReturn, Self, overload

from remoteobj._errors import CallCancelled
from remoteobj._host.paths import check_path
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._pool.balancer import Balancer, PoolCall
from remoteobj._pool.broadcasts import Broadcast, Broadcasts
from remoteobj._pool.leases import LeaseRequest
from remoteobj._pool.mapping import Window
from remoteobj._proxy.future import Future, T
from remoteobj._proxy.interface import function_name
from remoteobj._proxy.loans import pickle_now
from remoteobj._proxy.owning import Closing, choose_backend, start_group
from remoteobj._proxy.proxies import WorkerProxy
from remoteobj._proxy.sending import record_success, send
from remoteobj._wire.serialize import are_atoms
from remoteobj._workers import aio
from remoteobj._workers.backend import Backend, Factory
from remoteobj._workers.call import CANCELLED, NEW, quiet
from remoteobj._workers.group import KeepAlive, Unique, started
from remoteobj._workers.options import SAME, USUAL, OnCrash, is_count, restart_limit
from remoteobj._workers.wait import Operation, Wait, drive, until_done
from remoteobj._workers.worker import Call, Reason, Replacement, Worker, check_not_in_callback


class Replica(WorkerProxy[T]):
    """The proxy for one replica, as `pool[i]` and `pool.lease()` give it."""

    _leased_by: object = None  # Keeps the `ReplicaLease` alive, and so the lease itself.

    def close(self, timeout: float | None = None) -> NoReturn:
        """Raises `TypeError`, because only the whole pool can be closed."""
        name = self._worker.connection.label.name
        raise TypeError(f"{name} belongs to a pool; close the pool instead")

    @property
    def pid(self) -> int | None:
        """The id of the process that the next command would reach."""
        self._restart_if_lost()
        with self._worker.mutex.lock:
            builds = [each.build for each in self._worker.queue if isinstance(each, Replacement)]
        drive(until_done(builds))
        return super().pid

    def _restart_if_lost(self) -> None:
        super()._restart_if_lost()
        if self._worker.connection.is_loss_expected:  # It is replaced whatever `on_crash` says.
            self._worker.restart_if_lost()

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        call = super()._submit(verb, path, args, kwargs, keep)
        if verb == "call" and (args or kwargs):
            self._worker.unrepeated_calls.add(path)
        return call


class ProxyPool(Unique, Closing, Generic[T]):
    """Several replicas of one object, each in a worker. `pool[i]` is a proxy for one replica.

    Args:
        factory: A function of no arguments that builds a replica. It may be `async def`.
        size: The number of replicas.
        timeout: Seconds that a command may run before its worker is killed, and `CallTimeout`
            raised.
        backend: Where the workers run. By default, `ProcessBackend()`.
        on_crash: With `"restart"`, a replica whose worker was lost is built again. With `"raise"`,
            the pool goes on without that replica until `restart()`.
        max_restarts: How many times in a row a replica may be built again, with no successful
            command in between. `None` means no limit.
        soft_timeout: Seconds after which a command is only interrupted, as by Ctrl-C.
        cancel_with_task: Whether a command is cancelled when the task that awaits it is.
        recycle_after: A replica is closed and built again in a new process after exactly this many
            of the pool's calls: those of `call` and `apply`, and the items of a map. The new
            replica gets every `broadcast` again.

    Examples:
        >>> with ProxyPool(lambda: "mississippi", 2) as pool:
        ...     list(pool.map("count", ["i", "p", "ss"]))
        [4, 2, 2]
    """

    @overload
    def __init__(
        self,
        factory: Callable[[], Coroutine[Any, Any, T]],
        size: int,
        *,
        timeout: float | None = ...,
        backend: Backend | None = ...,
        on_crash: OnCrash = ...,
        max_restarts: int | None = ...,
        soft_timeout: float | None = ...,
        cancel_with_task: bool = ...,
        recycle_after: int | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        factory: Callable[[], T],
        size: int,
        *,
        timeout: float | None = ...,
        backend: Backend | None = ...,
        on_crash: OnCrash = ...,
        max_restarts: int | None = ...,
        soft_timeout: float | None = ...,
        cancel_with_task: bool = ...,
        recycle_after: int | None = ...,
    ) -> None: ...
    def __init__(
        self,
        factory: Factory,
        size: int,
        *,
        timeout: float | None = None,
        backend: Backend | None = None,
        on_crash: OnCrash = "raise",
        max_restarts: int | None = 5,
        soft_timeout: float | None = None,
        cancel_with_task: bool = False,
        recycle_after: int | None = None,
    ) -> None:
        if not is_count(size) or not size:
            raise ValueError(f"size must be an integer of 1 or more, not {size!r}")
        if recycle_after is not None and not (is_count(recycle_after) and recycle_after):
            raise ValueError(
                f"recycle_after must be 1 or more calls, or None, not {recycle_after!r}"
            )
        limit = restart_limit(on_crash, max_restarts)
        backend = choose_backend(backend)
        self._options = USUAL.changed(SAME, soft_timeout, cancel_with_task).check_possible(backend)
        backend._check_room(size)
        names = [f"replica {index}" for index in range(size)]
        group = start_group(factory, names, backend, timeout, limit)
        self._group = group
        self._keep_alive = KeepAlive(group)
        self._balancer = Balancer(group, recycle_after)
        # A backend that cannot interrupt a call also cannot say which calls a lost worker began.
        self._can_move_calls = backend._can_interrupt
        self._replicas = [
            Replica[T](group, self._keep_alive, worker, self._options) for worker in group.workers
        ]
        self._broadcasts = Broadcasts(timeout)
        # The workers share this set, because any of them may get a call.
        self._unrepeated_calls: set[str] = set()
        for worker in group.workers:
            worker.unrepeated_calls = self._unrepeated_calls
            worker.prepare = self._broadcasts.prepare
            worker.dispatcher = self._balancer

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call a method in the first free replica, and return a future of its result.

        Args:
            path: The dotted name of the method.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        check_path(path)
        future: Future[Any] = Future(self._submit("call", path, args, kwargs), self._keep_alive)
        if args or kwargs:
            self._unrepeated_calls.add(path)
        return future

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run a function in the worker of the first free replica, and return a future.

        Args:
            fn: The function. Its first argument is the replica.
            *args: Its further positional arguments.
            **kwargs: Its keyword arguments.
        """
        call = self._submit("apply", function_name(fn), (fn, *args), kwargs)
        return Future(call, self._keep_alive)

    def map(
        self, path: str, items: Iterable[Any], *, return_exceptions: bool = False
    ) -> Iterator[Any]:
        """Call a method with each of `items`, and give the results in order.

        Only a few items for each replica are taken ahead of the result that is due.

        Args:
            path: The dotted name of the method.
            items: The method's one argument, for each call.
            return_exceptions: If true, an item's error is given in its place, and the map goes on.
                A replica that an item crashes or hangs is then replaced, whatever `on_crash` and
                `max_restarts` say. An error that is no item's fault, such as the factory's, is
                still raised.
        """
        return self._window(path, return_exceptions).results(iter(items))

    def amap(
        self,
        path: str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        return_exceptions: bool = False,
    ) -> AsyncIterator[Any]:
        """Like `map`, for `async for`.

        Args:
            path: The dotted name of the method.
            items: The method's one argument, for each call. This may be an async iterable.
            return_exceptions: As for `map`.
        """
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        return self._window(path, return_exceptions).async_results(source)

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method in every replica, wait for them all, and return their results.

        A restarted replica gets each broadcast again, in order. A replica that somebody else has
        leased gets the broadcast when that lease ends.

        Args:
            path: The dotted name of the method.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        return drive(self._broadcast(path, args, kwargs, is_blocking=True))

    async def abroadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Like `broadcast`, without blocking the event loop.

        Args:
            path: The dotted name of the method.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        return await aio.drive(self._broadcast(path, args, kwargs, is_blocking=False))

    def lease(self) -> "ReplicaLease[T]":
        """Get a replica to yourself, for the length of a `with` or `async with` block.

        Entering the block waits for an idle replica, and gives its proxy. The pool sends no other
        calls to that replica until the block ends.
        """
        return ReplicaLease(self)

    def restart(self) -> None:
        """Build each dead replica again. The living replicas are left alone."""
        with self._group.mutex.lock:
            self._group.check_open()
            dead = [each._worker for each in self._replicas if each._connection().exit]
            replacements = [worker.replace(Reason.RESTART) for worker in dead]
            self._balancer.run()
        drive(started(replacements))

    def with_options(
        self,
        *,
        timeout: float | None = SAME,
        soft_timeout: float | None = SAME,
        cancel_with_task: bool = SAME,
    ) -> Self:
        """Return a pool with the same replicas, whose commands have other limits.

        An argument that is left out stays as it is, and `None` is no limit.

        Args:
            timeout: Seconds that a command may run before its worker is killed.
            soft_timeout: Seconds after which a command is only interrupted, as by Ctrl-C.
            cancel_with_task: Whether a command is cancelled when the task that awaits it is.
        """
        options = self._options.changed(timeout, soft_timeout, cancel_with_task)
        options.check_possible(self._group.backend)
        replicas = [replica._copy_with(options) for replica in self._replicas]
        pool = object.__new__(type(self))
        vars(pool).update(vars(self), _options=options, _replicas=replicas)
        return pool

    def __getitem__(self, index: int) -> Replica[T]:
        return self._replicas[index]

    def __len__(self) -> int:
        return len(self._replicas)

    def __iter__(self) -> Iterator[Replica[T]]:
        return iter(self._replicas)

    def __repr__(self) -> str:
        connections = [worker.connection for worker in self._group.workers]
        living = sum(each.exit is None for each in connections)
        state = "closed" if self._group.closed else f"{living} running"
        return f"<ProxyPool of {len(self)} {connections[0].class_name}: {state}>"

    def _submit(
        self, verb: Verb, path: str, args: Args, kwargs: Kwargs, may_crash: bool = False
    ) -> Call:
        """Make a call, and send it to the best worker or else put it in the backlog."""
        group = self._group
        balancer = self._balancer
        # The first worker stands in until one is chosen.
        call = PoolCall(group.workers[0], verb, path, (args, kwargs))
        call.on_reply = _on_reply
        if may_crash:
            call.may_crash = True
            call.needs_idle_worker = not self._can_move_calls
        with group.mutex.lock:
            self._check_usable()
            # Only the balancer's own sending keeps the order of the backlog, and keeps other calls
            # from reaching a worker between the choice and the sending.
            needs_balancer = balancer.backlog or balancer.recycle_after or call.needs_idle_worker
            worker = None if needs_balancer else balancer.choose()
            if worker is None or worker.connection.pending or worker.queue:
                # The call may be sent later or again, and the user may change its arguments.
                if not (are_atoms(call.arguments) or pickle_now(call)):
                    return call  # It has failed.
                balancer.make_movable(call)
            if worker:
                call.worker = worker
                return send(call, self._options)
            call.use(self._options)
            balancer.add_to_backlog(call)
        return call

    def _check_usable(self) -> None:
        self._group.check_open()
        check_not_in_callback(self._group.workers)

    def _window(self, path: str, return_exceptions: bool) -> Window:
        check_path(path)
        if type(return_exceptions) is not bool:
            raise TypeError(f"return_exceptions must be True or False, not {return_exceptions!r}")
        self._group.check_open()

        def submit(item: Any) -> Call:
            return self._submit("call", path, (item,), {}, may_crash=return_exceptions)

        return Window(submit, len(self), return_exceptions)

    def _broadcast(
        self, path: str, args: Args, kwargs: Kwargs, is_blocking: bool
    ) -> Operation[list[Any]]:
        check_path(path)
        broadcast = Broadcast.of(path, args, kwargs)
        group = self._group
        self._check_usable()
        # The earlier calls finish first. Otherwise one of them could move to a replica that has had
        # this broadcast, or crash a replica just ahead of it.
        yield from until_done(self._balancer.unfinished())
        calls = [Call(worker, "call", path, (args, kwargs)) for worker in group.workers]
        with group.mutex.lock:  # So that all replicas get broadcasts in one order.
            group.check_open()
            self._send_to_all(broadcast, calls, self._balancer.leased_by_others(is_blocking))
        if broadcast is None:
            self._unrepeated_calls.add(path)
        yield from until_done(calls)
        with group.mutex.lock:
            self._broadcasts.settle()
        for call in calls:  # Only the first error is raised, and the others are not to be logged.
            call.mark_read()
        return [call.collect() for call in calls]

    def _send_to_all(
        self, broadcast: Broadcast | None, calls: list[Call], leased: Container[Worker]
    ) -> None:
        """Send each replica its call of a broadcast. The calls for `leased` workers must wait."""
        sent = 0
        try:
            if broadcast:
                self._broadcasts.begin(broadcast, calls)
            for replica, call in zip(self._replicas, calls, strict=True):
                replica._restart_if_lost()
                call.on_reply = record_success
                if call.worker not in leased:
                    self._balancer.send_deferred(call.worker)
                    send(call, self._options)
                elif pickle_now(call):
                    call.use(self._options)
                    self._balancer.defer(call)
                sent += 1
        except BaseException:
            # Ctrl-C: if the remaining calls were left NEW, the broadcast would stay under way.
            for call in calls[sent:]:
                if call.state is NEW:
                    quiet(call).fail(CallCancelled(f"{call} was interrupted"), CANCELLED)
            raise


def _on_reply(call: Call, value: Any) -> Any:
    call.arguments = None  # A movable call has kept them until now.
    return record_success(call, value)


class ReplicaLease(Generic[T]):
    """The context manager that `ProxyPool.lease` returns."""

    def __init__(self, pool: ProxyPool[T]) -> None:
        self._pool = pool
        self._requests: list[LeaseRequest] = []  # One for each block that is open, innermost last.

    def __enter__(self) -> Replica[T]:
        return drive(self._waiting())

    async def __aenter__(self) -> Replica[T]:
        return await aio.drive(self._waiting())

    def __exit__(self, *exception: object) -> None:
        self._pool._balancer.end_lease(self._requests.pop())

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def _waiting(self) -> Operation[Replica[T]]:
        """Wait for a lease, and return the proxy of its replica."""
        pool = self._pool
        workers = pool._group.workers
        request = LeaseRequest(workers[0], self)
        try:
            with pool._group.mutex.lock:
                pool._check_usable()
                pool._balancer.add_to_backlog(request)
            yield Wait([request])
            request.collect()
            self._requests += [request]  # Ctrl-C: unlike `append`, this is no call.
            index = workers.index(request.worker)
            replica = pool[index]._copy_with(
                pool._options
            )  # A new proxy, which is the holder's own.
            replica._leased_by = self
            return replica
        except BaseException:
            pool._balancer.end_lease(request)
            raise
