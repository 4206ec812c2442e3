"""What Python's syntax and built-in functions do to an object, by the special method's name.

For `stand_in + 1`, a live value sends the name `__add__`, and the worker looks it up in
`OPERATIONS`. The worker runs the whole operation, such as `operator.add`, and not just the object's
special method, so that Python's own fallbacks and error messages apply.

Each operation takes the object first. An operation that is `async def` is awaited in the worker.
"""

from __future__ import annotations

import copy
import math
import operator
import os
from collections.abc import Callable
from typing import Any

from remoteobj._wire.exceptions import Failure

# Each of these also has an in-place and a reflected form, such as `__iadd__` and `__radd__`.
BINARY_OPERATORS = (
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow",
    "lshift", "rshift", "and", "or", "xor",
)  # fmt: skip
_OTHER_OPERATORS = (
    "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert",
    "index", "contains", "getitem", "setitem", "delitem",
)  # fmt: skip
# Each of these calls the special method that has its name, as `len` calls `__len__`.
_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    bool, int, float, complex, bytes, str, repr, format, hash, len, dir, delattr,
    iter, next, reversed, round, divmod, pow,
    math.trunc, math.floor, math.ceil, os.fspath, copy.copy,
)  # fmt: skip


def itself(obj: Any) -> Any:
    """Return the object. An "apply" of this gives the caller a copy."""
    return obj


def as_array(obj: Any, dtype: Any) -> Any:
    """Return the object as a NumPy array."""
    import numpy as np  # Here, because many workers start without it.

    return np.asarray(obj, dtype)


def _enter(obj: Any) -> Any:
    return type(obj).__enter__(obj)


def leave(obj: Any, failure: Failure | None) -> Any:
    """End a `with` block. `failure` holds the exception that is leaving the block, if any."""
    return type(obj).__exit__(obj, *_exit_arguments(failure))


async def _enter_async(obj: Any) -> Any:
    return await type(obj).__aenter__(obj)


async def _leave_async(obj: Any, failure: Failure | None) -> Any:
    return await type(obj).__aexit__(obj, *_exit_arguments(failure))


def _exit_arguments(failure: Failure | None) -> tuple[Any, Any, Any]:
    if failure is None:
        return None, None, None
    return type(failure.error), failure.error, failure.error.__traceback__


def _iter_async(obj: Any) -> Any:
    return type(obj).__aiter__(obj)


async def _next_async(obj: Any) -> Any:
    return await type(obj).__anext__(obj)


async def _await(obj: Any) -> Any:
    return await obj


def _call_function(obj: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy or torch function that was given a stand-in. `obj` is among its arguments."""
    return function(*args, **kwargs)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return the operation in which the object is the second operand of `function`."""
    return lambda obj, other: function(other, obj)


def _all_operations() -> dict[str, Callable[..., Any]]:
    operations: dict[str, Callable[..., Any]] = {
        "__rdivmod__": _reflected(divmod),
        "__instancecheck__": _reflected(isinstance),
        "__subclasscheck__": _reflected(issubclass),
        "__enter__": _enter,
        "__exit__": leave,
        "__aenter__": _enter_async,
        "__aexit__": _leave_async,
        "__aiter__": _iter_async,
        "__anext__": _next_async,
        "__await__": _await,
        "__function__": _call_function,  # Python has no such special method.
    }
    for name in _OTHER_OPERATORS:
        operations[f"__{name}__"] = getattr(operator, f"__{name}__")
    for name in BINARY_OPERATORS:
        plain = getattr(operator, f"__{name}__")
        in_place = getattr(operator, f"__i{name}__")
        operations[f"__{name}__"] = plain
        operations[f"__i{name}__"] = in_place
        operations[f"__r{name}__"] = _reflected(plain)
        # Python has no such special method either. It serves `local_list += stand_in`.
        operations[f"__ri{name}__"] = _reflected(in_place)
    for function in _FUNCTIONS:  # The built-in `pow` replaces the operator, as it takes a modulus.
        operations[f"__{function.__name__}__"] = function
    return operations


OPERATIONS = _all_operations()
