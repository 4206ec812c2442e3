"""What the caller tells the supervisor, and what the supervisor gives to each new worker.

The caller sends *control messages* of a fixed size over a socket. The supervisor never writes to
that socket. It answers in the transfer file, which any thread of the caller can read at any time.
"""

from __future__ import annotations

import signal
import socket
import struct
from enum import IntEnum
from typing import NamedTuple


class Action(IntEnum):
    """What a control message asks the supervisor to do."""

    START = 0  # Start a worker. The worker's ends of its two pipes come with the message.
    EXPECT_COPY = 1  # Keep those pipes for a worker that another worker is about to fork.
    INTERRUPT = 2  # Make a worker drop what it is doing, close its object and end.
    ABORT = 3  # Make a worker write its Python stack and die.
    KILL = 4  # Kill a worker and its process group.
    KILL_SOON = 5  # Kill a process that a worker started, if it outlives the SIGINT that it got.


# A control message holds an `Action`, a worker's serial number, and an argument. The argument is
# the worker's index for START and EXPECT_COPY, and the process's pid for KILL_SOON.
MESSAGE = struct.Struct("<QQQ")
# A new copy of a worker sends its serial number and its pid, to get its pipes from the supervisor.
ADOPTION = struct.Struct("<QQ")

SIGNALS = {
    # Schedulers send SIGTERM, SIGUSR1 and SIGUSR2, and a JVM takes SIGUSR2. SIGIO is hardly used.
    Action.INTERRUPT: signal.SIGIO,
    # The default action of SIGVTALRM ends a process without leaving a core file.
    Action.ABORT: signal.SIGVTALRM,
    Action.KILL: signal.SIGKILL,
}
CANCEL_SIGNAL = signal.SIGURG  # Ignored by default, so it harms no process that is not ready.


class Address(NamedTuple):
    """The identity of one worker, and its ends of its pipes."""

    worker_index: int
    serial: int
    requests: int  # The descriptor from which it reads commands.
    replies: int  # The descriptor to which it writes replies.


class GroupInfo(NamedTuple):
    """What the supervisor and all the workers of a group are given. Most fields are descriptors."""

    has_enough_cores: bool
    transfer: int  # See `transfer_file.py`.
    memory: int  # The file of `Launcher.memory`.
    notices: int  # See `_logs/notice_file.py`.
    doorbell: list[int]  # The descriptors of `Launcher.doorbell`, where the system has one.
    tracker: int | None  # The pipe to the caller's resource tracker, if workers can use one.
    block_list: int  # Takes the place of a resource tracker: see `shared_blocks.py`.
    shared: list[int]  # The descriptors that the factories refer to.
    folders: str | None  # The root of the workers' private working folders, if they have any.
    outlasted_signals: list[int]  # See `job_signals.py`.

    def fds(self) -> list[int]:
        """All the descriptors, which a new process must inherit."""
        fds = [self.transfer, self.memory, self.notices, *self.doorbell, self.block_list]
        if self.tracker is not None:
            fds.append(self.tracker)
        return fds + self.shared


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that block, whatever the user has given to `setdefaulttimeout`."""
    first, second = socket.socketpair(type=kind)
    for end in first, second:
        end.setblocking(True)
    return first, second
