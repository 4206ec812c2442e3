"""What the caller, the supervisor and the workers agree on."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, NamedTuple

from remoteobj._backends.interpreter import Interpreter
from remoteobj._backends.posix import job_signals
from remoteobj._host import cancels
from remoteobj._system.descriptors import nameless_file
from remoteobj._system.platform import on_linux
from remoteobj._wire.shm import OFFSET_UNIT, REGION_BYTES, SharedFile, ShmRegion

# Orders to the supervisor: what to do, a ticket that is unique to one process, and its index,
# which is its place in the transfer file. EXPECT is START for a worker that another will fork.
ORDER = struct.Struct("<QQQ")
START, EXPECT, INTERRUPT, ABORT, KILL = range(5)
KILL_SOON = 5  # In place of the index, this has the pid of a process that has been interrupted.
ADOPTION = struct.Struct("<QQ")  # From such a fork: its ticket and its pid.
# Schedulers send SIGTERM, SIGUSR1 and SIGUSR2, and a JVM takes SIGUSR2, but SIGIO is hardly used.
# At SIGVTALRM a worker writes its stack, and then dies with no core file.
SIGNALS = {INTERRUPT: signal.SIGIO, ABORT: signal.SIGVTALRM, KILL: signal.SIGKILL}
CANCEL_SIGNAL = signal.SIGURG  # Ignored by default, so it harms no process that is not ready.
TICK_SECONDS = 0.25

# The supervisor answers at the start of the transfer file, which the caller can read at any time,
# from any thread. Its clock comes first, and then a table. An entry holds pid, whether it ended,
# and exit code; or, with no pid, why it could not start.
_CLOCK, _STATUS = struct.Struct("<ddd"), struct.Struct("<iiq")
_NUMBER = struct.Struct("Q")
_ENTRY_BYTES, _STACK_BYTES, _MOST_CANCELS = 64, 16 * 1024, 2**20


class Address(NamedTuple):
    """What one worker is given."""

    place: int  # Its index.
    ticket: int
    requests: int
    replies: int


class GroupInfo(NamedTuple):
    """What all the workers of a group are given: mostly descriptors."""

    has_enough_cores: bool
    transfer: int
    memory: int
    notices: int
    doorbell: list[int]  # Empty where the system has none.
    tracker: int | None  # That of `multiprocessing`'s resource tracker, if the caller has one.
    ledger: int  # For want of a tracker: see `shared_blocks.py`.
    shared: list[int]  # Those that the factories refer to.
    folders: str | None  # The root of their working folders, if each has its own.
    outlasted_signals: list[int]  # See `job_signals.py`.

    def fds(self) -> list[int]:
        tracker = [self.ledger] if self.tracker is None else [self.ledger, self.tracker]
        return [self.transfer, self.memory, self.notices, *self.doorbell, *tracker, *self.shared]


class Clock(NamedTuple):
    """The supervisor ticks regularly, so a long gap shows that the whole job was suspended."""

    ticked: float = 0.0
    paused: float = 0.0  # In all.
    resumed: float = 0.0

    def is_late(self) -> bool:
        return self.ticked > 0 and monotonic() - self.ticked > 1.5 * TICK_SECONDS

    def tick(self) -> Clock:
        is_late, now = self.is_late(), monotonic()
        if is_late:
            return Clock(now, self.paused + now - self.ticked, resumed=now)
        return self._replace(ticked=now)


class Pauses:
    """Tells for how long the whole job has been suspended, and counts no pause twice."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._counted = read_clock(file).paused

    def seconds_since(self, start: float) -> float:
        give_up = monotonic() + 2 * TICK_SECONDS
        while (clock := read_clock(self._file)).is_late() and monotonic() < give_up:
            sleep(0.01)  # We may have been resumed before the supervisor.
        new = clock.paused - self._counted
        self._counted = clock.paused
        return max(0, min(new, clock.resumed - start))


def write_clock(file: SharedFile, clock: Clock) -> None:
    os.pwrite(file.fd, _CLOCK.pack(*clock), 0)


def read_clock(file: SharedFile) -> Clock:
    return Clock(*_CLOCK.unpack(os.pread(file.fd, _CLOCK.size, 0).ljust(_CLOCK.size, b"\0")))


def write_status(file: SharedFile, index: int, pid: int, code: int | None = None) -> None:
    os.pwrite(file.fd, _STATUS.pack(pid, code is not None, code or 0), _status_offset(index))


def read_status(file: SharedFile, index: int) -> tuple[int, int | None]:
    entry = os.pread(file.fd, _STATUS.size, _status_offset(index))
    pid, ended, code = _STATUS.unpack(entry.ljust(_STATUS.size, b"\0"))
    return pid, code if ended else None


def claim_pid(file: SharedFile) -> None:
    """Hold a lock that no fork inherits, until this process ends or closes a copy of the file."""
    with suppress(OSError):
        fcntl.lockf(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, os.getpid())


def is_living_worker(file: SharedFile, pid: int) -> bool:
    """Whether `pid` is surely still a worker's, and not that of a stranger who has got it since."""
    try:
        fcntl.lockf(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, pid)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    fcntl.lockf(file.fd, fcntl.LOCK_UN, 1, pid)
    return False


def _status_offset(index: int) -> int:
    return _ENTRY_BYTES * (1 + index)


def clear_entry(file: SharedFile, index: int) -> None:
    os.pwrite(file.fd, bytes(_ENTRY_BYTES), _status_offset(index))


def regions(file: SharedFile, index: int) -> tuple[ShmRegion, ShmRegion]:
    """The regions to and from worker `index`. They follow the table in the sparse transfer file."""
    reused = (1 if index else 16) * 2**20  # A proxy has one worker, and a batch may have hundreds.
    return ShmRegion(file, 3 * index + 1, reused), ShmRegion(file, 3 * index + 2, reused)


def stack_offset(index: int) -> int:
    """Where worker `index` writes its Python stack as it dies."""
    return (3 * index + 3) * REGION_BYTES


def cancel_writer(file: SharedFile, index: int) -> cancels.CancelWriter:
    def write(place: int, number: int) -> None:
        os.pwrite(file.fd, _NUMBER.pack(number), _cancel_offset(index, place))

    return cancels.CancelWriter(write, partial(_read_number, file, index), _MOST_CANCELS)


def cancel_reader(file: SharedFile, index: int) -> cancels.CancelReader:
    read = partial(_read_number, file, index)
    skip = (start := _cancel_offset(index, 0)) % OFFSET_UNIT
    page = mmap.mmap(file.fd, skip + cancels.FIRST_ID * _NUMBER.size, offset=start - skip)
    return cancels.CancelReader(memoryview(page)[skip:].cast("Q"), read, _MOST_CANCELS)


def _read_number(file: SharedFile, index: int, place: int) -> int:
    return int(*_NUMBER.unpack(os.pread(file.fd, _NUMBER.size, _cancel_offset(index, place))))


def _cancel_offset(index: int, place: int) -> int:
    """The counters follow the worker's status, and the ids its stack."""
    if place < cancels.FIRST_ID:
        return _status_offset(index) + _STATUS.size + place * _NUMBER.size
    return stack_offset(index) + _STACK_BYTES + place * _NUMBER.size


def take_stack(file: SharedFile, index: int) -> str:
    if text := os.pread(file.fd, _STACK_BYTES, stack_offset(index)).partition(b"\0")[0]:
        os.pwrite(file.fd, bytes(len(text)), stack_offset(index))
    lines = text.decode(errors="replace").partition("Extension modules")[0].splitlines()
    package = os.path.dirname(str(sys.modules["remoteobj"].__file__))
    unhelpful = f'  File "{package}{os.sep}', '  File "<string>"', "Fatal Python error"
    return "\n".join(line for line in lines if line and not line.startswith(unhelpful))


def can_inspect_processes() -> bool:
    """Copying a worker and sharing imports both need Linux's /proc, which a sandbox may lack."""
    if not on_linux():
        return False
    try:
        return bool(os.listdir("/proc/self/fd"))
    except OSError:
        return False


def show_traceback() -> None:
    """For a fork about to exit. The caller's `sys.stderr` may be one that only it can deliver."""
    os.write(2, traceback.format_exc().encode(errors="replace"))


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair(type=kind)
    for end in first, second:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return first, second


class Program(NamedTuple):
    """`module.main(*arguments)`, in a new interpreter."""

    interpreter: Interpreter
    module: str
    arguments: list[Any]

    def command(self) -> tuple[list[str], int]:
        """The command line, and a descriptor that it must inherit: that has no limit on size."""
        os.pwrite(fd := nameless_file(), self.interpreter.start_data(self.arguments), 0)
        read = f"with open({fd}, 'rb') as file: data = file.read()"
        return [self.interpreter.executable, *self.interpreter.command(self.module, read)], fd


def spawn(program: Program, fds: list[int], blocked: list[int], **options: Any) -> int:
    """The new process begins with the `blocked` signals held back."""
    import subprocess  # Here, because most workers start without it.

    command, fd = program.command()
    options |= {"process_group": 0} if sys.version_info >= (3, 11) else {"preexec_fn": os.setpgrp}
    try:
        # With SIGTTOU, `stty tostop` would stop the child if it printed while starting.
        with job_signals.blocked([signal.SIGTTOU, *blocked]):
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[fd, *fds], **options
            )
            process.returncode = 0  # We reap it by pid; Popen must neither try nor warn.
        return process.pid
    finally:
        os.close(fd)
