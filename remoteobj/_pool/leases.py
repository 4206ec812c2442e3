"""A *lease* gives one thread or task a replica to itself, for the length of a `with` block.

Other calls and broadcasts wait until the lease ends. If the lease's holder is itself waiting for
them, that would be a deadlock. This file tells such cases apart, so that they can raise an error.
"""

import asyncio
import threading
import weakref
from typing import Any

from remoteobj._workers.worker import Call, Worker


class LeaseRequest(Call):
    """Asks for a lease, and then stands for it. Once it is done, its `worker` is leased.

    It is never sent. It is a `Call` so that it can wait in the backlog, and be waited for.
    """

    def __init__(self, worker: Worker, owner: object) -> None:
        super().__init__(worker, "call", "lease")
        # Ctrl-C: it can keep a `with` block from ending its lease. So the lease also ends when the
        # context manager, which is the owner, is garbage.
        self.owner = weakref.ref(owner)
        self._thread = threading.get_ident()
        self._task = _current_task()

    def is_held_here(self, is_blocking: bool) -> bool:
        """Return whether the holder cannot go on until the running code has finished its wait."""
        if is_blocking:
            return self._thread == threading.get_ident()
        return _waits_for(self._task, _current_task())

    def is_held_by_waiter(self, is_blocking: bool) -> bool:
        """Like `is_held_here`, but a task that merely awaits the running task does not count."""
        if is_blocking:
            return self._thread == threading.get_ident()
        return self._task is _current_task()

    def is_held_by_other_task_of_this_thread(self) -> bool:
        """Return whether the holder is an unrelated task, which a blocking wait would stop."""
        task = _current_task()
        if self._thread != threading.get_ident() or task is None or self._task is None:
            return False
        return not _waits_for(self._task, task)


def _current_task() -> "asyncio.Task[Any] | None":
    if asyncio._get_running_loop() is None:
        return None
    return asyncio.current_task()


def _waits_for(waiter: object, task: object) -> bool:
    """Return whether `waiter` is `task`, or awaits it, either directly or through `gather`."""
    if waiter is task:
        return True
    # asyncio has no public way to ask what a task or a `gather` is waiting for.
    awaited = [getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ())]
    return any(each is not None and _waits_for(each, task) for each in awaited)
