"""One value for each env, as one batched value. Nothing is cast or cut."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from remoteobj._step.spaces import can_vary, part

OnMixed = Callable[[list[Any]], None]

DICTS = frozenset([dict, OrderedDict])
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def stack(values: Sequence[Any], space: Any = None, on_mixed: OnMixed | None = None) -> Any:
    """Stack arrays and numbers, also inside dicts and tuples; leave the rest as a tuple.

    `on_mixed` is given the dtypes of values that only those keep apart.
    """
    first, kinds = values[0], set(map(type, values))
    if kinds == {str} or can_vary(space):
        return tuple(values)
    if len(kinds) == 1 and isinstance(first, _NUMBERS):
        stacked = np.array(values)
        if stacked.dtype == type(first):  # Or some integers are too large.
            return stacked
    if kinds <= DICTS and all(value.keys() == first.keys() for value in values):
        columns = {key: [value[key] for value in values] for key in first}
        return type(first)((k, stack(c, part(space, k), on_mixed)) for k, c in columns.items())
    if kinds == {tuple} and first and len(set(map(len, values))) == 1:
        parts = enumerate(zip(*values))
        return tuple(stack(column, part(space, index), on_mixed) for index, column in parts)
    if not all(kind is np.ndarray or issubclass(kind, _NUMBERS) for kind in kinds):
        return tuple(values)
    arrays = list(map(np.asarray, values))
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if any(array.shape != shape for array in arrays):
        return tuple(values)
    if any(array.dtype != dtype for array in arrays):
        if on_mixed and dtype.kind not in "SU":
            on_mixed([array.dtype for array in arrays])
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
    keys = dict.fromkeys(chain.from_iterable(infos))
    return {key: list(map(dict.get, infos, repeat(key))) for key in keys}
