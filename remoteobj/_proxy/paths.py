"""Dotted paths that see through wrappers.

A wrapper is something with `reset` and `step` that keeps another such thing under one of the
names that env libraries use. The outermost layer that itself defines a name owns it: going by
`getattr` would find names that a wrapper only forwards, and a write there would change nothing.
"""

from typing import Any

_INNER_NAMES = ("env", "_wrapped_env", "aec_env")


def check_path(path: object) -> None:
    if not isinstance(path, str):
        raise TypeError(f'a path is a string such as "unwrapped.level", not {path!r}')


def layers(obj: Any) -> list[Any]:
    """`obj` and everything that it wraps, outermost first."""
    found = [obj]
    while (obj := _inner(obj)) is not None and not any(obj is layer for layer in found):
        found.append(obj)
    return found


def get_path(obj: Any, path: str) -> Any:
    for name in path.split("."):
        own = getattr(obj, "__dict__", None)
        if own and ("env" in own or "_wrapped_env" in own or "aec_env" in own):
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
    stack = layers(obj)
    return (
        [layer for layer in stack if _defines(layer, name)]
        or [layer for layer in reversed(stack) if hasattr(layer, name)]
        or [obj]
    )


def _inner(obj: Any) -> Any:
    attributes = getattr(obj, "__dict__", None)
    if attributes:
        for name in _INNER_NAMES:
            if name in attributes and _is_env(obj) and _is_env(attributes[name]):
                return attributes[name]
    return None


def _is_env(obj: Any) -> bool:
    return callable(getattr(obj, "step", None)) and callable(getattr(obj, "reset", None))


def _defines(obj: Any, name: str) -> bool:
    return name in (getattr(obj, "__dict__", None) or ()) or any(
        name in vars(cls) for cls in type(obj).__mro__
    )


def _is_read_only(obj: Any, name: str) -> bool:
    found = getattr(type(obj), name, None)
    return isinstance(found, property) and found.fset is None
