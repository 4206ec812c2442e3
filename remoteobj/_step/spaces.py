"""Reading Gym's and Gymnasium's spaces by the names of their classes, without importing either."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any


def is_a(space: Any, *names: str) -> bool:
    """Whether the class of `space`, or one of its bases, has one of these names."""
    kind: type = type(space)
    return not _class_names(kind).isdisjoint(names)


@lru_cache
def _class_names(kind: type) -> set[str]:
    # A Tuple space is also a `collections.abc.Sequence`, which is not the space of that name.
    return {cls.__name__ for cls in kind.__mro__ if cls.__module__ != "collections.abc"}


def can_vary(space: Any) -> bool:
    """Whether the space's values may differ from each other in shape."""
    return space is not None and is_a(space, "Sequence", "Graph", "OneOf")


def subspace(space: Any, key: Any) -> Any:
    """For a value of `space`, the space of `value[key]`; or `None` if that is not declared."""
    subspaces = getattr(space, "spaces", space)
    if subspaces is None:
        return None
    try:
        if isinstance(subspaces, (tuple, list)) and key in range(len(subspaces)):
            return subspaces[key]
        if isinstance(subspaces, Mapping):
            return subspaces.get(key)
    except TypeError:  # Such as for the key 1.0, which is in a range but is no index.
        pass
    return None
