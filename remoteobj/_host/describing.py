"""What the caller needs in order to make a class that looks like an object's own."""

from __future__ import annotations

import inspect
import sys
import typing
from contextlib import suppress
from typing import Any, NamedTuple

from remoteobj._host.live import cannot_change, is_async
from remoteobj._wire.serialize import PICKLING_ERRORS, CarefulPickler, Sealed, seal, unseal

_EMPTY = inspect.Parameter.empty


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


class Description(NamedTuple):
    name: str
    module: str
    doc: str | None
    methods: dict[str, Routine]
    special_names: set[str]  # Such as `__len__`.
    is_async: bool  # Whether a call of the object itself is.


def describe(obj: Any) -> Description:
    kind = type(obj)
    members = {name: each for cls in kind.__mro__[::-1] for name, each in vars(cls).items()}
    special = {n for n, each in members.items() if n[:2] == n[-2:] == "__" and each is not None}
    methods, shadowed = {}, () if "__dict__" not in special else obj.__dict__
    for name, member in members.items():
        is_method = inspect.isroutine(member) and (callable(member) or type(member) is classmethod)
        if is_method and name not in special and name not in shadowed:
            with suppress(Exception):
                bound = member.__get__(obj, kind) if hasattr(member, "__get__") else member
                methods[name] = describe_routine(bound)
    doc = kind.__doc__ if isinstance(kind.__doc__, str) else None
    awaits = is_async(obj) or is_async(members.get("__call__"))
    return Description(kind.__name__, str(kind.__module__), doc, methods, special, awaits)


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
