"""Works out a vector env's spaces from the spaces of its envs, by Gymnasium's rules.

The `observation_mode` says how. With `"same"`, all envs must have equal observation spaces. With
`"different"`, those spaces need only share a shape and a dtype. The mode may also be a pair of the
batched space and the single space, which are then used as they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space


class VectorSpaces(NamedTuple):
    """The two forms that a vector env has of its observation space, or of its action space."""

    batched: Space[Any]  # The space of the values of all envs together.
    single: Space[Any]  # The space of one env's value.


def check_observation_mode(mode: Any) -> None:
    """Refuse an unknown mode. This needs no env, so it is done before any worker starts."""
    if not isinstance(mode, tuple) and mode not in ("same", "different"):
        raise ValueError(
            'observation_mode must be "same", "different" or a pair of the batched and the '
            f"single space, not {mode!r}"
        )


def combine_observation_spaces(env_spaces: Sequence[Space[Any]], mode: Any) -> VectorSpaces:
    """Return the observation spaces of a vector env whose envs have `env_spaces`."""
    single = env_spaces[0]
    if isinstance(mode, tuple):
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode must hold two spaces: {mode}")
        batched, single = mode
        _check_same_shape_and_dtype(env_spaces, single)
    elif mode == "same":
        batched = batch_space(single, len(env_spaces))
        env = _first_unequal(env_spaces)
        if env is not None:
            raise RuntimeError(
                f"the observation spaces differ: env 0 has {single}, and env {env} has "
                f'{env_spaces[env]}. If they should differ, pass observation_mode="different"'
            )
    else:
        batched = batch_differing_spaces(env_spaces)
        _check_same_shape_and_dtype(env_spaces, single)
    return VectorSpaces(batched, single)


def combine_action_spaces(env_spaces: Sequence[Space[Any]]) -> VectorSpaces:
    """Return the action spaces of a vector env whose envs have `env_spaces`."""
    single = env_spaces[0]
    env = _first_unequal(env_spaces)
    if env is not None:
        raise RuntimeError(
            f"every env must have the same action space, but env 0 has {single}, and env {env} "
            f"has {env_spaces[env]}"
        )
    batched = batch_space(single, len(env_spaces))
    return VectorSpaces(batched, single)


def _first_unequal(env_spaces: Sequence[Space[Any]]) -> int | None:
    """Return the first env whose space is not equal to the space of env 0, if there is one."""
    for env in range(1, len(env_spaces)):
        if env_spaces[env] != env_spaces[0]:
            return env
    return None


def _check_same_shape_and_dtype(env_spaces: Sequence[Space[Any]], single: Space[Any]) -> None:
    for env, space in enumerate(env_spaces):
        if not is_space_dtype_shape_equiv(single, space):
            raise RuntimeError(
                f"the observation spaces do not share a shape and dtype: env {env} has {space}, "
                f"where the single observation space is {single}"
            )
