"""Splitting the actions that a user passes to `step` into one for each env.

Users batch actions by env, as in `[{"move": 1}, {"move": 0}]`, or by column, as in
`{"move": [1, 0]}`, and in lists, arrays or tensors. All of these must give the same result.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from remoteobj._batch.arguments import check_count, one_per_env
from remoteobj._step.spaces import is_a, subspace


def per_env(actions: Any, count: int, space: Any) -> Any:
    """Return an array or a list with an action for each of `count` envs.

    `space` is one env's action space, or `None`. It is only needed to understand tuples.
    """
    kind = type(actions)
    if kind is list or (kind is np.ndarray and actions.ndim and actions.dtype.kind != "U"):
        if len(actions) != count:  # Hot path: this test saves a call.
            check_count(len(actions), count, "actions")
        return actions
    if isinstance(actions, Mapping):
        return _split_dict_of_columns(actions, count, space)
    if kind is tuple and _is_tuple_of_columns(actions, count, space):
        return _split_tuple_of_columns(actions, count, space)
    if kind is np.ndarray:
        actions = actions.tolist()  # Envs expect text commands as `str`, not as `numpy.str_`.
    elif isinstance(actions, np.ndarray) and not isinstance(actions, np.memmap):
        pass  # The rows of a subclass carry more than their numbers, such as a mask or a unit.
    elif hasattr(kind, "__array__"):
        return per_env(_tensor_as_array(actions), count, space)
    return one_per_env(actions, count, "actions")


def _split_dict_of_columns(actions: Mapping[Any, Any], count: int, space: Any) -> list[Any]:
    if not actions and count:
        raise ValueError(f"expected {count} actions, one for each env, but got an empty dict")
    columns = {key: per_env(value, count, subspace(space, key)) for key, value in actions.items()}
    return [{key: column[row] for key, column in columns.items()} for row in range(count)]


def _split_tuple_of_columns(actions: tuple[Any, ...], count: int, space: Any) -> list[Any]:
    columns = [per_env(value, count, subspace(space, key)) for key, value in enumerate(actions)]
    return list(zip(*columns, strict=True))


def _tensor_as_array(tensor: Any) -> Any:
    try:
        return np.asarray(tensor)
    except TypeError:
        if not (hasattr(tensor, "is_floating_point") and tensor.is_floating_point()):
            raise
    # NumPy lacks torch's bfloat16 and float8, and float32 holds each of their values exactly.
    return np.asarray(tensor.float())


def _is_tuple_of_columns(actions: tuple[Any, ...], count: int, space: Any) -> bool:
    """Tell a batched action of a Tuple space from a tuple that has an action for each env."""
    if not is_a(space, "Tuple") or len(actions) != len(space.spaces):
        return False
    if len(actions) != count:
        return True
    # There are as many envs as subspaces, so the length says nothing. But one env's action is
    # always a tuple, and a column is mostly an array or a dict.
    if not all(isinstance(action, tuple) for action in actions):
        return True
    if all(space.contains(action) for action in actions):
        return False
    # Only these spaces are batched as tuples.
    return all(is_a(each, "Tuple", "Text") for each in space.spaces)
