"""Reading Gym and Gymnasium spaces without importing either."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any


def is_a(space: Any, *names: str) -> bool:
    kind: type = type(space)
    return not _class_names(kind).isdisjoint(names)


@lru_cache
def _class_names(kind: type) -> set[str]:
    # A Tuple space is also a `collections.abc.Sequence`, which is not the space of that name.
    return {cls.__name__ for cls in kind.__mro__ if cls.__module__ != "collections.abc"}


def can_vary(space: Any) -> bool:
    """Whether the shape of the space's values may differ from one to the next."""
    return space is not None and is_a(space, "Sequence", "Graph", "OneOf")


def part(space: Any, key: Any) -> Any:
    """The space of `value[key]`, or `None` if that is not declared."""
    parts = getattr(space, "spaces", space)
    try:
        if isinstance(parts, (tuple, list)):
            return parts[key] if key in range(len(parts)) else None
        return parts.get(key) if parts is not None and isinstance(parts, Mapping) else None
    except TypeError:
        return None
