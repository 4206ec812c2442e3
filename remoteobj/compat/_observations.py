"""Gives observations the dtype, shape and structure of their space, without changing a value.

The originals copy each observation into an array that they have made from the observation space.
That silently casts, broadcasts or reshapes an observation that does not fit. The functions here
give the same arrays where nothing is lost, apart from rounding to a float. Otherwise they raise an
error that names the env.

Two arguments recur:

- `obs` has an item for each env. It is one array if the batch could stack the observations.
- `ignore_unit_axes` lets a shape differ from the space's by axes of length 1, so that a number fits
  the shape `(1,)`. The originals allow that when they use shared memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

# The spaces whose values are batched as one array.
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Takes the place of the observation of an env that has given none. In an array it becomes zeros.
NOT_YET_RESET = object()

_REAL_KINDS = "biuf"  # NumPy's `dtype.kind` of bools, signed and unsigned integers, and floats.


def batch_by_space(obs: Any, space: Space[Any], ignore_unit_axes: bool) -> Any:
    """Batch the observations of all envs as Gymnasium does. `space` is the space of one env."""
    # Hot path: `isinstance` is slow for spaces, so the exact type is tried first.
    if type(space) in ARRAY_SPACES or isinstance(space, ARRAY_SPACES):
        has_dtype = isinstance(obs, np.ndarray) and obs.dtype == space.dtype
        if has_dtype and obs.shape[1:] == space.shape:
            return obs
        return fit_all(obs, space, range(len(obs)), ignore_unit_axes)

    if isinstance(space, spaces.Dict):
        return {
            key: batch_by_space(column(obs, key), subspace, ignore_unit_axes)
            for key, subspace in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            batch_by_space(column(obs, index), subspace, ignore_unit_axes)
            for index, subspace in enumerate(space.spaces)
        )

    # Gymnasium itself batches the other spaces, such as `Text`, `Graph` and custom spaces.
    out: Any = create_empty_array(space, len(obs))
    items = [None if each is NOT_YET_RESET else each for each in obs]
    return concatenate(space, items, out)


def column(obs: Any, key: Any) -> list[Any]:
    """Return the item `key` of each env's observation, for a `Dict` or `Tuple` space."""
    try:
        return [each[key] for each in obs]
    except (LookupError, TypeError):
        # Go through them again more slowly, to name the env at fault or to allow `NOT_YET_RESET`.
        return [item_of(each, key, env) for env, each in enumerate(obs)]


def item_of(observation: Any, key: Any, env: int) -> Any:
    """Return `observation[key]`, or raise an error that names the env."""
    if observation is NOT_YET_RESET:
        return NOT_YET_RESET
    try:
        return observation[key]
    except (LookupError, TypeError):
        raise _misfit_error(env, f"is {observation!r:.80}, which lacks the part {key!r}") from None


def refuse_none(obs: Any, ids: Sequence[int]) -> None:
    """Raise an error if the observation of any of the envs `ids` is `None`."""
    for env, observation in zip(ids, obs, strict=True):
        if observation is None:
            raise _misfit_error(env, "is None")


def fit_all(obs: Any, space: Space[Any], ids: Sequence[int], ignore_unit_axes: bool) -> Any:
    """Return the observations of the envs `ids` as one array, in the dtype and shape of `space`."""
    fitted = _fit_at_once(obs, space, ignore_unit_axes)
    if fitted is not None:
        return fitted
    rows = [
        fit(observation, space, env, ignore_unit_axes)
        for observation, env in zip(obs, ids, strict=True)
    ]
    return np.array(rows)


def _fit_at_once(obs: Any, space: Space[Any], ignore_unit_axes: bool) -> Any:
    """The fast way of `fit_all`. Return `None` if each observation must be looked at alone."""
    try:
        stacked = np.asarray(obs)
    except ValueError:  # The observations differ in shape.
        return None
    if not _shape_fits(stacked.shape[1:], space, ignore_unit_axes):
        return None
    # Stacking integers of two dtypes can give floats, and round them.
    may_be_rounded = stacked is not obs and stacked.dtype.kind == "f"
    if may_be_rounded and np.dtype(space.dtype).kind != "f":
        return None
    converted = _convert_exactly(stacked, space.dtype)
    if converted is None:
        return None
    shape = space.shape or ()
    return converted.reshape(len(obs), *shape)


def fit(observation: Any, space: Space[Any], env: int, ignore_unit_axes: bool) -> Any:
    """Return one observation in the dtype and shape of `space`. An error names the env."""
    shape = space.shape or ()
    if observation is NOT_YET_RESET:
        return np.zeros(shape, space.dtype)
    if observation is None:
        raise _misfit_error(env, "is None")
    try:
        array = np.asarray(observation)
    except ValueError:
        raise _misfit_error(env, f"is ragged, where its space has the shape {shape}") from None
    if not _shape_fits(array.shape, space, ignore_unit_axes):
        raise _misfit_error(env, f"has the shape {array.shape}, where its space has {shape}")
    converted = _convert_exactly(array, space.dtype)
    if converted is None:
        problem = f"has {array.dtype} values that its space's {space.dtype} cannot hold"
        raise _misfit_error(env, problem)
    return converted.reshape(shape)


def _shape_fits(shape: tuple[int, ...], space: Space[Any], ignore_unit_axes: bool) -> bool:
    wanted = space.shape or ()
    # Shapes with equally many axes must be equal: (3, 1) for (1, 3) would be a transposed array.
    if len(shape) == len(wanted) or not ignore_unit_axes:
        return shape == wanted
    return [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def _convert_exactly(array: Any, dtype: Any) -> Any:
    """Return `array` in `dtype`, or `None` if that would do more than round to a float."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "O":  # An array of objects may contain plain numbers.
        array = np.array(array.tolist())
    if array.dtype.kind not in _REAL_KINDS:
        return None
    try:
        with np.errstate(over="raise", invalid="raise"):
            converted = array.astype(dtype)
    except FloatingPointError:
        return None
    if converted.dtype.kind == "f" or (converted == array).all():
        return converted
    return None


def _misfit_error(env: int, problem: str) -> ValueError:
    return ValueError(
        f"the observation of env {env} {problem}. Make its reset() and step() return a value of "
        "its observation_space, also when an episode ends, or correct that space."
    )
