"""Makes a supervisor by forking the caller, for `start="fork"`.

The workers are forks of that supervisor, so they inherit the factories, which need not be pickled.
They also inherit much that only the caller should have: its signal handlers, its log handlers and
its exit hooks. This module removes those.
"""

from __future__ import annotations

import atexit
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.posix import child, job_signals
from remoteobj._backends.posix.control import GroupInfo
from remoteobj._backends.posix.spawning import show_traceback
from remoteobj._backends.posix.supervisor import Supervisor
from remoteobj._inherit import seeding
from remoteobj._system import buffers, exiting
from remoteobj._system.root_seeds import Seeds
from remoteobj._wire import script
from remoteobj._wire.serialize import introduce
from remoteobj._workers.backend import Factory, exit_hooks

_STDIN_FD = 0

# Set in a forked supervisor, for its workers to inherit.
_inherited_factories: Sequence[Factory] = ()


def build_inherited(index: int, seeds: Seeds) -> Any:
    """In a worker: build the object of factory `index`. The caller sends a call of this."""
    seeding.seed_streams(seeds)
    return _inherited_factories[index]()


def fork_supervisor(
    factories: Sequence[Factory],
    options: LaunchOptions,
    describe_group: Callable[[Callable[[int], int]], GroupInfo],
    callers_end: socket.socket,
    supervisors_end: socket.socket,
) -> int:
    """Fork a supervisor, and return its pid.

    Args:
        factories: What the workers inherit, to build their objects with.
        options: The settings of the group.
        describe_group: Makes the `GroupInfo`, given a function to apply to each descriptor.
        callers_end: The caller's end of the control socket.
        supervisors_end: The other end.
    """
    global _inherited_factories
    caller_pid = os.getpid()
    script.find_if_spawned()
    classes = [value for value in script.namespace().values() if isinstance(value, type)]
    script.has_workers = True
    fingerprints = introduce([options.initializer, *factories, *classes])
    buffers.flush_output()
    with ExitStack() as after_the_fork:
        # Any fork of the caller closes the descriptors of all launchers, so this one needs copies.
        def duplicate(fd: int) -> int:
            copy = os.dup(fd)
            after_the_fork.callback(os.close, copy)
            return copy

        control_fd = duplicate(supervisors_end.fileno())
        group = describe_group(duplicate)
        # The caller's handlers must not run in the fork, which unblocks these when it is ready.
        after_the_fork.enter_context(job_signals.blocked(job_signals.ALL))
        pid = os.fork()
        if pid:
            return pid
        try:
            _inherited_factories = [
                partial(_initialize_and_build, options.initializer, factory)
                for factory in factories
            ]
            script.depth += 1
            script.received = fingerprints
            script.has_workers = False
            sys.path[:] = options.interpreter.folders
            callers_end.close()
            supervisors_end.close()
            _drop_callers_state(options.environ)
            _supervise(caller_pid, control_fd, group)
        except BaseException:
            show_traceback()
            raise
        finally:
            os._exit(1)


def _initialize_and_build(initializer: Callable[[], object] | None, factory: Factory) -> Any:
    if initializer is not None:
        initializer()
    return factory()


def _drop_callers_state(environ: dict[str, str]) -> None:
    """Make this fork more like a new interpreter that was started with `environ`."""
    gc.freeze()  # The caller's garbage must not be finalized here.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN_FD)
    os.environ.clear()
    os.environ.update(environ)
    # Records are sent to the caller, and reach these handlers and filters there.
    for logger in logging.root, *logging.root.manager.loggerDict.values():
        vars(logger).update(handlers=[], filters=[])


def _supervise(caller_pid: int, control_fd: int, group: GroupInfo) -> NoReturn:
    new_worker = Supervisor(caller_pid, control_fd, group).run(can_fork=True)
    # Only a worker gets this far.
    _drop_callers_exit_hooks()
    child.main(*new_worker)
    os._exit(0)  # Returning would run the rest of the caller's program.


def _drop_callers_exit_hooks() -> None:
    """Drop all exit hooks, and then restore those that modules register only once, on import."""
    exiting.drop_inherited_exit_hooks()
    for hook in exit_hooks:
        atexit.register(hook)
