"""How a change that a call makes to a copied argument gets back to the caller's original.

The caller lists every changeable object in the arguments of a `live` call, and sends the list
along. Pickling keeps aliases, so the worker's list holds the very copies that the call will use.
The worker reads each copy's state before and after the call, and the caller writes the states that
differ into its originals.

A `Kind` knows how to read and write the state of one sort of object. Both sides use this module.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from remoteobj._host.copy_rule import cannot_change
from remoteobj._host.kinds import KINDS, CannotWriteBack, kind_of
from remoteobj._wire.serialize import ATOMS


def changeable_objects(
    values: Collection[Any], is_not_copied: Callable[[Any], bool] = lambda value: False
) -> list[tuple[Any, str]]:
    """Each object that can be reached from `values`, once, with the name of its kind.

    Values that cannot change are left out. An object that `is_not_copied` counts as "fixed".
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
            if not ATOMS.issuperset(map(type, parts)):
                to_visit += parts
    return list(found.values())


class Originals:
    """The sender's side of some arguments: the objects that changes are written back to."""

    def __init__(self, objects: list[Any], kinds: list[str]) -> None:
        self.objects = objects
        self.kinds = kinds
        self._states = [self._read(index) for index in range(len(objects))]

    def _read(self, index: int) -> Any:
        kind = self.kinds[index]
        return None if kind == "opaque" else KINDS[kind].read(self.objects[index])

    def write_back(self, changes: list[tuple[int, Any]]) -> list[str]:
        """Repeat each change that can be repeated. For each other, return the reason why not."""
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
            self._states[index] = self._read(index)
        return refusals


class Copies:
    """The receiver's side of some arguments: it remembers the state in which they arrived."""

    def __init__(self, objects: list[Any], kinds: list[str]) -> None:
        self._objects = objects
        self._kinds = [KINDS[kind] for kind in kinds]
        self.remember()

    def remember(self) -> None:
        self._states = [kind.read(each) for kind, each in zip(self._kinds, self._objects)]

    def take_changes(self) -> list[tuple[int, Any]]:
        """It forgets the former states, for their references would make their parts look shared."""
        entries = zip(self._kinds, self._objects, self._states)
        changes = [kind.read_change(each, before) for kind, each, before in entries]
        self._states = []
        return [(index, change) for index, change in enumerate(changes) if change is not None]
