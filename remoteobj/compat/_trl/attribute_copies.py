"""Copies an isolated env's attributes, so that the caller can read them after a crash.

The worker pickles the attributes after every call. Each attribute gets a separate pickle, so that
an attribute which cannot be copied does not spoil the others. The caller unpickles only those that
are read: see `saved_attributes.py`.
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
_MAX_ATTRIBUTE_BYTES = 4 * _MIB
# The descriptors that give their value without running any of the env's code.
_PLAIN_DESCRIPTORS = (FunctionType, classmethod, staticmethod, MemberDescriptorType)
# The containers that can shrink, and whose `len` runs none of the env's code.
_RESIZABLE_TYPES = (list, dict, set, deque, bytearray)


class Copy(NamedTuple):
    """A value that is still pickled."""

    sealed: Sealed

    def load(self) -> Any:
        """Return the value. The message of a `SerializationError` fits after "because"."""
        try:
            return unseal(self.sealed)
        except PICKLING_ERRORS as error:
            raise SerializationError(f"it could not be unpickled ({error!r})") from error


class NoCopy(NamedTuple):
    """Takes the place of a value that could not be copied."""

    reason: str  # A clause that fits after "because".

    def load(self) -> Any:
        raise SerializationError(self.reason)


class MethodPlaceholder(NamedTuple):
    """Takes the place of a method, or of any other callable that is not a class.

    A pickled method would arrive bound to a copy of its env, where calling it changes nothing.
    """

    is_async: bool


AttributeCopy = Union[Copy, NoCopy, MethodPlaceholder]

COMPUTED = NoCopy("the env computes it on each read, as it does a property")
_TOO_LARGE = NoCopy(f"it has taken more than {_MAX_ATTRIBUTE_BYTES // _MIB} MiB")


class AttributeCopies(NamedTuple):
    """All attributes of an env at one moment."""

    by_name: dict[str, AttributeCopy]
    has_getattr: bool  # An env with a `__getattr__` may also have names that are not listed.


class _LargeValue(NamedTuple):
    """A value that was too large to copy."""

    value: Any
    length: int  # Its length at that time, or 0 if it is not one of `_RESIZABLE_TYPES`.


# Finding that a value is too large can take a second, so the worker remembers such values, by the
# name of their attribute. It tries again only when the value has been replaced, or has shrunk.
_large_values: dict[str, _LargeValue] = {}


def read_attribute(env: Any, name: str) -> Any:
    """Return an attribute of the env, or a `MethodPlaceholder` if it is a method."""
    value = getattr(env, name)
    if callable(value) and not isinstance(value, type):
        return MethodPlaceholder(is_async=inspect.iscoroutinefunction(value))
    return value


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def copy_attributes(env: Any) -> AttributeCopies:
    """Copy what the env has in its `__dict__`, its slots and its class."""
    by_name: dict[str, AttributeCopy] = {}
    for name in object.__dir__(env):
        if is_dunder(name):
            continue
        try:
            by_name[name] = _copy_attribute(env, name)
        except AttributeError:  # A slot that is empty.
            continue

    deleted_names = _large_values.keys() - by_name.keys()
    for name in deleted_names:
        del _large_values[name]
    return AttributeCopies(by_name, has_getattr=hasattr(type(env), "__getattr__"))


def _copy_attribute(env: Any, name: str) -> AttributeCopy:
    # A property may be slow, have effects or crash, so it runs only when the user reads it.
    if _is_computed(env, name):
        return COMPUTED
    value = read_attribute(env, name)
    if isinstance(value, MethodPlaceholder):
        return value
    return _copy_unless_large(name, value)


def _is_computed(env: Any, name: str) -> bool:
    """Whether reading the attribute would run a descriptor's code, as for a property."""
    cls = type(inspect.getattr_static(env, name))
    return hasattr(cls, "__get__") and cls not in _PLAIN_DESCRIPTORS


def _copy_unless_large(name: str, value: Any) -> Copy | NoCopy:
    length = 0
    if isinstance(value, _RESIZABLE_TYPES):
        length = len(value)
    known = _large_values.get(name)
    if known is not None and known.value is value and length >= known.length:
        return _TOO_LARGE

    _large_values.pop(name, None)
    copy = copy_value(value, _MAX_ATTRIBUTE_BYTES)
    if copy is _TOO_LARGE:
        _large_values[name] = _LargeValue(value, length)
    return copy


def copy_value(value: Any, max_bytes: int = sys.maxsize) -> Copy | NoCopy:
    """Pickle `value`. If that fails, or takes more than `max_bytes`, return the reason."""
    output = _LimitedOutput(max_bytes)
    try:
        bundle = _DataPickler(output=output).bundle(value)
        for buffer in bundle.buffers:  # The data of arrays travels outside the pickle itself.
            output.count(buffer)
    except PICKLING_ERRORS as error:
        if output.is_over_limit():
            return _TOO_LARGE
        return NoCopy(f"it could not be pickled ({error!r})")
    return Copy(seal(bundle))


class _LimitedOutput(io.BytesIO):
    """A pickler's output file, which stops the pickler as soon as it has written too much."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._bytes_left = max_bytes

    def write(self, data: Any) -> int:
        self.count(data)
        return super().write(data)

    def count(self, data: Any) -> None:
        """Count `data` towards the limit, and raise if that is passed."""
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
