"""The rule of `live`: a value is copied only if the copy cannot be told from the original.

That is true of a value that cannot change. It is also true of *fresh plain data*: a list, tuple,
set, dict, bytearray, array or tensor that nothing else in the worker refers to. Reference counts
show that. Whenever they leave any doubt, the value stays in the worker, which is always right.

`cannot_change` is the first test, and `Census` with `is_plain_buffer` is the second. `live.py`
applies them to each *part* of a result, which is any object inside it, through `replace_parts`.

Take care with variables here and in `live.py`. A variable that holds a part during the census is
one more reference, and makes a fresh value look shared.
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

# What the function given to `replace_parts` returns for a container that is to be looked into.
ENTER = object()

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
# The flag of a class whose instances cannot be made, such as the class of `sys.version_info`.
_CANNOT_BE_BUILT = 1 << 7
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def all_atoms(values: Collection[Any]) -> bool:
    """Return whether the values are all `ATOMS`, such as numbers and strings."""
    # Hot path: a result may have millions of items, and `map` keeps the loop in C.
    return ATOMS.issuperset(map(type, values))


def cannot_change(value: Any) -> bool:
    """Return whether neither the value nor any part of it can change, so that a copy will do."""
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
        # Other classes stay in the worker, but an `except` clause needs a real exception class.
        return issubclass(value, BaseException) or _is_builtin_class(value)
    if not _caller_has(kind):
        return False
    if issubclass(kind, Enum):
        return True
    if issubclass(kind, tuple):
        return _is_record(value) and _all_unchanging(value)
    return issubclass(kind, _unchanging_classes()) and _has_no_changeable_attribute(value)


def _all_unchanging(values: Collection[Any]) -> bool:
    return all_atoms(values) or all(map(cannot_change, values))


def _is_builtin_class(cls: type) -> bool:
    return getattr(sys.modules["builtins"], cls.__name__, None) is cls


def _unchanging_classes() -> tuple[type, ...]:
    """Return those of the `_UNCHANGING_CLASSES` whose module has been imported."""
    classes = []
    for module_name, names in _UNCHANGING_CLASSES.items():
        module = imported(module_name)
        if module:
            classes += [getattr(module, name) for name in names]
    return tuple(classes)


def _has_no_changeable_attribute(value: Any) -> bool:
    """Return whether an instance has no public attribute, such as a subclass may have added."""
    datetime = imported("datetime")
    if datetime and isinstance(value, datetime.tzinfo):
        return True  # A time zone may cache what it likes, for it always gives the same answers.
    attributes = getattr(value, "__dict__", {})
    return all(name.startswith("_") for name in attributes)


def _is_record(value: tuple[Any, ...]) -> bool:
    """Return whether the subclass of a tuple does nothing but name its fields.

    A value whose class has public methods stays, because those methods must run in the worker.
    """
    kind = type(value)
    if getattr(value, "__dict__", None) or kind.__flags__ & _CANNOT_BE_BUILT:
        return False
    for cls in kind.__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, (FunctionType, property)) and not name.startswith("_"):
                return False
    return True


def _caller_has(cls: type) -> bool:
    """Return whether the caller can surely unpickle an instance of `cls`.

    If it runs in another Python environment, it surely has only NumPy, the standard library and
    its own script.
    """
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
    """Return the reference count of each part, which is too high by `_COUNTING_REFERENCES`.

    This is a `map` and not a loop, because Pythons differ in whether they count a loop variable.
    """
    return list(map(sys.getrefcount, parts))


# How many references the counting itself adds. The inner list here has one true reference.
_COUNTING_REFERENCES = _reference_counts([[]])[0] - 1


class Census:
    """Finds the objects that nothing refers to but a reply and the arguments of its call.

    The census counts the references that it knows of. Once those are all that an object has, the
    object is *unshared*, and the references from it to its parts count as known too. So the census
    never enters a structure that the worker keeps, however large that is, and whatever lies in a
    cycle counts as shared.

    Args:
        part_listers: By the id of an object, a function that lists the object's parts. The census
            enters these objects and the `CONTAINERS`, and nothing else.
    """

    def __init__(self, part_listers: dict[int, Callable[[Any], list[Any]]]) -> None:
        self._part_listers = part_listers
        self._part_lists: list[list[Any]] = []  # Kept alive, because their references are counted.
        # The next three go by the ids of objects, because holding an object would add a reference.
        self._known_references: dict[int, int] = {}
        self._unshared: set[int] = set()
        self._visited: set[int] = set()
        self._to_visit: list[Any] = []

    def count_from(self, holders: list[Any]) -> None:
        """Count the references from `holders` as known, whether or not the holders are shared."""
        self._to_visit += holders
        while self._to_visit:
            self._visit_next()

    def is_unshared(self, value: Any) -> bool:
        """Return whether all references to `value` are known."""
        return id(value) in self._unshared

    def _visit_next(self) -> None:
        holder = self._to_visit.pop()
        if id(holder) in self._visited:
            return
        self._visited.add(id(holder))
        for parts in self._find_parts(holder):
            if not all_atoms(parts):
                self._count(parts)

    def _find_parts(self, holder: Any) -> list[Collection[Any]]:
        """Return collections in which a part occurs once for each known reference to it."""
        if type(holder) is dict:
            return [holder.keys(), holder.values()]
        if type(holder) in CONTAINERS:
            return [holder]
        if id(holder) not in self._part_listers:
            return []
        parts = self._part_listers[id(holder)](holder)
        self._part_lists.append(parts)
        return [parts, parts]  # Twice, because the new list refers to each part too.

    def _count(self, parts: Collection[Any]) -> None:
        """Add one known reference to each part, and plan to visit those that prove unshared."""
        counts = _reference_counts(parts)
        for part, count in zip(parts, counts):
            if type(part) in ATOMS:
                continue
            known = self._known_references.get(id(part), 0) + 1
            self._known_references[id(part)] = known
            true_count = count - _COUNTING_REFERENCES
            if known == true_count and not weakref.getweakrefcount(part):
                self._unshared.add(id(part))
                self._to_visit.append(part)


def is_plain_buffer(value: Any) -> bool:
    """Return whether an unshared value is a bytearray, array or tensor that shares no memory."""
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
    # An array that uses the memory of a base counts as fresh if nothing else can reach the base.
    box = [array.base]
    true_count = _reference_counts(box)[0] - _COUNTING_REFERENCES
    if true_count != 2:  # One reference is from `array`, and one is from `box`.
        return False
    (base,) = box
    if weakref.getweakrefcount(base):
        return False
    return type(base) is bytearray or (is_array(base) and _is_fresh_array(base))


def replace_parts(value: Any, replace: Callable[[Any], Any], results: dict[int, Any]) -> Any:
    """Return a value like `value`, in which `replace(part)` stands for each part.

    `replace` returns `ENTER` for a container whose own parts are to be replaced. A container is
    built anew only if one of its parts is replaced. `results` remembers the replacement of each
    part by the part's id, so that aliases stay aliases.
    """
    if type(value) in ATOMS:
        return value
    if id(value) not in results:
        results[id(value)] = value  # A reference back to `value`, in a cycle, finds this.
        outcome = replace(value)
        if outcome is ENTER:
            outcome = _with_parts_replaced(value, replace, results)
        results[id(value)] = outcome
    return results[id(value)]


def _with_parts_replaced(
    container: Any, replace: Callable[[Any], Any], results: dict[int, Any]
) -> Any:
    is_dict = isinstance(container, dict)
    parts = container
    if is_dict:
        parts = [*container, *container.values()]
    if all_atoms(parts):
        return container
    new_parts = [replace_parts(part, replace, results) for part in parts]
    if all(new is old for new, old in zip(new_parts, parts)):
        return container
    if not is_dict:
        build = getattr(container, "_make", type(container))  # A named tuple has `_make`.
        return build(new_parts)
    count = len(container)
    rebuilt = container.copy()  # An emptied copy keeps the class, and a `defaultdict`'s factory.
    rebuilt.clear()
    for key, item in zip(new_parts[:count], new_parts[count:]):
        rebuilt[key] = item
    return rebuilt
