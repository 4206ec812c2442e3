"""Describes an object's class and methods, so that the caller can make a look-alike of them.

A live value's stand-in should have the methods, signatures and docstrings of the real object. But
the caller may lack the object's library, or may be using a worker just to avoid importing it. So
`describe` and `describe_routine` run beside the object, and return plain data that can be unpickled
without importing anything. The methods of that data run on the other side.
"""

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
# A stand-in for a subclass of these must hash as they do. The keys are the ids of their methods.
_HASH_OWNERS = {id(tuple.__hash__): tuple, id(str.__hash__): str}
# `isinstance` cannot recognise these by their methods, so a stand-in class must be registered.
_ABSTRACT_CLASSES = (
    collections.abc.Mapping,
    collections.abc.MutableMapping,
    collections.abc.Sequence,
    collections.abc.MutableSequence,
    collections.abc.Set,
    collections.abc.MutableSet,
    collections.abc.KeysView,
    collections.abc.ValuesView,
    collections.abc.ItemsView,
    numbers.Number,
    numbers.Real,
    numbers.Integral,
)


class Portable(NamedTuple):
    """A default or an annotation, in a form that never makes the receiver import anything."""

    text: str  # How a signature shows the value.
    modules: set[str]  # The modules that unpickling the value needs.
    sealed: Sealed | None  # The pickled value, unless it cannot or should not be copied.

    def open(self) -> Any:
        """Return the value if its modules are imported already, and otherwise its text."""
        if self.sealed and self.modules <= sys.modules.keys():
            with suppress(*PICKLING_ERRORS):
                return unseal(self.sealed)
        return _Text(self.text)


class _Text(str):
    """A string that a signature shows without quotes."""

    __repr__ = str.__str__


class Parameter(NamedTuple):
    """Describes one parameter. `None` means that it has no default, or no annotation."""

    name: str
    kind: Any  # As in `inspect.Parameter`.
    default: Portable | None
    annotation: Portable | None


class Routine(NamedTuple):
    """Describes a function or a bound method."""

    doc: str | None
    is_async: bool
    parameters: list[Parameter] | None  # `None` if it is compiled code that has no signature.
    returns: Portable | None  # The annotation of the result.

    def signature(self) -> inspect.Signature:
        """Return the signature. If that is not known, return one that takes any arguments."""
        if self.parameters is None:
            return inspect.signature(lambda *args, **kwargs: None)
        parameters = [
            inspect.Parameter(name, kind, default=_open(default), annotation=_open(annotation))
            for name, kind, default, annotation in self.parameters
        ]
        return inspect.Signature(parameters, return_annotation=_open(self.returns))

    def copy_onto(
        self,
        function: Any,
        name: str,
        qualified_name: str,
        self_parameter: inspect.Parameter | None = None,
    ) -> None:
        """Make `function`, which is to go into a class, look like the described method.

        It gets the method's names, docstring, annotations and signature. That signature is the
        bound method's, so `self_parameter` is put in front. By default that is a plain `self`.
        """
        signature = self.signature()
        if self_parameter is None:
            self_parameter = _plain_self(signature)
        parameters = [self_parameter, *signature.parameters.values()]
        function.__signature__ = signature.replace(parameters=parameters)
        function.__name__ = name
        function.__qualname__ = qualified_name
        function.__doc__ = self.doc
        function.__annotations__ = annotations_of(signature)


def _plain_self(signature: inspect.Signature) -> inspect.Parameter:
    """Return a `self` parameter that may stand in front of the parameters of `signature`."""
    name = "_self" if "self" in signature.parameters else "self"
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def annotations_of(signature: inspect.Signature) -> dict[str, Any]:
    """Return the `__annotations__` of a function that has this signature."""
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    return {name: hint for name, hint in hints.items() if hint is not _EMPTY}


class ClassName(NamedTuple):
    """Lets the caller find its own version of a class, without importing anything."""

    module: str
    qualified_name: str
    tracking_id: str | None  # For a class that has travelled by value, such as the script's.
    itself: type | None  # The class, if the object is in the caller's own process.

    def find(self) -> type | None:
        """Return this process's version of the class, or `None` if it has none."""
        if self.itself:
            return self.itself
        if self.tracking_id:
            return tracked_class(self.tracking_id)
        found: Any = sys.modules.get(self.module)
        for name in self.qualified_name.split("."):
            found = inspect.getattr_static(found, name, None)
        if issubclass(type(found), type):
            return typing.cast(type, found)
        return None


class Description(NamedTuple):
    """Describes an object's class, so that `_proxy/live_classes.py` can make a look-alike."""

    name: str
    module: str
    doc: str | None
    methods: dict[str, Routine]
    special_names: set[str]  # The special methods and attributes that it has, such as `__len__`.
    is_async: bool  # Calling the object itself gives a coroutine.
    lineage: list[ClassName]  # Its class and that class's bases, nearest first.
    abstract_classes: list[type]  # Such as `Mapping`.
    hashes_as: type | None  # `tuple` or `str`, if it has that class's hash.
    hashes_by_value: bool  # It has a hash, and that does not come from its identity.
    is_enum: bool

    def local_class(self) -> Any:
        """Return this process's version of the object's class, if it has one."""
        return self.lineage[0].find() if self.lineage else None


def describe(obj: Any) -> Description:
    """Describe the class of `obj`."""
    cls = type(obj)
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    special_names = _special_names(obj, members)
    methods = _describe_methods(obj, members, special_names)
    return Description(
        name=cls.__name__,
        module=str(cls.__module__),
        doc=cls.__doc__ if isinstance(cls.__doc__, str) else None,
        methods=methods,
        special_names=special_names,
        is_async=is_async(obj) or is_async(members.get("__call__")),
        lineage=[_name_of(base) for base in cls.__mro__[:-1]],  # All but `object`.
        abstract_classes=[each for each in _ABSTRACT_CLASSES if issubclass(cls, each)],
        hashes_as=_HASH_OWNERS.get(id(members["__hash__"])),
        hashes_by_value=_hashes_by_value(obj),
        is_enum=issubclass(cls, Enum),
    )


def _special_names(obj: Any, members: dict[str, Any]) -> set[str]:
    names = set()
    for name, member in members.items():
        # A class turns an operation off by setting its method to `None`, as in `__hash__ = None`.
        if name.startswith("__") and name.endswith("__") and member is not None:
            names.add(name)
    if _is_buffer(obj):
        names |= {"__buffer__", "__bytes__"}
    return names


def _describe_methods(
    obj: Any, members: dict[str, Any], special_names: set[str]
) -> dict[str, Routine]:
    """Describe each method that is not special, and that no attribute of `obj` itself hides."""
    own_attributes = obj.__dict__ if "__dict__" in special_names else ()
    methods = {}
    for name, member in members.items():
        is_method = inspect.isroutine(member) and (callable(member) or type(member) is classmethod)
        if not is_method or name in special_names or name in own_attributes:
            continue
        with suppress(Exception):  # A method that is left out still works, as an attribute.
            if hasattr(member, "__get__"):
                member = member.__get__(obj, type(obj))
            methods[name] = describe_routine(member)
    return methods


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
    """Describe a function, a bound method or any other callable."""
    doc = inspect.getdoc(routine)
    awaits = inspect.iscoroutinefunction(routine)
    try:
        signature = inspect.signature(routine)
    except (TypeError, ValueError):
        return Routine(doc, awaits, parameters=None, returns=None)
    hints = {name: each.annotation for name, each in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    if any(type(hint) is str for hint in hints.values()):
        with suppress(Exception):  # A hint may name what is imported only for type checkers.
            hints |= typing.get_type_hints(routine, include_extras=True)
    parameters = [
        Parameter(name, each.kind, _default(each.default), _portable(hints[name]))
        for name, each in signature.parameters.items()
    ]
    return Routine(doc, awaits, parameters, _portable(hints["return"]))


def _default(value: Any) -> Portable | None:
    """A default that is not plain data travels only as text, because a copy would mislead."""
    if value is _EMPTY or cannot_change(value) or type(value) in (list, dict, set):
        return _portable(value)
    return Portable(repr(value), modules=set(), sealed=None)


def _portable(value: Any) -> Portable | None:
    if value is _EMPTY:
        return None
    pickler = CarefulPickler()
    sealed = None
    with suppress(*PICKLING_ERRORS):
        sealed = seal(pickler.bundle(value))
    return Portable(inspect.formatannotation(value), pickler.modules, sealed)


def _open(portable: Portable | None) -> Any:
    return _EMPTY if portable is None else portable.open()
