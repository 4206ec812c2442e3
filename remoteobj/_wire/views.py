"""Telling what an array or tensor looks at, without importing NumPy or torch."""

import mmap
import sys
from typing import Any


def is_array(value: object, or_subclass: bool = False) -> bool:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(value) is array or bool(or_subclass and array and issubclass(type(value), array))


def is_torchs(value: object) -> bool:
    return str(type(value).__module__).startswith("torch")


def owner_of(value: Any) -> Any:
    """The object whose memory an array looks at; for anything else, the value itself."""
    while True:
        if type(value) is memoryview:
            value = value.obj
        elif _has_base(value):
            value = value.base
        elif hasattr(type(value), "_b_base_") and _ctypes_source(value) is not None:
            value = _ctypes_source(value)
        else:
            return value


def _has_base(value: Any) -> bool:
    is_strided = type(value).__name__ == "DummyArray"  # What NumPy's `as_strided` puts in between.
    return (is_strided or is_array(value, or_subclass=True)) and value.base is not None


def _ctypes_source(value: Any) -> Any:
    """The object that a `ctypes` value is a part of, or the buffer that it was made from."""
    if is_from_multiprocessing(value):
        return None
    if value._b_base_ is not None:
        return value._b_base_
    kept = value._objects.values() if type(value._objects) is dict else [value._objects]
    return next((each for each in kept if type(each) is memoryview), None)


def is_from_multiprocessing(value: Any) -> bool:
    """Whether it is a `RawArray` or a `RawValue`."""
    return hasattr(type(value), "_b_base_") and hasattr(value, "_wrapper")


def is_shared_memory(value: Any) -> bool:
    """Whether other processes may write to the memory of this array, tensor or buffer."""
    owner = owner_of(value)
    if is_torchs(owner) and hasattr(type(owner), "is_shared"):
        owner = getattr(owner, "_untyped_storage", owner)  # A typed one warns when asked.
        return bool(owner.device.type == "cpu" and owner.is_shared())
    if type(owner) is mmap.mmap:
        return not owner.closed
    return is_from_multiprocessing(owner)
