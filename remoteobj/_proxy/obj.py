"""`proxy.obj`: ordinary Python syntax, turned into commands that block."""

import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from remoteobj._host import verbs
from remoteobj._proxy.kept import Reference
from remoteobj._wire.exceptions import Failure

if TYPE_CHECKING:
    from remoteobj._proxy.interface import Proxy


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Obj", /, *args: Any, **kwargs: Any) -> Any:
        return self._remoteobj_proxy._copy_or_obj(
            "apply", function.__name__, (function, *args), kwargs
        )

    return method


class Obj(Reference):
    """Its own names are long, so that they hide none of the object's."""

    __slots__ = ("_remoteobj_proxy",)
    _remoteobj_proxy: "Proxy[Any]"

    def __init__(self, proxy: "Proxy[Any]") -> None:
        object.__setattr__(self, "_remoteobj_proxy", proxy)

    def _remoteobj_hold(self) -> Any:
        return self._remoteobj_proxy._remoteobj_hold()

    def __getattr__(self, name: str) -> Any:
        proxy = self._remoteobj_proxy
        if name not in proxy._method_names:
            if name.startswith("__array"):  # NumPy would take an address in the worker for ours.
                raise AttributeError(name)
            found = proxy._copy_or_obj("lookup", name, (), {})
            if type(found) is not verbs.Method:
                return found
            if found.is_of_class:
                proxy._method_names.add(name)
        return partial(_call, proxy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remoteobj_proxy._method_names.discard(name)
        self._remoteobj_proxy._now("set", name, (value, True), {})

    def __iter__(self) -> Any:
        return iter(self._remoteobj_proxy._iterate())

    def __aiter__(self) -> Any:
        return aiter(self._remoteobj_proxy._iterate())

    def __enter__(self) -> Any:
        value = _forward(verbs.enter)(self)
        return self if value is verbs.Itself else value

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        was_handled = _forward(verbs.leave)(self, None if error is None else Failure(error))
        return bool(was_handled) and isinstance(error, Exception)  # Never a Ctrl-C.

    def __repr__(self) -> str:
        return f"<obj of {self._remoteobj_proxy!r}>"

    def __eq__(self, other: object) -> Any:
        if type(other) is Obj:
            ours, theirs = self._remoteobj_proxy, other._remoteobj_proxy
            if ours._connection() is not theirs._connection() or other._remoteobj_hold() is None:
                return ours is theirs
        return _forward(operator.eq)(self, other)

    __hash__ = _forward(hash)
    __array__ = _forward(verbs.as_array)
    __delattr__ = _forward(delattr)
    __getitem__ = _forward(operator.getitem)
    __setitem__ = _forward(operator.setitem)
    __delitem__ = _forward(operator.delitem)
    __contains__ = _forward(operator.contains)
    __call__ = _forward(operator.call)
    __len__ = _forward(len)
    __bool__ = _forward(bool)
    __next__ = _forward(next)
    __dir__ = _forward(dir)
    __str__ = _forward(str)


def _call(proxy: "Proxy[Any]", name: str, /, *args: Any, **kwargs: Any) -> Any:
    return proxy._copy_or_obj("call", name, args, kwargs)
