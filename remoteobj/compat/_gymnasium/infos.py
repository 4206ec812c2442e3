"""Merges the infos of several envs into the form that Gymnasium's vector envs return.

That form is one dict. For each key it has an array with a row for each env, and under `_key` a mask
that says which envs gave the key. So `[{"lives": 3}, {}]` becomes
`{"lives": array([3, 0]), "_lives": array([True, False])}`.

Gymnasium takes an array's dtype from the first env that has the key, which can cut the values of
the other envs. Here the dtype holds every value exactly, or else the array holds objects.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from remoteobj import Step
from remoteobj._batch.drop_in import info_arrays, unusual_rows

# Hot path: this module runs for each key of each step. `map` with these getters is faster than a
# comprehension, and a mask is made faster from a `bytearray` than by `np.ones` or `np.array`.
_shape_of = attrgetter("shape")
_dtype_of = attrgetter("dtype")
_TRUE_BYTE = b"\1"

# Values of NumPy's `dtype.kind`.
_INTEGER_KINDS = "iu"
_NUMBER_KINDS = "biufc"


def step_infos(step: Step, num_envs: int) -> dict[str, Any]:
    """Return the merged infos of a step, with `final_obs`, `final_info` and `crashed` added."""
    envs_with_extras = unusual_rows(step)
    if not envs_with_extras:
        # If all envs gave the same keys with plain numbers, the batch has the arrays already.
        arrays = info_arrays(step)
        if arrays is not None and "final_obs" not in arrays:
            merged = {}
            for key, array in arrays.items():
                merged[key] = array
                merged[f"_{key}"] = np.frombuffer(bytearray(_TRUE_BYTE * num_envs), np.bool_)
            return merged

    infos = step.env_infos
    for env in envs_with_extras:
        final_info = step.final_infos[env]
        if final_info is not None:
            final = {"final_info": final_info, "final_obs": step.final_obs[env]}
            infos[env] = final | infos[env]
        if step.crashed[env]:
            infos[env]["crashed"] = True
    return merge_infos(infos)


def merge_infos(infos: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """Merge `infos`, which has a dict for each env."""
    merged: dict[Any, Any] = {}
    keys = dict.fromkeys(chain.from_iterable(infos))  # Each key once, in the order first seen.
    for key in keys:
        values = [info[key] for info in infos if key in info]
        if len(values) == len(infos):
            has_key = bytearray(_TRUE_BYTE * len(infos))
        else:
            has_key = bytearray([key in info for info in infos])
        mask = np.frombuffer(has_key, np.bool_)
        merged[key] = _merge_key(infos, key, values, mask)
        merged[f"_{key}"] = mask
    return merged


def _merge_key(infos: Sequence[dict[Any, Any]], key: Any, values: list[Any], mask: Any) -> Any:
    """Merge the `values` of one key, which come from the envs that `mask` selects."""
    if key != "final_obs":  # Gymnasium always gives final observations as an array of objects.
        types = set(map(type, values))
        numbers = _stack_numbers(values, types)
        if numbers is not None:
            if len(values) == len(infos):
                return numbers
            padded = np.zeros((len(infos), *numbers.shape[1:]), numbers.dtype)
            padded[mask] = numbers
            return padded
        if all(issubclass(cls, dict) for cls in types):
            return merge_infos([info.get(key, {}) for info in infos])
    objects = (info.get(key) for info in infos)
    return np.fromiter(objects, object, len(infos))


def _stack_numbers(values: list[Any], types: set[type]) -> Any:
    """Return one array that holds all `values` exactly, or `None`. `types` has their types."""
    if not all(map(_is_numeric, types)):
        return None

    if len(types) == 1 and not isinstance(values[0], np.ndarray):  # Scalars of one type.
        stacked = np.array(values)
        # NumPy makes floats of integers that are on both sides of 2**63.
        if int in types and stacked.dtype.kind not in _INTEGER_KINDS:
            return None
        return stacked

    arrays = values
    if types != {np.ndarray}:
        arrays = [np.asarray(value) for value in values]
    shapes = set(map(_shape_of, arrays))
    if len(shapes) > 1:
        return None
    dtypes = set(map(_dtype_of, arrays))
    if len(dtypes) == 1:
        return np.array(arrays)
    return _stack_mixed_dtypes(arrays, dtypes)


def _stack_mixed_dtypes(arrays: list[Any], dtypes: set[Any]) -> Any:
    """Stack arrays of one shape. Return `None` if their common dtype would change a value."""
    if not all(dtype.kind in _NUMBER_KINDS for dtype in dtypes):
        return None
    stacked = np.array(arrays)
    for array, row in zip(arrays, stacked, strict=True):
        # Python compares an integer with a float exactly, and NumPy does not.
        if array.dtype.kind in _INTEGER_KINDS and array.tolist() != row.tolist():
            return None
    return stacked


def _is_numeric(cls: type) -> bool:
    """Whether values of this type may be stacked. A masked array would lose its mask."""
    if cls in (int, float, bool, np.ndarray) or issubclass(cls, (np.number, np.bool_)):
        return True
    return issubclass(cls, np.ndarray) and not issubclass(cls, np.ma.MaskedArray)
