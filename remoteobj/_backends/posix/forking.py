"""A worker's side of snapshots and clones: forking itself into a new worker. Linux only.

    caller ── expect(ticket, pipes) ──────────────────────────> supervisor
    caller ── copy(ticket) ──> worker ── forks twice ──> copy ── adopt(ticket) ──┘ <── pipes

The process in between exits at once, which makes the copy a child of the supervisor. From then on
it is a worker like any other, and owes nothing to its source. It stays paused until the caller
sends it a "copy" with no arguments, which a snapshot never gets. See `resources.py` for the steps.
"""

from __future__ import annotations

import io
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from remoteobj._backends.posix import control, proc, resources
from remoteobj._backends.posix.disk_files import DiskFiles
from remoteobj._backends.posix.folders import Folders
from remoteobj._backends.posix.holdings import Holdings, Inheritance
from remoteobj._backends.posix.hooks import Hooks
from remoteobj._backends.posix.nameless import Nameless
from remoteobj._backends.posix.sdl import Sdl
from remoteobj._backends.posix.threads import Threads, TqdmMonitors
from remoteobj._backends.posix.workdir import Workdir
from remoteobj._host.host import Host, Interrupted
from remoteobj._wire.system import after_fork, pipe


class Copied(Interrupted):
    """Takes a new copy out of its source's command."""

    def __init__(self, address: control.Address, is_snapshot: bool) -> None:
        self.address, self.is_snapshot = address, is_snapshot


class Copier:
    """Made before the object is. The descriptors that are open then are not the object's own."""

    def __init__(
        self, host: Host, adoptions: int, group: control.GroupInfo, folders: Folders | None
    ) -> None:
        self.own_fds: set[int] = set()  # The worker's, which change from copy to copy.
        self._host, self._adoptions = host, socket.socket(fileno=adoptions)
        self._inheritance, self._folders = Inheritance(group), folders
        self._family: _Family | None = None
        self._is_paused = False
        self._hooks, self._threads, self._disk_files = Hooks(host), Threads(), DiskFiles()
        self._resources: list[resources.Resource] = [
            self._hooks,  # First, so that they find everything else running.
            resources.HostState(host),
            resources.RandomStream(),
            TqdmMonitors(),
            Sdl(),
            resources.Children(),
            resources.Descriptors(),
            *([Workdir(folders)] if folders else []),
            Nameless(),
            self._threads,
            self._disk_files,  # After all that open files again, which would drop its locks.
            resources.Timers(),  # Last, or an alarm that rang meanwhile would ring again.
        ]

    def obey(self, *order: Any) -> int:
        """Run a "copy" command, as its source or as the new copy. Return the copy's pid."""
        return self._copy(*order) if order else self._resume()

    def is_last(self) -> bool:
        """Leave the family of copies, and return whether the object is now this one's to close."""
        return self._family is None or self._family.leave()

    def has_hooks(self) -> bool:
        return bool(self._hooks.registrations)

    def has_lost_threads(self) -> bool:
        return self._threads.has_lost_some

    def flush(self) -> None:
        self._disk_files.flush(self._holdings().files)

    def _holdings(self) -> Holdings:
        ours = {self._adoptions.fileno(), *self.own_fds, *self._host.descriptors()}
        ours.update(self._family.fds if self._family else ())
        return Holdings(self._host.obj, self._inheritance, ours)

    def _copy(
        self,
        ticket: int,
        index: int,
        is_snapshot: bool,
        find_context: Callable[[Any], Context | None] | None,
    ) -> int:
        """In the copy, this raises `Copied`."""
        with ExitStack() as afterwards:
            if not self._is_paused:
                self._hooks.context = find_context(self._host.obj) if find_context else None
                for resource in self._resources:
                    afterwards.callback(resource.resume_source)
                    resource.pause()
                holdings = self._holdings()
                for resource in self._resources:
                    resource.check(holdings)
            for resource in self._resources:
                resource.prepare()
            try:
                return self._fork(ticket, index, is_snapshot)
            except Copied:
                afterwards.pop_all()
                raise

    def _resume(self) -> int:
        self._is_paused = False
        for resource in reversed(self._resources):
            resource.resume_copy()
        return os.getpid()

    def _fork(self, ticket: int, index: int, is_snapshot: bool) -> int:
        self._family = family = self._family or _Family()
        reader, writer = pipe()
        with reader, writer, _holding_signals():
            try:
                family.is_copying = True
                if not (middle := proc.fork()):
                    raise Copied(self._become_copy(ticket, index, writer), is_snapshot)
            finally:
                family.is_copying = False
            writer.close()
            answer = reader.read(4096).decode(errors="replace")
        self._host.after_reply.append(partial(proc.reap, middle))  # A large one is slow to exit.
        if not answer.isdigit():
            raise RuntimeError(f"the worker could not be copied: {answer or 'the copy was killed'}")
        return int(answer)

    def _become_copy(self, ticket: int, index: int, ready: io.FileIO) -> control.Address:
        try:
            if proc.fork():
                os._exit(0)
            os.setpgid(0, 0)
            self._is_paused = True
            for resource in self._resources:
                resource.adopt()
            ours, theirs = control.socket_pair()
            with ours:
                with theirs:
                    request = control.ADOPTION.pack(ticket, os.getpid())
                    socket.send_fds(self._adoptions, [request], [theirs.fileno()])
                _, pipes, _, _ = socket.recv_fds(ours, 1, 2)
            if len(pipes) != 2:
                raise OSError("its supervisor is gone, or there are too many open files")
            ready.write(b"%d" % os.getpid())
            return control.Address(index, ticket, *pipes)
        except BaseException as error:
            try:
                self.is_last()
                if self._folders:  # Before the source hears of it, for that may need the room.
                    self._folders.leave()
                ready.write(str(error).encode()[:4000])
            finally:
                os._exit(1)


@contextmanager
def _holding_signals() -> Iterator[None]:
    """The object's handlers must not change its files while the copy is reading them."""
    handled = {each for each in signal.valid_signals() if callable(signal.getsignal(each))}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled - {control.SIGNALS[control.INTERRUPT]})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Family:
    """An object's copies. All hold one pipe open, so the last can tell, even if some were killed.

    Two that leave together may both find it deserted, so the pipe holds one byte for one to take.
    """

    def __init__(self) -> None:
        self._reader, self._writer = pipe()
        self._writer.write(b"!")
        self.fds = self._reader.fileno(), self._writer.fileno()
        self.is_copying = self._is_last = False
        after_fork(self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        if not self.is_copying:  # The object's own forks are no copies.
            self._writer.close()

    def leave(self) -> bool:
        if not self._writer.closed:
            self._writer.close()
            hangup = select.poll()
            hangup.register(self._reader, select.POLLHUP)
            self._is_last = bool(hangup.poll(0) and self._reader.read(1))
        return self._is_last
