"""Locks that Ctrl-C cannot leave held. Make every lasting lock with these functions.

`with lock:` is safe on every supported Python but 3.14. That version may run a signal handler after
a built-in `__enter__` has returned, and before the block is protected (CPython's gh-148874). If the
handler raises, the lock is never released, and the next thread that needs it hangs.
"""

from __future__ import annotations

import sys
import threading
from typing import Any, TypeVar, cast

AnyLock = TypeVar("AnyLock")

_WITH_CAN_LEAK = sys.version_info[:2] == (3, 14)


def new_lock() -> threading.Lock:
    return interrupt_safe(threading.Lock())


def new_reentrant_lock() -> threading.RLock:
    return interrupt_safe(threading.RLock())


def interrupt_safe(lock: AnyLock) -> AnyLock:
    """Return `lock`, or a stand-in for it, that `with` always releases."""
    if _WITH_CAN_LEAK:
        return cast(AnyLock, _SafeLock(lock))
    return lock


class _SafeLock:
    """Python 3.14 runs no handler on the return from an `__enter__` that is written in Python."""

    # Ctrl-C: `__exit__` must stay the lock's own, since entering a Python function runs handlers.
    __slots__ = ("__exit__", "_acquisitions", "_at_fork_reinit", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        self.__exit__ = lock.__exit__
        self.acquire = lock.acquire
        self.release = lock.release
        self._at_fork_reinit = getattr(lock, "_at_fork_reinit", None)  # Windows has no forks.
        self._acquisitions = iter(lock.acquire, None)  # Each item acquires the lock once.

    def __enter__(self) -> None:
        # Ctrl-C: handlers run after a call of `acquire`, but not after a loop has taken an item.
        for _ in self._acquisitions:
            return
