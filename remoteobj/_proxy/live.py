"""`proxy.live`: stand-ins that turn Python's syntax into commands.

For each class in the worker there is one here, with its name, methods and operators. The worker
decides which results are copied and which get a stand-in: see `_host/copy_rule.py`.
"""

import copy
import operator
import sys
import weakref
from collections.abc import Callable, Generator, Iterator, MutableSequence, MutableSet
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from remoteobj._errors import RemoteObjError
from remoteobj._host.describing import Description, Routine, describe_routine
from remoteobj._host.operations import BINARY_OPERATORS, OPERATIONS, itself
from remoteobj._proxy import live_protocols
from remoteobj._proxy.asking_code import current_use
from remoteobj._proxy.blocks import Block, begin_block, broken_block_error, open_blocks
from remoteobj._proxy.kept import Reference
from remoteobj._proxy.live_arguments import lending_files
from remoteobj._proxy.live_commands import run, run_async
from remoteobj._wire.cloudpickle_internals import is_pickling_for_worker
from remoteobj._wire.exceptions import RaisingFailure

if TYPE_CHECKING:
    from remoteobj._proxy.interface import Proxy

Method = Callable[..., Any]

# Those who look for these expect the very thing, such as an address in their own process.
_NOT_FORWARDED = (
    "__array",
    "__arrow",
    "__cuda_array",
    "__dlpack",
    "__torch",
    "__wrapped__",
    "_ipython_",
    "_repr_",
)


class _LiveClass(type):
    """Compiled code that refuses a stand-in shows its class's own name, so that has the remedy."""

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__

    def _remoteobj_forget_method(cls, name: str) -> None:
        if name in cls._remoteobj_description.methods and name in vars(cls):  # type: ignore[attr-defined]
            delattr(cls, name)


class Live(Reference, metaclass=_LiveClass):
    """Its own names are long, so that they hide none of the object's."""

    __slots__ = "__weakref__", "_remoteobj_blocks", "_remoteobj_loop", "_remoteobj_proxy"
    _remoteobj_description: ClassVar[Description]
    _remoteobj_proxy: "Proxy[Any]"
    _remoteobj_blocks: list[Block]  # Its open `with` blocks.
    _remoteobj_loop: Block | None  # That of the `for` loop whose iterator it is.

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """For `type(value)(items)`, by which local code rebuilds a container."""
        return live_protocols.build_local(cls._remoteobj_description, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return live_protocols.class_for(sys._getframe(1), self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_NOT_FORWARDED) and name != "__array_priority__":
            raise AttributeError(name)
        if name == "__signature__" and callable(self):
            return self._remoteobj_proxy.apply_sync(describe_routine).signature()
        return run(self, "read", name, (), {})

    def __setattr__(self, name: str, value: Any) -> None:
        proxy = self._remoteobj_proxy
        if proxy._worker.is_remote:
            value = lending_files(value)
        proxy.set_sync(name, value, create=True)

    def __deepcopy__(self, memo: Any) -> Any:
        proxy = self._remoteobj_proxy
        value = proxy._now("apply", "deepcopy", (itself,), {})
        return value if proxy._worker.is_remote else copy.deepcopy(value, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Our own pickles refer to the object. Anybody else's get a copy, as of a local value."""
        if is_pickling_for_worker(sys._getframe(1)):
            return self._remoteobj_proxy._reduce_to_object()
        return operator.getitem, ([copy.deepcopy(self)], 0)

    def __repr__(self) -> str:
        try:
            return _operate(self, "__repr__")  # type: ignore[no-any-return]
        except (RemoteObjError, RuntimeError):  # Tracebacks and debuggers must get something.
            return f"<live {type(self).__name__}, out of reach>"

    def __copy__(self) -> Any:
        return _operate(self, "__copy__")

    def __bool__(self) -> bool:
        return _operate(self, "__bool__")  # type: ignore[no-any-return]

    def _remoteobj_hold(self) -> Any:
        return self._remoteobj_proxy._remoteobj_hold()

    def _remoteobj_owner(self) -> Any:
        return self._remoteobj_proxy


def make_stand_in(live_class: type, proxy: "Proxy[Any]", loop: Block | None = None) -> Any:
    stand_in: Any = object.__new__(live_class)
    object.__setattr__(stand_in, "_remoteobj_proxy", proxy)
    object.__setattr__(stand_in, "_remoteobj_blocks", [])
    object.__setattr__(stand_in, "_remoteobj_loop", loop)
    return stand_in


def make_class(description: Description) -> type:
    names = description.special_names
    members: dict[str, Any] = {name: _SPECIAL[name] for name in names & _SPECIAL.keys()}
    for name, implied_by in _IMPLIED:
        if implied_by in names:
            members.setdefault(name, _SPECIAL[name])
    members.setdefault("__hash__", None)
    for name, routine in description.methods.items():
        members[name] = _make_method(f"{description.name}.{name}", name, routine)
    members |= live_protocols.members_for(description)
    members["__module__"] = description.module
    members["__doc__"] = description.doc
    if "__call__" in names:
        members["__call__"] = _caller_of("", description.is_async)
    if "__call__" in names or description.name == "module":  # Each of these has its own.
        members["__module__"] = _TextOfClass(description.module, "__module__")
        members["__doc__"] = _TextOfClass(description.doc or "", "__doc__")
    members["__slots__"] = ()
    members["__qualname__"] = description.name
    members["_remoteobj_description"] = description
    live_class = _LiveClass(f"live {description.name} (try copy.deepcopy)", (Live,), members)
    for abstract_class in description.abstract_classes:
        abstract_class.register(live_class)  # type: ignore[attr-defined]
    return live_class


class _TextOfClass(str):
    """The `__doc__` or `__module__` of a class, whose instances ask the worker for their own."""

    _name: str

    def __new__(cls, text: str, name: str) -> "_TextOfClass":
        self = super().__new__(cls, text)
        self._name = name
        return self

    def __get__(self, stand_in: Live | None, owner: type) -> Any:
        return str(self) if stand_in is None else run(stand_in, "read", self._name, (), {})


def _make_method(qualified_name: str, name: str, routine: Routine) -> Method:
    method = _caller_of(name, routine.is_async)
    routine.copy_onto(method, name, qualified_name)
    return method


def _caller_of(path: str, is_async: bool) -> Method:
    def method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, "invoke", path, args, kwargs)

    async def async_method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        return await run_async(self, "invoke_async", path, args, kwargs)

    return async_method if is_async else method


def _operate(stand_in: Live, name: str, *args: Any) -> Any:
    return run(stand_in, "operate", name, args, {})


def _forwarding(name: str) -> Method:
    return lambda self, /, *args: run(self, "operate", name, args, {})


def _reflecting(operator_name: str) -> Method:
    """`__radd__` and its like. Python also calls them for `+=` on a local list or set."""

    def method(self: Live, other: Any) -> Any:
        if issubclass(type(other), (MutableSequence, MutableSet)):
            use = current_use(sys._getframe(1))
            if use == "in-place operator":
                return _operate(self, f"__ri{operator_name}__", other)
            if use != "operator":
                return NotImplemented
        return _operate(self, f"__r{operator_name}__", other)

    return method


def _begin_block(stand_in: Live, is_loop: bool) -> Block:
    """Before the command that enters the block, so that no restart can come in between."""
    proxy = stand_in._remoteobj_proxy
    proxy._look_ahead()
    return begin_block(proxy._worker, proxy._connection(), is_loop)


@contextmanager
def _entering(stand_in: Live) -> Iterator[None]:
    block = _begin_block(stand_in, is_loop=False)
    try:
        yield
    except BaseException:
        block.close()
        raise
    stand_in._remoteobj_blocks.append(block)


def _end_with_block(stand_in: Live, error: BaseException | None) -> bool:
    """Return whether the object that began the block is still there to be told."""
    blocks = stand_in._remoteobj_blocks
    if not blocks:
        return True
    # Several threads or tasks may be in a block over one object.
    own_blocks = [block for block in blocks if block in open_blocks.get()]
    block = (own_blocks or blocks)[-1]
    blocks.remove(block)
    block.close()
    stand_in._remoteobj_proxy._look_ahead()
    if block.is_broken() and error is None:
        raise broken_block_error("with")
    return not block.is_broken()


def _enter(self: Live) -> Any:
    with _entering(self):
        return _operate(self, "__enter__")


async def _async_enter(self: Live) -> Any:
    with _entering(self):
        return await run_async(self, "operate", "__aenter__", (), {})


def _exit(self: Live, kind: object, error: BaseException | None, trace: object) -> bool:
    if not _end_with_block(self, error):
        return False
    was_handled = _operate(self, "__exit__", None if error is None else RaisingFailure(error))
    return bool(was_handled) and isinstance(error, Exception)  # Never a Ctrl-C.


async def _async_exit(self: Live, kind: object, error: BaseException | None, trace: object) -> bool:
    if not _end_with_block(self, error):
        return False
    failure = None if error is None else RaisingFailure(error)
    was_handled = await run_async(self, "operate", "__aexit__", (failure,), {})
    return bool(was_handled) and isinstance(error, Exception)


def _looping(name: str) -> Method:
    """`__iter__` or `__aiter__`. The loop is a block until its iterator ends or is dropped."""

    def method(self: Live) -> Any:
        if self._remoteobj_loop:
            return self
        block = _begin_block(self, is_loop=True)
        try:
            iterator = _operate(self, name)
        except BaseException:
            block.close()
            raise
        # The loop gets a stand-in of its own, because the usual one may outlast a `break`.
        own = make_stand_in(type(iterator), iterator._remoteobj_proxy, block)
        weakref.finalize(own, setattr, block, "is_open", False).atexit = False
        return own

    return method


@contextmanager
def _ending_loop_on_error(iterator: Live) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if iterator._remoteobj_loop:
            iterator._remoteobj_loop.close()
        raise


def _next(self: Live) -> Any:
    with _ending_loop_on_error(self):
        return _operate(self, "__next__")


async def _async_next(self: Live) -> Any:
    with _ending_loop_on_error(self):
        return await run_async(self, "operate", "__anext__", (), {})


def _await(self: Live) -> Generator[Any, None, Any]:
    return run_async(self, "operate", "__await__", (), {}).__await__()


def _special_methods() -> dict[str, Method]:
    methods = {name: _forwarding(name) for name in OPERATIONS}
    methods |= {f"__r{name}__": _reflecting(name) for name in BINARY_OPERATORS}
    methods |= {
        "__iter__": _looping("__iter__"),
        "__aiter__": _looping("__aiter__"),
        "__next__": _next,
        "__anext__": _async_next,
        "__enter__": _enter,
        "__exit__": _exit,
        "__aenter__": _async_enter,
        "__aexit__": _async_exit,
        "__await__": _await,
    }
    return {name: method for name, method in methods.items() if name not in _ALWAYS_THERE}


_ALWAYS_THERE = "__repr__", "__copy__", "__bool__"
_SPECIAL = _special_methods()
# Python lets a class that has the second special method do what the first does.
_IMPLIED = (
    ("__iter__", "__getitem__"),
    ("__reversed__", "__getitem__"),
    ("__radd__", "__add__"),
)
