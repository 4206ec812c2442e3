"""A worker process on Windows: answers commands until it is closed."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import atexit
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
from remoteobj._host.caller import ASIDE, CLOSING_PACKET
from remoteobj._host.cancels import FIRST_ID, CancelReader
from remoteobj._host.host import Host, Interrupted
from remoteobj._logs.capture import LogCapture
from remoteobj._system import buffers

MOST_CANCELS = 2**16


class Control:
    """What a caller tells its worker beside the commands. It sets `event` to be heard at once."""

    def __init__(self, name: str) -> None:
        numbers = memoryview(section(f"{name}-control", 8 * (1 + FIRST_ID + MOST_CANCELS))).cast(
            "Q"
        )
        self.must_close, self.cancels = numbers[:1], numbers[1:]
        self.event = Event(f"{name}-signal")


class _Relay:
    """A thread that turns the control's event into SIGINT: of all signals, only that ends a sleep.

    A real Ctrl-C never reaches a worker.
    """

    def __init__(self, control: Control, host: Host, caller: int) -> None:
        self._control, self._host, self._is_signalling = control, host, False
        self._caller = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, caller)
        control.event.process = self._caller
        host.follow(CancelReader(control.cancels, self._read_post, MOST_CANCELS))

    def start(self) -> None:
        signal.signal(signal.SIGINT, self._handle)
        threading.Thread(target=self._run, name="remoteobj", daemon=True).start()

    def _read_post(self, place: int) -> int:
        # The caller has settled its post, but our signal could still cut the next command short.
        while is_set(self._control.event) or self._is_signalling:
            sleep(0.0001)
        return self._control.cancels[place]

    def _run(self) -> None:
        while EventPoller().wait([self._control.event], (), None):
            if is_set(self._caller):
                os._exit(1)  # The caller died before it had put us in our job.
            self._is_signalling = True
            reset_event(self._control.event)
            signal.raise_signal(signal.SIGINT)
            self._is_signalling = False
            if loop := self._host.loop:  # Once any other loop has closed, no signal wakes it.
                loop.wake()

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if self._control.must_close[0]:
            self._host.heed_close(frame)
        self._host.heed_cancel(frame)


def main(name: str, caller: int) -> None:
    """Returns when all that is left to do is the interpreter's own exit."""
    # Or a crashed worker would live on behind a dialog.
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    channel, host = RingChannel(name, "worker", "caller"), Host(LogCapture())
    serving.flush_each_line()
    serving.open_debugger_at_breakpoints()
    with suppress(RuntimeError):  # There is no error output.
        faulthandler.enable()
    _Relay(Control(name), host, caller).start()
    try:
        try:
            serving.serve(channel, host, EventPoller())
        finally:
            host.finished = True
    except EOFError:
        serving.run_all([host.close, lambda: serving.limit_wait_for_children(must_hurry=False)])
    except Interrupted:
        channel.send(ASIDE, CLOSING_PACKET)
        children = partial(serving.limit_wait_for_children, must_hurry=True)
        serving.run_all([host.close, _join_threads, children])
        serving.run_all([atexit._run_exitfuncs, buffers.flush_files])
        os._exit(0)  # The interpreter would wait for the threads again.


def _join_threads() -> None:
    deadline = monotonic() + serving.STUCK_THREADS_SECONDS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, deadline - monotonic()))
