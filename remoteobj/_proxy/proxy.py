"""The proxy interface, and the two proxies that own their object."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

from remoteobj._backends.base import Backend, Factory, check_limit
from remoteobj._backends.process import ProcessBackend
from remoteobj._host.host import Args, Kwargs, Verb
from remoteobj._host.paths import check_path
from remoteobj._proxy import aio
from remoteobj._proxy.future import Future, Uncollected
from remoteobj._proxy.group import Lease, Unique, WorkerGroup, built, retire
from remoteobj._proxy.wait import block, drive
from remoteobj._proxy.worker import Call, Worker, WorkerLabel

_LABEL = WorkerLabel("the worker", (), "Call restart() to carry on with a new worker.")


def function_name(fn: object) -> str:
    """What stands for the path in an `apply` command."""
    if not callable(fn):
        raise TypeError(f"apply() takes a function of the object, not {fn!r}")
    return str(getattr(fn, "__name__", type(fn).__name__))


def choose_backend(backend: object) -> Backend:
    if backend is None:
        return ProcessBackend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be ProcessBackend(...) or RayBackend(...), not {backend!r}")
    return backend


class Proxy(Unique, ABC):
    """Commands on one object. They run in the order sent; paths are dotted."""

    def __init__(self, group: WorkerGroup, lease: Lease) -> None:
        self._group, self._lease = group, lease
        # By thread object, not by id: a new thread may get the id of one that has ended.
        self._uncollected: WeakKeyDictionary[threading.Thread, Uncollected] = WeakKeyDictionary()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in dir(type(self)):
            raise AttributeError(f"that would not reach the object: use set({name!r}, value)")
        super().__setattr__(name, value)

    @abstractmethod
    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Call:
        """Check the path, and that the proxy is open; then send."""

    @abstractmethod
    def _worker(self) -> Worker: ...

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Future:
        """Call the method at `path`."""
        return self._later("call", path, args, kwargs)

    def get(self, path: str) -> Future:
        """Read the attribute at `path`, without calling it."""
        return self._later("get", path, (), {})

    def set(self, path: str, value: Any, *, create: bool = False) -> Future:
        """Write the attribute at `path`, which must exist unless `create` is true."""
        return self._later("set", path, (value, create), {})

    def hasattr(self, path: str) -> Future:
        """Ask whether every part of `path` exists."""
        return self._later("hasattr", path, (), {})

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Run `fn(obj, *args, **kwargs)` beside the object."""
        return self._later("apply", function_name(fn), (fn, *args), kwargs)

    def call_sync(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """`call`, and wait for the value."""
        return self._now("call", path, args, kwargs)

    def get_sync(self, path: str) -> Any:
        """`get`, and wait for the value."""
        return self._now("get", path, (), {})

    def set_sync(self, path: str, value: Any, *, create: bool = False) -> None:
        """`set`, and wait until it is done."""
        self._now("set", path, (value, create), {})

    def hasattr_sync(self, path: str) -> bool:
        """`hasattr`, and wait for the answer."""
        return bool(self._now("hasattr", path, (), {}))

    def apply_sync(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`apply`, and wait for the value."""
        return self._now("apply", function_name(fn), (fn, *args), kwargs)

    def result(self, timeout: float | None = None) -> Any:
        """Collect the oldest reply to this thread's commands that nobody has collected."""
        uncollected = self._uncollected.get(threading.current_thread())
        if not uncollected:
            self._group.check_open()
            raise RuntimeError(
                "result() has nothing to collect: this thread has no command pending"
            )
        return Future(next(iter(uncollected)), uncollected, self._lease).result(timeout)

    @property
    def pid(self) -> int | None:
        """The id of the process that holds the object."""
        return self._worker().pid

    @property
    def alive(self) -> bool:
        """Whether the object can take commands."""
        worker = self._worker()
        worker.catch_up()
        return worker.exit is None and not self._group.closed

    def _later(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Future:
        uncollected = self._uncollected.setdefault(threading.current_thread(), Uncollected())
        call = self._submit(verb, path, args, kwargs)
        uncollected[call] = None
        return Future(call, uncollected, self._lease)

    def _now(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
        call = self._submit(verb, path, args, kwargs)
        block((call,), 1, math.inf)
        return call.value if call.error is None else call.collect()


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


class _OwningProxy(Proxy, Closing):
    def __init__(self, factory: Factory, backend: Backend | None, timeout: float | None) -> None:
        if not callable(factory):
            raise TypeError(
                f"expected a function that builds the object, not a {type(factory).__name__}; "
                "pass the class, or wrap its construction in a lambda"
            )
        group = WorkerGroup([factory], [_LABEL], backend, check_limit("timeout", timeout))
        super().__init__(group, Lease(group))
        self._restarting = threading.RLock()

    def restart(self) -> None:
        """Close the object, if it still lives, and build a new one with the same factory."""
        with self._restarting:
            self._group.check_open()
            drive(retire([self._worker()]))
            drive(built([self._group.start(0)]))

    def _worker(self) -> Worker:
        return self._group.workers[0]

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Call:
        if type(path) is not str or self._group.closed:
            check_path(path)
            self._group.check_open()
        worker = self._group.workers[0]
        call = Call(worker, verb, path)
        worker.submit(call, verb, path, args, kwargs)
        return call


class ChildProxy(_OwningProxy):
    """Runs the object that `factory()` builds in another process.

    `timeout` limits each command: past it the worker is killed, and `CallTimeout` raised.

    >>> with ChildProxy(lambda: [3, 1, 2]) as numbers:
    ...     sorting = numbers.call("sort")
    ...     numbers.call_sync("pop")
    3
    """

    def __init__(
        self, factory: Factory, *, timeout: float | None = None, backend: Backend | None = None
    ) -> None:
        super().__init__(factory, choose_backend(backend), timeout)


class LocalProxy(_OwningProxy):
    """The interface of `ChildProxy` on an object in this process, by reference.

    Each command runs at once, and its error is held until collected.
    """

    def __init__(self, factory: Factory) -> None:
        super().__init__(factory, None, None)
