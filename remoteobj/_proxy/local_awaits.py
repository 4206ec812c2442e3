"""Awaiting a live coroutine of an object in this process, without blocking the caller's loop.

The object's coroutines run on the object's own event loop, and a command to an object in this
process returns only when its coroutine has ended. So the command is sent from another thread, which
leaves the awaiting task free to cancel it.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import cast

from remoteobj._system.locks import new_lock
from remoteobj._workers.connection import LocalConnection
from remoteobj._workers.worker import Call, Worker

_RETRY_SECONDS = 0.005


async def submit_in_thread(worker: Worker, submit: Callable[[], Call], may_cancel: bool) -> Call:
    """Run `submit` in the object's awaiting thread, and return its call, which is then done.

    With `may_cancel`, cancelling the task cancels the object's coroutine, and waits for its end.
    """
    connection = cast(LocalConnection, worker.connection)
    if connection.awaiting_thread is None:
        # A single thread keeps the commands in order.
        connection.awaiting_thread = ThreadPoolExecutor(max_workers=1)
    is_running = threading.Event()  # Set while the object runs this command and no other.
    # While this lock is held, the object cannot go on to another command, which a cancel would hit.
    guard = new_lock()

    def submit_alone() -> Call:
        with worker.mutex.lock:
            try:
                is_running.set()
                return submit()
            finally:
                with guard:
                    is_running.clear()

    submission = connection.awaiting_thread.submit(copy_context().run, submit_alone)
    try:
        return await asyncio.shield(asyncio.wrap_future(submission))
    except asyncio.CancelledError:
        if not may_cancel:
            raise
        if submission.cancel():  # The thread had not begun it.
            raise
        # A cancel that comes before the coroutine has begun does nothing, so keep trying.
        while not submission.done():
            with guard:
                if is_running.is_set() and connection.host.loop:
                    connection.host.loop.cancel_soon(None, lambda: None)
            await asyncio.sleep(_RETRY_SECONDS)
        if submission.exception() is None:
            submission.result().mark_read()  # Its error is the cancel, which needs no logging.
        raise
