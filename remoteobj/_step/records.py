"""Dicts of numbers and small arrays, as most infos are, packed into bytes.

Packing one takes a single call into C, and many of one schema are read back by column at once.
"""

import marshal
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from remoteobj._step.layout import NUMBER_CODES, Branch, Leaf

_NDARRAY, _SMALL_BYTES, _MOST_FORMS = np.ndarray, 1024, 1000
_STANDARD_CODES = {"l": "q", "L": "Q"} if np.dtype("l").itemsize == 8 else {}  # For `struct`.


class Field(NamedTuple):
    key: str
    code: str  # Of its dtype.
    shape: tuple[int, ...]
    is_python: bool


class Form:
    """How to pack and unpack the dicts of one schema, which is a marshalled list of fields."""

    def __init__(self, schema: bytes) -> None:
        self.schema, self.fields = schema, [Field(*each) for each in marshal.loads(schema)]
        self.keys = [field.key for field in self.fields]
        self.dtype = np.dtype([(f"f{i}", f.code, f.shape) for i, f in enumerate(self.fields)])
        self.arrays: list[tuple[int, tuple[int, ...], Any]] = []  # Index, shape and dtype.
        self._makers: list[Any] = []  # From what `struct` gives, each value in its own type.
        codes, leaves = "=", []
        for index, (_, code, shape, is_python) in enumerate(self.fields):
            dtype = np.dtype(code)
            if shape:
                codes += f"{self.dtype[index].itemsize}s"
                self.arrays.append((index, shape, dtype))
                self._makers.append(partial(_make_array, shape, dtype))
            else:
                codes += _STANDARD_CODES.get(code, code)
                self._makers.append(type(dtype.type().item()) if is_python else dtype.type)
            kind, size = _NDARRAY if shape else self._makers[-1], self.dtype[index].itemsize
            leaves.append(Leaf(kind, dtype, shape, struct.calcsize(codes) - size, size))
        self.struct = struct.Struct(codes)
        # For `loop_c.c`.
        self.packing = Branch(dict, tuple(self.keys), tuple(leaves)), schema, self.struct.size

    def unpack(self, data: bytes) -> dict[str, Any]:
        return dict(zip(self.keys, map(call, self._makers, self.struct.unpack(data))))  # noqa: B905

    def arrays_of(self, rows: Sequence[bytes]) -> dict[str, Any]:
        """For each key, a new array of its values in all `rows`."""
        table = np.frombuffer(b"".join(rows), self.dtype)
        return {key: table[f"f{index}"].copy() for index, key in enumerate(self.keys)}

    def lists_of(self, arrays: dict[str, Any]) -> dict[str, list[Any]]:
        """Those values in the types that they had."""
        return {
            key: arrays[key].tolist() if is_python else [*arrays[key]]
            for key, _, _, is_python in self.fields
        }


form_of_schema = lru_cache(_MOST_FORMS)(Form)
# By a dict's keys and the types of its values. Its arrays are taken to be like the first seen.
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
    return tuple(Field(key, str(code), shape, kind in (bool, int, float))) if is_fit else None


def _make_array(shape: tuple[int, ...], dtype: Any, data: bytes) -> Any:
    return _NDARRAY(shape, dtype, bytearray(data))
