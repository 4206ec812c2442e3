"""The caller's hold on an object that is kept in a worker: see `_host/refs.py`.

A `Ref`, a `Stream` or an `obj` has a `Hold`, which has the object's number. When the hold is
garbage, its `DroppedRef` joins a queue, and the worker hears of that with its next command.
"""

import copy
import dataclasses
import itertools
import weakref
from types import SimpleNamespace
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._host.host import resolve
from remoteobj._host.refs import RefTable
from remoteobj._host.verbs import Args, Kwargs, Verb
from remoteobj._workers.group import Lease, Unique, WorkerGroup
from remoteobj._workers.worker import Call, DroppedRef, LocalWorker, Worker

new_number = itertools.count(1).__next__
_holds: "weakref.WeakSet[Hold]" = weakref.WeakSet()


class Hold:
    """Once this is released or garbage, the worker lets go of the object."""

    def __init__(self, group: WorkerGroup, lease: Lease, worker: Worker, number: int) -> None:
        self.group, self.lease, self.worker, self.number = group, lease, worker, number
        self.is_released = False
        self._dropped = DroppedRef(self, worker.dropped.append)
        self._dropped.number = number
        worker.referenced.add(self._dropped)
        _holds.add(self)

    def check(self) -> None:
        self.group.check_open()
        if self.is_released:
            raise ClosedError("this reference is closed; make a new one")
        if self.worker.closing or (self.worker.exit and self._is_replaced()):
            raise ClosedError("this reference ended when its worker was restarted; make a new one")

    def _is_replaced(self) -> bool:
        return self.group.restarts_lost_workers or self.worker not in self.group.workers.values()

    def submit(self, verb: Verb, path: str, args: Args, kwargs: Kwargs, keep: int = 0) -> Call:
        self.check()
        call = Call(self.worker, verb, path)
        call.target, call.keep = self.number, keep
        return send(call, args, kwargs)

    def release(self) -> None:
        """The worker hears of it with its next command."""
        self.is_released = True
        self.worker.dropped.append(self._dropped)


class Reference(Unique):
    """What may have a `Hold`, and then arrives in its worker as the object itself."""

    __slots__ = ()

    def _remoteobj_hold(self) -> Hold | None:
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (hold := self._remoteobj_hold()) is None:
            return super().__reduce_ex__(protocol)
        hold.check()
        return resolve, (hold.number,)

    def __copy__(self) -> Any:
        return super().__reduce_ex__(None)

    def __deepcopy__(self, memo: Any) -> Any:
        return super().__reduce_ex__(None)


def send(call: Call, args: Args, kwargs: Kwargs) -> Call:
    worker = call.worker
    if type(worker) is LocalWorker and _holds:  # Nothing is pickled, so nothing would resolve them.
        try:
            # With none of its own, a glance for others' will do.
            finder = _Finder(worker.host.refs, most_parts=10**8 if worker.referenced else 200)
            args, kwargs = finder.resolved((args, kwargs))
        except (ClosedError, ReferenceError) as error:
            return worker.fail(call, error)
    worker.submit(call, call.verb, call.path, args, kwargs)
    return call


class _Finder:
    def __init__(self, table: RefTable, most_parts: int) -> None:
        self._table, self._parts_left, self._seen = table, most_parts, dict[int, Any]()

    def resolved(self, value: Any, depth: int = 50) -> Any:
        """`value`; or, if it contains references, a copy with their objects in their place."""
        if issubclass(kind := type(value), Reference) and (hold := value._remoteobj_hold()):
            hold.check()
            return self._table[hold.number]
        seen = self._seen
        if id(value) in seen or not depth or not (parts := _parts(value, self._parts_left)):
            return seen.get(id(value), value)
        self._parts_left -= len(parts)
        seen[id(value)] = value
        new = [self.resolved(part, depth - 1) for part in parts]
        if all(ours is theirs for ours, theirs in zip(new, parts, strict=True)):
            return value
        if isinstance(value, dict):
            result = copy.copy(value)
            result.clear()
            result.update(zip(new[: len(value)], new[len(value) :], strict=True))
        elif isinstance(value, list | tuple | set | frozenset):
            result = getattr(kind, "_make", kind)(new)
        else:
            result = copy.copy(value)
            for name, part in zip(_fields(value), new, strict=True):
                object.__setattr__(result, name, part)
        seen[id(value)] = result
        return result


def _parts(value: Any, most: int) -> list[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset) and len(value) > most:
        return []
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*value]
    return [getattr(value, name, None) for name in _fields(value)]


def _fields(value: Any) -> list[str]:
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    return [*vars(value)] if type(value) is SimpleNamespace else []
