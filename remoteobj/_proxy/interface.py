"""`Proxy`: the public interface that all proxies share. And `Ref`, the proxy for a kept object.

Each public method only chooses a verb, and how to return the reply. A subclass says where commands
go, by implementing `_submit`. `Ref` is in this module because it is a `Proxy` that any `Proxy` can
return.
"""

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
    """Check the function of an `apply`, and return the name that error messages give it."""
    if not callable(fn):
        raise TypeError(f"apply() takes a function of the object, not {fn!r}")
    return str(getattr(fn, "__name__", type(fn).__name__))


class Proxy(BaseProxy, Generic[T]):
    """The interface for sending commands to one object, wherever that object lives.

    Use this class to annotate any proxy: a `ChildProxy`, a `LocalProxy`, a `Ref`, `pool[i]` or
    `batch.envs[i]`. You do not build one directly.

    Commands run one at a time, in the order in which they were sent. For an object in a worker,
    their arguments and results are copies. `call`, `get`, `set`, `hasattr`, `apply` and `ref` each
    return a `Future` without waiting. Each has a twin whose name ends in `_sync`, which waits and
    returns the value. `live` offers the same object in ordinary Python syntax.

    A `path` is the name of an attribute, or several names with dots, such as `"game.player.name"`.
    It sees through env wrappers.

    If the object raises an exception, you get that exception when you collect the reply, and the
    object lives on. Any command can also fail with the errors below.

    Raises:
        TypeError: The path is not a string. This is raised when you send the command.
        ClosedError: The proxy is closed, or belongs to another process.
        SerializationError: An argument or the result could not be pickled or unpickled.
        CallTimeout: The command passed its `timeout` or its `soft_timeout`.
        CallCancelled: You cancelled the command's future.
        WorkerDied: The worker ended before the command had finished.
    """

    _live_class: type | None = None  # The class of the stand-in, once that is known.
    # The stand-in refers to this proxy. So this is weak, or a cycle would delay freeing both.
    _stand_in: "weakref.ref[Any] | None" = None

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in dir(type(self)):
            raise AttributeError(
                f"assigning to a proxy would not reach its object: use set({name!r}, value)"
            )
        super().__setattr__(name, value)

    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Future:
        """Call a method of the object, and return a future for its result.

        A worker awaits an `async def` method. The future raises `AttributeError` if there is no
        such method.

        Args:
            path: The name of the method, which may have dots.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        return self._future_for(self._submit("call", path, args, kwargs))

    def get(self, path: str) -> Future:
        """Read an attribute of the object, and return a future for its value.

        A method is returned and not called. The future raises `AttributeError` if there is no such
        attribute.

        Args:
            path: The name of the attribute, which may have dots.
        """
        return self._future_for(self._submit("get", path, (), {}))

    def set(self, path: str, value: Any, *, create: bool = False) -> Future[None]:
        """Assign to an attribute of the object, and return a future whose value is `None`.

        Args:
            path: The name of the attribute, which may have dots.
            value: The attribute's new value.
            create: Whether to add the attribute if it does not exist. By default the future then
                raises `AttributeError`, because the name is probably a typo.
        """
        self._forget_method(path)
        return self._future_for(self._submit("set", path, (value, create), {}))

    def hasattr(self, path: str) -> Future[bool]:
        """Ask whether the object has an attribute, and return a future for the answer.

        Args:
            path: The name of the attribute. If it has dots, every name in it must exist.
        """
        return self._future_for(self._submit("hasattr", path, (), {}))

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
        """Run `fn(obj, *args, **kwargs)` beside the object, and return a future for its result.

        Use this to do several things in one command, or to copy only a part of a large value.

        Args:
            fn: A function whose first argument is the object. It may be a lambda or `async def`.
            *args: The function's further positional arguments.
            **kwargs: The function's keyword arguments.

        Raises:
            TypeError: `fn` is not callable.
        """
        return self._future_for(self._submit("apply", function_name(fn), (fn, *args), kwargs))

    def ref(self, path: str, /, *args: Any, **kwargs: Any) -> "Future[Ref]":
        """Call a method, leave its result in the worker, and return a future for a `Ref` to it.

        Use this for a result that is large, or that cannot be pickled.

        Args:
            path: The name of the method, which may have dots.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        call, hold = self._submit_and_hold("ref", path, args, kwargs)
        ref = Ref(hold)
        return self._future_for(call, convert=ref._record_class)

    def stream(self, path: str, /, *args: Any, **kwargs: Any) -> Stream:
        """Call a method that returns an iterable, and return a `Stream` of its items.

        The method may be a generator or an async generator. If it raises, you get the exception
        when you ask for the first item. Each item is a copy, but an item that cannot be pickled
        stays in the worker as a live value.

        Args:
            path: The name of the method, which may have dots.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        call, hold = self._submit_and_hold("stream", path, args, kwargs)
        return Stream(hold, call, self._opening_item)

    def call_sync(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Like `call`, but wait, and return the method's result or raise its error."""
        return self._run("call", path, args, kwargs)

    def get_sync(self, path: str) -> Any:
        """Like `get`, but wait, and return the attribute's value or raise the error."""
        return self._run("get", path, (), {})

    def set_sync(self, path: str, value: Any, *, create: bool = False) -> None:
        """Like `set`, but wait until the attribute is set, and raise any error."""
        self._forget_method(path)
        self._run("set", path, (value, create), {})

    def hasattr_sync(self, path: str) -> bool:
        """Like `hasattr`, but wait, and return the answer."""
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
        """Like `apply`, but wait, and return the function's result or raise its error."""
        return self._run("apply", function_name(fn), (fn, *args), kwargs)

    def ref_sync(self, path: str, /, *args: Any, **kwargs: Any) -> "Ref":
        """Like `ref`, but wait, and return the `Ref` or raise the method's error."""
        call, hold = self._submit_and_hold("ref", path, args, kwargs)
        block((call,), 1, math.inf)
        return Ref(hold)._record_class(call.collect())

    def result(self, timeout: float | None = None) -> Any:
        """Collect the oldest of this thread's replies that nobody has collected yet.

        This returns the command's value or raises its error, as its future's `result` would. So you
        can send commands, drop their futures, and collect the replies in order.

        A reply is *passed over* once its thread collects a later reply, or after a minute. Only the
        last 1,000 or 32 MiB of those replies are kept.

        Args:
            timeout: The seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The reply has not come within `timeout`. You can still collect it later.
            RuntimeError: This thread has no reply to collect, or its oldest reply was passed over
                and is no longer kept.
            ClosedError: There is no reply to collect, and the proxy is closed.
        """
        uncollected = self._uncollected.of_this_thread()
        oldest = uncollected.oldest()
        if oldest is None:
            self._group.check_open()
            raise RuntimeError(
                "result() has nothing to collect: this thread has no command pending"
            )
        future: Future = Future(oldest.call, self._keep_alive, uncollected, oldest)
        return future.result(timeout)

    def with_options(
        self,
        *,
        timeout: float | None = SAME,
        soft_timeout: float | None = SAME,
        cancel_with_task: bool = SAME,
    ) -> Self:
        """Return another proxy for the same object, whose commands have other limits.

        This proxy keeps its own limits. An option that you leave out stays as it is. The references
        and live values that you get from the new proxy have the new limits too.

        Args:
            timeout: The seconds that a command may run before its worker is killed. `None` means
                no limit.
            soft_timeout: The seconds that a command may run before it is interrupted, as by Ctrl-C.
                `None` means no limit.
            cancel_with_task: Whether cancelling a task also cancels the command that it awaits.

        Raises:
            TypeError: A limit is not a number, or `cancel_with_task` is not a bool.
            ValueError: A limit is not above 0, or an option cannot be enforced. An object in your
                own process can have no time limit, and Ray cannot interrupt a command.
        """
        options = self._options.changed(timeout, soft_timeout, cancel_with_task)
        backend = self._group.backend if self._worker.is_remote else None
        options.check_possible(backend)
        return self._copy_with(options)

    @property
    def live(self) -> T:
        """A stand-in for the object, which you use in ordinary Python syntax.

        Each method call, attribute access or operator is a command, and waits for its reply. You
        await an `async def` method as usual.

        A result is copied only if you could not tell the copy from the original, as for a number or
        a new list. Any other result stays in the worker, and you get a *live value* for it, which
        works in the same way. `copy.deepcopy` gives you a local copy of a live value.

        If a call changes an argument, such as a list or an array, your own argument gets the change
        too. A change that cannot be repeated raises `TypeError`. Pass such an argument with `lend`.
        """
        # Hot path: `proxy.live.method()` usually makes a new stand-in each time.
        if self._live_class is None:
            drive(self._learning_class())
        stand_in = self._stand_in() if self._stand_in else None
        if stand_in is None:
            with self._worker.mutex.lock:  # Another thread may be making one too, so look again.
                stand_in = self._stand_in() if self._stand_in else None
                if stand_in is None:
                    stand_in = make_stand_in(cast(type, self._live_class), self)
                    vars(self)["_stand_in"] = weakref.ref(stand_in)  # Faster than `__setattr__`.
        return cast(T, stand_in)

    @property
    def pid(self) -> int | None:
        """The id of the process that has the object.

        If that process is just starting, this waits for it. It is `None` if the process has not
        got as far as reporting its id.
        """
        self._restart_if_lost()
        connection = self._connection()
        if connection.state is State.STARTING:
            pending = list(connection.pending)  # A copy, because another thread may empty it.
            if pending:
                build = cast(Call, pending[0])  # Its reply brings the pid.
                block((build,), 1, math.inf)
        return connection.pid

    @property
    def alive(self) -> bool:
        """Whether the object can take commands: the proxy is open, and its worker is running.

        With `on_crash="restart"`, reading this replaces a worker that has died.
        """
        self._restart_if_lost()
        connection = self._connection()
        if connection.exit:
            connection.is_loss_known = True  # The user knows now, so `close` need not raise.
        return connection.exit is None and not self._group.closed

    def __repr__(self) -> str:
        connection = self._connection()
        return f"<{self._name()}, pid {connection.pid}: {self._state(connection)}>"

    def _name(self) -> str:
        """Return what `repr` calls this proxy."""
        class_name = self._worker.connection.class_name or "an object"
        return f"{type(self).__name__} of {class_name}"

    def _state(self, connection: Connection) -> str:
        """Return the state that `repr` shows."""
        if self._group.closed:
            return "closed"
        if connection.exit:
            return connection.exit.event
        return connection.state.name.lower()

    def _copy_with(self, options: Options) -> Self:
        """Return a proxy that shares everything with this one, except its options and stand-in."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _options=options, _stand_in=None)
        return other

    def _future_for(self, call: Call, convert: Convert = None) -> Future:
        """Return a future for `call`, and let `result()` collect the call too."""
        uncollected = self._uncollected.of_this_thread()
        entry = Entry(call, convert)
        future: Future = Future(call, self._keep_alive, uncollected, entry)
        uncollected.add(entry)
        return future

    def _submit_and_hold(
        self, verb: Verb, path: str, args: Args, kwargs: Kwargs
    ) -> tuple[Call, Hold]:
        """Send a command whose result stays in the worker. Return it, and a hold on that result."""
        number = new_number()
        call = self._submit(verb, path, args, kwargs, number)
        return call, Hold(self._group, self._keep_alive, call, number)

    def _new_ref(self, hold: Hold, kept: Kept) -> "Ref":
        return Ref(hold)._record_class(kept)

    def _getting_stand_in(self) -> Operation[Any]:
        if self._live_class is None:
            yield from self._learning_class()
        return self.live

    def _learning_class(self) -> Operation[None]:
        """Ask the worker to describe the object's class, and make the stand-in class from that."""
        call = self._submit("apply", "live", (describe,), {})
        yield Wait([call])
        self._live_class = make_class(call.collect())

    def _forget_method(self, path: str) -> None:
        """Call this before a `set`, because the new value may hide a method of the stand-in."""
        if self._live_class and type(path) is str:
            forget_methods(self._live_class, (path,))

    def _opening_item(self, call: Call) -> Operation[Any]:
        """Return the live value for a stream's item that has stayed in the worker."""
        command = LiveCommand(self, stand_in=None, number=call.keep)
        item, _ = yield from opening_reply(command, call)
        return item


class Ref(Proxy[Any]):
    """A proxy for a result that has stayed in its worker. You get one from `Proxy.ref`.

    Its commands take their place in the same order as all other commands to that worker. As an
    argument of such a command, it arrives as the object itself. A command to another worker cannot
    take it, and fails with `SerializationError`.

    The worker keeps the object until you close the reference, leave its `with` block, or drop it.
    After that, or after a restart of the worker, using the reference raises `ClosedError`.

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
        # These two come with the reply that keeps the object: see `Kept`.
        self._class_name = ""
        self._class_key: object = None

    def close(self) -> None:
        """Let the worker drop the object, without calling the object's own `close` method.

        The worker goes on running, and closing twice is harmless.
        """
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
        """Whether the object can take commands: the reference is open, and its worker runs."""
        return super().alive and not (self._hold.is_released or self._hold.connection.ending)

    def _record_class(self, kept: Kept) -> Self:
        """Take in what the worker has said of the object's class, and return this reference."""
        self._class_name = kept.class_name
        self._class_key = kept.class_key
        registry = registry_of(self._hold.connection)
        self._live_class = registry.find_class(kept.class_key)
        return self

    def _learning_class(self) -> Operation[None]:
        yield from super()._learning_class()
        registry = registry_of(self._hold.connection)
        registry.add_class(self._class_key, cast(type, self._live_class))

    def _remoteobj_hold(self) -> Hold:
        return self._hold

    def _reduce_to_object(self) -> Any:
        return self.__reduce_ex__(protocol=None)

    def _name(self) -> str:
        return f"Ref of {self._class_name}"

    def _state(self, connection: Connection) -> str:
        if self._hold.is_released:
            return "closed"
        return super()._state(connection)

    def _connection(self) -> Connection:
        self._worker.catch_up()
        return self._hold.connection

    def _submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        check_path(path)
        return send_to_kept(self._hold, verb, path, args, kwargs, keep, self._options)
