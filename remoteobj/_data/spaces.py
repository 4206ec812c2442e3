"""Reading Gym and Gymnasium spaces without importing either."""

from collections.abc import Mapping
from typing import Any


def is_a(space: Any, *names: str) -> bool:
    # A Tuple space is also a `collections.abc.Sequence`, which is not the space of that name.
    mro = type(space).__mro__
    return any(cls.__name__ in names and cls.__module__ != "collections.abc" for cls in mro)


def can_vary(space: Any) -> bool:
    """Whether the shape of the space's values may differ from one to the next."""
    return is_a(space, "Sequence", "Graph", "OneOf")


def part(space: Any, key: Any) -> Any:
    """The space of `value[key]`, or `None` if that is not declared."""
    parts = space if isinstance(space, Mapping | list | None) else getattr(space, "spaces", None)
    try:
        return None if parts is None or key not in _keys(parts) else parts[key]
    except TypeError:
        return None


def _keys(parts: Any) -> Any:
    # Not `key in parts`: for a Dict space, that asks whether `key` is a valid sample.
    return list(parts.keys()) if isinstance(parts, Mapping) else range(len(parts))
