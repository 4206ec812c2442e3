"""Replaces references and loans in the arguments of a command to an object in this process.

A `Ref`, a stand-in or a loan must arrive as the object that it stands for. Pickling sees to that
for a worker in another process. Here nothing is pickled, so the arguments are searched instead.

The search enters lists, tuples, sets, dicts, dataclasses and `SimpleNamespace`s. It never changes
the user's containers: a container that has a reference in it is copied, and any other is passed on.
"""

import copy
import dataclasses
import sys
from types import MethodType, SimpleNamespace
from typing import Any, cast

from remoteobj._proxy.holds import Reference, is_live
from remoteobj._proxy.loans import Loan
from remoteobj._workers.connection import LocalConnection
from remoteobj._workers.worker import Worker

_MOST_DEPTH = 50
_COLLECTIONS = list, tuple, set, frozenset
_CONTAINERS = dict, *_COLLECTIONS


def resolve_locally(worker: Worker, value: Any, most_parts: int = sys.maxsize) -> Any:
    """Return `value`; or, if it has references in it, a copy with their objects in their place.

    A container is not entered if it would bring the count of searched items above `most_parts`.
    """
    return _Resolver(worker, most_parts).resolve(value, _MOST_DEPTH)


class _Resolver:
    """One search through some arguments."""

    def __init__(self, worker: Worker, most_parts: int) -> None:
        self._worker = worker
        self._host = cast(LocalConnection, worker.connection).host
        self._parts_left = most_parts
        # The result for each container, by its id. This preserves aliases, and ends cycles.
        self._results: dict[int, Any] = {}

    def resolve(self, value: Any, depth_left: int) -> Any:
        cls = type(value)
        if issubclass(cls, Reference):
            return self._resolve_reference(value)
        if cls is MethodType and is_live(value.__self__):
            return self._resolve_method(value)
        if cls is Loan:
            return value.value

        if id(value) in self._results:
            return self._results[id(value)]
        if depth_left == 0:
            return value
        parts = _parts(value, self._parts_left)
        if not parts:
            return value
        self._parts_left -= len(parts)
        self._results[id(value)] = value  # In case the container contains itself.
        new_parts = [self.resolve(part, depth_left - 1) for part in parts]
        if all(new is old for new, old in zip(new_parts, parts, strict=True)):
            return value
        result = _copy_with_parts(value, new_parts)
        self._results[id(value)] = result
        return result

    def _resolve_reference(self, reference: Reference) -> Any:
        hold = reference._remoteobj_hold()
        if hold is not None:
            hold.check()
            return self._host.refs[hold.number]
        proxy = reference._remoteobj_owner()
        if proxy is not None and proxy._worker is self._worker:
            return proxy._object_in(self._host)
        return reference  # A proxy, or another worker's `live`. Both work as they are.

    def _resolve_method(self, method: MethodType) -> Any:
        """Turn a stand-in's bound method into the real object's."""
        stand_in = cast(Reference, method.__self__)
        obj = self._resolve_reference(stand_in)
        if obj is stand_in:
            return method
        return getattr(obj, method.__name__)


def _parts(value: Any, most_parts: int) -> list[Any]:
    """Return the values to search in `value`. For a dict, those are its keys, then its values."""
    if not isinstance(value, _CONTAINERS):
        return [getattr(value, name, None) for name in _field_names(value)]
    if len(value) > most_parts:
        return []
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value)


def _copy_with_parts(value: Any, parts: list[Any]) -> Any:
    """Return a copy of `value` that has these parts, which are in the order of `_parts`."""
    if isinstance(value, _COLLECTIONS):
        cls = type(value)
        build = getattr(cls, "_make", cls)  # A named tuple is built from a list by `_make`.
        return build(parts)
    result = copy.copy(value)
    if isinstance(value, dict):
        keys = parts[: len(value)]
        values = parts[len(value) :]
        result.clear()
        result.update(zip(keys, values, strict=True))
    else:
        for name, part in zip(_field_names(value), parts, strict=True):
            object.__setattr__(result, name, part)  # A dataclass may be frozen.
    return result


def _field_names(value: Any) -> list[str]:
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    if type(value) is SimpleNamespace:
        return list(vars(value))
    return []
