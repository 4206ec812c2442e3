"""Gymnasium's vector infos: an array for each key, and under `_key` a mask of who has it."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")


def masked_infos(infos: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """Merge the info of each env. Unlike Gymnasium's, this never cuts a value."""
    merged: dict[Any, Any] = {}
    for key in dict.fromkeys(chain.from_iterable(infos)):
        values = [info[key] for info in infos if key in info]
        kinds, is_full = set(map(type, values)), len(values) == len(infos)
        has_key = b"\1" * len(infos) if is_full else [key in info for info in infos]
        mask = np.frombuffer(bytearray(has_key), np.bool_)
        if key != "final_obs" and (numbers := _stack_numbers(values, kinds)) is not None:
            merged[key] = numbers
            if not is_full:
                merged[key] = np.zeros((len(infos), *numbers.shape[1:]), numbers.dtype)
                merged[key][mask] = numbers
        elif key != "final_obs" and all(issubclass(kind, dict) for kind in kinds):
            merged[key] = masked_infos([info.get(key, {}) for info in infos])
        else:
            merged[key] = np.fromiter((info.get(key) for info in infos), object, len(infos))
        merged[f"_{key}"] = mask
    return merged


def with_full_masks(arrays: dict[str, Any], envs: int) -> dict[str, Any]:
    merged = {}
    for key, array in arrays.items():
        merged[key], merged[f"_{key}"] = array, np.frombuffer(bytearray(b"\1" * envs), np.bool_)
    return merged


def _stack_numbers(values: list[Any], kinds: set[type]) -> Any:
    """One array of a dtype that holds all `values`, or `None`."""
    for kind in kinds:
        if kind not in (int, float, bool) and not issubclass(kind, (np.number, np.ndarray)):
            return None
    if len(kinds) == 1 and not isinstance(values[0], np.ndarray):
        return np.array(values)
    arrays = values if kinds == {np.ndarray} else list(map(np.asarray, values))
    dtypes = set(map(_dtype_of, arrays))
    if len(set(map(_shape_of, arrays))) > 1:
        return None
    if len(dtypes) == 1 or all(dtype.kind in "biufc" for dtype in dtypes):
        return np.array(arrays)
    return None
