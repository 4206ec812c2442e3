"""`Resource`: one kind of thing that a fork would share or lose. And the simplest of them.

    running source    pause ── check ── prepare ──┬── resume_source
    snapshot                            prepare ──┤
                                                 fork
    new snapshot                                  ├── adopt
    new running copy                              └── adopt ── resume_copy

Each step is taken for all resources before the next: in the order of their list, but backwards for
the two that resume. So a snapshot stays paused, and what `check` found stays true.
"""

from __future__ import annotations

import os
import random
import signal
from contextlib import suppress
from typing import Any, NoReturn

from remoteobj._copying.holdings import Holdings
from remoteobj._host.host import Host
from remoteobj._system import proc, processes
from remoteobj._system.descriptors import pipe
from remoteobj._system.proc import OpenFile

_SHARING = "the copies would share that, and change each other's state"


class Resource:
    def pause(self) -> None:
        """Stop what can be started again. `resume_source` follows, even if this raises."""

    def check(self, holdings: Holdings) -> None:
        """Note what a copy will need, or `refuse`."""

    def prepare(self) -> None:
        """Make what is for this one copy."""

    def resume_source(self) -> None:
        """Undo `pause`."""

    def adopt(self) -> None:
        """In the copy, while it has one thread and its source waits. It must not block."""

    def resume_copy(self) -> None:
        """Undo `pause`, in the copy's first command: under its time limit, and with its log."""


def refuse(finding: str, remedy: str, harm: str = _SHARING) -> NoReturn:
    raise RuntimeError(
        f"cannot copy a worker that has {finding}: {harm}. {remedy}, or replay the seed and the "
        "actions in another env instead"
    )


def by_hooks(stop: str, start: str) -> str:
    """The remedy for most things."""
    return f"{stop} before each copy and {start} after it, with remoteobj.register_at_copy"


class Children(Resource):
    def check(self, holdings: Holdings) -> None:
        if children := list(filter(processes.is_running, processes.children())):
            remedy = by_hooks("End them and wait for them", "start them again")
            refuse(f"child processes (pids {children})", remedy)


class Descriptors(Resource):
    """Those of anything but a file on disk."""

    def check(self, holdings: Holdings) -> None:
        shared = holdings.in_use(file for file in holdings.files if file.has_shared_state())
        if shared and (shared := _kept_by_a_fork(shared)):
            names = ", ".join(sorted({file.name for file in shared}))
            refuse(f"sockets, pipes or devices open ({names})", by_hooks("Close them", "open them"))


def _kept_by_a_fork(files: set[OpenFile]) -> set[OpenFile]:
    """A library may give each fork new ones, as Arrow does with its pipe for signals."""
    reader, writer = pipe()
    with reader, writer:
        if not (pid := processes.fork()):
            try:
                writer.write(b" ".join(b"%d" % file.fd for file in files - proc.open_files()))
            finally:
                os._exit(0)
        writer.close()
        replaced = set(map(int, reader.readall().split()))
    processes.reap(pid)
    return {file for file in files if file.fd not in replaced}


class Timers(Resource):
    """A fork clears them. The source's are only read, so that they do not fall behind."""

    def check(self, holdings: Holdings) -> None:
        with suppress(FileNotFoundError), open("/proc/self/timers") as timers:
            if timers.read():
                remedy = by_hooks("Delete it", "make it again")
                refuse("a timer from timer_create", remedy, "a copy would lack it")
        self._wakeup = signal.set_wakeup_fd(-1)  # By it, an event loop hears of their signals.
        signal.set_wakeup_fd(self._wakeup)
        kinds = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
        self._timers = {kind: signal.getitimer(kind) for kind in kinds}

    def resume_copy(self) -> None:
        signal.set_wakeup_fd(self._wakeup)
        for kind, (seconds, interval) in self._timers.items():
            # One that repeats shows no time left until its signal has been taken.
            signal.setitimer(kind, seconds or interval, interval)


class RandomStream(Resource):
    """Python seeds its own again in a fork."""

    _state: Any = None

    def prepare(self) -> None:
        self._state = random.getstate()

    def adopt(self) -> None:
        random.setstate(self._state)


class HostState(Resource):
    """The objects that references stand for, and the event loop with its tasks."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def pause(self) -> None:
        if self._host.loop:
            self._host.loop.pause()

    def adopt(self) -> None:
        self._host.become_copy()

    def resume_source(self) -> None:
        if self._host.loop:
            self._host.loop.resume()

    resume_copy = resume_source
