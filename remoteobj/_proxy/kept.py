"""The caller's hold on an object that is kept in a worker: see `_host/refs.py`.

A `Ref` or a `Stream` has a `Hold`, which has the object's number. When the hold is
garbage, its `DroppedRef` joins a queue, and the worker hears of that with its next command.
"""

import copy
import dataclasses
import itertools
import sys
import weakref
from types import MethodType, SimpleNamespace
from typing import Any, cast

from remoteobj._errors import ClosedError
from remoteobj._host.live import Reply
from remoteobj._host.refs import BLOCK_SIZE
from remoteobj._host.running import resolve
from remoteobj._host.verbs import LIVE_VERBS, Args, Kwargs, Verb
from remoteobj._proxy.blocks import check_blocks, open_blocks
from remoteobj._proxy.loans import Loan, pickle_now
from remoteobj._wire.serialize import are_atoms, dumps_atoms
from remoteobj._workers.call import NEW
from remoteobj._workers.connection import Connection, LocalConnection
from remoteobj._workers.group import KeepAlive, Unique, WorkerGroup
from remoteobj._workers.options import USUAL, Options
from remoteobj._workers.worker import Call, DroppedRef, Worker

new_number = itertools.count(BLOCK_SIZE, BLOCK_SIZE).__next__
_holds: "weakref.WeakSet[Hold]" = weakref.WeakSet()


class Hold:
    """Once this is released or garbage, the worker lets go of the object."""

    def __init__(
        self, group: WorkerGroup, keep_alive: KeepAlive, keeping: Call, number: int
    ) -> None:
        self.group, self.keep_alive, self.worker, self.number = (
            group,
            keep_alive,
            keeping.worker,
            number,
        )
        self.is_released, self._keeping, self.options = False, keeping, keeping.options
        self._dropped = DroppedRef(self, self.worker.dropped.append)
        self._dropped.number = self.number
        self.worker.referenced.add(self._dropped)
        _holds.add(self)

    @property
    def connection(self) -> Connection:
        """That of the process which has the object, or will have it."""
        return (self._keeping.done and self._keeping.connection) or self.worker.connection

    def check(self) -> None:
        self.group.check_open()
        if self.is_released:
            raise ClosedError("this reference is closed; make a new one")
        if self.is_replaced():
            raise ClosedError("this reference ended when its worker was restarted; make a new one")

    def is_replaced(self) -> bool:
        """Whether a new command would reach another process than the one that has the object."""
        connection, worker = self.connection, self.worker
        if worker.queue:  # An object that is not kept yet may be kept by the next process.
            return self._keeping.done and worker.is_leaving(connection)
        is_restarted = connection.exit and worker.max_restarts
        return bool(connection is not worker.connection or connection.ending or is_restarted)

    def submit(
        self,
        verb: Verb,
        path: str,
        args: Args,
        kwargs: Kwargs,
        keep: int = 0,
        options: Options | None = None,
    ) -> Call:
        self.check()
        call = Call(self.worker, verb, path, (args, kwargs))
        call.target, call.keep = self.number, keep
        if self.worker.max_restarts and verb in LIVE_VERBS:
            call.on_reply = note_success
        return send(call, options or self.options)

    def release(self) -> None:
        """The worker hears of it with its next command."""
        self.is_released = True
        self.worker.dropped.append(self._dropped)


def note_success(call: Call, value: Any) -> Any:
    """Clear the count of restarts, unless the command only looked up what a later one will use.

    Otherwise `live.function()` could crash for ever, with a good look-up before each call.
    """
    is_look_up = call.verb == "read" or (call.verb == "operate" and type(value) is Reply)
    if not is_look_up:
        call.worker.restarts_in_a_row = 0
    return value


class Reference(Unique):
    """What may have a `Hold`, and then arrives in its worker as the object itself."""

    __slots__ = ()

    def _remoteobj_hold(self) -> Hold | None:
        return None

    def _remoteobj_owner(self) -> Any:
        """For a live value, its proxy."""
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


def is_live(value: Any) -> bool:
    return issubclass(type(value), Reference) and value._remoteobj_owner() is not None


def send(call: Call, options: Options) -> Call:
    """Submit a call whose arguments are the user's own objects, and let go of those."""
    worker = call.worker
    if options is not USUAL:
        call.use(options)
    if worker.is_remote:
        if type(call.arguments) is tuple and are_atoms(call.arguments):
            call.encode = dumps_atoms
        elif Loan.living and not pickle_now(call):
            return call
    elif Loan.living or _holds or call.verb == "set":
        # Nothing is pickled, so nothing would resolve references. A `set` may store `live` itself.
        try:
            # With none of its own, a glance for others' will do.
            most_parts = sys.maxsize if worker.referenced or Loan.living else 200
            call.arguments = resolve_locally(worker, call.arguments, most_parts)
        except (ClosedError, ReferenceError) as error:
            call.fail(error)
            return call
    with worker.mutex.lock:  # Or a recycling could queue it again in between.
        if open_blocks.get() and call.return_to is None:
            check_blocks(worker)
        if worker.submit(call).state is not NEW and call.return_to is None:
            call.arguments = None
    return call


def resolve_locally(worker: Worker, value: Any, most_parts: int = sys.maxsize) -> Any:
    """`value`; or, if it contains references, a copy with their objects in their place."""
    return _Finder(worker, most_parts).resolved(value)


class _Finder:
    def __init__(self, worker: Worker, most_parts: int) -> None:
        self._worker = worker
        self._host = cast(LocalConnection, worker.connection).host
        self._parts_left = most_parts
        self._seen: dict[int, Any] = {}

    def resolved(self, value: Any, depth: int = 50) -> Any:
        kind = type(value)
        if issubclass(kind, Reference):
            if hold := value._remoteobj_hold():
                hold.check()
                return self._host.refs[hold.number]
            owner = value._remoteobj_owner()
            is_ours = owner is not None and owner._worker is self._worker
            return owner._object_in(self._host) if is_ours else value
        if kind is MethodType and is_live(value.__self__):
            owner = self.resolved(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is Loan:
            return value.value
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
