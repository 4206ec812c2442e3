"""Reads and writes attributes by dotted paths, such as "unwrapped.level", through env wrappers.

A *wrapper* is something with `reset` and `step` that keeps another such thing under one of the
names that env libraries use. The *layers* of an env are its wrappers and the innermost env.

The outermost layer that itself defines a name *owns* that name. Plain `getattr` would not do.
Some wrappers forward nothing, so it would miss the names of inner layers. Others forward reads but
not writes, so an assignment to the wrapper would leave the env unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import GetSetDescriptorType
from typing import Any, NamedTuple

_INNER_NAMES = ("env", "_wrapped_env", "aec_env")  # Where a wrapper keeps what it wraps.
_NOTHING = object()  # Stands for a missing attribute.
_DEPTHS = range(64)  # The fast walk is bounded, because an env may wrap itself.
_MOST_CLASSES = 256


def check_path(path: object) -> None:
    """Raise `TypeError` unless the user's `path` is a string."""
    if isinstance(path, str):
        return
    message = f'a path is a string such as "unwrapped.level", not {path!r}'
    if callable(path):
        message += ". Give the name of a method of the object, or use apply() to run a function"
    raise TypeError(message)


def layers(obj: Any) -> list[Any]:
    """Return `obj` and everything that it wraps, outermost first."""
    found = [obj]
    inner = _inner(obj)
    while inner is not None and not any(inner is layer for layer in found):
        found.append(inner)
        inner = _inner(inner)
    return found


def names_a_layer(path: str) -> bool:
    """Return whether `path` is one by which envs reach themselves or what they wrap."""
    return all(name in ("", "unwrapped", *_INNER_NAMES) for name in path.split("."))


def get_path(obj: Any, path: str) -> Any:
    """Return the attribute at `path`. Each name is read from the layer that owns it."""
    if path in type(obj).__dict__:  # Hot path: most paths are methods of the object's own class.
        return getattr(obj, path)
    if "." not in path:
        return _get(obj, path)
    for name in path.split("."):
        obj = _get(obj, name)
    return obj


def has_path(obj: Any, path: str) -> bool:
    """Return whether `get_path` finds an attribute at `path`."""
    try:
        get_path(obj, path)
    except AttributeError:
        return False
    return True


def set_path(obj: Any, path: str, value: Any, create: bool) -> None:
    """Assign to the attribute at `path`, in the layer that owns it.

    Unless `create` is true, a name that does not exist is refused, because it is probably a typo.
    """
    parent, _, name = path.rpartition(".")
    target = get_path(obj, parent) if parent else obj
    owner = _owner_for_writing(target, name)
    if not (create or _defines(owner, name) or hasattr(owner, name)):
        raise AttributeError(
            f"{type(target).__name__} has no attribute {name!r} to set; pass create=True to add it"
        )
    setattr(owner, name, value)


def _owner_for_writing(obj: Any, name: str) -> Any:
    """Gymnasium's wrappers forward `render_mode` and others by a property that has no setter."""
    owners = _owners(obj, name)
    for layer in owners:
        member = getattr(type(layer), name, None)
        is_read_only = isinstance(member, property) and member.fset is None
        if not is_read_only:
            return layer
    return owners[0]


def _owners(obj: Any, name: str) -> list[Any]:
    """Return the layers that have `name`, best first; or else `obj` alone."""
    stack = layers(obj)
    if len(stack) == 1:
        return stack
    defining = [layer for layer in stack if _defines(layer, name)]
    if defining:
        return defining
    # Only a `__getattr__` gives the name. The innermost layer that has it is not just forwarding.
    computing = [layer for layer in reversed(stack) if hasattr(layer, name)]
    return computing or [obj]


def _inner(obj: Any) -> Any:
    """Return what `obj` wraps, or `None` if it is not a wrapper."""
    for name in _INNER_NAMES:
        inner = _in_instance(obj, name)
        if inner is not _NOTHING and _is_env(obj) and _is_env(inner):
            return inner
    return None


def _is_env(obj: Any) -> bool:
    return callable(getattr(obj, "step", None)) and callable(getattr(obj, "reset", None))


def _defines(obj: Any, name: str) -> bool:
    """Return whether the object or its class has `name`, with no help from a `__getattr__`."""
    return _in_class(obj, name) is not _NOTHING or _in_instance(obj, name) is not _NOTHING


def _in_class(obj: Any, name: str) -> Any:
    """Return what the object's class or one of its bases has under `name`, or `_NOTHING`."""
    for cls in type(obj).__mro__:
        if name in cls.__dict__:
            return cls.__dict__[name]
    return _NOTHING


def _in_instance(obj: Any, name: str) -> Any:
    """Return what the object's `__dict__` has under `name`, or `_NOTHING`.

    Once that dict is asked for, CPython is slower at every use of the object's attributes, which
    costs a cheap env 4% of its speed. So this does without the dict where the answer is the same.
    """
    look_up: Any = type(obj).__getattribute__
    has_usual_dict = type(_in_class(obj, "__dict__")) is GetSetDescriptorType
    if look_up is object.__getattribute__ and has_usual_dict and _in_class(obj, name) is _NOTHING:
        return _look_up_unforwarded(obj, name, _NOTHING)
    attributes = getattr(obj, "__dict__", None) or {}
    return attributes.get(name, _NOTHING)


def _look_up_unforwarded(obj: Any, name: str, default: Any) -> Any:
    """Do what `getattr` does, but never ask the object's `__getattr__`."""
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return default


# The rest of this module is a fast way to read one name, for the usual classes of env.


class _UsualClass(NamedTuple):
    """A class of envs whose attributes are stored and found in the usual way."""

    # The `__dict__` of the class and of each base. These follow later changes to the classes.
    namespaces: tuple[Mapping[str, Any], ...]
    look_up: Callable[[Any, str, Any], Any]  # Like `getattr`, but never through `__getattr__`.


# By the id of a class. An entry holds the class too, which keeps that id from being reused.
_known_classes: dict[int, tuple[type, _UsualClass | None]] = {}


def _get(obj: Any, name: str) -> Any:
    """Return the attribute `name` of the layer that owns it.

    Hot path: `batch.get` runs this for each env. As long as each layer's class is usual, the loop
    finds what `_owners` would find, many times as fast.
    """
    layer = obj
    for _ in _DEPTHS:
        _, usual_class = _known_classes.get(id(type(layer))) or _learn_class(type(layer))
        if usual_class is None:
            break
        namespaces, look_up = usual_class
        for namespace in namespaces:
            if name in namespace:
                return getattr(layer, name)
        value = look_up(layer, name, _NOTHING)
        if value is not _NOTHING:
            return value
        layer = look_up(layer, "env", None)
    if _defines(obj, name):
        return getattr(obj, name)
    return getattr(_owners(obj, name)[0], name)


def _learn_class(cls: Any) -> tuple[type, _UsualClass | None]:
    """Add an entry for `cls` to `_known_classes`, and return that entry."""
    namespaces = tuple(vars(base) for base in cls.__mro__)
    members: dict[str, Any] = {}
    for namespace in reversed(namespaces):
        members.update(namespace)
    is_usual = (
        members["__getattribute__"] is object.__getattribute__
        and type(members.get("__dict__")) is GetSetDescriptorType
        and "env" not in members
        and callable(members.get("step"))
        and callable(members.get("reset"))
    )
    usual_class = None
    if is_usual and "__getattr__" in members:
        usual_class = _UsualClass(namespaces, _look_up_unforwarded)
    elif is_usual:
        usual_class = _UsualClass(namespaces, getattr)

    if len(_known_classes) >= _MOST_CLASSES:  # A program may make new classes for ever.
        _known_classes.clear()
    entry = cls, usual_class
    _known_classes[id(cls)] = entry
    return entry
