"""What the caller, the supervisor and the workers agree on."""

import errno
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from typing import Any

from remoteobj._wire.shm import REGION_BYTES, SharedFile, ShmRegion

# Orders to the supervisor: what to do, a ticket that is unique to one process, its index.
ORDER = struct.Struct("<QQQ")
START, INTERRUPT, KILL = range(3)

# The supervisor answers in a table at the start of the transfer file: the caller can read it at
# any time, from any thread. An entry holds pid, whether it ended, and exit code; or, with no pid,
# why it could not start.
_STATUS = struct.Struct("<iiq")


def write_status(file: SharedFile, ticket: int, pid: int, code: int | None = None) -> None:
    os.pwrite(file.fd, _STATUS.pack(pid, code is not None, code or 0), _status_offset(ticket))


def read_status(file: SharedFile, ticket: int) -> tuple[int, int | None]:
    entry = os.pread(file.fd, _STATUS.size, _status_offset(ticket))
    pid, ended, code = _STATUS.unpack(entry.ljust(_STATUS.size, b"\0"))
    return pid, code if ended else None


def claim_pid(file: SharedFile) -> None:
    """Hold a lock that no fork inherits, until this process ends or closes a copy of the file."""
    import fcntl  # Windows lacks it, and can still use `SyncBatch`.

    with suppress(OSError):
        fcntl.lockf(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, os.getpid())


def is_living_worker(file: SharedFile, pid: int) -> bool:
    """Whether `pid` is surely still a worker's, and not that of a stranger who has got it since."""
    import fcntl

    try:
        fcntl.lockf(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, pid)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    fcntl.lockf(file.fd, fcntl.LOCK_UN, 1, pid)
    return False


def _status_offset(ticket: int) -> int:
    return ticket * _STATUS.size % REGION_BYTES


def regions(file: SharedFile, index: int) -> tuple[ShmRegion, ShmRegion]:
    """The regions to and from worker `index`. They follow the table in the sparse transfer file."""
    reused = (1 if index else 16) * 2**20  # A proxy has one worker, and a batch may have hundreds.
    return ShmRegion(file, 2 * index + 1, reused), ShmRegion(file, 2 * index + 2, reused)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair()
    for end in first, second:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return first, second


def spawn(module: str, arguments: list[Any], fds: list[int], **options: Any) -> int:
    """Run `module.main(*arguments)` in a new interpreter that imports as this one does."""
    code = (
        "import sys, json; sys.path[:], sys.argv[:], arguments = json.loads(sys.argv[1]); "
        f"import {module} as module; module.main(*arguments)"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    state = json.dumps([list(map(str, sys.path)), list(map(str, sys.argv[:1])), arguments])
    # -P: a `json.py` in the working folder must not stand in for the real one.
    command = [sys.executable, *flags, "-P", "-c", code, state]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        # The child inherits this, or `stty tostop` would stop it if it printed while starting.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, **options)
        process.returncode = 0  # We reap it by pid; Popen must neither try nor warn.
        return process.pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            continue
