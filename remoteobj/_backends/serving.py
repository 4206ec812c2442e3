"""What a local worker does on every system: answer commands, and then exit as a program would."""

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
_CHILDREN_SECONDS = 1.0  # How long it waits for its `multiprocessing` children.


def serve(channel: Any, host: Host, poller: Poller) -> None:
    """Raises EOFError once the host is closed or the caller is gone."""
    host.caller = caller = CallerLine(channel, poller)
    requests = caller.commands
    while True:
        seconds, listener = None, host.listener
        if host.loop:
            fd = listener.fileno(channel.read_fd) if listener else channel.read_fd
            seconds = host.loop.run_while_idle(partial(poller.watch, fd=fd, is_write=False))
        if listener:
            has_command = listener.listen(channel.read_fd, seconds)
        else:
            has_command = bool(poller.wait((channel.read_fd,), (), seconds))
        if has_command:
            channel.exchange(caller.receive)
        must_look = False
        while requests:
            call_id, request = requests.popleft()
            reply, request = host.answer(request, call_id), b""
            if caller.loan_scope:
                caller.close_loan_scope()
            must_look |= caller.send(call_id, reply)
            reply = b""  # Either may be large.
            if host.after_reply:
                host.after_reply.pop()()
            if host.finished:
                raise EOFError
            if must_look and not requests:
                must_look = False
                channel.exchange(caller.receive)


def open_debugger_at_breakpoints() -> None:
    def hook(*_: Any, **__: Any) -> None:
        from remoteobj._host.debugger import stop_at  # Importing pdb is slow.

        stop_at(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


def run_all(steps: Iterable[Callable[[], object]]) -> None:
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
            child.join(0 if child.daemon else max(0, deadline - monotonic()))
            child.terminate()
            child.join(_CHILDREN_SECONDS)
            child.kill()

    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, end_children, exitpriority=0)


def wait_for_children() -> None:
    """What `multiprocessing`'s exit hook does about them, for a worker that runs no exit hooks."""
    if _own_children():
        sys.modules["multiprocessing.util"]._run_finalizers(0)  # These stop pools and managers.
    for child in _own_children():
        child.join()


def _own_children() -> list[Any]:
    """Without those that a copy has only inherited a record of."""
    module = sys.modules.get("multiprocessing.process")
    children = module.active_children() if module else []
    return [child for child in children if child._parent_pid == os.getpid()]


def flush_each_line() -> None:
    stdout: Any = sys.stdout
    with suppress(AttributeError, OSError, ValueError):
        stdout.reconfigure(line_buffering=True)
