"""The caller's side of one group of local workers: the files that they share, and their supervisor.

The supervisor is started with the first worker. If it is killed, the next worker gets a new one.
The shared files belong to the launcher, so they outlive any supervisor or worker.
"""

import itertools
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.posix import fork_start, fresh_start, job_signals, shared_blocks, spawning
from remoteobj._backends.posix.control import Action, GroupInfo
from remoteobj._backends.posix.supervisor_handle import SupervisorHandle
from remoteobj._backends.posix.transfer_file import TransferFile
from remoteobj._backends.posix.transport import ProcessTransport
from remoteobj._copying.folders import Folders
from remoteobj._inherit import imports, seeding
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._logs.notice_file import NoticeFile
from remoteobj._system.descriptors import fill_standard_fds
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.locks import new_reentrant_lock
from remoteobj._system.platform import on_linux
from remoteobj._system.poll import LONG_SPIN, FdPoller
from remoteobj._wire.multiprocessing_internals import SharedFds
from remoteobj._wire.shm import SharedFile
from remoteobj._workers.backend import CopyingLauncher, Factory, Transport


class ProcessLauncher(CopyingLauncher):
    """Starts the workers of one group, and prepares for copies of them."""

    memory: SharedFile

    def __init__(self, factories: Sequence[Factory], options: LaunchOptions) -> None:
        fill_standard_fds()
        self._factories = factories
        self._options = options
        self._lock = new_reentrant_lock()
        self._users = 1  # A clone shares its source's launcher.
        self._supervisor: SupervisorHandle | None = None
        self._serials = itertools.count()
        self._new_indices = itertools.count()
        self._released_indices: list[int] = []  # The indices whose transports have been released.
        self._outlasted_signals = job_signals.handled()
        self._workdir_roots: list[str] = []  # Each supervisor has its own root for working folders.
        self._folder: str | None = None  # The caller's working folder, unless that was removed.
        with suppress(FileNotFoundError):
            self._folder = os.getcwd()
        with ExitStack() as stack:  # If a step fails, this closes what the earlier steps opened.
            self._shared_fds = SharedFds()
            stack.callback(self._shared_fds.close)
            if options.forks_caller:
                self._seeds = seeding.LaunchSeeds()
            else:
                self._bootstraps = Bootstraps(
                    factories,
                    options.initializer,
                    self._shared_fds,
                    options.other_version,
                    options.users_variables,
                )
            self._block_list = stack.enter_context(shared_blocks.new_block_list())
            self.memory = SharedFile()
            stack.callback(self.memory.close)
            self._transfer = TransferFile()
            stack.callback(self._transfer.close)
            self._notices = NoticeFile()
            stack.callback(self._notices.close)
            if on_linux():
                self.doorbell = Doorbell()
                stack.callback(self.doorbell.close)
            self._files = stack.pop_all()

    def bootstrap(self, index: int) -> Factory:
        build: Factory
        if self._options.forks_caller:
            build = partial(fork_start.build_inherited, index, self._seeds.for_worker(index))
        else:
            build = self._bootstraps.for_worker(index)
        return self._options.with_template(build)

    def start(self) -> ProcessTransport:
        with self._lock:
            if self._supervisor is not None and self._supervisor.has_ended():
                self._supervisor.close()
                self._supervisor = None
            if self._supervisor is None:
                fill_standard_fds()
                timeout = self._options.start_timeout
                self._supervisor = SupervisorHandle(self._start_supervisor, timeout)
            return self._connect(self._supervisor, Action.START)

    def can_copy(self) -> bool:
        return spawning.can_inspect_processes()

    def expect_copy(self, source: Transport) -> tuple[Transport, tuple[int, ...]]:
        assert isinstance(source, ProcessTransport)
        with self._lock:
            if source.supervisor is not self._supervisor or source.supervisor.has_ended():
                raise RuntimeError(
                    "cannot copy a worker whose supervisor process was killed. Snapshots from "
                    "before are lost; recycle() or restart() gives workers that can be copied"
                )
            transport = self._connect(source.supervisor, Action.EXPECT_COPY)
        return transport, (transport.serial, transport.index)

    def share(self) -> None:
        with self._lock:
            self._users += 1

    def _connect(self, supervisor: SupervisorHandle, action: Action) -> ProcessTransport:
        fill_standard_fds()
        spin_seconds = LONG_SPIN if self._options.has_enough_cores else 0
        return ProcessTransport(
            supervisor,
            action,
            serial=next(self._serials),
            index=self._take_index(),
            transfer=self._transfer,
            notices=self._notices,
            released_indices=self._released_indices,
            poller=FdPoller(spin_seconds),
        )

    def _take_index(self) -> int:
        """Choose a new worker's index. One is reused only if its last worker can write no more."""
        for index in sorted(self._released_indices):
            if self._transfer.read_status(index).has_ended():
                self._released_indices.remove(index)
                return index
        return next(self._new_indices)

    def _start_supervisor(self, callers_end: socket.socket, supervisors_end: socket.socket) -> int:
        """Start a supervisor at the other end of the control socket, and return its pid."""
        if self._options.forks_caller:
            return fork_start.fork_supervisor(
                self._factories, self._options, self._describe_group, callers_end, supervisors_end
            )
        return self._spawn_supervisor(supervisors_end.fileno())

    def _spawn_supervisor(self, control_fd: int) -> int:
        group = self._describe_group(pass_fd=lambda fd: fd)
        modules = self._bootstraps.common_modules
        if group.folders:
            # The user's own modules may look at the working folder as they are imported, and so
            # each worker must import them in its own folder.
            modules = [name for name in modules if imports.is_installed(name)]
        arguments = [os.getpid(), control_fd, tuple(group), modules]
        has_folder = self._folder and os.path.isdir(self._folder)
        return spawning.spawn(
            spawning.Program(self._options.interpreter, fresh_start.__name__, arguments),
            fds=[control_fd, *group.fds()],
            blocked=self._outlasted_signals,
            env=self._options.environ,
            cwd=self._folder if has_folder else None,
        )

    def _describe_group(self, pass_fd: Callable[[int], int]) -> GroupInfo:
        """What a new supervisor is given. `pass_fd` gives the number there of one of our files."""
        tracker = None
        # The messages to a resource tracker have changed, even between patch releases of Python.
        if self._options.other_version in (None, sys.version_info[:3]):
            tracker = shared_blocks.tracker_fd()
        workdir_root = None
        if self._options.workdirs_in:
            workdir_root = f"{self._options.workdirs_in}/remoteobj-{os.urandom(8).hex()}"
            self._workdir_roots.append(workdir_root)
        doorbell_fds = self.doorbell.fds() if self.doorbell else ()
        return GroupInfo(
            has_enough_cores=self._options.has_enough_cores,
            transfer=pass_fd(self._transfer.fd),
            memory=pass_fd(self.memory.fd),
            notices=pass_fd(self._notices.fd),
            doorbell=[pass_fd(fd) for fd in doorbell_fds],
            tracker=None if tracker is None else pass_fd(tracker),
            block_list=pass_fd(self._block_list.fileno()),
            shared=list(self._shared_fds.by_original.values()),
            folders=workdir_root,
            outlasted_signals=self._outlasted_signals,
        )

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users > 0:
                return
        try:
            with suppress(OSError, ValueError):  # If this fails, the supervisor removes the blocks.
                shared_blocks.hand_to_tracker(self._block_list.fileno())
            if self._supervisor is not None:
                self._supervisor.close()
            for root in self._workdir_roots:  # A supervisor that was killed has left its root.
                Folders(root).remove()
        finally:
            self.release()

    def release(self) -> None:
        if self._supervisor is not None:
            self._supervisor.release()
        self._files.close()
