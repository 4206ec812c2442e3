"""Dotted paths that see through wrappers.

A wrapper is something with `reset` and `step` that keeps another such thing under one of the
names that env libraries use. The outermost layer that itself defines a name owns it: going by
`getattr` would find names that a wrapper only forwards, and a write there would change nothing.
"""

from types import GetSetDescriptorType
from typing import Any

_INNER_NAMES = ("env", "_wrapped_env", "aec_env")
_NOTHING = object()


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
    for name in path.split("."):
        if not _defines(obj, name):
            obj = _owners(obj, name)[0]
        obj = getattr(obj, name)
    return obj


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
