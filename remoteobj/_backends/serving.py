"""What a local worker does on every system: answer commands, and then exit as a program would.

`serve` is the worker's main loop. The other functions are steps of starting and of exiting, which
`posix/child.py` and `windows/child.py` put together in their own ways.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from remoteobj._host.caller import CallerLine
from remoteobj._host.host import Host
from remoteobj._system.poll import Poller

STUCK_THREADS_SECONDS = 2  # How long an interrupted worker waits for its threads.
_CHILDREN_SECONDS = 1.0  # How long a worker waits for its `multiprocessing` children.


def serve(channel: Any, host: Host, poller: Poller) -> None:
    """Answer the commands that come over `channel`, which is a `Channel` or a `RingChannel`.

    Raise EOFError once the host is closed or the caller is gone.
    """
    caller = CallerLine(channel, poller)
    host.caller = caller
    commands = caller.commands
    # Hot path: each command goes through this loop, so its steps are not functions of their own.
    while True:
        # Wait for a command. Meanwhile run the object's event loop and the listener, if any.
        listener = host.listener
        seconds = None  # How long the wait may last before the event loop has work again.
        if host.loop:
            fd = listener.fileno(channel.read_fd) if listener else channel.read_fd
            seconds = host.loop.run_while_idle(partial(poller.watch, fd=fd, is_write=False))
        if listener:
            has_command = listener.listen(channel.read_fd, seconds)
        else:
            has_command = bool(poller.wait((channel.read_fd,), (), seconds))
        if has_command:
            channel.exchange(caller.receive)

        # Answer all the commands that have come.
        may_have_missed_command = False
        while commands:
            call_id, command = commands.popleft()
            reply = host.answer(command, call_id)
            del command  # It may be large.
            if caller.loan_scope:
                caller.close_loan_scope()
            # On Windows, waiting for room to write uses up the event that announces a command.
            may_have_missed_command |= caller.send(call_id, reply)
            del reply  # It may be large too.
            if host.after_reply:
                host.after_reply.pop()()
            if host.finished:
                raise EOFError
            if may_have_missed_command and not commands:
                may_have_missed_command = False
                channel.exchange(caller.receive)


def open_debugger_at_breakpoints() -> None:
    """Make `breakpoint()` work in a worker, unless the user has chosen another debugger."""

    def hook(*_: Any, **__: Any) -> None:
        from remoteobj._host.debugger import stop_at  # Importing pdb is slow.

        stop_at(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Run each step of exiting. One that fails prints its error, and does not stop the others."""
    for step in steps:
        try:
            step()
        except BaseException:
            traceback.print_exc()


def limit_wait_for_children(must_hurry: bool) -> None:
    """Keep `multiprocessing`'s exit hook from waiting for ever for a daemon that ignores SIGTERM.

    Other children may still be working, so they are waited for unless the worker `must_hurry`.
    """

    def end_children() -> None:
        deadline = monotonic() + _CHILDREN_SECONDS
        for child in _own_children():
            if not (child.daemon or must_hurry):
                continue
            seconds = 0 if child.daemon else max(0, deadline - monotonic())
            child.join(seconds)
            child.terminate()
            child.join(_CHILDREN_SECONDS)
            child.kill()

    util = sys.modules.get("multiprocessing.util")
    if util:  # The exit hook runs a finalizer of this priority just before it joins the children.
        util.Finalize(None, end_children, exitpriority=0)


def wait_for_children() -> None:
    """Wait for children as `multiprocessing`'s exit hook does, in a worker that runs no hooks."""
    if _own_children():
        sys.modules["multiprocessing.util"]._run_finalizers(0)  # These stop pools and managers.
    for child in _own_children():
        child.join()


def _own_children() -> list[Any]:
    """The children from `multiprocessing`, except those that a copy's source had started."""
    module = sys.modules.get("multiprocessing.process")
    children = module.active_children() if module else []
    return [child for child in children if child._parent_pid == os.getpid()]


def flush_each_line() -> None:
    """Make what the object prints appear at once, even if the output is a file or a pipe."""
    stdout: Any = sys.stdout
    with suppress(AttributeError, OSError, ValueError):
        stdout.reconfigure(line_buffering=True)
