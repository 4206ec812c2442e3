"""Postpones Ctrl-C while the caller runs code that cannot survive an exception at any point.

The event loop of an async object in the caller needs this: an exception inside asyncio's own code
can lose a task.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferring_ctrl_c(defer: Callable[[BaseException, FrameType | None], bool]) -> Iterator[None]:
    """Within the block, offer to `defer` whatever the program's SIGINT handler raises.

    Args:
        defer: Gets the exception and the interrupted frame. It returns true if it will raise the
            exception later, and false if the exception is to be raised at once.
    """
    programs_handler = signal.getsignal(signal.SIGINT)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not callable(programs_handler) or not is_main_thread:  # Then Ctrl-C raises nothing here.
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            programs_handler(number, frame)
        except BaseException as error:
            if not defer(error, frame):
                raise

    try:
        # Ctrl-C: this is inside the `try`, or an interrupt just after it would leave our handler.
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # The block may have installed another.
            signal.signal(signal.SIGINT, programs_handler)
