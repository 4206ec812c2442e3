"""Helpers for making a supervisor or a worker, as a new interpreter or by a fork."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from typing import Any, NamedTuple

from remoteobj._backends.interpreter import Interpreter
from remoteobj._backends.posix import job_signals
from remoteobj._system.descriptors import nameless_file
from remoteobj._system.platform import on_linux

STDERR_FD = 2


class Program(NamedTuple):
    """A call of `module.main(*arguments)` in a new interpreter."""

    interpreter: Interpreter
    module: str
    arguments: list[Any]

    def command(self) -> tuple[list[str], int]:
        """Return the command line, and the descriptor of the start data, which it must inherit."""
        fd = nameless_file()
        os.pwrite(fd, self.interpreter.start_data(self.arguments), 0)
        read_data = f"with open({fd}, 'rb') as file: data = file.read()"
        return [self.interpreter.executable, *self.interpreter.command(self.module, read_data)], fd


def spawn(program: Program, fds: list[int], blocked: list[int], **options: Any) -> int:
    """Start `program` in a process group of its own, and return its pid.

    It inherits `fds`, and begins with the signals in `blocked` blocked. `options` are for `Popen`.
    """
    import subprocess  # Imported here, because most workers start without it.

    command, start_data_fd = program.command()
    if sys.version_info >= (3, 11):
        options["process_group"] = 0
    else:
        options["preexec_fn"] = os.setpgrp
    try:
        # Under `stty tostop`, SIGTTOU would stop the child if it printed while starting.
        with job_signals.blocked([signal.SIGTTOU, *blocked]):
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[start_data_fd, *fds], **options
            )
            process.returncode = 0  # We reap the child by its pid. Popen must neither try nor warn.
        return process.pid
    finally:
        os.close(start_data_fd)


def can_inspect_processes() -> bool:
    """Whether Linux's /proc is there, which a sandbox may lack.

    Copying a worker and preloading its imports both use /proc to check that a fork is safe.
    """
    if not on_linux():
        return False
    try:
        return bool(os.listdir("/proc/self/fd"))
    except OSError:
        return False


def show_traceback() -> None:
    """Print the current exception, in a fork that is about to exit.

    This bypasses `sys.stderr`, which may be an object that works only in the caller.
    """
    os.write(STDERR_FD, traceback.format_exc().encode(errors="replace"))
