"""The small resources: state of the process that a fork would share, lose or change."""

from __future__ import annotations

import os
import random
import signal
from contextlib import suppress
from typing import Any

from remoteobj._copying.ownership import Ownership
from remoteobj._copying.resources import Resource, hook_remedy, refuse
from remoteobj._host.host import Host
from remoteobj._system import proc, processes
from remoteobj._system.descriptors import pipe
from remoteobj._system.proc import OpenFile

_NO_WAKEUP_FD = -1


class HostState(Resource):
    """The host's own state: the objects that references stand for, and the event loop's tasks."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def pause(self) -> None:
        if self._host.loop:
            self._host.loop.pause()

    def resume_source(self) -> None:
        if self._host.loop:
            self._host.loop.resume()

    def set_up_copy(self) -> None:
        self._host.become_copy()

    def resume_copy(self) -> None:
        self.resume_source()

    def own_fds(self) -> list[int]:
        return self._host.descriptors()


class RandomStream(Resource):
    """Python seeds `random` again in each fork, but a copy must draw what its source would."""

    def __init__(self) -> None:
        self._state: Any = None

    def prepare(self) -> None:
        self._state = random.getstate()

    def set_up_copy(self) -> None:
        random.setstate(self._state)


class Children(Resource):
    """Refuses child processes. A fork does not copy them, so all copies would use the same ones."""

    def check(self, ownership: Ownership) -> None:
        children = [pid for pid in processes.children() if processes.is_running(pid)]
        if children:
            remedy = hook_remedy("End them and wait for them", "start them again")
            refuse(f"child processes (pids {children})", remedy)


class Descriptors(Resource):
    """Refuses sockets, pipes and devices, whose other end could not tell the copies apart."""

    def check(self, ownership: Ownership) -> None:
        shared = ownership.in_use(file for file in ownership.files if file.has_shared_state())
        if shared:
            shared = _kept_by_a_fork(shared)
        if shared:
            remedy = hook_remedy("Close them", "open them")
            refuse(f"sockets, pipes or devices open ({proc.join_names(shared)})", remedy)


def _kept_by_a_fork(files: set[OpenFile]) -> set[OpenFile]:
    """Make a trial fork, and return those of `files` that it still has.

    A library may give each fork new descriptors, as Arrow does with its pipe for signals. Those
    are not shared, and so do no harm.
    """
    reader, writer = pipe()
    with reader, writer:
        pid = processes.fork()
        if pid == 0:
            try:
                replaced = files - proc.open_files()
                writer.write(b" ".join(b"%d" % file.fd for file in replaced))
            finally:
                os._exit(0)
        writer.close()
        replaced_fds = {int(word) for word in reader.readall().split()}
    processes.reap(pid)
    return {file for file in files if file.fd not in replaced_fds}


class Timers(Resource):
    """Carries over the timers of `signal.alarm` and `signal.setitimer`, which a fork clears.

    The source's timers are only read, and not paused, so that they do not fall behind.
    """

    def __init__(self) -> None:
        # For each kind of timer, the seconds that it has left, and its interval.
        self._timers: dict[int, tuple[float, float]] = {}
        self._wakeup_fd = _NO_WAKEUP_FD  # By this descriptor an event loop hears of their signals.

    def check(self, ownership: Ownership) -> None:
        with suppress(FileNotFoundError), open("/proc/self/timers") as posix_timers:
            if posix_timers.read():
                remedy = hook_remedy("Delete it", "make it again")
                refuse("a timer from timer_create", remedy, harm="a copy would lack it")
        # The only way to read the descriptor is to replace it.
        self._wakeup_fd = signal.set_wakeup_fd(_NO_WAKEUP_FD)
        signal.set_wakeup_fd(self._wakeup_fd)
        for kind in signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF:
            self._timers[kind] = signal.getitimer(kind)

    def resume_copy(self) -> None:
        signal.set_wakeup_fd(self._wakeup_fd)
        for kind, (seconds_left, interval) in self._timers.items():
            # A timer that repeats shows no time left until its signal has been taken.
            signal.setitimer(kind, seconds_left or interval, interval)
