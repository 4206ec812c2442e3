"""A worker's side of snapshots and clones: forking itself into a new worker. Linux only.

    caller ── expect(ticket, pipes) ──────────────────────────> supervisor
    caller ── copy(ticket) ──> worker ── forks twice ──> copy ── adopt(ticket) ──┘ <── pipes

The process in between exits at once, which makes the copy a child of the supervisor. From then on
it is a worker like any other, and owes nothing to its source. It stays paused until the caller
sends it a "resume" command, which a snapshot never gets. See `resources.py` for the steps.
"""

from __future__ import annotations

import io
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from remoteobj._backends.posix import control
from remoteobj._copying import family, resources
from remoteobj._copying.disk_files import DiskFiles
from remoteobj._copying.folders import Folders
from remoteobj._copying.holdings import Holdings, Inheritance
from remoteobj._copying.hooks import Hooks
from remoteobj._copying.named_files import NamedFiles
from remoteobj._copying.nameless import Nameless
from remoteobj._copying.sdl import Sdl
from remoteobj._copying.temporary_folders import TemporaryFolders
from remoteobj._copying.threads import Threads, TqdmMonitors
from remoteobj._copying.workdir import Workdir
from remoteobj._host.code_runner import Interrupted
from remoteobj._host.host import Host
from remoteobj._system import processes
from remoteobj._system.descriptors import pipe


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
        self._family: family.Family | None = None
        self._is_paused = False
        self._hooks, self._threads, self._disk_files = Hooks(host), Threads(), DiskFiles()
        self._workdir = Workdir(folders) if folders else None
        self._named_files = NamedFiles(self._is_in_workdir, self._disk_files.is_known_as_text)
        self._temporary_folders = TemporaryFolders(self._is_in_workdir)
        self._resources: list[resources.Resource] = [
            self._hooks,  # First, so that they find everything else running.
            resources.HostState(host),
            resources.RandomStream(),
            TqdmMonitors(),
            Sdl(),
            resources.Children(),
            resources.Descriptors(),
            *([self._workdir] if self._workdir else []),
            Nameless(),
            self._threads,
            self._disk_files,  # After all that open files again, which would drop its locks.
            self._named_files,
            self._temporary_folders,
            resources.Timers(),  # Last, or an alarm that rang meanwhile would ring again.
        ]

    def is_last(self) -> bool:
        """Leave the family of copies, and return whether the object is now this one's to close."""
        return self._family is None or self._family.leave()

    def has_hooks(self) -> bool:
        return bool(self._hooks.registrations)

    def forget_hooks(self) -> None:
        """They keep the object alive until Python exits, which closes its files in any order."""
        self._hooks.forget()

    def has_lost_threads(self) -> bool:
        return self._threads.has_lost_some

    def flush(self) -> None:
        """Save and remove what is this process's alone, when it will run no finalizers."""
        holdings = self._holdings()
        self._disk_files.flush(holdings.files)
        self._named_files.finish(holdings)
        self._temporary_folders.release()

    def _is_in_workdir(self, path: str) -> bool:
        return self._workdir is not None and self._workdir.is_inside(path)

    def _holdings(self) -> Holdings:
        ours = {self._adoptions.fileno(), *self.own_fds, *self._host.descriptors()}
        ours.update(self._family.fds() if self._family else ())
        ours.update(self._temporary_folders.fds())
        return Holdings(self._host.obj, self._inheritance, ours)

    def copy(
        self,
        ticket: int,
        index: int,
        is_snapshot: bool,
        find_context: Callable[[Any], Context | None] | None,
    ) -> int:
        """Run a "copy" command, and return the copy's pid. In the copy, this raises `Copied`."""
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

    def resume(self) -> int:
        """Run a "resume" command, in a paused copy. Return its pid."""
        self._is_paused = False
        for resource in reversed(self._resources):
            resource.resume_copy()
        return os.getpid()

    def _fork(self, ticket: int, index: int, is_snapshot: bool) -> int:
        self._family = self._family or family.Family()
        reader, writer = pipe()
        with reader, writer, _holding_signals():
            with family.copying():
                if not (middle := processes.fork()):
                    raise Copied(self._become_copy(ticket, index, writer), is_snapshot)
            writer.close()
            answer = reader.read(4096).decode(errors="replace")
        self._host.after_reply.append(
            partial(processes.reap, middle)
        )  # A large one is slow to exit.
        if not answer.isdigit():
            raise RuntimeError(f"the worker could not be copied: {answer or 'the copy was killed'}")
        return int(answer)

    def _become_copy(self, ticket: int, index: int, ready: io.FileIO) -> control.Address:
        try:
            if processes.fork():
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
                family.abandon_all()
                if self._folders:  # Before the source hears of it, for that may need the room.
                    self._folders.leave()
                ready.write(str(error).encode()[:4000])
            finally:
                os._exit(1)


@contextmanager
def _holding_signals() -> Iterator[None]:
    """The object's handlers must not change its files while the copy is reading them."""
    handled = {each for each in signal.valid_signals() if callable(signal.getsignal(each))}
    mask = signal.pthread_sigmask(
        signal.SIG_BLOCK, handled - {control.SIGNALS[control.Action.INTERRUPT]}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
