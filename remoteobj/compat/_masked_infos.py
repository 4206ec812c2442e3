"""Gymnasium's vector infos: an array for each key, and under `_key` a mask of who has it."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def masked_infos(infos: Mapping[int, Mapping[Any, Any]], count: int) -> dict[Any, Any]:
    """Merge the `infos` of some of `count` envs. Unlike Gymnasium's, this never cuts a value."""
    by_key: dict[Any, dict[int, Any]] = {}
    for env, info in infos.items():
        for key, value in info.items():
            by_key.setdefault(key, {})[env] = value
    merged: dict[Any, Any] = {}
    for key, values in by_key.items():
        if key != "final_obs" and all(isinstance(value, dict) for value in values.values()):
            merged[key] = masked_infos(values, count)
        else:
            merged[key] = column = _empty_column(key, list(values.values()), count)
            for env, value in values.items():
                column[env] = value
        merged[f"_{key}"] = mask = np.zeros(count, np.bool_)
        mask[list(values)] = True
    return merged


def _empty_column(key: Any, values: list[Any], count: int) -> Any:
    numeric = all(
        type(v) in (int, float, bool) or isinstance(v, np.number | np.ndarray) for v in values
    )
    if numeric and key != "final_obs":
        arrays = list(map(np.asarray, values))
        shapes, dtypes = {array.shape for array in arrays}, {array.dtype for array in arrays}
        if len(shapes) == 1 and (len(dtypes) == 1 or all(d.kind in "biufc" for d in dtypes)):
            return np.zeros((count, *shapes.pop()), np.result_type(*dtypes))
    return np.full(count, None, object)
