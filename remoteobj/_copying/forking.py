"""The worker's side of snapshots and clones: it forks itself into a new worker. Linux only.

    caller ── expect(serial, pipes) ──────────────────────────> supervisor
    caller ── copy(serial) ──> source ── forks twice ──> copy ── adopt(serial) ──┘ <── pipes

The caller has chosen a *serial* number for the new worker. By that number, the supervisor knows
which pipes to give to the copy.

The process between the two forks exits at once, which makes the copy a child of the supervisor.
From then on the copy is a worker like any other, and does not depend on its source. It stays paused
until the caller sends it a "resume" command, which a snapshot never gets.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from io import FileIO
from typing import Any, NamedTuple

from remoteobj._copying import family
from remoteobj._copying.disk_files import DiskFiles
from remoteobj._copying.folders import Folders
from remoteobj._copying.hooks import Hooks
from remoteobj._copying.named_files import NamedFiles
from remoteobj._copying.nameless import Nameless
from remoteobj._copying.ownership import Baseline, Ownership
from remoteobj._copying.process_state import Children, Descriptors, HostState, RandomStream, Timers
from remoteobj._copying.resources import Resource
from remoteobj._copying.sdl import Sdl
from remoteobj._copying.temporary_folders import TemporaryFolders
from remoteobj._copying.threads import Threads, TqdmMonitors
from remoteobj._copying.workdir import Workdir
from remoteobj._host.code_runner import Interrupted
from remoteobj._host.host import Host
from remoteobj._system import processes
from remoteobj._system.descriptors import pipe

# A new copy reports its pid or its error to its source. A write of this size is never split.
_LONGEST_REPORT = 4000


class CopySupport(NamedTuple):
    """What the `Copier` needs from the backend that runs its worker."""

    # Runs in a new copy. Given the copy's serial and index, it gets the copy's pipes from the
    # supervisor. Its result goes back to the backend, as `Copied.address`.
    join_supervisor: Callable[[int, int], Any]
    fds: list[int]  # The backend's descriptors, which every copy keeps.
    memory_fds: list[int]  # Those of `fds` that are memory which the worker shares with the caller.
    interrupt_signal: int  # The signal by which the caller ends a command that is stuck.


class Copied(Interrupted):
    """Raised in a new copy, to take it out of the command that its source was running.

    The backend catches it, connects to `address`, and serves the copy's own commands.
    """

    def __init__(self, address: Any, is_snapshot: bool) -> None:
        self.address = address
        self.is_snapshot = is_snapshot


class Copier:
    """Copies the worker in which it lives. Each copy then has a copy of the `Copier`.

    Make it before the object is built: the descriptors that are open by then are not the object's.

    Args:
        host: The host of the object.
        backend: What the backend provides.
        folders: The working folders, if each worker has its own.
    """

    def __init__(self, host: Host, backend: CopySupport, folders: Folders | None) -> None:
        self.pipe_fds: set[int] = set()  # The worker's pipes. The backend sets them in each copy.
        self._host = host
        self._backend = backend
        self._folders = folders
        self._baseline = Baseline(backend.fds, backend.memory_fds)
        self._family: family.Family | None = None  # The worker's copies. Made at the first copy.
        self._is_paused = False  # True in a snapshot, and in another copy until it is resumed.

        self._hooks = Hooks(host)
        self._threads = Threads()
        workdir = Workdir(folders)
        disk_files = DiskFiles()
        self._resources: list[Resource] = [
            self._hooks,  # First, so that the user's hooks find everything else running.
            HostState(host),
            RandomStream(),
            TqdmMonitors(),
            Sdl(),
            Children(),
            Descriptors(),
            workdir,
            Nameless(),
            self._threads,
            disk_files,  # After all that open files again, which would drop its locks.
            NamedFiles(workdir, disk_files),  # It uses what `disk_files` has found.
            TemporaryFolders(workdir),
            Timers(),  # Last, or an alarm that rang during the checks would ring again in the copy.
        ]

    def copy(
        self,
        serial: int,
        index: int,
        is_snapshot: bool,
        find_context: Callable[[Any], Context | None] | None,
    ) -> int:
        """Run a "copy" command: make a paused copy of this worker.

        In the source this returns the copy's pid, and in the copy it raises `Copied`.

        Args:
            serial: The number by which the supervisor expects the copy.
            index: The copy's place among the backend's workers.
            is_snapshot: Whether the copy will stay paused.
            find_context: Given the object, it returns the context in which to run the user's
                hooks. Without one they run in the host's context.
        """
        with ExitStack() as resume_source:
            if not self._is_paused:
                self._hooks.context = find_context(self._host.obj) if find_context else None
                for resource in self._resources:
                    resume_source.callback(resource.resume_source)
                    resource.pause()
                ownership = self._find_ownership()
                for resource in self._resources:
                    resource.check(ownership)
            for resource in self._resources:
                resource.prepare()
            try:
                return self._fork(serial, index, is_snapshot)
            except Copied:
                resume_source.pop_all()  # This is the copy, which stays paused.
                raise

    def resume(self) -> int:
        """Run a "resume" command in a new copy: start what its source paused. Return its pid."""
        self._is_paused = False
        for resource in reversed(self._resources):
            resource.resume_copy()
        return os.getpid()

    def is_last(self) -> bool:
        """Leave the family of copies. Return whether this worker must now close the object."""
        return self._family is None or self._family.leave()

    def has_hooks(self) -> bool:
        """Whether anything in this worker has called `register_at_copy`."""
        return bool(self._hooks.registrations)

    def forget_hooks(self) -> None:
        """Drop the user's hooks, so that the object can be freed now.

        They would keep it alive until Python exits, which closes its files in any order.
        """
        self._hooks.forget()

    def has_lost_threads(self) -> bool:
        """Whether this is a copy whose libraries may believe in threads that it does not have."""
        return self._threads.has_lost_some

    def finish(self) -> None:
        """Save or remove what is this worker's alone, before it exits without finalizers."""
        ownership = self._find_ownership()
        for resource in self._resources:
            resource.finish(ownership)

    def _find_ownership(self) -> Ownership:
        our_fds = set(self.pipe_fds)
        if self._family:
            our_fds.update(self._family.fds())
        for resource in self._resources:
            our_fds.update(resource.own_fds())
        return Ownership(self._host.obj, self._baseline, our_fds)

    def _fork(self, serial: int, index: int, is_snapshot: bool) -> int:
        """Fork, and wait until the copy reports that it is ready. In the copy, raise `Copied`."""
        if self._family is None:
            self._family = family.Family()
        reader, writer = pipe()
        with reader, writer, _blocking_signals(but=self._backend.interrupt_signal):
            with family.copying():
                middle_pid = processes.fork()
                if middle_pid == 0:
                    address = self._become_copy(serial, index, report=writer)
                    raise Copied(address, is_snapshot)
            writer.close()
            report = reader.read(_LONGEST_REPORT).decode(errors="replace")
        # A large process is slow to exit, so the reply does not wait for the middle one.
        self._host.after_reply.append(partial(processes.reap, middle_pid))
        if not report.isdigit():
            reason = report or "the copy was killed"
            raise RuntimeError(f"the worker could not be copied: {reason}")
        return int(report)

    def _become_copy(self, serial: int, index: int, report: FileIO) -> Any:
        """In the middle process: fork again. Only the copy returns, with its address.

        The copy writes its pid to `report`. If it fails, it writes the error there and exits.
        """
        try:
            if processes.fork() != 0:
                os._exit(0)
            os.setpgid(0, 0)  # Each worker leads a process group, by which it is ended.
            self._is_paused = True
            for resource in self._resources:
                resource.set_up_copy()
            address = self._backend.join_supervisor(serial, index)
            report.write(b"%d" % os.getpid())
            return address
        except BaseException as error:
            try:
                family.abandon_all()
                if self._folders:  # Before the source hears of it, for it may need the disk space.
                    self._folders.leave()
                report.write(str(error).encode()[:_LONGEST_REPORT])
            finally:
                os._exit(1)


@contextmanager
def _blocking_signals(but: int) -> Iterator[None]:
    """Block each signal that has a Python handler, apart from the signal `but`.

    The object's handlers must not change its files while the copy is reading them.
    """
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    former_mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled - {but})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, former_mask)
