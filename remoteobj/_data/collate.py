"""One value for each env, as one batched value. Nothing is cast or cut."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from remoteobj._data.spaces import can_vary, part

DICTS = (dict, OrderedDict)
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def stack(values: Sequence[Any], space: Any = None) -> Any:
    """Stack arrays and numbers, also inside dicts and tuples; leave the rest as a tuple."""
    first, kind = values[0], type(values[0])
    if space is not None and can_vary(space):
        return tuple(values)
    if kind in DICTS and all(type(v) in DICTS and v.keys() == first.keys() for v in values):
        return kind((key, stack([v[key] for v in values], part(space, key))) for key in first)
    if kind is tuple and first and all(type(v) is tuple and len(v) == len(first) for v in values):
        return tuple(
            stack(column, part(space, i)) for i, column in enumerate(zip(*values, strict=True))
        )
    if not all(type(v) is np.ndarray or isinstance(v, _NUMBERS) for v in values):
        return tuple(values)
    arrays = [np.asarray(value) for value in values]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if any(array.shape != shape or array.dtype != dtype for array in arrays):
        return tuple(values)
    stacked = np.empty((len(arrays), *shape), dtype)
    for index, array in enumerate(arrays):
        stacked[index, ...] = array
    return stacked


def read_only(value: Any) -> Any:
    """Mark the arrays of a stacked value."""
    if type(value) is np.ndarray:
        value.flags.writeable = False
    elif type(value) is tuple or type(value) in DICTS:
        for item in value if type(value) is tuple else value.values():
            read_only(item)
    return value


def dict_of_lists(infos: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: [info.get(key) for info in infos] for key in keys}


def float_array(rewards: Sequence[Any]) -> Any:
    """Rewards as float64. Where an env gives one for each agent, zeros fill shorter rows."""
    arrays = [np.asarray(reward, np.float64) for reward in rewards]
    if all(array.shape == arrays[0].shape for array in arrays):
        return np.array(arrays)
    filled = np.zeros((len(arrays), max(array.size for array in arrays)))
    for row, array in zip(filled, arrays, strict=True):
        row[: array.size] = array.ravel()
    return filled
