"""Pickling a factory so that its shared memory, locks and pipes are shared, and not copied.

A copy of such an object would silently miss what other processes write. The objects of
`multiprocessing` are pickled by its own reducers, as if it were spawning the worker. Arrays and
tensors over other shared memory are left to `mapped_arrays.py`. Other shared memory is refused.
"""

from __future__ import annotations

import mmap
import sys
from typing import Any

from remoteobj._inherit import mapped_arrays
from remoteobj._wire.arrays import is_array, is_ctypes, is_shared_memory, owner_of
from remoteobj._wire.multiprocessing_internals import (
    SharedFds,
    is_raw_shared_value,
    registered_reducer,
)
from remoteobj._wire.named import ByName
from remoteobj._wire.serialize import CarefulPickler
from remoteobj._wire.tensors import is_from_torch, tensor_class

FORK_ADVICE = 'pass backend=ProcessBackend(start="fork") to share it with local workers'


class FactoryPickler(CarefulPickler):
    """A pickler that either shares the shared memory in a value, or refuses it."""

    # Collects the descriptors for the workers. It is `None` if the workers cannot inherit any.
    fds: SharedFds | None = None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ByName:
            self.modules.add(value.module)
        reducer = registered_reducer(type(value))
        if self.fds and reducer is not None and _suits_registered_reducer(value):
            return reducer(value)
        reduction = self._reduce_shared_memory(value)
        if reduction is not None:
            return reduction
        return super().reducer_override(value)

    def _reduce_shared_memory(self, value: Any) -> Any:
        """Reduce an array or tensor over shared memory. Return `None` for any other value."""
        inherit = self.fds.duplicate_for_child if self.fds else None
        if _is_tensor_over_external_memory(value):
            return mapped_arrays.reduce_tensor(value, inherit)
        if not is_array(value, or_subclass=True):
            if is_shared_memory(value) and not is_raw_shared_value(value):
                raise mapped_arrays.refusal(f"a {type(value).__name__} over shared memory")
            return None

        owner = owner_of(value)
        if self.fds and is_array(value) and is_raw_shared_value(owner):
            # `multiprocessing` can share this memory on every system that has descriptors.
            numpy = sys.modules["numpy"]
            offset = value.ctypes.data - numpy.frombuffer(owner, "B").ctypes.data
            return numpy.ndarray, (value.shape, value.dtype, owner, offset, value.strides)
        if (
            type(owner) is mmap.mmap
            or is_shared_memory(owner)
            or _is_tensor_over_external_memory(owner)
        ):
            return mapped_arrays.reduce_array(value, inherit)
        return None


def _is_tensor_over_external_memory(value: Any) -> bool:
    """Whether a value is a tensor whose memory torch does not manage, as after `from_numpy`."""
    tensor = tensor_class()
    if not isinstance(tensor, type) or not issubclass(type(value), tensor):
        return False
    if not value.is_cpu or value.layout is not sys.modules["torch"].strided:
        return False
    return not value.is_shared() and not value.untyped_storage().resizable()


def _suits_registered_reducer(value: Any) -> bool:
    """Whether a value should go by the reducer that `multiprocessing` has for its class."""
    if is_from_torch(value) or is_ctypes(value):
        return is_shared_memory(value)  # torch's reducer would make any tensor shared.
    # It also has reducers for methods and partials, which cloudpickle does better.
    return type(value).__module__ not in ("builtins", "functools")
