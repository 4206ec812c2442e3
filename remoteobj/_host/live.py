"""The worker's end of `live`: it runs a command, and decides what the reply copies.

    run ──> Outcome ── reply ──> a plain copy, or a `Reply` with placeholders in it

`copy_rule.py` says which values are copied, and `changes.py` how changed arguments go back. The
result travels from `run` to `reply` inside an `Outcome`, and never in a variable, because the rule
counts its references.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Literal, NamedTuple

from remoteobj._host.changes import KINDS, Copies, changeable_objects
from remoteobj._host.copy_rule import (
    CONTAINERS,
    ENTER,
    Census,
    cannot_change,
    is_plain_buffer,
    replace_parts,
)
from remoteobj._host.operations import OPERATIONS
from remoteobj._host.paths import get_path
from remoteobj._host.refs import Kept, RefTable, hidden_methods
from remoteobj._host.running import running
from remoteobj._wire import script
from remoteobj._wire.serialize import ATOMS, PICKLING_ERRORS
from remoteobj._wire.tensors import refuse_gradients

# "read" gives an attribute. "invoke" calls one, or the object itself if the path is empty.
# "invoke_async" also awaits the result. "operate" runs one of the `OPERATIONS`. "finish" goes on
# with an `Outcome` that was kept.
LIVE_VERBS = frozenset(["read", "invoke", "invoke_async", "operate", "finish"])
INVENTORY = "<inventory>"  # The keyword under which a command's `Inventory` travels.

_AWAITED_OPERATIONS = "__anext__", "__aenter__", "__aexit__", "__await__"
_MOST_LIVE_PARTS = 1000  # A fresh container with more stays whole, which saves making each one.


class Itself:
    """This class is a reply in place of the object that a command or a question was for."""


class Inventory(NamedTuple):
    """The changeable objects in the arguments of a call."""

    objects: list[Any]
    kinds: list[str]  # For each object, its name in `KINDS`.
    script_globals: dict[str, int]  # For those that are globals of the script, the index.
    are_originals: bool  # The object is in the caller's process, so nothing was pickled.
    number: int  # Under this, the command's `Outcome` is kept if it raises.


class Placeholder(NamedTuple):
    """Stands in a reply for an object that is not copied."""

    source: Literal["kept", "argument"]
    position: int  # In `Reply.kept`, or in the `Inventory`.


# With "pending", the result is a coroutine, for "finish" to await. With "stopped", an iterator has
# ended, and the result is the value of its StopIteration. With "suspended", it is a generator or a
# context manager, which may change the call's arguments whenever it is used.
Status = Literal["returned", "pending", "stopped", "suspended"]


class Reply(NamedTuple):
    """The reply to a command of `live`, unless a copy of the result says everything."""

    value: Any
    kept: list[Kept]  # Their numbers follow the command's own.
    changes: list[tuple[int, Any]]  # An index in the `Inventory`, and that object's change.
    status: Status
    target_identity: int
    hidden_methods: tuple[str, ...]  # Those of the object that the command was for.


def run(obj: Any, verb: str, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return an `Outcome`, a coroutine that gives one, or a reply that needs no more work."""
    if verb == "finish":
        return obj.finish()
    if INVENTORY in kwargs:
        watch: _Watch | None = _Watch(kwargs.pop(INVENTORY), args, kwargs)
    else:
        watch = _suspended_watches.get(id(obj))
    try:
        if verb == "operate":
            box = [OPERATIONS[path](obj, *args, **kwargs)]
        elif verb == "read":
            box = [get_path(obj, path)]
        else:
            function = get_path(obj, path) if path else obj
            box = [function(*args, **kwargs)]
            del function
    except BaseException as error:
        if path == "__next__" and type(error) is StopIteration:
            return Outcome(obj, [error.value], watch, "stopped")
        if watch:
            watch.keep_after_failure(obj)
        raise
    if type(box[0]) in ATOMS and not watch and not hidden_methods(obj):
        return box[0]
    outcome = Outcome(obj, box, watch)
    if type(box[0]) is CoroutineType:
        if verb == "invoke_async" or path in _AWAITED_OPERATIONS:
            return outcome.awaited(stops=path == "__anext__")
        if verb != "read":
            outcome.status = "pending"
    return outcome


class Outcome:
    """What a command has done, before the rule is applied to it."""

    def __init__(
        self, target: Any, box: list[Any], watch: _Watch | None, status: Status = "returned"
    ) -> None:
        self.box = box  # Holds the result.
        self.status = status
        self._target = target
        self._watch = watch

    async def awaited(self, stops: bool = False) -> Outcome:
        try:
            self.box = [await self.box.pop()]
            self.status = "returned"
        except BaseException as error:
            if not (stops and type(error) is StopAsyncIteration):
                if self._watch:
                    self._watch.keep_after_failure(self._target)
                raise
            self.box = [None]
            self.status = "stopped"
        return self

    def finish(self) -> Any:
        return self.awaited() if self.status == "pending" else self

    def reply(self, refs: RefTable, number: int) -> Any:
        """`number` is the first of the command's block."""
        hidden = hidden_methods(self._target)
        if self.status == "pending":
            refs.keep(number, self)
            return Reply(None, [], [], "pending", id(self._target), hidden)
        changes = self._watch.copies.take_changes() if self._watch else []
        export = _Export(self.box, changes, self._watch, self._target)
        if self._watch:
            self._end_watch(self._watch, has_live_result=bool(export.staying))
        kept = [refs.keep(number + 1 + index, each) for index, each in enumerate(export.staying)]
        if export.is_plain_copy and self.status == "returned" and not (hidden or changes):
            return export.value
        return Reply(export.value, kept, export.changes, self.status, id(self._target), hidden)

    def _end_watch(self, watch: _Watch, has_live_result: bool) -> None:
        """Unless the call goes on in a generator."""
        if _suspended_watches.get(id(self._target)) is watch:
            watch.copies.remember()
            return
        watch.guard_gradients(has_live_result)
        result = self.box[0]
        if _is_suspended_call(result) and result is not self._target and watch.has_copies():
            watch.continue_with(result)
            self.status = "suspended"


def _is_suspended_call(value: Any) -> bool:
    kind = type(value)
    if kind is GeneratorType or kind is AsyncGeneratorType:
        return True
    return kind.__module__ == "contextlib" and hasattr(value, "gen")


_suspended_watches: dict[int, _Watch] = {}  # By the id of the generator or context manager.


def keep_whole(refs: RefTable, number: int, value: Any) -> Reply:
    """The reply for a value that stays, whatever the rule would say."""
    return Reply(Placeholder("kept", 0), [refs.keep(number + 1, value)], [], "returned", 0, ())


class _Watch:
    """Finds out what a call does to its copied arguments."""

    def __init__(self, inventory: Inventory, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert running.host is not None
        self._refs = running.host.refs
        self.inventory = inventory
        self.arguments = [args, kwargs, inventory.objects]
        self._watch_own_globals()
        self.copies = Copies(inventory.objects, inventory.kinds)

    def has_copies(self) -> bool:
        return any(kind != "fixed" for kind in self.inventory.kinds)

    def continue_with(self, generator: Any) -> None:
        """Go on watching in each command on `generator`, for as long as that lives."""
        self.copies.remember()
        forget = partial(_suspended_watches.pop, id(generator))
        self._generator = weakref.ref(generator, forget)
        _suspended_watches[id(generator)] = self

    def _watch_own_globals(self) -> None:
        """The worker keeps a global of the script that it has already, and drops the copy."""
        objects = self.inventory.objects
        for name, index in self.inventory.script_globals.items():
            own = script.namespace().get(name)
            if own is not objects[index] and _are_alike(own, objects[index]):
                sent_parts = changeable_objects([objects[index]])
                own_parts = changeable_objects([own])
                own_by_id = {id(sent): ours for (sent, _), (ours, _) in zip(sent_parts, own_parts)}
                objects[:] = [own_by_id.get(id(each), each) for each in objects]

    def keep_after_failure(self, target: Any) -> None:
        """A call that raises may have changed its arguments first, so the caller will ask."""
        self._refs.keep(self.inventory.number, Outcome(target, [None], self))

    def guard_gradients(self, has_live_result: bool) -> None:
        """A later backward pass could not reach the caller's tensors, so make it raise."""
        for each, kind in zip(self.inventory.objects, self.inventory.kinds):
            # A `Parameter` that leads to no result was given to the worker to be its own.
            if kind == "tensor" and (has_live_result or type(each).__name__ != "Parameter"):
                refuse_gradients(each)


def _are_alike(first: Any, second: Any) -> bool:
    try:
        return script.fingerprint(first) == script.fingerprint(second)
    except PICKLING_ERRORS:
        return False


class _Export:
    """Applies the rule to a result, and to the new contents of changed arguments."""

    def __init__(
        self, box: list[Any], changes: list[tuple[int, Any]], watch: _Watch | None, target: Any
    ) -> None:
        self.staying: list[Any] = []
        self.is_plain_copy = True
        self._target = target
        self._inventory = watch.inventory if watch else Inventory([], [], {}, False, 0)
        self._index_of = {id(each): index for index, each in enumerate(self._inventory.objects)}
        kinds = self._inventory.kinds
        self._census = Census({key: KINDS[kinds[i]].parts for key, i in self._index_of.items()})
        self._census.count_from([box, changes, *(watch.arguments if watch else ())])
        # What a call puts into an argument is meant for the caller, even if the worker keeps that.
        self._census.count_from([self._inventory.objects[index] for index, _ in changes])
        self.value = self._export_result(box[0])
        replaced: dict[int, Any] = {}
        self.changes = [
            (index, replace_parts(change, self._replace_in_change, replaced))
            for index, change in changes
        ]

    def _export_result(self, result: Any) -> Any:
        with suppress(RecursionError):
            value = replace_parts(result, self._replace_in_result, {})
            if len(self.staying) <= _MOST_LIVE_PARTS:
                return value
        self.staying.clear()
        return self._keep(result)

    def _replace_in_result(self, value: Any) -> Any:
        index = self._index_of.get(id(value))
        if index is None:
            return self._apply_rule(value)
        is_same_there = self._inventory.are_originals or self._inventory.kinds[index] == "fixed"
        if is_same_there or self._census.is_unshared(value):
            return self._refer_to_argument(index)
        return self._keep(value)  # As for `setdefault("queue", [])`, where the worker has the list.

    def _replace_in_change(self, value: Any) -> Any:
        index = self._index_of.get(id(value))
        return self._apply_rule(value) if index is None else self._refer_to_argument(index)

    def _apply_rule(self, value: Any) -> Any:
        if type(value) is tuple:  # Even a shared one cannot change, and its parts are judged apart.
            return ENTER
        if self._census.is_unshared(value):
            if type(value) in CONTAINERS:
                return ENTER
            if is_plain_buffer(value):
                return value
        return value if cannot_change(value) else self._keep(value)

    def _refer_to_argument(self, index: int) -> Placeholder:
        self.is_plain_copy = False
        return Placeholder("argument", index)

    def _keep(self, value: Any) -> Any:
        self.is_plain_copy = False
        if value is self._target:
            return Itself
        self.staying.append(value)
        return Placeholder("kept", len(self.staying) - 1)
