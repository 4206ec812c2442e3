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
    """One array of a dtype that holds all `values` exactly, or `None`."""
    if not all(map(_is_numeric, kinds)):
        return None
    if len(kinds) == 1 and not isinstance(values[0], np.ndarray):
        stacked = np.array(values)
        # NumPy makes floats of integers that are on both sides of 2**63.
        return None if int in kinds and stacked.dtype.kind not in "iu" else stacked
    arrays = values if kinds == {np.ndarray} else list(map(np.asarray, values))
    dtypes = set(map(_dtype_of, arrays))
    if len(set(map(_shape_of, arrays))) > 1:
        return None
    if len(dtypes) == 1:
        return np.array(arrays)
    if not all(dtype.kind in "biufc" for dtype in dtypes):
        return None
    stacked = np.array(arrays)
    for array, row in zip(arrays, stacked, strict=True):
        # Python compares an integer with a float exactly, and NumPy does not.
        if array.dtype.kind in "iu" and array.tolist() != row.tolist():
            return None
    return stacked


def _is_numeric(kind: type) -> bool:
    if kind in (int, float, bool, np.ndarray) or issubclass(kind, (np.number, np.bool_)):
        return True
    return issubclass(kind, np.ndarray) and not issubclass(kind, np.ma.MaskedArray)
