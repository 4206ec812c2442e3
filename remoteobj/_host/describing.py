"""What the caller needs in order to make a class that looks like an object's own."""

from __future__ import annotations

import collections.abc
import inspect
import numbers
import sys
import typing
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from remoteobj._host.copy_rule import cannot_change
from remoteobj._host.refs import is_async
from remoteobj._host.running import running
from remoteobj._wire.cloudpickle_internals import tracked_class, tracking_id
from remoteobj._wire.serialize import PICKLING_ERRORS, CarefulPickler, Sealed, seal, unseal

_EMPTY = inspect.Parameter.empty
_HASH_OWNERS = {id(tuple.__hash__): tuple, id(str.__hash__): str}
_ABSTRACT_CLASSES = (
    *(collections.abc.Mapping, collections.abc.MutableMapping),
    *(collections.abc.Sequence, collections.abc.MutableSequence),
    *(collections.abc.Set, collections.abc.MutableSet),
    *(collections.abc.KeysView, collections.abc.ValuesView, collections.abc.ItemsView),
    *(numbers.Number, numbers.Real, numbers.Integral),
)


class Portable(NamedTuple):
    """A default or an annotation, which must not make the caller import anything."""

    text: str
    modules: set[str]
    sealed: Sealed | None

    def open(self) -> Any:
        if self.sealed and self.modules <= sys.modules.keys():
            with suppress(*PICKLING_ERRORS):
                return unseal(self.sealed)
        return _Text(self.text)


class _Text(str):
    __repr__ = str.__str__


class Parameter(NamedTuple):
    name: str
    kind: Any
    default: Portable | None
    annotation: Portable | None


class Routine(NamedTuple):
    doc: str | None
    is_async: bool
    parameters: list[Parameter] | None  # Compiled code may not say.
    returns: Portable | None

    def signature(self) -> inspect.Signature:
        if self.parameters is None:
            return inspect.signature(lambda *args, **kwargs: None)
        parameters = [
            inspect.Parameter(name, kind, default=_open(default), annotation=_open(annotation))
            for name, kind, default, annotation in self.parameters
        ]
        return inspect.Signature(parameters, return_annotation=_open(self.returns))


def annotations_of(signature: inspect.Signature) -> dict[str, Any]:
    """The `__annotations__` of a function that has this signature."""
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    return {name: hint for name, hint in hints.items() if hint is not _EMPTY}


class ClassName(NamedTuple):
    """Lets the caller find its own version of a class, without importing anything."""

    module: str
    qualified_name: str
    tracking_id: str | None  # For a class that has travelled by value, such as the script's.
    itself: type | None  # If the object is in the caller's process.

    def find(self) -> type | None:
        if self.itself or self.tracking_id:
            return self.itself or tracked_class(self.tracking_id or "")
        found = sys.modules.get(self.module)
        for name in self.qualified_name.split("."):
            found = inspect.getattr_static(found, name, None)
        return found if issubclass(type(found), type) else None  # type: ignore[return-value]


class Description(NamedTuple):
    name: str
    module: str
    doc: str | None
    methods: dict[str, Routine]
    special_names: set[str]  # Such as `__len__`.
    is_async: bool  # Whether a call of the object itself is.
    lineage: list[ClassName]  # Its class and that class's bases, nearest first.
    abstract_classes: list[type]  # Such as `Mapping`.
    hashes_as: type | None  # `tuple` or `str`, if it has that class's hash.
    hashes_by_value: bool
    is_enum: bool

    def local_class(self) -> Any:
        """This process's version of the object's class, if it has one."""
        return self.lineage[0].find() if self.lineage else None


def describe(obj: Any) -> Description:
    cls = type(obj)
    members = {name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()}
    special_names = {
        name
        for name, member in members.items()
        if name.startswith("__") and name.endswith("__") and member is not None
    }
    if _is_buffer(obj):
        special_names |= {"__buffer__", "__bytes__"}
    hidden = obj.__dict__ if "__dict__" in special_names else ()
    methods = {}
    for name, member in members.items():
        is_method = inspect.isroutine(member) and (callable(member) or type(member) is classmethod)
        if is_method and name not in special_names and name not in hidden:
            with suppress(Exception):
                bound = member.__get__(obj, cls) if hasattr(member, "__get__") else member
                methods[name] = describe_routine(bound)
    return Description(
        name=cls.__name__,
        module=str(cls.__module__),
        doc=cls.__doc__ if isinstance(cls.__doc__, str) else None,
        methods=methods,
        special_names=special_names,
        is_async=is_async(obj) or is_async(members.get("__call__")),
        lineage=list(map(_name_of, cls.__mro__[:-1])),
        abstract_classes=[each for each in _ABSTRACT_CLASSES if issubclass(cls, each)],
        hashes_as=_HASH_OWNERS.get(id(members["__hash__"])),
        hashes_by_value=_hashes_by_value(obj),
        is_enum=issubclass(cls, Enum),
    )


def _hashes_by_value(obj: Any) -> bool:
    try:
        return hash(obj) not in (id(obj), object.__hash__(obj))
    except Exception:
        return False


def _is_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except Exception:
        return False
    return True


def _name_of(cls: type) -> ClassName:
    is_in_caller = running.host is not None and running.host.in_caller
    itself = cls if is_in_caller else None
    return ClassName(str(cls.__module__), cls.__qualname__, tracking_id(cls), itself)


def describe_routine(routine: Any) -> Routine:
    doc, awaits = inspect.getdoc(routine), inspect.iscoroutinefunction(routine)
    try:
        signature = inspect.signature(routine)
    except (TypeError, ValueError):
        return Routine(doc, awaits, None, None)
    hints = {name: each.annotation for name, each in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    if any(type(hint) is str for hint in hints.values()):
        with suppress(Exception):  # It may name what is imported only for type checkers.
            hints |= typing.get_type_hints(routine, include_extras=True)
    parameters = [
        Parameter(name, each.kind, _default(each.default), _portable(hints[name]))
        for name, each in signature.parameters.items()
    ]
    return Routine(doc, awaits, parameters, _portable(hints["return"]))


def _default(value: Any) -> Portable | None:
    if value is _EMPTY or cannot_change(value) or type(value) in (list, dict, set):
        return _portable(value)
    return Portable(repr(value), set(), None)


def _portable(value: Any) -> Portable | None:
    if value is _EMPTY:
        return None
    pickler, sealed = CarefulPickler(), None
    with suppress(*PICKLING_ERRORS):
        sealed = seal(pickler.bundle(value))
    return Portable(inspect.formatannotation(value), pickler.modules, sealed)


def _open(portable: Portable | None) -> Any:
    return _EMPTY if portable is None else portable.open()
