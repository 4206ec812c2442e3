"""Awaiting a live coroutine of an object in this process, without blocking the caller's loop.

The object's coroutines run on a loop of its own, and a command returns only when its coroutine has
ended. So the command is sent from another thread, which leaves the awaiting task free to cancel it.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import cast

from remoteobj._workers.connection import LocalConnection
from remoteobj._workers.worker import Call, Worker

_RETRY_SECONDS = 0.005


async def submit_in_thread(worker: Worker, submit: Callable[[], Call], may_cancel: bool) -> Call:
    """Return the call that `submit` makes, when it is done."""
    connection = cast(LocalConnection, worker.connection)
    if connection.awaiting_thread is None:
        connection.awaiting_thread = ThreadPoolExecutor(1)  # Just one keeps commands in order.
    is_running = threading.Event()
    guard = threading.Lock()  # While it is held, the object cannot go on to another command.

    def submit_alone() -> Call:
        with worker.mutex.lock:
            try:
                is_running.set()
                return submit()
            finally:
                with guard:
                    is_running.clear()

    job = connection.awaiting_thread.submit(copy_context().run, submit_alone)
    try:
        return await asyncio.shield(asyncio.wrap_future(job))
    except asyncio.CancelledError:
        if not may_cancel or job.cancel():
            raise
        while not job.done():  # A cancel that comes before the coroutine has begun does nothing.
            with guard:
                if is_running.is_set() and connection.host.loop:
                    connection.host.loop.cancel_soon(None, lambda: None)
            await asyncio.sleep(_RETRY_SECONDS)
        if job.exception() is None:
            job.result().mark_read()
        raise
