"""Dotted paths that see through wrappers.

A wrapper is something with `reset` and `step` that keeps another such thing under one of the
names that env libraries use. The outermost layer that itself defines a name owns it: going by
`getattr` would find names that a wrapper only forwards, and a write there would change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import GetSetDescriptorType
from typing import Any, NamedTuple

_INNER_NAMES = ("env", "_wrapped_env", "aec_env")
_NOTHING = object()
_DEPTHS = range(64)  # An env may wrap itself.
_MOST_CLASSES = 256


class _EnvClass(NamedTuple):
    """A class of envs whose attributes are kept and found in the usual way."""

    namespaces: tuple[Mapping[str, Any], ...]  # Views of it and its bases, which stay up to date.
    look_up: Callable[[Any, str, Any], Any]  # Like `getattr`, but never through `__getattr__`.


# By the id of a class, which the first item keeps from being reused.
_env_classes: dict[int, tuple[type, _EnvClass | None]] = {}


def check_path(path: object) -> None:
    if not isinstance(path, str):
        raise TypeError(f'a path is a string such as "unwrapped.level", not {path!r}')


def layers(obj: Any) -> list[Any]:
    """`obj` and everything that it wraps, outermost first."""
    found = [obj]
    while (obj := _inner(obj)) is not None and not any(obj is layer for layer in found):
        found.append(obj)
    return found


def names_a_layer(path: str) -> bool:
    """Whether `path` is one by which envs reach themselves or what they wrap."""
    return all(name in ("", "unwrapped", *_INNER_NAMES) for name in path.split("."))


def get_path(obj: Any, path: str) -> Any:
    if path in type(obj).__dict__:  # Most are methods of the object's own class.
        return getattr(obj, path)
    if "." not in path:
        return _get(obj, path)
    for name in path.split("."):
        obj = _get(obj, name)
    return obj


def _get(obj: Any, name: str) -> Any:
    """The loop finds what `_owners` would, many times as fast, as long as each layer is usual."""
    layer = obj
    for _ in _DEPTHS:
        _, env_class = _env_classes.get(id(type(layer))) or _learn_class(type(layer))
        if env_class is None:
            break
        namespaces, look_up = env_class
        for namespace in namespaces:
            if name in namespace:
                return getattr(layer, name)
        value = look_up(layer, name, _NOTHING)
        if value is not _NOTHING:
            return value
        layer = look_up(layer, "env", None)
    return getattr(obj if _defines(obj, name) else _owners(obj, name)[0], name)


def _learn_class(cls: Any) -> tuple[type, _EnvClass | None]:
    namespaces = tuple(vars(base) for base in cls.__mro__)
    members = {name: each for names in reversed(namespaces) for name, each in names.items()}
    is_usual = (
        members["__getattribute__"] is object.__getattribute__
        and type(members.get("__dict__")) is GetSetDescriptorType
        and "env" not in members
        and callable(members.get("step"))
        and callable(members.get("reset"))
    )
    look_up = _look_up_unforwarded if "__getattr__" in members else getattr
    if len(_env_classes) >= _MOST_CLASSES:
        _env_classes.clear()
    learned = _env_classes[id(cls)] = cls, _EnvClass(namespaces, look_up) if is_usual else None
    return learned


def _look_up_unforwarded(obj: Any, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return default


def has_path(obj: Any, path: str) -> bool:
    try:
        get_path(obj, path)
    except AttributeError:
        return False
    return True


def set_path(obj: Any, path: str, value: Any, create: bool) -> None:
    parent, _, name = path.rpartition(".")
    target = get_path(obj, parent) if parent else obj
    owners = _owners(target, name)
    # Gymnasium's wrappers forward `render_mode` and others by a property with no setter.
    owner = next((layer for layer in owners if not _is_read_only(layer, name)), owners[0])
    if not (create or _defines(owner, name) or hasattr(owner, name)):
        raise AttributeError(
            f"{type(target).__name__} has no attribute {name!r} to set; pass create=True to add it"
        )
    setattr(owner, name, value)


def _owners(obj: Any, name: str) -> list[Any]:
    """The layers that have `name`, best first; or else `obj` alone."""
    if len(stack := layers(obj)) == 1:
        return stack
    return (
        [layer for layer in stack if _defines(layer, name)]
        or [layer for layer in reversed(stack) if hasattr(layer, name)]
        or [obj]
    )


def _inner(obj: Any) -> Any:
    for name in _INNER_NAMES:
        if (inner := _held(obj, name)) is not _NOTHING and _is_env(obj) and _is_env(inner):
            return inner
    return None


def _is_env(obj: Any) -> bool:
    return callable(getattr(obj, "step", None)) and callable(getattr(obj, "reset", None))


def _defines(obj: Any, name: str) -> bool:
    return _in_class(obj, name) is not _NOTHING or _held(obj, name) is not _NOTHING


def _in_class(obj: Any, name: str) -> Any:
    for cls in type(obj).__mro__:
        if name in cls.__dict__:
            return cls.__dict__[name]
    return _NOTHING


def _held(obj: Any, name: str) -> Any:
    """What the object's `__dict__` has under `name`.

    Once that dict is asked for, CPython is slower at every use of the object's attributes, which
    costs a cheap env 4% of its speed. So do without it where the answer is the same.
    """
    look_up: Any = type(obj).__getattribute__
    has_own_dict = type(_in_class(obj, "__dict__")) is GetSetDescriptorType
    if look_up is object.__getattribute__ and has_own_dict and _in_class(obj, name) is _NOTHING:
        try:
            return look_up(obj, name)
        except AttributeError:
            return _NOTHING
    return (getattr(obj, "__dict__", None) or {}).get(name, _NOTHING)


def _is_read_only(obj: Any, name: str) -> bool:
    found = getattr(type(obj), name, None)
    return isinstance(found, property) and found.fset is None
