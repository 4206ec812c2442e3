"""The worker's end of `live`: runs a live value's command, and decides what the reply copies.

A command has two stages:

    a handler, such as `invoke` ──> `Outcome` ── `reply` ──> a plain copy of the result, or
                                                             a `Reply` with placeholders in it

The host may await a coroutine in between. `copy_rule.py` says which values are copied. The others
stay in the `RefTable`, and the caller makes a stand-in for each. `changes.py` says how the changes
that a call makes to its copied arguments get back to the caller.

The rule counts the references to a result. So the result is never in a variable while the rule is
applied. It is the one item of a list, which is called its *box*.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Literal, NamedTuple

from remoteobj._host.changes import Copies, changeable_objects
from remoteobj._host.copy_rule import (
    CONTAINERS,
    ENTER,
    Census,
    cannot_change,
    is_plain_buffer,
    replace_parts,
)
from remoteobj._host.kinds import KINDS
from remoteobj._host.operations import OPERATIONS
from remoteobj._host.paths import get_path
from remoteobj._host.refs import Kept, RefTable, hidden_methods
from remoteobj._host.running import running
from remoteobj._wire import script
from remoteobj._wire.serialize import ATOMS, PICKLING_ERRORS
from remoteobj._wire.tensors import refuse_gradients

INVENTORY = "<inventory>"  # The keyword argument under which a command's `Inventory` travels.

_AWAITED_OPERATIONS = "__anext__", "__aenter__", "__aexit__", "__await__"
# A fresh container with more live values in it stays whole, which saves a stand-in for each.
_MOST_LIVE_PARTS = 1000


class Itself:
    """Stands for the very object that a command or a question was for. The class itself is sent."""


class Inventory(NamedTuple):
    """The changeable objects in the arguments of a call, which the caller sends along."""

    objects: list[Any]
    kinds: list[str]  # For each object, its name in `KINDS`.
    script_globals: dict[str, int]  # The index of each object that is a global of the script.
    are_originals: bool  # The call runs in the caller's process, so nothing was pickled.
    number: int  # The command's `Outcome` is kept under this number if the call raises.


class Placeholder(NamedTuple):
    """Stands in a reply for an object that is not copied."""

    source: Literal["kept", "argument"]
    position: int  # In `Reply.kept`, or in the `Inventory`.


# How a command has ended:
# - "returned": it has a result, and nothing more will happen.
# - "pending": its result is a coroutine, which a "finish" command can await.
# - "stopped": an iterator has ended, and the result is the value of its `StopIteration`.
# - "suspended": its result is a generator or a context manager, which may change the call's
#   arguments whenever it is used.
Status = Literal["returned", "pending", "stopped", "suspended"]


class Reply(NamedTuple):
    """The reply to a live value's command, unless a copy of the result says everything."""

    value: Any  # The result, with a `Placeholder` for each part that is not copied.
    kept: list[Kept]  # The objects that stay. Their numbers follow the command's own number.
    changes: list[tuple[int, Any]]  # An index in the `Inventory`, and that object's change.
    status: Status
    # These two describe the object that the command was for, as in `Kept`.
    target_identity: int
    hidden_methods: tuple[str, ...]


_Action = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]


def _live_handler(coroutine_is: Literal["awaited", "pending", "a value"]) -> Callable[..., _Action]:
    """Return a decorator that turns an action on an object into the handler of a live verb.

    The handler watches the arguments while the action runs. It returns an `Outcome`, a coroutine
    that gives one, or a result that is so simple that it is its own reply.

    `coroutine_is` says what becomes of a result that is a coroutine. It is awaited now, or left
    pending until the caller awaits it, or treated like any other value.
    """

    def decorate(action: _Action) -> _Action:
        @wraps(action)
        def handler(obj: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            watch: _Watch | None
            if INVENTORY in kwargs:
                inventory = kwargs.pop(INVENTORY)
                watch = _Watch(inventory, args, kwargs)
            else:
                watch = _suspended_watches.get(id(obj))

            try:
                box = [action(obj, path, args, kwargs)]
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
                if coroutine_is == "awaited" or path in _AWAITED_OPERATIONS:
                    return outcome.awaited(may_stop=path == "__anext__")
                if coroutine_is == "pending":
                    outcome.status = "pending"
            return outcome

        return handler

    return decorate


@_live_handler(coroutine_is="a value")
def read(obj: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Read an attribute."""
    return get_path(obj, path)


@_live_handler(coroutine_is="pending")
def invoke(obj: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method; or, if the path is empty, the object itself."""
    function = get_path(obj, path) if path else obj
    return function(*args, **kwargs)


@_live_handler(coroutine_is="awaited")
def invoke_async(obj: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Do the same as `invoke`, and await the result."""
    function = get_path(obj, path) if path else obj
    return function(*args, **kwargs)


@_live_handler(coroutine_is="pending")
def operate(obj: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of the `OPERATIONS`. The path is its name, such as `__add__`."""
    return OPERATIONS[path](obj, *args, **kwargs)


def finish(outcome: Outcome, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Go on with an `Outcome` that was kept, because it was pending or its call had raised."""
    if outcome.status == "pending":
        return outcome.awaited()
    return outcome


class Outcome:
    """What a command has done, before the rule is applied to its result."""

    def __init__(
        self, target: Any, box: list[Any], watch: _Watch | None, status: Status = "returned"
    ) -> None:
        self.box = box  # Holds the result.
        self.status = status
        self._target = target  # The object that the command was for.
        self._watch = watch

    async def awaited(self, may_stop: bool = False) -> Outcome:
        """Replace the coroutine in the box by its result.

        With `may_stop`, a `StopAsyncIteration` is the end of an iterator and not an error.
        """
        try:
            self.box = [await self.box.pop()]
            self.status = "returned"
        except BaseException as error:
            has_stopped = may_stop and type(error) is StopAsyncIteration
            if not has_stopped:
                if self._watch:
                    self._watch.keep_after_failure(self._target)
                raise
            self.box = [None]
            self.status = "stopped"
        return self

    def reply(self, refs: RefTable, number: int) -> Any:
        """Apply the rule, keep what is not copied, and return the reply.

        `number` is the first in the command's range of numbers: see `refs.py`.
        """
        hidden = hidden_methods(self._target)
        if self.status == "pending":
            refs.keep(number, self)
            return Reply(None, [], [], "pending", id(self._target), hidden)

        changes = []
        if self._watch:
            changes = self._watch.copies.take_changes()
        export = _Export(self.box, changes, self._watch, self._target)
        if self._watch:
            self._end_watch(self._watch, has_live_result=bool(export.staying))
        kept = [refs.keep(number + 1 + index, each) for index, each in enumerate(export.staying)]

        if export.is_plain_copy and self.status == "returned" and not hidden and not changes:
            return export.value
        return Reply(export.value, kept, export.changes, self.status, id(self._target), hidden)

    def _end_watch(self, watch: _Watch, has_live_result: bool) -> None:
        """Stop watching the arguments, unless the call goes on in a generator."""
        if _suspended_watches.get(id(self._target)) is watch:  # The target is such a generator.
            watch.copies.remember()
            return
        watch.guard_gradients(has_live_result)
        result = self.box[0]
        if _is_suspended_call(result) and result is not self._target and watch.has_copies():
            watch.continue_with(result)
            self.status = "suspended"


def _is_suspended_call(value: Any) -> bool:
    """Return whether `value` is a generator, or a context manager that is made from one."""
    kind = type(value)
    if kind is GeneratorType or kind is AsyncGeneratorType:
        return True
    return kind.__module__ == "contextlib" and hasattr(value, "gen")


# The watches of calls that go on in a generator or a context manager, by the id of that object.
_suspended_watches: dict[int, _Watch] = {}


def keep_whole(refs: RefTable, number: int, value: Any) -> Reply:
    """Keep `value` in the worker whatever the rule would say, and return the reply for it."""
    return Reply(
        value=Placeholder("kept", 0),
        kept=[refs.keep(number + 1, value)],
        changes=[],
        status="returned",
        target_identity=0,
        hidden_methods=(),
    )


class _Watch:
    """Finds out what a call does to its copied arguments."""

    def __init__(self, inventory: Inventory, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert running.host is not None
        self._refs = running.host.refs
        self.inventory = inventory
        # The containers whose references to the arguments do not make those shared.
        self.arguments = [args, kwargs, inventory.objects]
        self._watch_own_globals()
        self.copies = Copies(inventory.objects, inventory.kinds)

    def _watch_own_globals(self) -> None:
        """Watch the worker's own version of each global of the script, in place of the copy.

        If the worker has such a global already, it has kept that and dropped the copy.
        """
        objects = self.inventory.objects
        for name, index in self.inventory.script_globals.items():
            own = script.namespace().get(name)
            if own is objects[index] or not _are_alike(own, objects[index]):
                continue
            sent_parts = changeable_objects([objects[index]])
            own_parts = changeable_objects([own])
            own_by_id = {id(sent): ours for (sent, _), (ours, _) in zip(sent_parts, own_parts)}
            objects[:] = [own_by_id.get(id(each), each) for each in objects]

    def has_copies(self) -> bool:
        """Return whether any argument is a copy that could be changed."""
        return any(kind != "fixed" for kind in self.inventory.kinds)

    def continue_with(self, generator: Any) -> None:
        """Go on watching during each command on `generator`, for as long as the generator lives."""
        self.copies.remember()
        # Ctrl-C: the callback runs no Python code, so no interrupt can be lost inside it.
        forget = partial(_suspended_watches.pop, id(generator))
        self._generator = weakref.ref(generator, forget)
        _suspended_watches[id(generator)] = self

    def keep_after_failure(self, target: Any) -> None:
        """Keep the watch for a "finish" command: the call may have changed things, then raised."""
        self._refs.keep(self.inventory.number, Outcome(target, [None], self))

    def guard_gradients(self, has_live_result: bool) -> None:
        """Make a later backward pass raise, because it could not reach the caller's tensors."""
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
    """Applies the rule to a result, and to the new contents of changed arguments.

    Attributes:
        value: The result, with a `Placeholder` for each part that is not copied.
        changes: The changes, with placeholders in the same way.
        staying: The objects that must be kept, in the order of their placeholders' positions.
        is_plain_copy: Whether nothing was replaced.
    """

    def __init__(
        self, box: list[Any], changes: list[tuple[int, Any]], watch: _Watch | None, target: Any
    ) -> None:
        self.staying: list[Any] = []
        self.is_plain_copy = True
        self._target = target
        holders: list[Any] = [box, changes]
        if watch:
            self._inventory = watch.inventory
            holders += watch.arguments
        else:
            self._inventory = _NO_INVENTORY
        objects = self._inventory.objects
        kinds = self._inventory.kinds
        self._index_of = {id(each): index for index, each in enumerate(objects)}

        part_listers: dict[int, Callable[[Any], list[Any]]] = {
            key: KINDS[kinds[index]].parts for key, index in self._index_of.items()
        }
        self._census = Census(part_listers)
        self._census.count_from(holders)
        # What a call puts into an argument is meant for the caller, even if the worker keeps that
        # argument. So the references of a changed argument do not make its parts shared.
        self._census.count_from([objects[index] for index, _ in changes])

        self.value = self._export_result(box[0])
        replaced: dict[int, Any] = {}
        self.changes = [
            (index, replace_parts(change, self._replace_in_change, replaced))
            for index, change in changes
        ]

    def _export_result(self, result: Any) -> Any:
        """A result that is too deep, or has too many live values in it, stays whole."""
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
        is_same_in_caller = self._inventory.are_originals or self._inventory.kinds[index] == "fixed"
        if is_same_in_caller or self._census.is_unshared(value):
            return self._refer_to_argument(index)
        # The worker has stored this argument, as `setdefault("queue", [])` stores the list.
        return self._keep(value)

    def _replace_in_change(self, value: Any) -> Any:
        index = self._index_of.get(id(value))
        if index is None:
            return self._apply_rule(value)
        return self._refer_to_argument(index)

    def _apply_rule(self, value: Any) -> Any:
        if type(value) is tuple:  # Even a shared tuple cannot change, so only its items matter.
            return ENTER
        if self._census.is_unshared(value):
            if type(value) in CONTAINERS:
                return ENTER
            if is_plain_buffer(value):
                return value
        if cannot_change(value):
            return value
        return self._keep(value)

    def _refer_to_argument(self, index: int) -> Placeholder:
        self.is_plain_copy = False
        return Placeholder("argument", index)

    def _keep(self, value: Any) -> Any:
        self.is_plain_copy = False
        if value is self._target:
            return Itself
        self.staying.append(value)
        return Placeholder("kept", len(self.staying) - 1)


_NO_INVENTORY = Inventory(objects=[], kinds=[], script_globals={}, are_originals=False, number=0)
