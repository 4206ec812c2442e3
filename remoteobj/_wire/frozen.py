"""Snapshots of values: `freeze` takes one, and each `thaw` makes a new copy from it.

A snapshot shares nothing with its source and is built of plain Python types, which pickle ten
times faster than a small array or a NumPy scalar does. Tuples in it are tagged.
"""

import copy
import pickle
from typing import Any

import numpy as np

from remoteobj._wire.pickling import PICKLING_ERRORS, dumps, seal, serialization_error, unseal

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SCALARS: dict[str, Any] = {code: np.dtype(code).type for code in "?bhilqBHILQefd"}
_SCALAR_CODES = {kind: code for code, kind in _SCALARS.items()}
_SMALL_ARRAY_BYTES = 16 * 1024
_SMALL_ARRAY, _ARRAY, _SCALAR, _TUPLE, _PICKLED, _KEPT = range(6)


def freeze(value: Any, local: bool = False) -> Any:
    """Snapshot `value`. A `local` one stays in this process, so it need not be picklable."""
    try:
        return _freeze(value, local)
    except RecursionError:  # It contains itself.
        return _freeze_object(value, local)


def _freeze(value: Any, local: bool) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        if value.nbytes <= _SMALL_ARRAY_BYTES and value.dtype.isbuiltin == 1 and value.itemsize:
            return _SMALL_ARRAY, value.shape, value.dtype.char, value.tobytes()
        return _ARRAY, value.copy()
    if kind is dict:
        return {k: v if type(v) in _ATOMS else _freeze(v, local) for k, v in value.items()}
    if kind is list:
        return [v if type(v) in _ATOMS else _freeze(v, local) for v in value]
    if kind in _SCALAR_CODES:
        return _SCALAR, _SCALAR_CODES[kind], float(value) if kind is np.float64 else value.item()
    if kind is tuple:
        return _TUPLE, [v if type(v) in _ATOMS else _freeze(v, local) for v in value]
    return _freeze_object(value, local)


def _freeze_object(value: Any, local: bool) -> Any:
    try:
        return _PICKLED, (pickle.dumps(value, 4), ()) if local else seal(dumps(value))
    except PICKLING_ERRORS as error:
        if local:
            return _KEPT, _copy_if_possible(value)
        raise serialization_error(f"pickle a {type(value).__name__}", error) from error


def thaw(frozen: Any) -> Any:
    kind = type(frozen)
    if kind is dict:
        return {k: v if type(v) in _ATOMS else thaw(v) for k, v in frozen.items()}
    if kind is list:
        return [v if type(v) in _ATOMS else thaw(v) for v in frozen]
    if kind is not tuple:
        return frozen
    tag = frozen[0]
    if tag == _SMALL_ARRAY:
        return np.ndarray(frozen[1], frozen[2], bytearray(frozen[3]))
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
