"""Dicts of numbers and small arrays, as most infos are, packed into bytes.

Packing one takes a single call into C, and many of one schema are read back by column at once.
"""

import marshal
import math
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

_NDARRAY, _SMALL_BYTES = np.ndarray, 1024
_PYTHON_CODES = {bool: "?", int: "q", float: "d"}
_NUMPY_CODES = {np.dtype(code).type: code for code in "?bhilqBHILQefd"}
_STANDARD_CODES = {"l": "q", "L": "Q"} if np.dtype("l").itemsize == 8 else {}  # For `struct`.


class Field(NamedTuple):
    key: str
    code: str  # Of its dtype.
    shape: tuple[int, ...]
    is_python: bool


def pack(value: dict[Any, Any]) -> tuple[bytes, bytes] | None:
    """The dict's schema and its data, or `None` if it is not of that kind."""
    items = [*value.values()]
    kinds: list[Any] = [*map(type, items)]
    if _NDARRAY in kinds:
        if kinds.count(_NDARRAY) > 1 and len({*map(id, items)}) < len(items):
            return None  # Aliases must stay aliases.
        for index, item in enumerate(items):
            if type(item) is _NDARRAY and item.nbytes <= _SMALL_BYTES and item.dtype.isbuiltin == 1:
                kinds[index], items[index] = (item.dtype.type, item.shape), item.tobytes()
    if (packer := _packer(*value, *kinds)) is None:
        return None
    schema, pack_items = packer
    try:
        return schema, pack_items(*items)
    except struct.error:  # An integer is too large.
        return None


def unpack(schema: bytes, data: bytes) -> dict[str, Any]:
    form = _read_schema(schema)
    return dict(zip(form.keys, map(call, form.makers, form.struct.unpack(data))))  # noqa: B905


@lru_cache(typed=True)
def _packer(*keys_and_kinds: Any) -> tuple[bytes, Any] | None:
    count, fields = len(keys_and_kinds) // 2, []
    for key, kind in zip(keys_and_kinds[:count], keys_and_kinds[count:], strict=True):
        scalar, shape = kind if type(kind) is tuple else (kind, ())
        code = _PYTHON_CODES.get(scalar) or _NUMPY_CODES.get(scalar)
        if type(key) is not str or not code or (type(kind) is tuple and not (shape and all(shape))):
            return None
        fields.append(tuple(Field(key, code, shape, scalar in _PYTHON_CODES)))
    schema = marshal.dumps(fields, 2)  # In that version, equal schemas give equal bytes.
    return schema, _read_schema(schema).struct.pack


class _Form:
    def __init__(self, schema: bytes) -> None:
        self.fields = fields = [Field(*each) for each in marshal.loads(schema)]
        self.keys = [field.key for field in fields]
        self.dtype = np.dtype([("", field.code, field.shape) for field in fields])
        self.makers: list[Any] = []  # From what `struct` gives, each value in its own type.
        codes = "="
        for _, code, shape, is_python in fields:
            dtype = np.dtype(code)
            if shape:
                codes += f"{dtype.itemsize * math.prod(shape)}s"
                self.makers.append(partial(_make_array, shape, dtype))
            else:
                codes += _STANDARD_CODES.get(code, code)
                self.makers.append(type(dtype.type().item()) if is_python else dtype.type)
        self.struct = struct.Struct(codes)


_read_schema = lru_cache(_Form)


def _make_array(shape: tuple[int, ...], dtype: Any, data: bytes) -> Any:
    return _NDARRAY(shape, dtype, bytearray(data))


class Table:
    """Packed dicts of one schema."""

    def __init__(self, schema: bytes, rows: Sequence[bytes]) -> None:
        form = _read_schema(schema)
        self._fields, self._rows = form.fields, np.frombuffer(b"".join(rows), form.dtype)

    def arrays(self) -> dict[str, Any]:
        """For each key, a new array of all its values."""
        names = zip(self._fields, self._rows.dtype.names or (), strict=True)
        return {field.key: self._rows[name].copy() for field, name in names}

    def lists(self) -> dict[str, list[Any]]:
        """For each key, its values in the types that they had."""
        columns = zip(self._fields, self.arrays().values(), strict=True)
        return {f.key: column.tolist() if f.is_python else list(column) for f, column in columns}
