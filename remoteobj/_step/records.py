"""Records: dicts of numbers and small arrays, as most infos are, packed into bytes.

Packing a record takes a single call into C. Dicts with the same keys, types and shapes have one
*form*, and many records of one form are read back by column, all at once. A record travels with
its *schema*, from which any process can make its `Form`.
"""

from __future__ import annotations

import marshal
import math
import struct
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.layout import NUMBER_CODES, Branch, Leaf, strides_of

_NDARRAY = np.ndarray
_MOST_ARRAY_BYTES = 1024
_MOST_FORMS = 1000  # So many are cached. An env might use new keys at every step.
_PYTHON_NUMBERS = bool, int, float
_STABLE_MARSHAL_VERSION = 2  # In later versions, equal values may give different bytes.

# Without padding, `struct` takes "l" for 4 bytes, whatever NumPy does.
_STRUCT_CODES = {"l": "q", "L": "Q"} if np.dtype("l").itemsize == 8 else {}


class Field(NamedTuple):
    """One item of a record."""

    key: str
    code: str  # That of its dtype.
    shape: tuple[int, ...]  # Empty for a number.
    is_python: bool  # It is a bool, int or float, and not one of NumPy's scalars.

    def kind(self) -> type:
        """Exactly the type of the field's values."""
        scalar_type: type = np.dtype(self.code).type
        if self.shape:
            return _NDARRAY
        if self.is_python:
            return type(scalar_type().item())
        return scalar_type


class Form:
    """How to pack and unpack the dicts of one schema, which is a marshalled list of fields."""

    def __init__(self, schema: bytes) -> None:
        self.schema = schema
        # For each field that is an array, its index, shape and dtype.
        self.arrays: list[tuple[int, tuple[int, ...], Any]] = []
        self._leaves: dict[str, Leaf] = {}
        struct_format = "="
        record_size = 0
        for index, bare_field in enumerate(marshal.loads(schema)):
            field = Field(*bare_field)
            dtype = np.dtype(field.code)
            size = math.prod(field.shape) * dtype.itemsize
            self._leaves[field.key] = Leaf(field.kind(), dtype, field.shape, record_size, size)
            record_size += size
            if field.shape:
                struct_format += f"{size}s"
                self.arrays.append((index, field.shape, dtype))
            else:
                struct_format += _STRUCT_CODES.get(field.code, field.code)
        self.struct = struct.Struct(struct_format)

        leaves = self._leaves.items()
        # These need converting after `struct` has unpacked them.
        self._numpy_leaves = [
            (key, leaf) for key, leaf in leaves if leaf.kind not in _PYTHON_NUMBERS
        ]
        self._column_strides = {key: (record_size, *strides_of(leaf)) for key, leaf in leaves}
        layout = Branch(dict, tuple(self._leaves), tuple(self._leaves.values()))
        self.packing = layout, schema, record_size  # `loop_c.c` reads these by position.

    def unpack(self, data: bytes) -> dict[str, Any]:
        """A new dict from one record."""
        values = dict(zip(self._leaves, self.struct.unpack(data)))
        for key, (kind, dtype, shape, _, _) in self._numpy_leaves:
            if shape:
                values[key] = _NDARRAY(shape, dtype, bytearray(values[key]))
            else:
                values[key] = kind(values[key])
        return values

    def arrays_of(self, data: bytes) -> dict[str, Any]:
        """For each key, a new array of its values in several records that lie end to end."""
        count = len(data) // self.struct.size
        strides = self._column_strides
        return {
            key: _NDARRAY((count, *shape), dtype, data, start, strides[key]).copy()
            for key, (_, dtype, shape, start, _) in self._leaves.items()
        }

    def lists_of(self, data: bytes) -> dict[str, list[Any]]:
        """Like `arrays_of`, but lists whose values have the types that they were packed with."""
        count = len(data) // self.struct.size
        columns = self.arrays_of(data)
        for key, leaf in self._leaves.items():
            if leaf.kind in _PYTHON_NUMBERS:
                columns[key] = columns[key].tolist()
            else:
                # Hot path: iterating an array to its end would raise a slow IndexError.
                columns[key] = list(islice(columns[key], count))
        return columns


form_of_schema = lru_cache(_MOST_FORMS)(Form)

# By a dict's *signature*, which is its keys and the types of its keys and values. `None` is for
# dicts that cannot be records. A form has the shapes and dtypes of the first such dict's arrays.
known_forms: dict[tuple[Any, ...], Form | None] = {}


def learn_form(signature: tuple[Any, ...], example: dict[Any, Any]) -> Form | None:
    """Add the form of `example` to `known_forms`, and return it."""
    if len(known_forms) > _MOST_FORMS:
        known_forms.clear()
    fields = [_bare_field(key, value) for key, value in example.items()]
    form = None
    if all(fields):
        form = form_of_schema(marshal.dumps(fields, _STABLE_MARSHAL_VERSION))
    return known_forms.setdefault(signature, form)


def _bare_field(key: Any, value: Any) -> tuple[Any, ...] | None:
    """A `Field` as a tuple that can be marshalled, or `None` if a record cannot have this item."""
    kind = type(value)
    shape = ()
    if kind is _NDARRAY and value.ndim and 0 < value.nbytes <= _MOST_ARRAY_BYTES:
        kind = value.dtype.type
        shape = value.shape
    if kind not in NUMBER_CODES or type(key) is not str:
        return None
    return tuple(Field(key, NUMBER_CODES[kind], shape, kind in _PYTHON_NUMBERS))
