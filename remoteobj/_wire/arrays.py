"""Pickling NumPy's arrays, and finding out whose memory an array or other buffer uses.

Nothing here imports NumPy: if the program has not imported it, no array exists. The private parts
of NumPy's arrays are used only here, and `tests/wire/test_private_parts.py` fails when one moves.
"""

from __future__ import annotations

import mmap
import pickle
import sys
from typing import Any

from remoteobj._wire.multiprocessing_internals import is_raw_shared_value
from remoteobj._wire.tensors import is_from_torch, is_in_shared_storage

# A pickle names this function of NumPy's if an array was copied into it, as a strided array is.
COPIED_ARRAY_MARKER = b"_reconstruct"

_STRIDED_BASE = "DummyArray"  # The class that `as_strided` puts between an array and its base.


def is_array(value: object, or_subclass: bool = False) -> bool:
    """Whether a value is exactly an `ndarray`, or with `or_subclass` any kind of `ndarray`."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(value) is array or bool(or_subclass and array and issubclass(type(value), array))


def is_ctypes(value: object) -> bool:
    """Whether a value is a `ctypes` object. This avoids importing `ctypes`."""
    return hasattr(type(value), "_b_base_")


def reduce_array(array: Any) -> Any:
    """Reduce an array so that it arrives writable, with its memory beside the pickle."""
    numpy = sys.modules["numpy"]
    if array.dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return numpy.empty, (array.shape, array.dtype)
    contiguous = numpy.require(array, requirements=("C_CONTIGUOUS", "WRITEABLE"))
    memory = contiguous.reshape(-1).view(numpy.uint8)
    return numpy.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(memory))


def attach_map(memmap: Any, memory: mmap.mmap) -> None:
    """Tell a `numpy.memmap` that was made without its constructor which map it has to flush."""
    memmap._mmap = memory


def is_shared_memory(value: Any) -> bool:
    """Whether other processes may write to the memory of this array, tensor or buffer."""
    owner = owner_of(value)
    if is_from_torch(owner) and hasattr(type(owner), "is_shared"):
        return is_in_shared_storage(owner)
    if type(owner) is mmap.mmap:
        return not owner.closed
    return is_raw_shared_value(owner)


def owner_of(value: Any) -> Any:
    """Return the object that owns the memory of an array or buffer. Other values own themselves."""
    while True:
        if type(value) is memoryview:
            value = value.obj
        elif _has_base(value):
            value = value.base
        elif is_ctypes(value) and _ctypes_source(value) is not None:
            value = _ctypes_source(value)
        else:
            return value


def _has_base(value: Any) -> bool:
    is_strided = type(value).__name__ == _STRIDED_BASE
    return (is_strided or is_array(value, or_subclass=True)) and value.base is not None


def _ctypes_source(value: Any) -> Any:
    """Return the object that contains a `ctypes` value, or the buffer that it was made from."""
    if is_raw_shared_value(value):
        return None
    if value._b_base_ is not None:
        return value._b_base_
    kept_alive = value._objects
    candidates = kept_alive.values() if type(kept_alive) is dict else [kept_alive]
    for candidate in candidates:
        if type(candidate) is memoryview:
            return candidate
    return None
