"""Turns one value for each env into one batched value, for what is not in the `ObsBuffer`.

Nothing is cast or cut. Values that differ in shape or dtype stay a tuple with an item for each env.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from remoteobj._step.spaces import can_vary, subspace

OnMixed = Callable[[list[Any]], None]

DICTS = frozenset([dict, OrderedDict])
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def stack(values: Sequence[Any], space: Any = None, on_mixed: OnMixed | None = None) -> Any:
    """Stack arrays and numbers, also inside dicts and tuples. Leave anything else as a tuple.

    If only their dtypes keep some arrays from being stacked, `on_mixed` is called with the dtypes.
    """
    first = values[0]
    kinds = set(map(type, values))
    if kinds == {str} or can_vary(space):
        return tuple(values)
    if len(kinds) == 1 and isinstance(first, _NUMBERS):
        numbers = np.array(values)
        if numbers.dtype == type(first):  # It differs if some integers are too large.
            return numbers
    if kinds <= DICTS and all(value.keys() == first.keys() for value in values):
        stacked = type(first)()
        for key in first:
            column = [value[key] for value in values]
            stacked[key] = stack(column, subspace(space, key), on_mixed)
        return stacked
    if kinds == {tuple} and first and all(len(value) == len(first) for value in values):
        columns = enumerate(zip(*values))
        return tuple(stack(column, subspace(space, index), on_mixed) for index, column in columns)
    if all(kind is np.ndarray or issubclass(kind, _NUMBERS) for kind in kinds):
        return _stack_arrays(values, on_mixed)
    return tuple(values)


def _stack_arrays(values: Sequence[Any], on_mixed: OnMixed | None) -> Any:
    arrays = [np.asarray(value) for value in values]
    shape = arrays[0].shape
    dtype = arrays[0].dtype
    if any(array.shape != shape for array in arrays):
        return tuple(values)
    if any(array.dtype != dtype for array in arrays):
        if on_mixed and dtype.kind not in "SU":  # The dtype of text has its length, so it varies.
            on_mixed([array.dtype for array in arrays])
        return tuple(values)
    stacked = np.empty((len(arrays), *shape), dtype)
    for index, array in enumerate(arrays):
        stacked[index, ...] = array
    return stacked


def read_only(value: Any) -> Any:
    """Make the arrays of a stacked value read-only, in place, and return the value."""
    kind = type(value)
    if kind is np.ndarray:
        value.flags.writeable = False
    elif kind is tuple:
        for item in value:
            read_only(item)
    elif kind in DICTS:
        for item in value.values():
            read_only(item)
    return value


def dict_of_lists(infos: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    """For each key of any info, a list of its values, with `None` where an info lacks it."""
    keys = dict.fromkeys(chain.from_iterable(infos))
    # Hot path: this is `[info.get(key) for info in infos]`, without a loop in Python.
    return {key: list(map(dict.get, infos, repeat(key))) for key in keys}
