"""What Python's syntax does to an object, by the name of the special method that it calls.

A live value's special method sends that name, and the worker looks it up here. Each operation takes
the object first. One that is `async def` is awaited in the worker.
"""

from __future__ import annotations

import copy
import math
import operator
import os
from collections.abc import Callable
from typing import Any

from remoteobj._wire.exceptions import Failure

BINARY_OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
_OTHER_OPERATORS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"),
    *("index", "contains", "getitem", "setitem", "delitem"),
)
_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(bool, int, float, complex, bytes, str, repr, format, hash, len, dir, delattr),
    *(iter, next, reversed, round, divmod, pow),
    *(math.trunc, math.floor, math.ceil, os.fspath, copy.copy),
)


def itself(obj: Any) -> Any:
    return obj


def as_array(obj: Any, dtype: Any) -> Any:
    import numpy as np  # Here, because many workers start without it.

    return np.asarray(obj, dtype)


def leave(obj: Any, failure: Failure | None) -> Any:
    """End a `with` block. `failure` holds the exception that is leaving it."""
    return type(obj).__exit__(obj, *_exception_of(failure))


async def _leave_async(obj: Any, failure: Failure | None) -> Any:
    return await type(obj).__aexit__(obj, *_exception_of(failure))


def _exception_of(failure: Failure | None) -> tuple[Any, Any, Any]:
    if failure is None:
        return None, None, None
    return type(failure.error), failure.error, failure.error.__traceback__


async def _enter_async(obj: Any) -> Any:
    return await type(obj).__aenter__(obj)


async def _next_async(obj: Any) -> Any:
    return await type(obj).__anext__(obj)


async def _await(obj: Any) -> Any:
    return await obj


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda obj, other: function(other, obj)


def _call_function(obj: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a function that NumPy or torch has handed over. `obj` is among its arguments."""
    return function(*args, **kwargs)


def _all_operations() -> dict[str, Callable[..., Any]]:
    operations = {name: getattr(operator, f"__{name}__") for name in _OTHER_OPERATORS}
    for name in BINARY_OPERATORS:
        plain = getattr(operator, f"__{name}__")
        in_place = getattr(operator, f"__i{name}__")
        operations[name] = plain
        operations[f"i{name}"] = in_place
        operations[f"r{name}"] = _reflected(plain)
        operations[f"ri{name}"] = _reflected(in_place)  # As in `local_list += obj`.
    operations.update({function.__name__: function for function in _FUNCTIONS})
    operations.update(
        rdivmod=_reflected(divmod),
        instancecheck=_reflected(isinstance),
        subclasscheck=_reflected(issubclass),
        enter=lambda obj: type(obj).__enter__(obj),
        exit=leave,
        aiter=lambda obj: type(obj).__aiter__(obj),
        anext=_next_async,
        aenter=_enter_async,
        aexit=_leave_async,
        function=_call_function,
    )
    operations["await"] = _await
    return {f"__{name}__": function for name, function in operations.items()}


OPERATIONS = _all_operations()
