"""What becomes of a process that the user's code forks from a worker.

The fork has a copy of the worker's stack. If it went back into our code, it would step the other
envs again, write to the memory that the caller reads, and close the object. Our code calls the
user's in many places, some of them in C, and a check at each would slow every call. So the fork
alone is traced, and ends as soon as it leaves the user's code.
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

_forking_thread = threading.local()


@cache  # A fork inherits the hooks, so once is enough.
def watch() -> None:
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_set_up_fork
    )


def _block_signals() -> None:
    """Or a `terminate()` that comes right after the fork would be lost on the worker's handler."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, job_signals.outlasted())


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _set_up_fork() -> None:
    try:
        forker = sys._getframe().f_back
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
        sys.settrace(lambda *_: None)  # A frame's own function is called only while there is one.


def _end_at_result(frame: FrameType, event: str, value: Any) -> Any:
    """The step loop in C would store a result before any frame of ours runs again."""
    if event == "return" and value is not None:  # It is `None` for an exception too.
        _end(0)
    return _end_at_result


def _end_at_any_event(frame: FrameType, event: str, value: Any) -> NoReturn:
    _end(_exit_code(value[1]) if event == "exception" else 0)


def _exit_code(error: BaseException) -> int:
    if isinstance(error, StopIteration):  # A coroutine has returned.
        return 0
    if isinstance(error, SystemExit) and error.code is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code % 256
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
