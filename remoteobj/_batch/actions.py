"""Actions, however they are batched, as something with one item per env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from remoteobj._batch.arguments import check_count, one_per_env
from remoteobj._step.spaces import is_a, subspace


def per_env(actions: Any, count: int, space: Any) -> Any:
    """Return an array or a list of length `count`."""
    kind = type(actions)
    if kind is list or (kind is np.ndarray and actions.ndim and actions.dtype.kind != "U"):
        if len(actions) != count:
            check_count(len(actions), count, "actions")
        return actions
    if isinstance(actions, Mapping):
        if not actions and count:
            raise ValueError(f"expected {count} actions, one for each env, but got an empty dict")
        columns = [per_env(value, count, subspace(space, key)) for key, value in actions.items()]
        return [
            {key: column[env] for key, column in zip(actions, columns, strict=True)}
            for env in range(count)
        ]
    if kind is tuple and _is_tuple_of_columns(actions, count, space):
        columns = [per_env(value, count, subspace(space, i)) for i, value in enumerate(actions)]
        return list(zip(*columns, strict=True))
    if kind is np.ndarray:
        actions = actions.tolist()  # Text commands as `str`.
    elif isinstance(actions, np.ndarray) and not isinstance(actions, np.memmap):
        pass  # The rows of a subclass carry more than their numbers, such as a mask or a unit.
    elif hasattr(kind, "__array__"):  # A tensor, say.
        return per_env(_as_array(actions), count, space)
    return one_per_env(actions, count, "actions")


def _as_array(tensor: Any) -> Any:
    try:
        return np.asarray(tensor)
    except TypeError:
        if not (hasattr(tensor, "is_floating_point") and tensor.is_floating_point()):
            raise
    # NumPy lacks torch's bfloat16 and float8, and float32 holds each of their values exactly.
    return np.asarray(tensor.float())


def _is_tuple_of_columns(actions: tuple[Any, ...], count: int, space: Any) -> bool:
    """Tell a batched Tuple action from a tuple that holds an action for each env."""
    if not is_a(space, "Tuple") or len(actions) != len(space.spaces):
        return False
    if len(actions) != count:
        return True
    # As many envs as parts: columns come as arrays or dicts, and each env's action as a tuple.
    if not all(isinstance(action, tuple) for action in actions):
        return True
    return not all(space.contains(action) for action in actions) and all(
        is_a(each, "Tuple", "Text") for each in space.spaces
    )
