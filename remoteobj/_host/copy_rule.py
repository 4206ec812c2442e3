"""The rule of `live`: a value is copied only if the copy cannot be told from the original.

That is true of a value that cannot change. It is also true of *fresh plain data*: a list, tuple,
set, dict, bytearray, array or tensor that nothing else in the worker refers to. Reference counts
show that. Whenever they leave any doubt, the value stays in the worker, which is always right.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Collection
from enum import Enum
from types import FunctionType
from typing import Any

from remoteobj._system.modules import file_of, imported
from remoteobj._wire import foreign
from remoteobj._wire.arrays import is_array
from remoteobj._wire.script import MAIN_NAMES
from remoteobj._wire.serialize import ATOMS
from remoteobj._wire.tensors import is_fresh_tensor, tensor_class

CONTAINERS = frozenset({list, tuple, set, frozenset, dict})

_UNCHANGING_BUILTINS = ATOMS | {complex, range, type(...), type(NotImplemented)}
# These count with their subclasses. They are listed by name, so that nothing is imported for them.
_UNCHANGING_CLASSES = {
    "datetime": ("date", "time", "timedelta", "tzinfo"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "numpy": ("number", "bool_", "character", "datetime64", "dtype"),
    "pandas.api.typing": ("NAType",),
    "pathlib": ("PurePath",),
    "re": ("Pattern",),
    "torch": ("device", "dtype"),
    "uuid": ("UUID",),
}
_CANNOT_BE_BUILT = 1 << 7  # The flag of a class such as that of `sys.version_info`.
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def cannot_change(value: Any) -> bool:
    """Whether neither the value nor any part of it can change."""
    kind = type(value)
    if kind in _UNCHANGING_BUILTINS:
        return True
    if kind is tuple or kind is frozenset:
        return _all_unchanging(value)
    if kind in CONTAINERS or is_array(value):
        return False
    if kind is slice:
        return _all_unchanging((value.start, value.stop, value.step))
    if issubclass(kind, type):
        # An `except` clause needs the real class.
        return issubclass(value, BaseException) or _is_builtin_class(value)
    if not _caller_has(kind):
        return False
    if issubclass(kind, Enum):
        return True
    if issubclass(kind, tuple):
        return _is_record(value) and _all_unchanging(value)
    return issubclass(kind, _unchanging_classes()) and _has_no_changeable_attribute(value)


def _all_unchanging(values: Collection[Any]) -> bool:
    return ATOMS.issuperset(map(type, values)) or all(map(cannot_change, values))


def _is_builtin_class(cls: type) -> bool:
    return getattr(sys.modules["builtins"], cls.__name__, None) is cls


def _unchanging_classes() -> tuple[type, ...]:
    classes = []
    for module_name, names in _UNCHANGING_CLASSES.items():
        module = imported(module_name)
        if module:
            classes += [getattr(module, name) for name in names]
    return tuple(classes)


def _has_no_changeable_attribute(value: Any) -> bool:
    """A time zone may cache what it likes, for it always gives the same answers."""
    datetime = imported("datetime")
    if datetime and isinstance(value, datetime.tzinfo):
        return True
    attributes = getattr(value, "__dict__", {})
    return all(name.startswith("_") for name in attributes)


def _is_record(value: tuple[Any, ...]) -> bool:
    """Whether a tuple's subclass only names its fields. Its own methods must run in the worker."""
    kind = type(value)
    if getattr(value, "__dict__", None) or kind.__flags__ & _CANNOT_BE_BUILT:
        return False
    for cls in kind.__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, (FunctionType, property)) and not name.startswith("_"):
                return False
    return True


def _caller_has(cls: type) -> bool:
    """A caller in another Python surely has only NumPy, the standard library and its script."""
    if not foreign.is_worker:
        return True
    package = str(cls.__module__).partition(".")[0]
    if package == "numpy" or package in MAIN_NAMES or package in sys.builtin_module_names:
        return True
    place = file_of(sys.modules.get(package))
    if os.path.basename(place) == "__init__.py":
        place = os.path.dirname(place)
    return os.path.dirname(place) == _STANDARD_LIBRARY


def _reference_counts(parts: Collection[Any]) -> list[int]:
    """No variable holds a part meanwhile, since Pythons differ in how they count variables."""
    return list(map(sys.getrefcount, parts))


# What `_reference_counts` gives beyond the true count.
_COUNTING_REFERENCES = _reference_counts([[]])[0] - 1


class Census:
    """Finds the objects that nothing refers to but a reply and the arguments of its call.

    It counts the references that it knows of. Once those are all that an object has, the object is
    unshared, and its own references count as known. So the census never enters a structure that
    the worker keeps, however large that is, and whatever lies in a cycle counts as shared.

    It enters the `CONTAINERS`, and each object that `part_listers` has a function for, by its id.
    """

    def __init__(self, part_listers: dict[int, Callable[[Any], list[Any]]]) -> None:
        self._part_listers = part_listers
        self._part_lists: list[list[Any]] = []
        self._known_references: dict[int, int] = {}
        self._unshared: set[int] = set()
        self._visited: set[int] = set()
        self._to_visit: list[Any] = []

    def count_from(self, holders: list[Any]) -> None:
        """The references of these `holders` are known, whoever else may refer to the holders."""
        self._to_visit += holders
        while self._to_visit:
            self._visit_next()

    def is_unshared(self, value: Any) -> bool:
        return id(value) in self._unshared

    def _visit_next(self) -> None:
        holder = self._to_visit.pop()
        if id(holder) not in self._visited:
            self._visited.add(id(holder))
            for parts in self._find_parts(holder):
                if not ATOMS.issuperset(map(type, parts)):
                    self._count(parts)

    def _find_parts(self, holder: Any) -> list[Collection[Any]]:
        """An entry for each reference that the holder has to a part."""
        if type(holder) is dict:
            return [holder.keys(), holder.values()]
        if type(holder) in CONTAINERS:
            return [holder]
        if id(holder) not in self._part_listers:
            return []
        parts = self._part_listers[id(holder)](holder)
        self._part_lists.append(parts)
        return [parts, parts]  # This new list refers to each part too, for as long as we count.

    def _count(self, parts: Collection[Any]) -> None:
        counts = _reference_counts(parts)
        for part, count in zip(parts, counts):
            if type(part) in ATOMS:
                continue
            known = self._known_references.get(id(part), 0) + 1
            self._known_references[id(part)] = known
            if known == count - _COUNTING_REFERENCES and not weakref.getweakrefcount(part):
                self._unshared.add(id(part))
                self._to_visit.append(part)


def is_plain_buffer(value: Any) -> bool:
    """For an unshared value: whether it is a bytearray, array or tensor with memory of its own."""
    if type(value) is bytearray:
        return True
    if is_array(value):
        return _is_fresh_array(value)
    # A caller in another Python may have no torch.
    return type(value) is tensor_class() and not foreign.is_worker and is_fresh_tensor(value)


def _is_fresh_array(array: Any) -> bool:
    if array.dtype.hasobject or not array.flags.writeable:
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    # A view is as good as fresh if nothing else can reach the array that it looks at.
    bases = [array.base]
    is_only_view = _reference_counts(bases)[0] - _COUNTING_REFERENCES == 2  # `array` and `bases`.
    if not is_only_view or weakref.getweakrefcount(bases[0]):
        return False
    return type(bases[0]) is bytearray or (is_array(bases[0]) and _is_fresh_array(bases[0]))


def replace_parts(value: Any, replace: Callable[[Any], Any], results: dict[int, Any]) -> Any:
    """A value like `value`, in which `replace(part)` stands for each part.

    `replace` returns `ENTER` for a container whose own parts are to be replaced. A container is
    built anew only if one of its parts is. `results` gets each outcome by the part's id, so that
    aliases stay aliases.
    """
    if type(value) in ATOMS:
        return value
    if id(value) not in results:
        results[id(value)] = value  # What a part of a cycle finds.
        outcome = replace(value)
        if outcome is ENTER:
            outcome = _with_parts_replaced(value, replace, results)
        results[id(value)] = outcome
    return results[id(value)]


ENTER = object()


def _with_parts_replaced(
    container: Any, replace: Callable[[Any], Any], results: dict[int, Any]
) -> Any:
    is_dict = isinstance(container, dict)
    parts = [*container, *container.values()] if is_dict else container
    if ATOMS.issuperset(map(type, parts)):
        return container
    new_parts = [replace_parts(part, replace, results) for part in parts]
    if all(new is old for new, old in zip(new_parts, parts)):
        return container
    if not is_dict:
        build = getattr(container, "_make", type(container))  # A named tuple has `_make`.
        return build(new_parts)
    rebuilt = container.copy()
    rebuilt.clear()
    for key, item in zip(new_parts, new_parts[len(container) :]):
        rebuilt[key] = item
    return rebuilt
