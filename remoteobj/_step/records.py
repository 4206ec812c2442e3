"""Dicts of numbers and small arrays, as most infos are, packed into bytes.

Packing one takes a single call into C, and many of one schema are read back by column at once.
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

_NDARRAY, _SMALL_BYTES, _MOST_FORMS = np.ndarray, 1024, 1000
_PYTHON_NUMBERS = bool, int, float
_STANDARD_CODES = {"l": "q", "L": "Q"} if np.dtype("l").itemsize == 8 else {}  # For `struct`.


class Field(NamedTuple):
    key: str
    code: str  # Of its dtype.
    shape: tuple[int, ...]
    is_python: bool


class Form:
    """How to pack and unpack the dicts of one schema, which is a marshalled list of fields."""

    def __init__(self, schema: bytes) -> None:
        self.schema, fields = schema, [Field(*each) for each in marshal.loads(schema)]
        self.arrays: list[tuple[int, tuple[int, ...], Any]] = []  # Index, shape and dtype.
        self._leaves: dict[str, Leaf] = {}
        codes, start = "=", 0
        for index, (key, code, shape, is_python) in enumerate(fields):
            dtype = np.dtype(code)
            size = math.prod(shape) * dtype.itemsize
            kind = _NDARRAY if shape else type(dtype.type().item()) if is_python else dtype.type
            self._leaves[key] = Leaf(kind, dtype, shape, start, size)
            codes += f"{size}s" if shape else _STANDARD_CODES.get(code, code)
            start += size
            if shape:
                self.arrays.append((index, shape, dtype))
        self.struct = struct.Struct(codes)
        leaves = self._leaves.items()
        self._numpy_leaves = [each for each in leaves if each[1].kind not in _PYTHON_NUMBERS]
        self._strides = {key: (start, *strides_of(leaf)) for key, leaf in self._leaves.items()}
        layout = Branch(dict, tuple(self._leaves), tuple(self._leaves.values()))
        self.packing = layout, schema, start  # For `loop_c.c`.

    def unpack(self, data: bytes) -> dict[str, Any]:
        values = dict(zip(self._leaves, self.struct.unpack(data)))
        for key, (kind, dtype, shape, _, _) in self._numpy_leaves:
            value = values[key]
            values[key] = _NDARRAY(shape, dtype, bytearray(value)) if shape else kind(value)
        return values

    def arrays_of(self, data: bytes) -> dict[str, Any]:
        """For each key, a new array of its values in several dicts that are packed end to end."""
        count, strides = len(data) // self.struct.size, self._strides
        return {
            key: _NDARRAY((count, *shape), dtype, data, start, strides[key]).copy()
            for key, (_, dtype, shape, start, _) in self._leaves.items()
        }

    def lists_of(self, data: bytes) -> dict[str, list[Any]]:
        """Those values in the types that they had."""
        lists, count = self.arrays_of(data), len(data) // self.struct.size
        for key, leaf in self._leaves.items():
            # Not to its end, where an array raises a slow IndexError.
            is_python = leaf.kind in _PYTHON_NUMBERS
            lists[key] = lists[key].tolist() if is_python else [*islice(lists[key], count)]
        return lists


form_of_schema = lru_cache(_MOST_FORMS)(Form)
# By a dict's keys, and the types of its keys and values. Arrays are taken to be like the first.
known_forms: dict[tuple[Any, ...], Form | None] = {}


def learn_form(signature: tuple[Any, ...], example: dict[Any, Any]) -> Form | None:
    if len(known_forms) > _MOST_FORMS:
        known_forms.clear()
    fields = [_field(key, value) for key, value in example.items()]
    # In version 2, equal schemas give equal bytes.
    form = form_of_schema(marshal.dumps(fields, 2)) if all(fields) else None
    return known_forms.setdefault(signature, form)


def _field(key: Any, value: Any) -> tuple[Any, ...] | None:
    kind, shape = type(value), ()
    if kind is _NDARRAY and value.ndim and 0 < value.nbytes <= _SMALL_BYTES:
        kind, shape = value.dtype.type, value.shape
    code = NUMBER_CODES.get(kind)
    is_fit = code and type(key) is str
    return tuple(Field(key, str(code), shape, kind in _PYTHON_NUMBERS)) if is_fit else None
