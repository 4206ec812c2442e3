"""Python syntax, turned into commands that block: what `obj` and `live` share, and `obj`."""

import logging
import operator
import weakref
from collections.abc import Callable
from enum import EnumType
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from remoteobj._host import verbs
from remoteobj._host.live import Itself, cannot_change
from remoteobj._host.verbs import Verb
from remoteobj._proxy.blocks import Block, begin_block, broken_block_error, open_blocks
from remoteobj._proxy.kept import Reference
from remoteobj._wire.exceptions import Failure

if TYPE_CHECKING:
    from remoteobj._proxy.interface import Proxy

log = logging.getLogger("remoteobj")

Method = Callable[..., Any]


def run(view: "View", verb: Verb, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    value = view._remoteobj_proxy._copy_or_view(view._remoteobj_kind, verb, path, args, kwargs)
    return view if value is Itself else value


def forward(function: Method, *through: Method) -> Method:
    """A method that runs `function` on the object; or `through(obj, function, ...)`."""

    def method(self: "View", /, *args: Any, **kwargs: Any) -> Any:
        return run(self, "apply", function.__name__, (*through, function, *args), kwargs)

    return method


class View(Reference):
    """Its own names are long, so that they hide none of the object's."""

    __slots__ = "__weakref__", "_remoteobj_blocks", "_remoteobj_proxy"
    _remoteobj_proxy: "Proxy[Any]"
    _remoteobj_blocks: list[Block]  # Its `with` blocks.
    _remoteobj_kind: ClassVar[str]

    def __init__(self, proxy: "Proxy[Any]") -> None:
        object.__setattr__(self, "_remoteobj_proxy", proxy)
        object.__setattr__(self, "_remoteobj_blocks", [])

    def _remoteobj_hold(self) -> Any:
        return self._remoteobj_proxy._remoteobj_hold()

    def __setattr__(self, name: str, value: Any) -> None:
        self._remoteobj_proxy._method_names.discard(name)
        self._remoteobj_proxy._now("set", name, (value, True), {})

    __delattr__ = forward(delattr)
    __dir__ = forward(dir)
    __str__ = forward(str)
    __bool__ = forward(bool)


def begin(view: View, is_loop: bool) -> Block:
    """Before the command that enters the block, so that no restart can come in between."""
    (proxy := view._remoteobj_proxy)._look_ahead()
    return begin_block(proxy._worker, proxy._connection(), is_loop)


class Entering:
    """Around the command that begins a `with` block."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __enter__(self) -> None:
        self._block = begin(self._view, is_loop=False)

    def __exit__(self, kind: object, *_: object) -> None:
        self._block.close() if kind else self._view._remoteobj_blocks.append(self._block)


def may_leave(view: View, error: BaseException | None) -> bool:
    """End a `with` block, and return whether the object that began it is there to be told."""
    blocks = view._remoteobj_blocks
    if not blocks:
        return True
    block = [blocks[-1], *(each for each in blocks if each in open_blocks.get())][-1]
    blocks.remove(block)
    block.close()
    view._remoteobj_proxy._look_ahead()
    if block.is_broken() and error is None:
        raise broken_block_error("with")
    return not block.is_broken()


def exit_block(view: View, kind: object, error: BaseException | None, trace: object) -> bool:
    was_handled = may_leave(view, error) and forward(verbs.leave)(view, failure_of(error))
    return bool(was_handled) and isinstance(error, Exception)  # Never a Ctrl-C.


def failure_of(error: BaseException | None) -> Failure | None:
    return None if error is None else Failure(error)


def looping(iterate: Method) -> Method:
    """`iterate`, whose loop is a block for as long as its iterator lives."""

    def method(self: View) -> Any:
        block = begin(self, is_loop=True)
        try:
            iterator = iterate(self)
        except BaseException:
            block.close()
            raise
        if iterator is self:  # Which outlasts the loop.
            iterator = type(self)(self._remoteobj_proxy)
        weakref.finalize(iterator, setattr, block, "is_open", False).atexit = False
        return iterator

    return method


def _comparing(function: Method, if_same: bool) -> Method:
    def method(self: "Obj", other: object) -> Any:
        if type(other) is Obj:
            ours, theirs = self._remoteobj_proxy, other._remoteobj_proxy
            if ours._connection() is not theirs._connection() or other._remoteobj_hold() is None:
                return (ours is theirs) == if_same
        return forward(function)(self, other)

    return method


class Obj(View):
    __slots__ = ()
    _remoteobj_kind = "obj"

    def __getattr__(self, name: str) -> Any:
        proxy = self._remoteobj_proxy
        if name not in proxy._method_names:
            if name.startswith("__array"):  # NumPy would take an address in the worker for ours.
                raise AttributeError(name)
            found = run(self, "lookup", name, (), {})
            if type(found) is not verbs.Method:
                return _as_read(proxy, f"obj.{name}", found)
            if found.is_of_class:
                proxy._method_names.add(name)
        return partial(_call, self, name)

    def __getitem__(self, key: Any) -> Any:
        return _as_read(self._remoteobj_proxy, "obj[...]", forward(operator.getitem)(self, key))

    def __enter__(self) -> Any:
        with Entering(self):
            return forward(verbs.enter)(self)

    def __repr__(self) -> str:
        return f"<obj of {self._remoteobj_proxy!r}>"

    __exit__ = exit_block
    __iter__ = looping(lambda self: iter(self._remoteobj_proxy._iterate()))
    __aiter__ = looping(lambda self: aiter(self._remoteobj_proxy._iterate()))
    __eq__, __ne__ = _comparing(operator.eq, True), _comparing(operator.ne, False)
    __lt__, __le__ = forward(operator.lt), forward(operator.le)
    __gt__, __ge__ = forward(operator.gt), forward(operator.ge)
    __hash__ = forward(hash)
    __array__ = forward(verbs.as_array)
    __setitem__ = forward(operator.setitem)
    __delitem__ = forward(operator.delitem)
    __contains__ = forward(operator.contains)
    __call__ = forward(verbs.call_itself)
    __len__ = forward(len)
    __next__ = forward(next)
    __reversed__ = forward(reversed)


def _call(obj: Obj, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return obj._remoteobj_proxy._copy_or_view("obj", "call", name, args, kwargs)


def _as_read(proxy: "Proxy[Any]", place: str, value: Any) -> Any:
    is_copied_code = (
        callable(value) and type(value) not in (Obj, EnumType) and proxy._worker.is_remote
    )
    if is_copied_code and not (proxy._has_warned_of_callables or cannot_change(value)):
        proxy._has_warned_of_callables = True
        log.warning(
            "%s is a copy, so a call of it would run in your own process. To run it in the "
            "worker, use proxy.live in place of proxy.obj",
            place,
        )
    return value
