"""Snapshots of values: `freeze` takes one, and each `thaw` makes a new copy from it.

A snapshot shares nothing with its source and is built of plain Python types, which pickle ten
times faster than a small array or a NumPy scalar does. Tuples in it are tagged.
"""

import copy
import pickle
from typing import Any

import numpy as np

from remoteobj._wire.serialize import (
    ATOMS,
    PICKLING_ERRORS,
    dumps,
    seal,
    serialization_error,
    unseal,
)

_SCALARS: dict[str, Any] = {code: np.dtype(code).type for code in "?bhilqBHILQefd"}
_SCALAR_CODES = {kind: code for code, kind in _SCALARS.items()}
_NDARRAY, _SMALL_BYTES = np.ndarray, 16 * 1024
_SMALL_ARRAY, _ARRAY, _SCALAR, _TUPLE, _PICKLED, _KEPT = range(6)


def freeze(value: Any, local: bool = False) -> Any:
    """Snapshot `value`. A `local` one stays in this process, so it need not be picklable."""
    try:
        return _freeze(value, local)
    except RecursionError:  # It contains itself.
        return _freeze_object(value, local)


def is_small_array(value: Any) -> bool:
    """Whether `freeze_small_array` will do, which makes a snapshot that is fit for `Plain`."""
    if type(value) is not _NDARRAY or value.dtype.isbuiltin != 1:
        return False
    return value.nbytes <= _SMALL_BYTES and value.dtype.kind in "biufc"


def freeze_small_array(array: Any) -> Any:
    return _SMALL_ARRAY, array.shape, array.dtype.char, array.tobytes()


def _freeze(value: Any, local: bool) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is _NDARRAY and not value.dtype.hasobject:
        return freeze_small_array(value) if is_small_array(value) else (_ARRAY, value.copy())
    if kind is dict:
        return {k: v if type(v) in ATOMS else _freeze(v, local) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in ATOMS else _freeze(v, local) for v in value]
    if kind in _SCALAR_CODES:
        if local:  # It never changes.
            return value
        return _SCALAR, _SCALAR_CODES[kind], float(value) if kind is np.float64 else value.item()
    if kind is tuple:
        return _TUPLE, [v if type(v) in ATOMS else _freeze(v, local) for v in value]
    return _freeze_object(value, local)


def _freeze_object(value: Any, local: bool) -> Any:
    try:
        return _PICKLED, seal(pickle.dumps(value, 4)) if local else seal(dumps(value))
    except PICKLING_ERRORS as error:
        if local:
            return _KEPT, _copy_if_possible(value)
        raise serialization_error(f"pickle a {type(value).__name__}", error) from error


def thaw(frozen: Any) -> Any:
    kind = type(frozen)
    if kind is dict:
        return {k: v if type(v) in ATOMS else thaw(v) for k, v in frozen.items()}
    if kind is list:
        return [v if type(v) in ATOMS else thaw(v) for v in frozen]
    if kind is not tuple:
        return frozen
    tag = frozen[0]
    if tag == _SMALL_ARRAY:
        return _NDARRAY(frozen[1], frozen[2], bytearray(frozen[3]))
    if tag == _SCALAR:
        return _SCALARS[frozen[1]](frozen[2])
    if tag == _ARRAY:
        return frozen[1].copy()
    if tag == _TUPLE:
        return tuple(thaw(frozen[1]))
    if tag == _KEPT:
        return _copy_if_possible(frozen[1])
    try:
        return unseal(frozen[1])
    except PICKLING_ERRORS as error:
        raise serialization_error("unpickle a value", error) from error


def _copy_if_possible(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
