"""The caller's handle on a supervisor process: sending it control messages, and ending it."""

from __future__ import annotations

import errno
import os
import select
import signal
import socket
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, sleep

from remoteobj._backends.posix import control

_EXIT_SECONDS = 1.5  # Closing waits this long twice, and then kills the supervisor.
_LONGEST_TIMEOUT_SECONDS = 1e6  # A socket cannot take an infinite timeout.
_RETRY_SECONDS = 0.001
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

# Starts a supervisor and returns its pid. It is given the caller's end of the control socket, and
# then the supervisor's end.
StartSupervisor = Callable[[socket.socket, socket.socket], int]


class SupervisorHandle:
    """Starts a supervisor, which has `start_timeout` seconds to take each control message."""

    def __init__(self, start: StartSupervisor, start_timeout: float) -> None:
        self._socket, supervisors_end = control.socket_pair()
        try:
            with supervisors_end:
                self.pid = start(self._socket, supervisors_end)
        except BaseException:
            self._socket.close()
            raise
        self.timeout = min(start_timeout, _LONGEST_TIMEOUT_SECONDS)
        self._socket.settimeout(self.timeout)

    def is_closed(self) -> bool:
        """Whether this process has closed its end of the control socket."""
        return self._socket.fileno() < 0

    def send(
        self, action: control.Action, serial: int, argument: int = 0, fds: Sequence[int] = ()
    ) -> bool:
        """Send a control message with `fds`. Return whether the supervisor was there to take it."""
        message = control.MESSAGE.pack(action, serial, argument)
        ancillary = []
        if fds:
            ancillary.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)))
        give_up = monotonic() + self.timeout
        while True:
            try:
                self._socket.sendmsg([message], ancillary, _NO_SIGPIPE)
                return True
            except (ConnectionError, TimeoutError):
                return False
            except OSError as error:
                # By EMSGSIZE, macOS says that it has no room for the descriptors yet.
                if error.errno != errno.EMSGSIZE or monotonic() > give_up:
                    raise
            sleep(_RETRY_SECONDS)

    def has_ended(self, seconds: float = 0.0) -> bool:
        """Whether the supervisor has ended, after waiting up to `seconds` for that."""
        if self.is_closed():
            return True
        # The supervisor never writes, so the socket becomes readable only at its end.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def close(self) -> None:
        """Have the supervisor end its workers and exit, and reap it."""
        if self.is_closed():
            return
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            self.has_ended(_EXIT_SECONDS)
        finally:  # Ctrl-C: if the wait above is interrupted, the supervisor must still be reaped.
            if not self.has_ended(_EXIT_SECONDS):
                os.kill(self.pid, signal.SIGKILL)
            with self._socket, suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
                os.waitpid(self.pid, 0)

    def release(self) -> None:
        """Close this process's end of the control socket, without waiting for the supervisor."""
        self._socket.close()
