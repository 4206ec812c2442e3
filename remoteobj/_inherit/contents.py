"""Reading and writing the items and attributes of any object, without running its class's code.

The user's settings may be in frozen dataclasses, validating models, or dicts with hooks. Their
methods could refuse a change, or have side effects. So these functions use the built-in base class.
"""

from __future__ import annotations

import collections
import enum
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from remoteobj._host.kinds import slots_of

MUTABLE_CONTAINERS = (dict, list, set, collections.deque)


def name_of(cls: type) -> str:
    """Return the name by which a class is recognised in another process."""
    return f"{cls.__module__}.{cls.__qualname__}"


def make_blank(cls: Any) -> Any:
    """Make an empty instance of a class, without calling a `__new__` that is written in Python."""
    built_in = next(base for base in cls.__mro__ if not isinstance(base.__new__, FunctionType))
    return built_in.__new__(cls)


# Items


def container_class(value: object) -> Any:
    """Return the built-in container class that a value is an instance of, or else `None`."""
    if type(value) in (dict, list, tuple):
        return type(value)
    # An `OrderedDict` comes first, because the methods of `dict` would bypass its order.
    for cls in (collections.OrderedDict, *MUTABLE_CONTAINERS, tuple, frozenset):
        if issubclass(type(value), cls):
            return cls
    return None


def is_set(value: object) -> bool:
    """Whether a value is a set or a frozenset, whose order differs between processes."""
    return container_class(value) in (set, frozenset)


def length_of(value: Any) -> int:
    """Return the number of a container's items, or 0 for any other value."""
    cls = container_class(value)
    return int(cls.__len__(value)) if cls else 0


def maxlen_of(value: Any) -> int | None:
    """Return the `maxlen` of a deque, or `None` for any other value."""
    return value.maxlen if issubclass(type(value), collections.deque) else None


def keys_of(value: Any) -> list[Any]:
    """Return the keys of a dict. Any other value has none."""
    if not issubclass(type(value), dict):
        return []
    return list(container_class(value).keys(value))


def items_of(value: Any) -> list[Any]:
    """Return the items of a container, which for a dict are its values."""
    cls = container_class(value)
    if cls is None:
        return []
    if issubclass(cls, dict):
        return list(cls.values(value))
    return list(cls.__iter__(value))


def refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    """Replace all that a mutable container holds. The `keys` matter only for a dict."""
    cls = container_class(container)
    cls.clear(container)
    if issubclass(cls, dict):
        for key, item in zip(keys, items):
            cls.__setitem__(container, key, item)
    elif cls is set:
        cls.update(container, items)
    else:
        cls.extend(container, items)


# Attributes


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object stores itself, in its `__dict__` or its slots."""
    cls = type(value)
    if cls is FunctionType:  # A default is often a setting that was read during the import.
        return {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if cls in (dict, list, set, tuple) or issubclass(cls, enum.EnumMeta):
        return {}
    found = _dict_of(value)
    if issubclass(cls, (type, ModuleType)):
        return {name: each for name, each in found.items() if not _is_bookkeeping(name, each)}
    if cls is collections.defaultdict:
        found["default_factory"] = value.default_factory
    found.update(slots_of(value))
    return found


def _dict_of(value: Any) -> dict[str, Any]:
    try:
        if issubclass(type(value), type):
            stored = vars(value)
        else:
            stored = object.__getattribute__(value, "__dict__")
        # The copy is made in one step, in case another thread is changing the object.
        return {name: each for name, each in stored.copy().items() if type(name) is str}
    except AttributeError:
        return {}


def _is_bookkeeping(name: str, value: object) -> bool:
    """Whether an attribute of a module or class is Python's own, such as `__file__`."""
    return name.startswith("__") and name.endswith("__") and type(value) is not FunctionType


def set_attribute(target: Any, name: str, value: Any) -> None:
    if issubclass(type(target), type):
        type.__setattr__(target, name, value)
    elif _has_slot(target, name):
        object.__setattr__(target, name, value)
    else:
        object.__getattribute__(target, "__dict__")[name] = value


def delete_attribute(target: Any, name: str) -> None:
    base: Any = type if issubclass(type(target), type) else object
    with suppress(AttributeError):
        base.__delattr__(target, name)


def _has_slot(target: object, name: str) -> bool:
    """Whether an attribute is stored in a slot or a C field, and not in the `__dict__`."""
    for cls in type(target).__mro__:
        if name in vars(cls):
            return type(vars(cls)[name]).__name__ in ("member_descriptor", "getset_descriptor")
    return False
