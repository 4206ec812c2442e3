"""`ProxyPool`: several replicas of one object, each in a worker of its own."""

import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, Generic, NoReturn, overload

from remoteobj._backends.base import Backend, Factory
from remoteobj._host.host import repeat_broadcast
from remoteobj._host.paths import check_path
from remoteobj._proxy.future import Future, T, Uncollected
from remoteobj._proxy.kept import send
from remoteobj._proxy.proxies import Closing, WorkerProxy, choose_backend, note_success, start_group
from remoteobj._proxy.stream import collect_in_loop
from remoteobj._wire.serialize import (
    PICKLING_ERRORS,
    Sealed,
    dumps,
    seal,
    serialization_error,
)
from remoteobj._workers.call import Call
from remoteobj._workers.group import Lease, OnCrash, Unique, is_count, restart_limit
from remoteobj._workers.settings import Settings
from remoteobj._workers.wait import block, drive, until_done

log = logging.getLogger("remoteobj")

# For each replica, `map` has this many items unanswered, and this many not yet handed out.
_QUEUED, _AHEAD = 2, 4


class Replica(WorkerProxy[T]):
    def close(self, timeout: float | None = None) -> NoReturn:
        name = self._worker.connection.label.name
        raise TypeError(f"{name} belongs to a pool; close the pool instead")


class _Broadcasts:
    """Apart from the pool, which its workers must not keep alive."""

    def __init__(self, timeout: float | None) -> None:
        self.settings, self._timeout = Settings[Sealed](), timeout or math.inf

    def prepare(self, setup: Call) -> None:
        commands = self.settings.commands()
        setup.arguments = tuple((repeat_broadcast, command) for command in commands), {}
        setup.time_limit = self._timeout * max(1, len(commands))


class ProxyPool(Unique, Closing, Generic[T]):
    """`size` objects from one factory. The other arguments are those of `ChildProxy`.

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
    ) -> None:
        if not is_count(size) or not size:
            raise ValueError(f"size must be an integer of 1 or more, not {size!r}")
        limit, backend = restart_limit(on_crash, max_restarts), choose_backend(backend)
        backend._check_room(size)
        names = [f"replica {index}" for index in range(size)]
        self._group = group = start_group(factory, names, backend, timeout, limit)
        self._lease = Lease(group)
        self._replicas = [Replica[T](group, self._lease, worker) for worker in group.workers]
        self._broadcasts = _Broadcasts(timeout)
        for worker in group.workers:
            worker.prepare = self._broadcasts.prepare
        self._turns = itertools.count()
        self._broadcasting = threading.RLock()  # So that all replicas get them in one order.

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call a method of the replica that has the fewest commands to answer."""
        call = self._least_busy()._submit("call", path, args, kwargs)
        return Future(call, Uncollected(), self._lease)

    def map(self, path: str, items: Iterable[Any]) -> Iterator[Any]:
        """Call a method with each item, and give the results in order.

        Only a few items for each replica are taken ahead of the result that is due.
        """
        check_path(path)
        self._group.check_open()
        return self._map(path, iter(items))

    def broadcast(self, path: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every replica. The last for each path is repeated after a restart."""
        check_path(path)
        try:
            setting = seal(dumps((path, args, kwargs)))
        except PICKLING_ERRORS as error:
            raise serialization_error(f"pickle the arguments of {path}()", error) from error
        broadcasts, successes = self._broadcasts, list[Call]()

        def remember(call: Call, value: Any) -> Any:  # As replies arrive, even after Ctrl-C.
            if not successes:
                broadcasts.settings = broadcasts.settings.adding(path, setting)
            successes.append(call)
            return note_success(call, value)

        self._group.check_open()
        with self._broadcasting:
            calls = [Call(worker, "call", path, (args, kwargs)) for worker in self._group.workers]
            for replica, call in zip(self._replicas, calls, strict=True):
                replica._look_ahead()
                call.on_reply = remember
                send(call)
            drive(until_done(calls))
            # Another thread's command may have restarted a replica meanwhile, without the setting.
            for call in calls:
                if successes and call.connection is not call.worker.connection:
                    send(Call(call.worker, "call", path, (args, kwargs)))
        for call in calls:
            call.mark_read()
        return [call.collect() for call in calls]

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

    def _least_busy(self) -> Replica[T]:
        """Equals take turns. A dead one is chosen, to raise its error, only if all are dead."""
        self._group.check_open()
        first = next(self._turns) % len(self)
        best, least = self._replicas[first], math.inf
        for replica in self._replicas[first:] + self._replicas[:first]:
            replica._look_ahead()
            own = replica._connection()
            if not (own.exit or own.ending) and len(own.pending) < least:
                best, least = replica, len(own.pending)
                if not least:
                    break
            elif own.exit and not own.first_loss and not own.ending:
                log.warning("%s; the pool goes on without it", own.explain_loss())
        return best

    def _map(self, path: str, items: Iterator[Any]) -> Iterator[Any]:
        calls: deque[Call] = deque()
        has_more, failure = True, None
        while calls or has_more:
            waiting = [call for call in calls if not call.done]
            if has_more and len(calls) < _AHEAD * len(self) and len(waiting) < _QUEUED * len(self):
                try:
                    item = next(items)
                except Exception as error:  # Raised in its turn, after the earlier results.
                    has_more, failure = False, None if type(error) is StopIteration else error
                else:
                    calls.append(self._least_busy()._submit("call", path, (item,), {}))
            elif not calls[0].done:
                block(waiting, 1, math.inf)
            while calls and calls[0].done:
                yield collect_in_loop(calls.popleft())
        if failure is not None:
            raise failure
