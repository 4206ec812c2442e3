"""Copies of values: `freeze` takes one, and each `thaw` makes a new value from it.

A frozen value shares nothing with its source, never changes, and is `plain`. Small
containers, arrays and NumPy scalars become plain Python values, which is much faster than pickling
them; tuples there are tagged. Anything else is copied whole, so that aliases stay aliases.
"""

from __future__ import annotations

import copy
import pickle
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from remoteobj._errors import ClosedError
from remoteobj._step.records import Form, form_of_schema, known_forms, learn_form
from remoteobj._wire.serialize import (
    ATOMS,
    PICKLING_ERRORS,
    dumps,
    seal,
    serialization_error,
    unseal,
)

Frozen = Any
Known = dict[Any, Any]  # What several frozen values may share.

_SCALAR, _ARRAY, _CONSTANT, _TUPLE, RECORD, _PICKLED, _KEPT = range(7)
SCALAR_TYPES: dict[str, Any] = {code: np.dtype(code).type for code in "?bhilqBHILQefd"}
_SCALAR_CODES = {kind: code for code, kind in SCALAR_TYPES.items()}
_AS_PYTHON: dict[type, Callable[[Any], Any]] = {kind: type(kind().item()) for kind in _SCALAR_CODES}
_IMMUTABLE = ATOMS.union(_SCALAR_CODES)
_NDARRAY = np.ndarray
_DTYPES = {code: np.dtype(code) for code in [*SCALAR_TYPES, "F", "D"]}
# By identity: a dtype that is merely equal to one of these may carry metadata.
ARRAY_CODES = {id(dtype): code for code, dtype in _DTYPES.items()}
_CONTAINERS = frozenset([dict, list, tuple])
_SMALL_BYTES, _FEW_ITEMS, _FEW_PARTS = 16 * 1024, 256, 32


class _NotSimple(Exception):
    pass


def freeze(
    value: Any, local: bool = False, known: Known | None = None, seen: set[int] | None = None
) -> Frozen:
    """A `local` frozen value stays in this process, so it need be neither picklable nor plain.

    `seen` is for the parts of a value: the ids of the containers and arrays that came before.
    """
    kind, kept = type(value), _IMMUTABLE if local else ATOMS
    if kind in kept:
        return value
    try:
        if seen is not None:
            if id(value) in seen or len(seen) > _FEW_PARTS:
                raise _NotSimple
            seen.add(id(value))
        if kind is _NDARRAY:
            if id(value.dtype) in ARRAY_CODES and value.nbytes <= _SMALL_BYTES:
                return value.copy() if local else freeze_array(value)
        elif kind in _CONTAINERS and len(value) <= _FEW_ITEMS:
            if kind is not dict and kept.issuperset(map(type, value)):
                return value.copy() if kind is list else (_CONSTANT, value)
            frozen, parts = value.copy() if kind is dict else [*value], seen or {id(value)}
            for key, item in value.items() if kind is dict else enumerate(value):
                if not local and type(key) not in kept:
                    raise _NotSimple
                if (own := type(item)) in kept:
                    continue
                if own in _SCALAR_CODES:
                    frozen[key] = _SCALAR, _SCALAR_CODES[own], _AS_PYTHON[own](item)
                else:
                    frozen[key] = freeze(item, local, known, parts)
            return (_TUPLE, frozen) if kind is tuple else frozen
        elif kind in _SCALAR_CODES:
            return _SCALAR, _SCALAR_CODES[kind], _AS_PYTHON[kind](value)
        raise _NotSimple
    except (_NotSimple, RecursionError):
        if seen is not None:
            raise
    if local:
        return _KEPT, _copy(value, {} if known is None else known)
    try:
        return _PICKLED, seal(dumps(value), known)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"pickle {_culprit(value)}", error) from error


def by_reference(value: Any) -> Frozen:
    """A frozen value that thaws as `value` itself, for a command that stays in this process."""
    return _CONSTANT, value


def freeze_info(info: dict[Any, Any], local: bool) -> Frozen:
    """`freeze`, for a dict that others like it will be thawed with, by `join_records`."""
    values = [*info.values()]
    signature = *info, *map(type, info), *map(type, values)  # A StrEnum key equals its text.
    try:
        form = known_forms[signature]
    except KeyError:
        form = learn_form(signature, info)
    if form is None or (len(form.arrays) > 1 and len({*map(id, values)}) < len(values)):
        return freeze(info, local)
    for index, shape, dtype in form.arrays:
        if (array := values[index]).shape != shape or array.dtype is not dtype:
            return freeze(info, local)
        values[index] = array.tobytes()
    try:
        return RECORD, form.schema, form.struct.pack(*values)
    except struct.error:  # An integer is too large.
        return freeze(info, local)


def are_records(frozen: Iterable[Frozen]) -> bool:
    for each in frozen:  # noqa: SIM110  # A generator is slower.
        if type(each) is not tuple or each[0] != RECORD:
            return False
    return True


def join_records(frozen: list[Frozen]) -> tuple[Form, bytes] | None:
    """The form of some infos, and all of them packed end to end; if they have one form."""
    if type(first := frozen[0]) is not tuple or first[0] != RECORD:
        return None
    rows = [each[2] for each in frozen if type(each) is tuple and each[1] == first[1]]
    return (form_of_schema(first[1]), b"".join(rows)) if len(rows) == len(frozen) else None


def freeze_each(values: Iterable[Any], local: bool) -> list[Frozen]:
    """Each value thaws on its own, yet what they have in common is held once."""
    values = list(values)
    if ATOMS.issuperset(map(type, values)):
        return values
    return map_distinct(partial(freeze, local=local, known={}), values)


def map_distinct(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """`map`, with one call for an object however often it stands in `values`."""
    distinct = {id(value): value for value in values}
    results = {key: function(value) for key, value in distinct.items()}
    return [results[id(value)] for value in values]


def freeze_array(array: Any) -> Frozen:
    """For one of any size whose dtype is in `ARRAY_CODES`."""
    return _ARRAY, ARRAY_CODES[id(array.dtype)], array.shape, array.tobytes()


def _culprit(value: Any, depth: int = 8) -> str:
    """The innermost part of `value` that cannot be pickled."""
    if depth and type(value) in _CONTAINERS:
        for item in value.values() if type(value) is dict else value:
            try:
                dumps(item)
            except PICKLING_ERRORS:
                return _culprit(item, depth - 1)
    return f"a {type(value).__name__}"


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy in which dict keys, and whatever refuses to be copied, stand for themselves."""
    kind = type(value)
    if kind in _IMMUTABLE or id(value) in copies:
        return copies.get(id(value), value)
    if kind is dict or kind is list:
        new = copies[id(value)] = value.copy()
        for key, item in value.items() if kind is dict else enumerate(value):
            if type(item) not in _IMMUTABLE:
                new[key] = _copy(item, copies)
        return new
    if kind is tuple:
        return copies.setdefault(id(value), tuple([_copy(item, copies) for item in value]))
    if kind is _NDARRAY and not value.dtype.hasobject:
        return copies.setdefault(id(value), value.copy())
    try:  # Several times as fast as deepcopy.
        return copies.setdefault(id(value), pickle.loads(pickle.dumps(value, 4)))
    except PICKLING_ERRORS as error:
        if type(error) in (ClosedError, ReferenceError):  # From a `Ref` that cannot be used here.
            raise
    with suppress(Exception):
        return copies.setdefault(id(value), copy.deepcopy(value))
    return value


def thaw(frozen: Frozen) -> Any:
    kind = type(frozen)
    if kind is dict or kind is list:
        value = frozen.copy()
        for key, item in frozen.items() if kind is dict else enumerate(frozen):
            if (own := type(item)) in _IMMUTABLE:
                continue
            if own is _NDARRAY:  # These two are too common for a call.
                value[key] = item.copy()
            elif own is tuple and item[0] == _SCALAR:
                value[key] = SCALAR_TYPES[item[1]](item[2])
            else:
                value[key] = thaw(item)
        return value
    if kind is not tuple:
        return frozen.copy() if kind is _NDARRAY else frozen
    tag = frozen[0]
    if tag == RECORD:
        _, schema, data = frozen
        return form_of_schema(schema).unpack(data)
    if tag == _ARRAY:
        _, code, shape, data = frozen
        return _NDARRAY(shape, _DTYPES[code], bytearray(data))
    if tag == _SCALAR:
        _, code, number = frozen
        return SCALAR_TYPES[code](number)
    _, content = frozen
    if tag == _CONSTANT:
        return content
    if tag == _TUPLE:
        return tuple(thaw(content))
    if tag == _KEPT:
        return _copy(content, {})
    try:
        return unseal(content)
    except PICKLING_ERRORS as error:
        raise serialization_error("unpickle a value", error) from error
