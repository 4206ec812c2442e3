"""`proxy.live`: for each class in the worker, one here that has its name, methods and operators.

The worker decides which results stay there: see `_host/live.py`.
"""

import copy
import inspect
import math
import operator
import os
from typing import Any

from remoteobj._errors import RemoteObjError
from remoteobj._host import live, verbs
from remoteobj._host.describing import Description, Routine, describe_routine
from remoteobj._host.host import resolve
from remoteobj._host.live import Itself
from remoteobj._host.paths import get_path
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._proxy.obj import (
    Entering,
    Method,
    View,
    exit_block,
    failure_of,
    forward,
    looping,
    may_leave,
    run,
)
from remoteobj._wire.serialize import ATOMS
from remoteobj._workers.loans import Loan, is_file

# Those who look for these expect the very thing, such as an address in their own process.
_NOT_FORWARDED = (
    "__array",
    "__cuda_array",
    "__dlpack",
    "__torch",
    "__wrapped__",
    "_ipython_",
    "_repr_",
)
_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"


class Live(View):
    __slots__ = ()
    _remoteobj_kind = "live"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_NOT_FORWARDED):
            raise AttributeError(name)
        if name == "__signature__" and callable(self):
            return forward(describe_routine)(self).signature()
        return run(self, "apply", name, (live.read, get_path, name), {})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _lending_files(value))

    def __deepcopy__(self, memo: Any) -> Any:
        proxy = self._remoteobj_proxy
        value = proxy._now("apply", "deepcopy", (live.itself,), {})
        return value if proxy._worker.is_remote else copy.deepcopy(value, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        number = self._remoteobj_proxy._number_in_worker()
        return super().__reduce_ex__(protocol) if number is None else (resolve, (number,))

    def __repr__(self) -> str:
        try:
            return forward(repr)(self)  # type: ignore[no-any-return]
        except (RemoteObjError, RuntimeError):  # Tracebacks and debuggers must get something.
            return f"<live {type(self).__name__}, out of reach>"

    __copy__ = forward(copy.copy, live.read)


def make_class(description: Description) -> type:
    names = description.special_names
    members: dict[str, Any] = {name: _SPECIAL[name] for name in names & _SPECIAL.keys()}
    members |= {
        name: _make_method(f"{description.name}.{name}", name, routine)
        for name, routine in description.methods.items()
    }
    for name, stand_in in _FALLBACKS:
        if stand_in in names:
            members.setdefault(name, _SPECIAL[name])
    if "__call__" in names:
        members["__call__"] = _caller_of("", description.is_async)
    members.setdefault("__hash__", None)
    members |= {"__slots__": (), "__module__": description.module, "__doc__": description.doc}
    return type(description.name, (Live,), members)


def _make_method(qualified_name: str, name: str, routine: Routine) -> Method:
    method: Any = _caller_of(name, routine.is_async)
    signature = routine.signature()
    parameters = list(signature.parameters.values())
    kind = min([inspect.Parameter.POSITIONAL_OR_KEYWORD, *(each.kind for each in parameters)])
    own = inspect.Parameter("_self" if "self" in signature.parameters else "self", kind)
    method.__signature__ = signature.replace(parameters=[own, *parameters])
    method.__name__, method.__qualname__, method.__doc__ = name, qualified_name, routine.doc
    hints = {each.name: each.annotation for each in parameters}
    hints["return"] = signature.return_annotation
    method.__annotations__ = {n: hint for n, hint in hints.items() if hint is not signature.empty}
    return method  # type: ignore[no-any-return]


def _caller_of(path: str, is_async: bool) -> Method:
    def method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not ATOMS.issuperset(map(type, args)):
            args, kwargs = _lending_files((args, kwargs))
        value = self._remoteobj_proxy._copy_or_view("live", "invoke", path, args, kwargs)
        return self if value is Itself else value

    async def async_method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        return await _run_awaited(self, "invoke", path, *_lending_files((args, kwargs)))

    return async_method if is_async else method


async def _run_awaited(view: Live, verb: Verb, path: str, args: Args, kwargs: Kwargs) -> Any:
    value = await view._remoteobj_proxy._copy_or_live(verb, path, args, kwargs)
    return view if value is Itself else value


def _lending_files(value: Any, depth: int = 5) -> Any:
    """What is written to a copy of a file is lost."""
    if not (issubclass(kind := type(value), (tuple, list, dict)) and depth):
        return Loan(value) if is_file(value) else value
    parts = value.values() if issubclass(kind, dict) else value
    if ATOMS.issuperset(map(type, parts)):
        return value
    new = [_lending_files(part, depth - 1) for part in parts]
    if all(map(operator.is_, new, parts)):
        return value
    if not issubclass(kind, dict):
        return getattr(kind, "_make", kind)(new)
    (result := copy.copy(value)).update(zip(value, new, strict=True))
    return result


def _enter(self: Live) -> Any:
    with Entering(self):
        return run(self, "apply", "__enter__", (live.read, operator.methodcaller("__enter__")), {})


def _awaiting(name: str) -> Method:
    return lambda self: _run_awaited(self, "apply", name, (live.read_awaited, name), {})


async def _async_enter(self: Live) -> Any:
    with Entering(self):
        return await _awaiting("__aenter__")(self)


async def _async_exit(self: Live, kind: object, error: BaseException | None, trace: object) -> bool:
    arguments = verbs.leave_async, failure_of(error)
    was_handled = may_leave(self, error) and await _run_awaited(
        self, "apply", "__aexit__", arguments, {}
    )
    return bool(was_handled) and isinstance(error, Exception)


def _special_methods() -> dict[str, Method]:
    def of_operator(name: str) -> Method:
        return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]

    operators = [*_BINARY.split(), *(f"i{name}" for name in _BINARY.split())]
    operators += ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]
    plain: list[Method] = [len, hash, int, float, complex, bytes, format, os.fspath]
    plain += map(of_operator, ("index", "contains", "setitem", "delitem"))
    computing: list[Method] = [*map(of_operator, operators), divmod, round, math.trunc]
    reading: list[Method] = [operator.getitem, next, reversed]
    methods = {each.__name__.strip("_"): forward(each) for each in plain}
    methods |= {each.__name__.strip("_"): forward(each, live.operate) for each in computing}
    methods |= {each.__name__: forward(each, live.read) for each in reading}
    for name in _BINARY.split():
        methods[f"r{name}"] = forward(of_operator(name), live.operate_reflected)
    methods |= {
        "iter": looping(forward(iter, live.read)),
        "aiter": looping(forward(live.begin_async_loop, live.read)),
        "rdivmod": forward(divmod, live.operate_reflected),
        "anext": _awaiting("__anext__"),
        "array": forward(verbs.as_array),
        "enter": _enter,
        "exit": exit_block,
        "aenter": _async_enter,
        "aexit": _async_exit,
    }
    return {f"__{name}__": method for name, method in methods.items()}


_SPECIAL = _special_methods()
# What Python or NumPy can do with a class that has the second.
_FALLBACKS = (
    ("__array__", "__array_interface__"),
    ("__iter__", "__getitem__"),
    ("__reversed__", "__getitem__"),
    ("__radd__", "__add__"),
)
