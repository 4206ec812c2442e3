"""The main program of a supervisor that is a new interpreter, as with the default `start="fresh"`.

The supervisor first imports the modules that all its workers need, so that they share that time and
memory. If those imports leave it unsafe to fork (see `preload.py`), it replaces itself with another
new interpreter, which tries less: first only the installed packages, and then nothing.
"""

from __future__ import annotations

import os
from typing import Any, NoReturn

from remoteobj._backends.interpreter import this_interpreter
from remoteobj._backends.posix import child, job_signals, user_forks
from remoteobj._backends.posix.control import GroupInfo
from remoteobj._backends.posix.spawning import Program, can_inspect_processes
from remoteobj._backends.posix.supervisor import Supervisor
from remoteobj._inherit import imports
from remoteobj._system import buffers, exiting
from remoteobj._system.platform import on_linux


def main(
    caller_pid: int, control_fd: int, group_fields: Any, modules: list[str], *failures: Any
) -> None:
    """Supervise. This returns only in a worker, whose interpreter then exits in the usual way.

    Args:
        caller_pid: The process that started this supervisor.
        control_fd: The supervisor's end of the control socket.
        group_fields: A `GroupInfo` as a plain tuple.
        modules: The modules to import before any worker is forked.
        failures: For each earlier attempt at that, an `imports.Unshared` as a plain tuple.
    """
    imports.unshared += [imports.Unshared(*fields) for fields in failures]
    group = GroupInfo(*group_fields)
    supervisor = Supervisor(caller_pid, control_fd, group)
    can_fork = on_linux()  # The system libraries of macOS do not survive a fork.
    if modules and can_inspect_processes():
        from remoteobj._backends.posix.preload import import_for_all

        user_forks.watch()
        # The imports may change these two, and a second attempt must begin without those changes.
        interpreter = this_interpreter()
        environ = dict(os.environ)
        problem = import_for_all(modules, supervisor.is_unwanted)
        if problem:
            # The fault is mostly in the user's own modules, but the time goes on the packages.
            next_modules = [] if failures else problem.packages
            unshared_count = problem.users_modules if next_modules else problem.all_modules
            failures += ((problem.reason, unshared_count),)
            arguments = [caller_pid, control_fd, group_fields, next_modules, *failures]
            _start_again(Program(interpreter, __name__, arguments), environ, control_fd, group)
    child.main(*supervisor.run(can_fork))


def _start_again(
    program: Program, environ: dict[str, str], control_fd: int, group: GroupInfo
) -> NoReturn:
    """Replace this process with `program`, which keeps the pid and the group's descriptors."""
    # `execve` runs no finalizers, so the temporary folders that the imports made would be left.
    exiting.run_finalizers()
    command, start_data_fd = program.command()
    for fd in start_data_fd, control_fd, *group.fds():
        os.set_inheritable(fd, True)
    buffers.flush_output()
    with job_signals.blocked(group.outlasted_signals):
        os.execve(command[0], command, environ)
