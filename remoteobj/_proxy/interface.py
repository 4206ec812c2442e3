"""The proxy interface, and `Ref`, which is the proxy that its commands make."""

import math
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast, overload

from remoteobj._host.describing import describe
from remoteobj._host.paths import check_path
from remoteobj._host.refs import Kept
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.base import BaseProxy
from remoteobj._proxy.future import Future, T
from remoteobj._proxy.holds import Hold, new_number
from remoteobj._proxy.live import make_stand_in
from remoteobj._proxy.live_classes import make_class
from remoteobj._proxy.live_commands import LiveCommand, forget_methods, opening_reply
from remoteobj._proxy.live_registry import registry_of
from remoteobj._proxy.sending import send_to_kept
from remoteobj._proxy.stream import Stream
from remoteobj._proxy.uncollected import Convert, Entry
from remoteobj._workers.connection import Connection, State
from remoteobj._workers.options import SAME, Options
from remoteobj._workers.wait import Operation, Wait, block, drive
from remoteobj._workers.worker import Call

P = ParamSpec("P")
R = TypeVar("R")


def function_name(fn: object) -> str:
    """What stands for the path in an `apply` command."""
    if not callable(fn):
        raise TypeError(f"apply() takes a function of the object, not {fn!r}")
    return str(getattr(fn, "__name__", type(fn).__name__))


class Proxy(BaseProxy, Generic[T]):
    """Commands on one object. They run in the order sent, and a path may have dots.

    Use this class to annotate any proxy: a `ChildProxy`, a `LocalProxy`, a `Ref`, `pool[i]` or
    `batch.envs[i]`.
    """

    _live_class: type | None = None
    _stand_in: "weakref.ref[Any] | None" = None  # Its `live`, while somebody has that.

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in dir(type(self)):
            raise AttributeError(f"that would not reach the object: use set({name!r}, value)")
        super().__setattr__(name, value)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Future:
        """Call the method at `path`, with `args` and `kwargs`."""
        return self._later("call", path, args, kwargs)

    def get(self, path: str) -> Future:
        """Read the attribute at `path`, without calling it."""
        return self._later("get", path, (), {})

    def set(self, path: str, value: Any, *, create: bool = False) -> Future[None]:
        """Write `value` to the attribute at `path`, which must exist unless `create` is true."""
        self._note_set(path)
        return self._later("set", path, (value, create), {})

    def hasattr(self, path: str) -> Future[bool]:
        """Ask whether every part of `path` exists."""
        return self._later("hasattr", path, (), {})

    @overload
    def apply(
        self,
        fn: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[R]: ...
    @overload
    def apply(
        self, fn: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[R]: ...
    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Run `fn` beside the object, with the object and then `args` and `kwargs`."""
        return self._later("apply", function_name(fn), (fn, *args), kwargs)

    def ref(self, path: str, /, *args: Any, **kwargs: Any) -> "Future[Ref]":
        """Like `call`, but the result stays in the worker, and its value is a `Ref` to that."""
        call, hold = self._keeping("ref", path, args, kwargs)
        return self._future(call, Ref(hold)._describe)

    def stream(self, path: str, /, *args: Any, **kwargs: Any) -> Stream:
        """Like `call`, but iterate over what the method returns, one item at a time.

        Each item is a copy. One that cannot be pickled stays in the worker, as a live value.
        """
        call, hold = self._keeping("stream", path, args, kwargs)
        return Stream(hold, call, self._opening_item)

    def call_sync(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """`call`, and wait for the value."""
        return self._run("call", path, args, kwargs)

    def get_sync(self, path: str) -> Any:
        """`get`, and wait for the value."""
        return self._run("get", path, (), {})

    def set_sync(self, path: str, value: Any, *, create: bool = False) -> None:
        """`set`, and wait until it is done."""
        self._note_set(path)
        self._run("set", path, (value, create), {})

    def hasattr_sync(self, path: str) -> bool:
        """`hasattr`, and wait for the answer."""
        return bool(self._run("hasattr", path, (), {}))

    @overload
    def apply_sync(
        self,
        fn: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def apply_sync(
        self, fn: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def apply_sync(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`apply`, and wait for the value."""
        return self._run("apply", function_name(fn), (fn, *args), kwargs)

    def ref_sync(self, path: str, /, *args: Any, **kwargs: Any) -> "Ref":
        """`ref`, and wait for the reference."""
        call, hold = self._keeping("ref", path, args, kwargs)
        block((call,), 1, math.inf)
        return Ref(hold)._describe(call.collect())

    def result(self, timeout: float | None = None) -> Any:
        """Collect the oldest reply to this thread's commands that nobody has collected.

        After `timeout` seconds raise `TimeoutError`; the reply can still be collected later.

        If a thread keeps collecting later replies and passing over earlier ones, only the last
        thousand of those are kept, and this raises `RuntimeError`.
        """
        uncollected = self._uncollected.of_this_thread()
        oldest = uncollected.oldest()
        if oldest is None:
            self._group.check_open()
            raise RuntimeError(
                "result() has nothing to collect: this thread has no command pending"
            )
        return Future(oldest.call, self._keep_alive, uncollected, oldest).result(timeout)

    def with_options(
        self,
        *,
        timeout: float | None = SAME,
        soft_timeout: float | None = SAME,
        cancel_with_task: bool = SAME,
    ) -> Self:
        """A view of the same object, whose commands have other limits.

        `timeout`, `soft_timeout` and `cancel_with_task` are as for `ChildProxy`. One that is left
        out stays as it is, and `None` is no limit.
        """
        options = self._options.changed(timeout, soft_timeout, cancel_with_task)
        return self._copy_with(
            options.check_possible(self._group.backend if self._worker.is_remote else None)
        )

    def _copy_with(self, options: Options) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _options=options, _stand_in=None)
        return view

    @property
    def live(self) -> T:
        """The object, in ordinary Python syntax. Each use is a command, and blocks.

        A result is copied only if you could not tell the copy from the original. Any other stays in
        the worker, and is live too.
        """
        if self._live_class is None:
            drive(self._learning_class())
        stand_in = self._stand_in and self._stand_in()
        if stand_in is None:
            with self._worker.mutex.lock:  # Another thread may be making one too.
                stand_in = self._stand_in and self._stand_in()
                if stand_in is None:
                    stand_in = make_stand_in(cast(type, self._live_class), self)
                    vars(self)["_stand_in"] = weakref.ref(stand_in)
        return cast(T, stand_in)

    def _getting_stand_in(self) -> Operation[Any]:
        if self._live_class is None:
            yield from self._learning_class()
        return self.live

    def _learning_class(self) -> Operation[None]:
        yield Wait([call := self._submit("apply", "live", (describe,), {})])
        self._live_class = make_class(call.collect())

    def _note_set(self, path: str) -> None:
        """The new value may hide a method."""
        live_class: Any = self._live_class
        if live_class and type(path) is str:
            forget_methods(live_class, (path,))

    def _new_ref(self, hold: Hold, kept: Kept) -> "Ref":
        return Ref(hold)._describe(kept)

    def _opening_item(self, call: Call) -> Operation[Any]:
        """For a stream's item that has stayed in the worker."""
        value, _ = yield from opening_reply(LiveCommand(self, None, call.keep), call)
        return value

    @property
    def pid(self) -> int | None:
        """The id of the process that holds the object."""
        self._restart_if_lost()
        if (connection := self._connection()).state is State.STARTING:
            for build in list(connection.pending)[:1]:
                block((cast(Call, build),), 1, math.inf)
        return connection.pid

    @property
    def alive(self) -> bool:
        """Whether the object can take commands."""
        self._restart_if_lost()
        connection = self._connection()
        if connection.exit:
            connection.is_loss_known = True
        return connection.exit is None and not self._group.closed

    def __repr__(self) -> str:
        connection = self._connection()
        return f"<{self._name()}, pid {connection.pid}: {self._state(connection)}>"

    def _name(self) -> str:
        return f"{type(self).__name__} of {self._worker.connection.class_name or 'an object'}"

    def _state(self, connection: Connection) -> str:
        if self._group.closed:
            return "closed"
        return connection.exit.event if connection.exit else connection.state.name.lower()

    def _later(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Future:
        return self._future(self._submit(verb, path, args, kwargs))

    def _future(self, call: Call, convert: Convert = None) -> Future:
        uncollected = self._uncollected.of_this_thread()
        entry = Entry(call, convert)
        future: Future = Future(call, self._keep_alive, uncollected, entry)
        uncollected.add(entry)
        return future

    def _keeping(self, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> tuple[Call, Hold]:
        call = self._submit(verb, path, args, kwargs, number := new_number())
        return call, Hold(self._group, self._keep_alive, call, number)


class Ref(Proxy[Any]):
    """A proxy for another object in the same worker, whose order of commands it shares.

    As an argument of a command to that worker, it arrives as the object itself.

    Examples:
        >>> from remoteobj import ChildProxy
        >>> with ChildProxy(lambda: {"a": [2, 1]}) as lists, lists.ref_sync("get", "a") as a:
        ...     a.call_sync("sort")
        ...     lists.call_sync("copy")
        {'a': [1, 2]}
    """

    def __init__(self, hold: Hold) -> None:
        super().__init__(hold.group, hold.keep_alive, hold.worker, hold.options)
        self._hold = hold
        self._class_name = ""
        self._class_key: object = None

    def close(self) -> None:
        """Let go of the object, without calling its `close`."""
        self._hold.release()
        self._hold.worker.release_dropped()

    def __enter__(self) -> Self:
        self._hold.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        """Whether the object can take commands."""
        return super().alive and not (self._hold.is_released or self._hold.connection.ending)

    def _describe(self, kept: Kept) -> Self:
        self._class_name, self._class_key = kept.class_name, kept.class_key
        self._live_class = registry_of(self._hold.connection).find_class(kept.class_key)
        return self

    def _learning_class(self) -> Operation[None]:
        yield from super()._learning_class()
        registry_of(self._hold.connection).add_class(self._class_key, cast(type, self._live_class))

    def _remoteobj_hold(self) -> Hold:
        return self._hold

    def _reduce_to_object(self) -> Any:
        return self.__reduce_ex__(5)

    def _name(self) -> str:
        return f"Ref of {self._class_name}"

    def _state(self, connection: Connection) -> str:
        return "closed" if self._hold.is_released else super()._state(connection)

    def _connection(self) -> Connection:
        self._worker.catch_up()
        return self._hold.connection

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        check_path(path)
        return send_to_kept(self._hold, verb, path, args, kwargs, keep, self._options)
