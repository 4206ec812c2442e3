"""Passes a drop-in's actions to its batch, so that the batch reads them as the original would."""

from typing import Any


def actions_by_env(actions: Any, num_envs: int) -> Any:
    """Turn a tuple that has an action for each env into a list. Return anything else as it is.

    The originals always give item `i` of `actions` to env `i`. A batch could instead take a tuple
    for the parts of a `Tuple` space, each of which has an item for every env.
    """
    if type(actions) is tuple and len(actions) == num_envs:
        return list(actions)
    return actions
