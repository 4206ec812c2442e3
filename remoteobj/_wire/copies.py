"""Copies of values: `freeze` takes one, and each `thaw` makes a new value from it.

A frozen value shares nothing with its source, never changes, and is fit for `Plain`. Small
containers, arrays and NumPy scalars become plain Python values, which is much faster than pickling
them; tuples there are tagged. Anything else is pickled whole, so that aliases stay aliases.
"""

import copy
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from remoteobj._wire.serialize import (
    ATOMS,
    PICKLING_ERRORS,
    dumps,
    dumps_by_reference,
    seal,
    serialization_error,
    unseal,
)

Frozen = Any
Known = dict[bytes, bytes]  # See `seal`.

_SCALAR, _ARRAY, _TUPLE, _PICKLED, _KEPT = range(5)
_SCALAR_TYPES: dict[str, Any] = {code: np.dtype(code).type for code in "?bhilqBHILQefd"}
_SCALAR_CODES = {kind: code for code, kind in _SCALAR_TYPES.items()}
_AS_PYTHON: dict[type, Callable[[Any], Any]] = {kind: type(kind().item()) for kind in _SCALAR_CODES}
_IMMUTABLE = ATOMS.union(_SCALAR_CODES)
_NDARRAY, _FLOAT64 = np.ndarray, np.float64
_ARRAY_CODES = frozenset([*_SCALAR_TYPES, "F", "D"])
_SMALL_BYTES, _FEW_ITEMS = 16 * 1024, 256

NUMBERS = frozenset([bool, int, float, *_SCALAR_CODES])


class _NeedsPickle(Exception):
    pass


def freeze(value: Any, local: bool = False, known: Known | None = None) -> Frozen:
    """A `local` frozen value stays in this process, so it need be neither picklable nor plain."""
    kept = _IMMUTABLE if local else ATOMS
    if type(value) in kept:
        return value
    if type(value) is dict and kept.issuperset(map(type, chain(value, value.values()))):
        return value.copy()
    try:
        return _to_plain(value, kept, set())
    except (_NeedsPickle, RecursionError):
        return _to_pickle(value, local, known)


def freeze_each(values: Iterable[Any], local: bool, known: Known) -> list[Frozen]:
    """Each value thaws on its own, yet what they have in common is held once."""
    values = list(values)
    if ATOMS.issuperset(map(type, values)):
        return values
    by_id = {id(value): value for value in values}
    frozen = {key: freeze(value, local, known) for key, value in by_id.items()}
    return [frozen[id(value)] for value in values]


def freeze_rows(array: Any, parts: Iterable[Any]) -> list[Frozen] | None:
    """`array[part]` for each part, or `None` if that is not an array of ordinary numbers."""
    dtype, frozen = array.dtype, []
    if dtype.isbuiltin != 1 or dtype.char not in _ARRAY_CODES:
        return None
    for part in parts:
        rows = array[part]
        frozen.append((_ARRAY, dtype.char, rows.shape, rows.tobytes()))
    return frozen


def freeze_numbers(values: list[Any]) -> None:
    """Freeze in place the NumPy scalars among `values`. A float64 becomes a float."""
    for index, value in enumerate(values):
        if (kind := type(value)) is _FLOAT64:
            values[index] = float(value)
        elif kind in _SCALAR_CODES:
            values[index] = _SCALAR, _SCALAR_CODES[kind], _AS_PYTHON[kind](value)


def _to_plain(value: Any, kept: frozenset[type], seen: set[int]) -> Frozen:
    kind = type(value)
    if kind in _SCALAR_CODES:
        return _SCALAR, _SCALAR_CODES[kind], _AS_PYTHON[kind](value)
    if id(value) in seen:
        raise _NeedsPickle
    seen.add(id(value))
    if kind is _NDARRAY:
        dtype = value.dtype
        if dtype.isbuiltin == 1 and dtype.char in _ARRAY_CODES and value.nbytes <= _SMALL_BYTES:
            return _ARRAY, dtype.char, value.shape, value.tobytes()
    elif kind is dict and len(value) <= _FEW_ITEMS and kept.issuperset(map(type, value)):
        frozen = value.copy()
        for key, item in value.items():
            if type(item) not in kept:
                frozen[key] = _to_plain(item, kept, seen)
        return frozen
    elif (kind is list or kind is tuple) and len(value) <= _FEW_ITEMS:
        items = list(value)
        if not kept.issuperset(map(type, items)):
            items = [v if type(v) in kept else _to_plain(v, kept, seen) for v in items]
        return items if kind is list else (_TUPLE, items)
    raise _NeedsPickle


def _to_pickle(value: Any, local: bool, known: Known | None) -> Frozen:
    try:
        return _PICKLED, seal(dumps_by_reference(value) if local else dumps(value), known)
    except PICKLING_ERRORS as error:
        if local:
            return _KEPT, _copy_what_can_be(value, {})
        raise serialization_error(f"pickle {_culprit(value)}", error) from error


def _culprit(value: Any, depth: int = 8) -> str:
    """The innermost part of `value` that cannot be pickled."""
    if depth and type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            try:
                dumps(item)
            except PICKLING_ERRORS:
                return _culprit(item, depth - 1)
    return f"a {type(value).__name__}"


def _copy_what_can_be(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy in which whatever refuses to be copied stands for itself."""
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind is dict or kind is list:
        new = copies[id(value)] = value.copy()
        for key, item in value.items() if kind is dict else enumerate(value):
            new[key] = _copy_what_can_be(item, copies)
        return new
    if kind is tuple:
        return tuple(_copy_what_can_be(item, copies) for item in value)
    try:
        return copies.setdefault(id(value), copy.deepcopy(value))
    except Exception:
        return value


def thaw(frozen: Frozen) -> Any:
    kind = type(frozen)
    if kind is dict or kind is list:
        value = frozen.copy()
        for key, item in frozen.items() if kind is dict else enumerate(frozen):
            if type(item) not in _IMMUTABLE:
                is_scalar = type(item) is tuple and item[0] == _SCALAR  # Too common for a call.
                value[key] = _SCALAR_TYPES[item[1]](item[2]) if is_scalar else thaw(item)
        return value
    if kind is not tuple:
        return frozen
    tag = frozen[0]
    if tag == _ARRAY:
        _, code, shape, data = frozen
        return _NDARRAY(shape, code, bytearray(data))
    if tag == _SCALAR:
        _, code, number = frozen
        return _SCALAR_TYPES[code](number)
    _, content = frozen
    if tag == _TUPLE:
        return tuple(thaw(content))
    if tag == _KEPT:
        return _copy_what_can_be(content, {})
    try:
        return unseal(content)
    except PICKLING_ERRORS as error:
        raise serialization_error("unpickle a value", error) from error
