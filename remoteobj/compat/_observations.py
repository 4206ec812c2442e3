"""Batching observations by their space, as the originals do, but never by changing a value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
NOT_YET_RESET = object()  # In place of the observation of an env that has given none.


def as_rows(actions: Any, envs: int) -> Any:
    """A batch could take a tuple with an action for each env for the columns of a Tuple space."""
    return list(actions) if type(actions) is tuple and len(actions) == envs else actions


def batch_by_space(obs: Any, space: Space[Any], ignores_unit_axes: bool) -> Any:
    """Batch as Gymnasium does. `obs` has an item for each env.

    The originals' shared memory `ignores_unit_axes`: it takes a number for the shape (1,).
    """
    if type(space) in ARRAY_SPACES or isinstance(space, ARRAY_SPACES):  # The second is slow.
        if isinstance(obs, np.ndarray) and obs.dtype == space.dtype:  # noqa: SIM102
            if obs.shape[1:] == space.shape:
                return obs
        return fit_all(obs, space, range(len(obs)), ignores_unit_axes)
    if isinstance(space, spaces.Dict):
        return {
            key: batch_by_space(column(obs, key), part, ignores_unit_axes)
            for key, part in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            batch_by_space(column(obs, index), part, ignores_unit_axes)
            for index, part in enumerate(space.spaces)
        )
    out: Any = create_empty_array(space, len(obs))
    return concatenate(space, [None if each is NOT_YET_RESET else each for each in obs], out)


def column(obs: Any, key: Any) -> list[Any]:
    """The part `key` of each env's observation."""
    try:
        return [each[key] for each in obs]
    except (LookupError, TypeError):
        return [part_of(each, key, env) for env, each in enumerate(obs)]


def part_of(obs: Any, key: Any, env: int) -> Any:
    if obs is NOT_YET_RESET:
        return obs
    try:
        return obs[key]
    except (LookupError, TypeError):
        raise _misfit(env, f"is {obs!r:.80}, which lacks the part {key!r}") from None


def refuse_none(obs: Any, ids: Sequence[int]) -> None:
    for env, each in zip(ids, obs, strict=True):
        if each is None:
            raise _misfit(env, "is None")


def fit_all(obs: Any, space: Space[Any], ids: Sequence[int], ignores_unit_axes: bool) -> Any:
    """The observations of the envs `ids` as one array, in the dtype and shape of `space`."""
    try:
        stacked = np.asarray(obs)
    except ValueError:  # They differ in shape.
        stacked = None
    if stacked is not None and _has_shape(stacked.shape[1:], space, ignores_unit_axes):
        # Stacking integers of two dtypes can give floats, and round them.
        may_be_rounded = stacked is not obs and stacked.dtype.kind == "f"
        if not may_be_rounded or np.dtype(space.dtype).kind == "f":
            converted = _convert(stacked, space.dtype)
            if converted is not None:
                return converted.reshape(len(obs), *space.shape or ())
    pairs = zip(obs, ids, strict=True)
    return np.array([fit(each, space, env, ignores_unit_axes) for each, env in pairs])


def fit(obs: Any, space: Space[Any], env: int, ignores_unit_axes: bool) -> Any:
    """One env's observation in the dtype and shape of `space`, or an error that names the env."""
    shape = space.shape or ()
    if obs is NOT_YET_RESET:
        return np.zeros(shape, space.dtype)
    if obs is None:
        raise _misfit(env, "is None")
    try:
        array = np.asarray(obs)
    except ValueError:
        raise _misfit(env, f"is ragged, where its space has the shape {shape}") from None
    if not _has_shape(array.shape, space, ignores_unit_axes):
        raise _misfit(env, f"has the shape {array.shape}, where its space has {shape}")
    converted = _convert(array, space.dtype)
    if converted is None:
        raise _misfit(env, f"has {array.dtype} values that its space's {space.dtype} cannot hold")
    return converted.reshape(shape)


def _has_shape(found: tuple[int, ...], space: Space[Any], ignores_unit_axes: bool) -> bool:
    wanted = space.shape or ()
    if len(found) == len(wanted) or not ignores_unit_axes:
        return found == wanted
    return [size for size in found if size != 1] == [size for size in wanted if size != 1]


def _convert(array: Any, dtype: Any) -> Any:
    """`array` in `dtype`, or `None` if that would do more than round to the nearest float."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "O":  # It may hold plain numbers.
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        return None
    try:
        with np.errstate(over="raise", invalid="raise"):
            converted = array.astype(dtype)
    except FloatingPointError:
        return None
    if converted.dtype.kind == "f" or (converted == array).all():
        return converted
    return None


def _misfit(env: int, finding: str) -> ValueError:
    return ValueError(
        f"the observation of env {env} {finding}. Make its reset() and step() return a value of "
        "its observation_space, also when an episode ends, or correct that space."
    )
