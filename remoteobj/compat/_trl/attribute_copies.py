"""Copies of an isolated env's attributes, which answer for the env once its worker is lost.

The worker pickles the attributes after every call. Each has a pickle of its own, so that one which
cannot be copied does not cost the others. The caller unpickles only those that are read.
"""

from __future__ import annotations

import inspect
import io
import sys
from collections import deque
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple, Union

from remoteobj._errors import SerializationError
from remoteobj._wire.multiprocessing_internals import is_connection
from remoteobj._wire.serialize import PICKLING_ERRORS, CarefulPickler, Sealed, seal, unseal

_MIB = 2**20
# This bounds the time that a model or a data set in the env adds to every call.
_LARGEST_ATTRIBUTE = 4 * _MIB
# The descriptors that give their value without running any of the env's code.
_PLAIN_DESCRIPTORS = (FunctionType, classmethod, staticmethod, MemberDescriptorType)


class Copy(NamedTuple):
    """A value that is still pickled."""

    sealed: Sealed

    def open(self) -> Any:
        try:
            return unseal(self.sealed)
        except PICKLING_ERRORS as error:
            raise SerializationError(f"it could not be unpickled ({error!r})") from error


class NoCopy(NamedTuple):
    """Takes the place of a value that could not be copied."""

    reason: str

    def open(self) -> Any:
        raise SerializationError(self.reason)


class Uncalled(NamedTuple):
    """Takes the place of a method, which would arrive bound to a copy of its env."""

    is_async: bool


Attribute = Union[Copy, NoCopy, Uncalled]
COMPUTED = NoCopy("the env computes it on each read, as it does a property")
_TOO_LARGE = NoCopy(f"it has taken more than {_LARGEST_ATTRIBUTE // _MIB} MiB")


class _LargeValue(NamedTuple):
    value: Any
    length: int


# To find that a value is too large can take a second, so the worker remembers it by its name.
_large_values: dict[str, _LargeValue] = {}


class Attributes(NamedTuple):
    by_name: dict[str, Attribute]
    has_getattr: bool  # If so, the env may also have names that are not listed.


def read(env: Any, name: str) -> Any:
    value = getattr(env, name)
    if callable(value) and not isinstance(value, type):
        return Uncalled(inspect.iscoroutinefunction(value))
    return value


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def copy_attributes(env: Any) -> Attributes:
    """Copy what the env holds in its `__dict__`, its slots and its class."""
    by_name: dict[str, Attribute] = {}
    for name in object.__dir__(env):
        if is_special(name):
            continue
        try:
            by_name[name] = _copy_attribute(env, name)
        except AttributeError:  # A slot that is empty.
            continue
    for name in _large_values.keys() - by_name.keys():  # The env has deleted these.
        del _large_values[name]
    return Attributes(by_name, has_getattr=hasattr(type(env), "__getattr__"))


def _copy_attribute(env: Any, name: str) -> Attribute:
    # A property may be slow, have effects or crash, so it runs only when the user reads it.
    if _is_computed(env, name):
        return COMPUTED
    value = read(env, name)
    if isinstance(value, Uncalled):
        return value
    length = len(value) if isinstance(value, (list, dict, set, deque, bytearray)) else 0
    large = _large_values.get(name)
    if large and large.value is value and length >= large.length:
        return _TOO_LARGE
    _large_values.pop(name, None)
    copy = copy_value(value, _LARGEST_ATTRIBUTE)
    if copy is _TOO_LARGE:
        _large_values[name] = _LargeValue(value, length)
    return copy


def _is_computed(env: Any, name: str) -> bool:
    kind = type(inspect.getattr_static(env, name))
    return hasattr(kind, "__get__") and kind not in _PLAIN_DESCRIPTORS


def copy_value(value: Any, most_bytes: int = sys.maxsize) -> Copy | NoCopy:
    output = _LimitedOutput(most_bytes)
    try:
        bundle = _DataPickler(output=output).bundle(value)
        for buffer in bundle.buffers:
            output.count(buffer)
    except PICKLING_ERRORS as error:
        if output.is_over_limit():
            return _TOO_LARGE
        return NoCopy(f"it could not be pickled ({error!r})")
    return Copy(seal(bundle))


class _LimitedOutput(io.BytesIO):
    """Stops a pickler as soon as it has written too much."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._bytes_left = most_bytes

    def write(self, data: Any) -> int:
        self.count(data)
        return super().write(data)

    def count(self, data: Any) -> None:
        self._bytes_left -= memoryview(data).nbytes
        if self.is_over_limit():
            raise OverflowError("the pickle is too large")

    def is_over_limit(self) -> bool:
        return self._bytes_left < 0


class _DataPickler(CarefulPickler):
    """Refuses files and pipes, because pickling would read a file and duplicate a pipe."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is io.TextIOWrapper or is_connection(value):
            raise TypeError("an open file or pipe cannot be copied")
        return super().reducer_override(value)
