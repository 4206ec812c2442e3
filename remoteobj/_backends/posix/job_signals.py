"""Lets workers survive the signals that a scheduler, such as Slurm, sends to warn of the end.

A scheduler sends these signals to every process in its job. A caller that handles one still needs
its workers afterwards, to finish its step and save. So the supervisor and the workers *outlast*
each such signal that the caller had a handler for when it launched them. They do that with a
handler that does nothing, because the programs that an env starts would inherit `SIG_IGN`. A new
process is started with the signals blocked, until it has installed that handler.
"""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager

ALL = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def handled() -> list[int]:
    """The schedulers' signals for which this process has a handler."""
    return [int(number) for number in ALL if callable(signal.getsignal(number))]


@contextmanager
def blocked(numbers: Collection[int]) -> Iterator[None]:
    """Block signals in this thread, and in the processes that it starts meanwhile."""
    # Ctrl-C: the mask is read before it is changed, so that it can always be restored.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def outlast(numbers: Collection[int]) -> None:
    """Make this process survive these signals, and then unblock them."""
    for number in numbers:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # Compiled code may not expect a read to be cut short.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def outlasted() -> list[int]:
    """The signals that this process outlasts, except any that the user's code now handles."""
    return [number for number in ALL if signal.getsignal(number) is _do_nothing]


def _do_nothing(*_: object) -> None:
    pass
