"""Keeps a process that the user's code forks from a worker out of the worker's own code.

The fork has a copy of the worker's stack. If it returned into our code, it would step the other
envs again, write to the memory that the caller reads, and close the object. Our code calls the
user's code in many places, some of them in C, and a check at each place would slow every call. So
only the fork pays: it is given a trace function, which ends it as soon as it leaves the user's
code.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from functools import cache
from types import FrameType
from typing import Any, NoReturn

from remoteobj._backends.posix import job_signals
from remoteobj._system import buffers

_CALLERS_OF_USERS_CODE = "remoteobj._host.", "remoteobj._envs."

_forking_thread = threading.local()  # Keeps the thread's signal mask during a fork.


@cache  # A fork inherits the hooks, so once is enough.
def watch() -> None:
    """Install the hooks that run at each later fork of this process."""
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_set_up_fork
    )


def _block_signals() -> None:
    """Keep a `terminate()` right after the fork from reaching the handler that does nothing."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, job_signals.outlasted())


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _set_up_fork() -> None:
    """Runs in each new fork. If the user's code made the fork, prepare for its end."""
    try:
        forker = sys._getframe().f_back  # The frame that called `fork`.
        if forker and _is_ours(forker) and not _module(forker).startswith(_CALLERS_OF_USERS_CODE):
            return  # This is a new worker, a copy or a supervisor.
        for number in job_signals.outlasted():
            signal.signal(number, signal.SIG_DFL)
        # A child of `multiprocessing` never returns, and tracing would only slow it.
        if forker and not _module(forker).endswith(".popen_fork"):
            _end_on_leaving_users_code(forker)
    finally:
        _unblock_signals()


def _end_on_leaving_users_code(forker: FrameType) -> None:
    """Trace the two frames between which our code called the user's."""
    users_frame = None
    our_frame = forker
    while not _is_ours(our_frame):
        if our_frame.f_back is None:
            return  # A thread of the user's has forked, and the fork ends with that thread.
        users_frame = our_frame
        our_frame = our_frame.f_back
    gc.freeze()  # So that only the files which the fork opens are flushed at its end.
    our_frame.f_trace = _end_at_any_event
    if users_frame:
        users_frame.f_trace = _end_at_result
    if sys.gettrace() is None:
        # Python calls a frame's trace function only while the thread has one too.
        sys.settrace(lambda *_: None)


def _end_at_result(frame: FrameType, event: str, value: Any) -> Any:
    """Traces the user's frame, whose result the C loop would store before our frame ran again."""
    # For an exception the value is `None` too. That case is left to `_end_at_any_event`.
    if event == "return" and value is not None:
        _end(0)
    return _end_at_result


def _end_at_any_event(frame: FrameType, event: str, value: Any) -> NoReturn:
    """Traces our frame, in which any event means that the user's code has been left."""
    if event == "exception":
        _, error, _ = value
        _end(_exit_code(error))
    _end(0)


def _exit_code(error: BaseException) -> int:
    """The exit code of a program that ends with `error`."""
    if isinstance(error, StopIteration):  # A coroutine has returned.
        return 0
    if isinstance(error, SystemExit) and error.code is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code % 256  # An exit code has one byte.
    return 1


def _end(code: int) -> NoReturn:
    try:
        buffers.flush_files()
    finally:
        os._exit(code)


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).startswith("remoteobj.")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
