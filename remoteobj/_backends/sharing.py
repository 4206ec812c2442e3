"""Things in a factory that stand for shared memory, locks or pipes, and must not become copies.

They are pickled by `multiprocessing`'s own reductions, as if it were spawning the worker.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from remoteobj._wire.named import ByName
from remoteobj._wire.serialize import CarefulPickler
from remoteobj._wire.views import (
    is_array,
    is_from_multiprocessing,
    is_shared_memory,
    is_torchs,
    owner_of,
)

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
        if type(value) is ByName:
            self.modules.add(value.module)
        reduction = sys.modules.get("multiprocessing.reduction")
        reducers = reduction.ForkingPickler._extra_reducers if reduction else {}
        if self.can_share and type(value) in reducers and _is_shared(value):
            return reducers[type(value)](value)
        if is_array(value) and self.can_share and is_from_multiprocessing(owner := owner_of(value)):
            numpy = sys.modules["numpy"]
            offset = value.ctypes.data - numpy.frombuffer(owner, "B").ctypes.data
            return numpy.ndarray, (value.shape, value.dtype, owner, offset, value.strides)
        self.has_copied_shared_memory |= is_shared_memory(value)
        return super().reducer_override(value)


def warn_of_copy(name: str, advice: str) -> None:
    log.warning(
        "the %s holds an array over shared memory, and each worker gets a copy of it, which later "
        "writes do not reach. Open it inside the %s%s",
        *(name, name, advice),
    )


def _is_shared(value: Any) -> bool:
    """Whether `multiprocessing`'s reduction for its type is meant for this value."""
    if is_torchs(value) or hasattr(type(value), "_b_base_"):
        return is_shared_memory(value)  # That of torch would make any tensor shared.
    return type(value).__module__ not in ("builtins", "functools")
