"""Frozen values: `freeze` takes a copy of a value, and each `thaw` makes a new value from the copy.

Envs reuse their arrays and dicts, and users edit the results that they get. So every value that a
batch keeps or sends is frozen first. A frozen value shares nothing with its source, never changes,
and can be marshalled.

Small containers, arrays and NumPy scalars are *simple*: they become built-in values, which is much
faster than pickling them. Anything else is copied whole, so that aliases in it stay aliases.

    value                       frozen
    an atom, such as a str      itself
    a dict or a list            a dict or a list of frozen values
    a tuple of atoms            (_CONSTANT, the tuple)
    any other tuple             (_TUPLE, a list of frozen values)
    a NumPy scalar              (_SCALAR, its dtype's code, a Python number)
    an array                    (_ARRAY, its dtype's code, its shape, its bytes)
    an info of numbers          (RECORD, its schema, its bytes): see `records.py`
    anything else               (_PICKLED, its sealed pickle)

A *local* frozen value never leaves its process, so its source need not be picklable. In a local
value, scalars stay as they are, an array is a copy, and anything else is `(_COPIED, a deep copy)`.
"""

from __future__ import annotations

import copy
import pickle
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from remoteobj._errors import ClosedError
from remoteobj._step.layout import NUMPY_CODES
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
# The copies, or the pieces of pickles, that several frozen values may have in common.
Shared = dict[Any, Any]

# The tags with which frozen tuples begin.
_SCALAR, _ARRAY, _CONSTANT, _TUPLE, RECORD, _PICKLED, _COPIED = range(7)

# A value that passes any of these limits is not simple.
_MOST_ARRAY_BYTES = 16 * 1024
_MOST_ITEMS = 256  # In one container.
_MOST_NESTED = 32  # Containers and arrays in the whole value.

_NDARRAY = np.ndarray  # Hot path: this saves a look-up.
_CONTAINERS = frozenset([dict, list, tuple])
SCALAR_TYPES: dict[str, Any] = {code: np.dtype(code).type for code in NUMPY_CODES}
_SCALAR_CODES = {kind: code for code, kind in SCALAR_TYPES.items()}
_AS_PYTHON: dict[type, Callable[[Any], Any]] = {kind: type(kind().item()) for kind in _SCALAR_CODES}
_IMMUTABLE = ATOMS.union(_SCALAR_CODES)
_DTYPES = {code: np.dtype(code) for code in NUMPY_CODES + "FD"}  # Arrays may be complex too.
# By a dtype's id, because a dtype that is merely equal to one of these may carry metadata.
ARRAY_CODES = {id(dtype): code for code, dtype in _DTYPES.items()}


class _NotSimple(Exception):
    """The value must be copied whole."""


def freeze(value: Any, local: bool = False, shared: Shared | None = None) -> Frozen:
    """Take a copy of `value`. Values frozen with the same `shared` keep what they share once."""
    if type(value) in (_IMMUTABLE if local else ATOMS):
        return value
    try:
        return _freeze_simple(value, local, None)
    except (_NotSimple, RecursionError):
        pass
    if local:
        return _COPIED, _deep_copy(value, {} if shared is None else shared)
    try:
        return _PICKLED, seal(dumps(value), shared)
    except PICKLING_ERRORS as error:
        raise serialization_error(f"pickle {_name_unpicklable(value)}", error) from error


def _freeze_simple(value: Any, local: bool, seen: set[int] | None) -> Frozen:
    """`seen` has the ids of the containers and arrays that came before in the whole value."""
    kind = type(value)
    if kind is _NDARRAY:
        if id(value.dtype) not in ARRAY_CODES or value.nbytes > _MOST_ARRAY_BYTES:
            raise _NotSimple
        return value.copy() if local else freeze_array(value)
    if kind in _SCALAR_CODES:
        return _SCALAR, _SCALAR_CODES[kind], _AS_PYTHON[kind](value)
    if kind not in _CONTAINERS or len(value) > _MOST_ITEMS:
        raise _NotSimple

    kept_types = _IMMUTABLE if local else ATOMS
    if kind is dict:
        frozen = value.copy()
        items = value.items()
    elif kept_types.issuperset(map(type, value)):
        return value.copy() if kind is list else (_CONSTANT, value)
    else:
        frozen = list(value)
        items = enumerate(value)
    if seen is None:
        seen = {id(value)}
    for key, item in items:
        if not local and type(key) not in ATOMS:
            raise _NotSimple
        item_kind = type(item)
        if item_kind in kept_types:
            continue
        if item_kind in _SCALAR_CODES:
            frozen[key] = _SCALAR, _SCALAR_CODES[item_kind], _AS_PYTHON[item_kind](item)
            continue
        if id(item) in seen or len(seen) > _MOST_NESTED:  # An alias would become two objects.
            raise _NotSimple
        seen.add(id(item))
        frozen[key] = _freeze_simple(item, local, seen)
    return (_TUPLE, frozen) if kind is tuple else frozen


def freeze_array(array: Any) -> Frozen:
    """Freeze an array of any size. Its dtype must be in `ARRAY_CODES`."""
    return _ARRAY, ARRAY_CODES[id(array.dtype)], array.shape, array.tobytes()


def freeze_each(values: Iterable[Any], local: bool) -> list[Frozen]:
    """Freeze values that are each thawed alone, and keep what they have in common only once."""
    values = list(values)
    if ATOMS.issuperset(map(type, values)):
        return values
    return map_distinct(partial(freeze, local=local, shared={}), values)


def map_distinct(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """Like `map`, but with one call for each object, however often it stands in `values`."""
    distinct = {id(value): value for value in values}
    results = {key: function(value) for key, value in distinct.items()}
    return [results[id(value)] for value in values]


def by_reference(value: Any) -> Frozen:
    """A frozen value that thaws as `value` itself, for a command that stays in this process."""
    return _CONSTANT, value


def freeze_info(info: dict[Any, Any], local: bool) -> Frozen:
    """Freeze an info, as a record if it can be one, so that `join_records` can read many."""
    values = list(info.values())
    # The types of the keys count too, because a StrEnum equals its text.
    signature = *info, *map(type, info), *map(type, values)
    try:
        form = known_forms[signature]
    except KeyError:
        form = learn_form(signature, info)
    if form is None:
        return freeze(info, local)
    if len(form.arrays) > 1 and len(set(map(id, values))) < len(values):
        return freeze(info, local)  # Two keys may have one array, which a record would lose.
    for index, shape, dtype in form.arrays:
        array = values[index]
        if array.shape != shape or array.dtype is not dtype:
            return freeze(info, local)
        values[index] = array.tobytes()
    try:
        return RECORD, form.schema, form.struct.pack(*values)
    except struct.error:  # An integer is too large.
        return freeze(info, local)


def are_records(infos: Iterable[Frozen]) -> bool:
    for info in infos:  # noqa: SIM110  # Hot path: a generator is slower.
        if type(info) is not tuple or info[0] != RECORD:
            return False
    return True


def join_records(infos: list[Frozen]) -> tuple[Form, bytes] | None:
    """If all these infos are records of one form, return it and their bytes, end to end."""
    first = infos[0]
    if type(first) is not tuple or first[0] != RECORD:
        return None
    schema = first[1]
    packed = [info[2] for info in infos if type(info) is tuple and info[1] == schema]
    if len(packed) < len(infos):
        return None
    return form_of_schema(schema), b"".join(packed)


def thaw(frozen: Frozen) -> Any:
    """Make a new value, equal to the one that was frozen."""
    kind = type(frozen)
    if kind is dict or kind is list:
        value = frozen.copy()
        items = frozen.items() if kind is dict else enumerate(frozen)
        for key, item in items:
            item_kind = type(item)
            if item_kind in _IMMUTABLE:
                continue
            # Hot path: the first two cases are too common to pay for a call.
            if item_kind is _NDARRAY:
                value[key] = item.copy()
            elif item_kind is tuple and item[0] == _SCALAR:
                value[key] = SCALAR_TYPES[item[1]](item[2])
            else:
                value[key] = thaw(item)
        return value
    if kind is _NDARRAY:
        return frozen.copy()
    if kind is not tuple:
        return frozen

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
    if tag == _COPIED:
        return _deep_copy(content, {})
    try:
        return unseal(content)
    except PICKLING_ERRORS as error:
        raise serialization_error("unpickle a value", error) from error


def _name_unpicklable(value: Any, depth: int = 8) -> str:
    """Name the type of the innermost item of `value` that cannot be pickled."""
    if depth and type(value) in _CONTAINERS:
        items = value.values() if type(value) is dict else value
        for item in items:
            try:
                dumps(item)
            except PICKLING_ERRORS:
                return _name_unpicklable(item, depth - 1)
    return f"a {type(value).__name__}"


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy in which dict keys, and whatever refuses to be copied, stand for themselves.

    `copies` has the copies that have been made so far, by the id of their source.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if kind is dict or kind is list:
        new = value.copy()
        copies[id(value)] = new  # Before its items, which may refer back to it.
        items = value.items() if kind is dict else enumerate(value)
        for key, item in items:
            if type(item) not in _IMMUTABLE:
                new[key] = _deep_copy(item, copies)
        return new
    if kind is tuple:
        new = tuple([_deep_copy(item, copies) for item in value])
    elif kind is _NDARRAY and not value.dtype.hasobject:
        new = value.copy()
    else:
        new = _copy_object(value)
    # A tuple whose items refer back to it has been copied meanwhile.
    return copies.setdefault(id(value), new)


def _copy_object(value: Any) -> Any:
    try:  # This is several times as fast as `deepcopy`.
        return pickle.loads(pickle.dumps(value, 4))
    except PICKLING_ERRORS as error:
        if type(error) in (ClosedError, ReferenceError):  # From a `Ref` that cannot be used here.
            raise
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
