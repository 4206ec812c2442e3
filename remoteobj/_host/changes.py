"""How a change that a call makes to a copied argument gets back to the sender's original.

The sender lists every changeable object in the arguments, and sends the list along. Pickling keeps
aliases, so the receiver's list holds the very copies that the call will use. The receiver reads
each copy's state before and after the call, and the sender writes the states that differ into its
originals.

    sender:    changeable_objects, Originals                 Originals.write_back
    receiver:                        Copies, the call, Copies.take_changes

For a `live` call, the sender is the caller. For a lent callback, the sender is the worker.
`kinds.py` knows how to read and write the state of each sort of object.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from remoteobj._host.copy_rule import all_atoms, cannot_change
from remoteobj._host.kinds import KINDS, CannotWriteBack, kind_of
from remoteobj._wire.serialize import ATOMS


def changeable_objects(
    values: Collection[Any], is_not_copied: Callable[[Any], bool] = lambda value: False
) -> list[tuple[Any, str]]:
    """Return each object that can be reached from `values`, once, with the name of its kind.

    Values that cannot change are left out. An object that `is_not_copied`, such as a reference,
    gets the kind "fixed" and is not looked into.
    """
    found: dict[int, tuple[Any, str]] = {}
    to_visit = list(values)
    while to_visit:
        value = to_visit.pop()
        if type(value) in ATOMS or id(value) in found:
            continue
        if is_not_copied(value):
            found[id(value)] = value, "fixed"
        elif not cannot_change(value):
            kind = kind_of(value)
            found[id(value)] = value, kind
            parts = KINDS[kind].parts(value)
            if not all_atoms(parts):
                to_visit += parts
    return list(found.values())


class Originals:
    """The sender's side of some arguments: the objects that changes are written back to.

    It remembers their states when they were sent, so that it never overwrites a change which other
    code has made to them during the call.
    """

    def __init__(self, objects: list[Any], kinds: list[str]) -> None:
        self.objects = objects
        self.kinds = kinds
        self._states = [self._read(index) for index in range(len(objects))]

    def _read(self, index: int) -> Any:
        kind = self.kinds[index]
        if kind == "opaque":  # Its state is a whole pickle, and it is never written to anyway.
            return None
        return KINDS[kind].read(self.objects[index])

    def write_back(self, changes: list[tuple[int, Any]]) -> list[str]:
        """Repeat each change that can be repeated, and return a refusal for each of the others.

        A refusal is the end of a sentence that begins with "The call changed".
        """
        refusals = []
        for index, change in changes:
            original = self.objects[index]
            kind = KINDS[self.kinds[index]]
            name = type(original).__name__
            if kind.would_overwrite(original, change, self._states[index]):
                refusals.append(f"a copy of your {name}, which other code has changed meanwhile")
                continue
            try:
                kind.write(original, change)
            except (CannotWriteBack, TypeError, ValueError):  # The last two: it is read-only.
                refusals.append(f"a copy of your {name} in a way that cannot be repeated on yours")
            self._states[index] = self._read(index)  # A generator may change it again later.
        return refusals


class Copies:
    """The receiver's side of some arguments: it remembers the states in which they arrived."""

    def __init__(self, objects: list[Any], kinds: list[str]) -> None:
        self._objects = objects
        self._kinds = [KINDS[kind] for kind in kinds]
        self.remember()

    def remember(self) -> None:
        """Take the present states as those that `take_changes` compares with."""
        self._states = [kind.read(each) for kind, each in zip(self._kinds, self._objects)]

    def take_changes(self) -> list[tuple[int, Any]]:
        """Return the index and the change of each object that has changed since `remember`.

        This forgets the former states, because their references would make the objects in them look
        shared: see `copy_rule.py`.
        """
        changes = []
        entries = zip(self._kinds, self._objects, self._states)
        for index, (kind, each, before) in enumerate(entries):
            change = kind.read_change(each, before)
            if change is not None:
                changes.append((index, change))
        self._states = []
        return changes
