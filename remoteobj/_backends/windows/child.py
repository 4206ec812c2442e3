"""The main program of a worker on Windows, which answers commands until it is closed.

Windows has no signal that one process can send to another. So to cancel a command or to close the
worker, the caller writes its request to shared memory and sets an event. A thread in the worker
waits for that event, and raises a signal within the process.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import faulthandler
import msvcrt
import os
import signal
import threading
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from types import FrameType

from remoteobj._backends import serving
from remoteobj._backends.windows.channel import RingChannel, section
from remoteobj._backends.windows.waiting import Event, EventPoller, is_set, reset_event
from remoteobj._host.cancels import FIRST_ID, CancelReader
from remoteobj._host.code_runner import Interrupted
from remoteobj._host.host import Host
from remoteobj._host.protocol import CLOSING_PACKET, SIDE_ID
from remoteobj._logs.capture import LogCapture
from remoteobj._system import buffers, exiting

MOST_CANCELS = 2**16  # The size of the ring in `_host/cancels.py`.
_NUMBER_BYTES = 8
_RETRY_SECONDS = 0.0001


class Control:
    """The shared memory and the event by which a caller interrupts its worker.

    Both sides make this object, with the same `name`.
    """

    def __init__(self, name: str) -> None:
        size = _NUMBER_BYTES * (1 + FIRST_ID + MOST_CANCELS)
        numbers = memoryview(section(f"{name}-control", size)).cast("Q")
        self.must_close = numbers[:1]  # One number, which is 1 once the worker is to close.
        self.cancels = numbers[1:]  # The numbers that `_host/cancels.py` describes.
        self.event = Event(f"{name}-signal")  # Makes the worker look at both at once.


class _SignalRelay:
    """A thread that turns the control's event into SIGINT, the only signal that ends a sleep.

    SIGINT is free for this use, because a real Ctrl-C never reaches a worker.
    """

    def __init__(self, control: Control, host: Host, caller_pid: int) -> None:
        self._control = control
        self._host = host
        self._is_signalling = False  # True from the reset of the event until the signal is raised.
        self._caller = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, caller_pid)
        control.event.process = self._caller
        host.follow(CancelReader(control.cancels, self._read_request, MOST_CANCELS))

    def start(self) -> None:
        signal.signal(signal.SIGINT, self._handle)
        threading.Thread(target=self._run, name="remoteobj", daemon=True).start()

    def _read_request(self, place: int) -> int:
        # The caller has finished cancelling, but our signal may still be on its way. Wait for it,
        # or it could interrupt the next command.
        while is_set(self._control.event) or self._is_signalling:
            sleep(_RETRY_SECONDS)
        return self._control.cancels[place]

    def _run(self) -> None:
        while EventPoller().wait([self._control.event], (), None):
            if is_set(self._caller):
                os._exit(1)  # The caller died before it had put us in our Job Object.
            self._is_signalling = True
            reset_event(self._control.event)
            signal.raise_signal(signal.SIGINT)
            self._is_signalling = False
            loop = self._host.loop
            if loop:  # Once any other event loop has been closed, a signal no longer wakes ours.
                loop.wake()

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if self._control.must_close[0]:
            self._host.on_close_signal(frame)
        self._host.on_cancel_signal(frame)


def main(name: str, caller_pid: int) -> None:
    """Run the worker whose sections and events begin with `name`.

    This returns when all that is left to do is the interpreter's own exit.
    """
    # Without this, a crashed worker would live on behind an error dialog.
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    channel = RingChannel(name, ours="worker", theirs="caller")
    host = Host(LogCapture())
    serving.flush_each_line()
    serving.open_debugger_at_breakpoints()
    with suppress(RuntimeError):  # There is no error output.
        faulthandler.enable()
    _SignalRelay(Control(name), host, caller_pid).start()
    try:
        try:
            serving.serve(channel, host, EventPoller())
        finally:
            host.finished = True
    except EOFError:  # The usual end.
        limit_wait = partial(serving.limit_wait_for_children, must_hurry=False)
        serving.run_all([host.close, limit_wait])
    except Interrupted:  # A command was holding up the closing.
        channel.send(SIDE_ID, CLOSING_PACKET)
        limit_wait = partial(serving.limit_wait_for_children, must_hurry=True)
        serving.run_all([host.close, _join_threads, limit_wait])
        serving.run_all([exiting.run_exit_hooks, buffers.flush_files])
        os._exit(0)  # The interpreter would wait for the threads again.


def _join_threads() -> None:
    """Wait only briefly, because the interrupted command may have been stuck on these threads."""
    deadline = monotonic() + serving.STUCK_THREADS_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, deadline - monotonic()))
