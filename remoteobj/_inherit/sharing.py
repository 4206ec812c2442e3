"""Things in a factory that stand for shared memory, locks or pipes, and must not become copies.

Those of `multiprocessing` are pickled by its own reductions, as if it were spawning the worker.
Arrays over other shared memory are left to `mapped_arrays.py`.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from remoteobj._inherit import mapped_arrays
from remoteobj._wire.named import ByName
from remoteobj._wire.serialize import CarefulPickler
from remoteobj._wire.tensors import tensor_class
from remoteobj._wire.views import (
    is_array,
    is_from_multiprocessing,
    is_shared_memory,
    is_torchs,
    owner_of,
)

FORK_ADVICE = 'pass backend=ProcessBackend(start="fork") to share it with local workers'


class InheritedFd:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return os.dup(self._fd)  # Each object that is unpickled may close its own.


class SharedFds:
    """The descriptors that workers must inherit. To `multiprocessing`, it looks like a `Popen`."""

    DupFd = InheritedFd

    def __init__(self) -> None:
        self.by_original: dict[int, int] = {}

    def duplicate_for_child(self, fd: int) -> int:
        if fd in self.by_original.values():
            return fd
        if fd not in self.by_original:  # Copies of our own, for workers that are started later.
            self.by_original[fd] = os.dup(fd)
        return self.by_original[fd]

    def close(self) -> None:
        while self.by_original:
            os.close(self.by_original.popitem()[1])


@contextmanager
def spawning(fds: SharedFds | None) -> Iterator[None]:
    context = sys.modules.get("multiprocessing.context")
    if context is None or fds is None:
        yield
        return
    context.set_spawning_popen(fds)
    try:
        yield
    finally:
        context.set_spawning_popen(None)


class FactoryPickler(CarefulPickler):
    """It shares shared memory, or refuses it. Without `fds`, workers inherit no descriptors."""

    fds: SharedFds | None = None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ByName:
            self.modules.add(value.module)
        reduction = sys.modules.get("multiprocessing.reduction")
        reducers = reduction.ForkingPickler._extra_reducers if reduction else {}
        if self.fds and type(value) in reducers and _is_shared(value):
            return reducers[type(value)](value)
        return self._reduce_view(value) or super().reducer_override(value)

    def _reduce_view(self, value: Any) -> Any:
        """`None` unless the value looks at shared memory."""
        inherit = self.fds.duplicate_for_child if self.fds else None
        if _has_foreign_memory(value):
            return mapped_arrays.reduce_foreign_tensor(value, inherit)
        owner = owner_of(value)
        if not is_array(value, or_subclass=True):
            if is_shared_memory(value) and not is_from_multiprocessing(value):
                raise mapped_arrays.refusal(f"a {type(value).__name__} over shared memory")
            return None
        if self.fds and is_array(value) and is_from_multiprocessing(owner):
            # `multiprocessing` can share this memory on every system that has descriptors.
            numpy = sys.modules["numpy"]
            offset = value.ctypes.data - numpy.frombuffer(owner, "B").ctypes.data
            return numpy.ndarray, (value.shape, value.dtype, owner, offset, value.strides)
        if type(owner) is mmap.mmap or is_shared_memory(owner) or _has_foreign_memory(owner):
            return mapped_arrays.reduce_array(value, inherit)
        return None


def _has_foreign_memory(value: Any) -> bool:
    """Whether it is a tensor over memory that torch knows nothing about."""
    tensor = tensor_class()
    if not isinstance(tensor, type) or not issubclass(type(value), tensor):
        return False
    if not value.is_cpu or value.layout is not sys.modules["torch"].strided:
        return False
    return not value.is_shared() and not value.untyped_storage().resizable()


def _is_shared(value: Any) -> bool:
    """Whether `multiprocessing`'s reduction for its type is meant for this value."""
    if is_torchs(value) or hasattr(type(value), "_b_base_"):
        return is_shared_memory(value)  # That of torch would make any tensor shared.
    return type(value).__module__ not in ("builtins", "functools")
