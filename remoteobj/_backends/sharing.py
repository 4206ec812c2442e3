"""Things in a factory that stand for shared memory, locks or pipes, and must not become copies.

They are pickled by `multiprocessing`'s own reductions, as if it were spawning the worker.
"""

import logging
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from remoteobj._wire.serialize import CarefulPickler, is_array

FORK_ADVICE = 'pass backend=ProcessBackend(start="fork") to share it with local workers'

log = logging.getLogger("remoteobj")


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
    """Without `can_share`, the workers are not on this machine."""

    can_share = False
    has_copied_shared_memory = False

    def reducer_override(self, value: Any) -> Any:
        reduction = sys.modules.get("multiprocessing.reduction")
        reducers = reduction.ForkingPickler._extra_reducers if reduction else {}
        if self.can_share and type(value) in reducers and _is_shared(value):
            return reducers[type(value)](value)
        if _is_memory_view(value) and value.flags.writeable:
            owner = _owner_of(value)
            if self.can_share and hasattr(owner, "_wrapper"):
                array = sys.modules["numpy"]
                offset = value.ctypes.data - array.frombuffer(owner, "B").ctypes.data
                return array.ndarray, (value.shape, value.dtype, owner, offset, value.strides)
            self.has_copied_shared_memory |= _is_shared_memory(owner)
        elif type(value) in reducers:
            self.has_copied_shared_memory |= _is_shared_memory(value)
        return super().reducer_override(value)


def warn_of_copy(name: str) -> None:
    log.warning(
        "the %s holds an array over shared memory, and each worker gets a copy of it, which later "
        "writes do not reach. Open it inside the %s, or %s",
        *(name, name, FORK_ADVICE),
    )


def _is_memory_view(value: Any) -> bool:
    return is_array(value, or_subclass=True) and value.base is not None


def _is_shared(value: Any) -> bool:
    """Whether `multiprocessing`'s reduction for its type is meant for this value."""
    if hasattr(value, "is_shared") or type(value).__module__.startswith("torch"):
        return _is_shared_memory(value)  # That of torch would make any tensor shared.
    if hasattr(value, "_b_base_"):  # A ctypes object.
        return hasattr(value, "_wrapper")
    return type(value).__module__ not in ("builtins", "functools")


def _is_shared_memory(value: Any) -> bool:
    if type(value).__module__.startswith("torch"):
        return hasattr(value, "is_shared") and value.device.type == "cpu" and value.is_shared()
    return isinstance(value, mmap.mmap) or hasattr(value, "_wrapper")


def _owner_of(array: Any) -> Any:
    """The object whose memory an array looks at."""
    while True:
        if isinstance(array, memoryview):
            array = array.obj
        elif _is_memory_view(array):
            array = array.base
        else:
            return array
