"""The signals that a scheduler sends to every process of a job, to warn it or to end it.

A caller that handles one needs its workers afterwards, to finish its step and save. So the
supervisor and the workers *outlast* each such signal that the caller handled when it launched them.
They do it with a handler that does nothing, because the programs that an env starts would inherit
`SIG_IGN`. A new process is started with the signals blocked, until it has that handler.
"""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager

ALL = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def handled() -> list[int]:
    """Those for which this process has a handler."""
    return [int(number) for number in ALL if callable(signal.getsignal(number))]


@contextmanager
def blocked(numbers: Collection[int]) -> Iterator[None]:
    """Hold signals back from this thread, and from the processes that it starts meanwhile."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def outlast(numbers: Collection[int]) -> None:
    for number in numbers:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # Compiled code may not expect a read to be cut short.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def outlasted() -> list[int]:
    """Those that this process outlasts, unless its object has taken them over since."""
    return [number for number in ALL if signal.getsignal(number) is _do_nothing]


def _do_nothing(*_: object) -> None:
    pass
