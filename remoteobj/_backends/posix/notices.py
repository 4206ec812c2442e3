"""Carries log records and warnings from workers to their caller, ahead of any reply."""

from __future__ import annotations

import os
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress

from remoteobj._backends.posix import control

_TICKET = struct.Struct("<Q")  # Ahead of each notice.
_LARGEST_NOTICE = 2**18  # More than the socket takes.


def send_notice(fd: int, ticket: int, notice: bytes) -> bool:
    try:
        os.write(fd, _TICKET.pack(ticket) + notice)
    except OSError:
        return False
    return True


class Notices:
    """The one socket on which all workers send their log records and warnings."""

    def __init__(self) -> None:
        self._reader, self.writer = control.socket_pair(socket.SOCK_DGRAM)
        self.writer.setblocking(False)
        self._by_ticket: dict[int, list[bytes]] = {}
        self._lock = threading.RLock()

    def take(self, ticket: int) -> Sequence[bytes]:
        with self._lock:
            with suppress(OSError):
                for _ in range(4096):  # A flood must not keep us here.
                    data = self._reader.recv(_LARGEST_NOTICE, socket.MSG_DONTWAIT)
                    (sender,) = _TICKET.unpack_from(data)
                    waiting = self._by_ticket.setdefault(sender, [])
                    if len(waiting) < 10_000:  # Of a worker that nobody has asked for long.
                        waiting.append(data[_TICKET.size :])
            return self._by_ticket.pop(ticket, ())

    def close(self) -> None:
        self._lock = threading.RLock()  # In a fork, whoever held it is not here.
        self._reader.close()
        self.writer.close()
