"""The caller's side of local workers: their supervisor, and the transport to each."""

import errno
import itertools
import os
import select
import signal
import socket
import sys
import threading
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic, sleep
from typing import Any

from remoteobj._backends.launch_options import LaunchOptions
from remoteobj._backends.posix import control, job_signals, shared_blocks, supervisor
from remoteobj._copying.folders import Folders
from remoteobj._host.cancels import CancelWriter
from remoteobj._inherit import imports, seeding
from remoteobj._inherit.bootstrap import Bootstraps
from remoteobj._logs.notices import NoticeFile, NoticeReader
from remoteobj._system import buffers
from remoteobj._system.command_processes import started_by
from remoteobj._system.descriptors import fill_standard_fds, pipe
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.platform import on_linux
from remoteobj._system.poll import LONG_SPIN, FdPoller
from remoteobj._system.processes import interrupt
from remoteobj._system.root_seeds import Seeds
from remoteobj._wire import script
from remoteobj._wire.channel import Channel
from remoteobj._wire.multiprocessing_internals import SharedFds
from remoteobj._wire.serialize import introduce
from remoteobj._wire.shm import SharedFile
from remoteobj._workers.backend import CopyingLauncher, ExitInfo, Factory, Transport

_SUPERVISOR_EXIT_SECONDS, _SUPERVISOR_REPORT_SECONDS = 1.5, 2.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

_inherited_factories: Sequence[Factory] = ()


class ProcessLauncher(CopyingLauncher):
    memory: SharedFile

    def __init__(self, factories: Sequence[Factory], options: LaunchOptions) -> None:
        fill_standard_fds()
        self._factories, self._options, self._tickets = factories, options, itertools.count()
        self._supervisor: _Supervisor | None = None
        self._users, self._lock = 1, threading.RLock()  # A clone shares its source's launcher.
        self._new_indices, self.released_indices = itertools.count(), list[int]()
        self._outlasted_signals = job_signals.handled()
        self._folder: str | None = None
        self._roots: list[str] = []  # Of each supervisor's working folders.
        with suppress(FileNotFoundError):
            self._folder = os.getcwd()
        with ExitStack() as stack:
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
            self._ledger = stack.enter_context(shared_blocks.new_ledger())
            self.memory = SharedFile()
            stack.callback(self.memory.close)
            self.transfer = SharedFile()
            stack.callback(self.transfer.close)
            self.notices = NoticeFile()
            stack.callback(self.notices.close)
            if on_linux():
                self.doorbell = Doorbell()
                stack.callback(self.doorbell.close)
            self._files = stack.pop_all()

    def bootstrap(self, index: int) -> Factory:
        if not self._options.forks_caller:
            return self._options.with_template(self._bootstraps.for_worker(index))
        return self._options.with_template(
            partial(_build_inherited, index, self._seeds.for_worker(index))
        )

    def start(self) -> "_ProcessTransport":
        with self._lock:
            if self._supervisor is not None and self._supervisor.has_ended():
                self._supervisor.close()
                self._supervisor = None
            if self._supervisor is None:
                fill_standard_fds()
                forks = self._options.forks_caller
                run = self._fork_supervisor if forks else self._spawn_supervisor
                self._supervisor = _Supervisor(run, self._options.start_timeout)
            return self._connect(self._supervisor, control.START)

    def can_copy(self) -> bool:
        return control.can_inspect_processes()

    def expect_copy(self, source: Transport) -> tuple[Transport, tuple[int, ...]]:
        assert isinstance(source, _ProcessTransport)
        with self._lock:
            if source.supervisor is not self._supervisor or source.supervisor.has_ended():
                raise RuntimeError(
                    "cannot copy a worker whose supervisor process was killed. Snapshots from "
                    "before are lost; recycle() or restart() gives workers that can be copied"
                )
            transport = self._connect(source.supervisor, control.EXPECT)
        return transport, (transport.ticket, transport.index)

    def share(self) -> None:
        with self._lock:
            self._users += 1

    def _connect(self, owner: "_Supervisor", order: int) -> "_ProcessTransport":
        fill_standard_fds()
        transport = _ProcessTransport(self, owner, order, next(self._tickets), self._free_index())
        transport.poller = FdPoller(LONG_SPIN if self._options.has_enough_cores else 0)
        return transport

    def _free_index(self) -> int:
        """One whose last worker can write nothing more."""
        for index in sorted(self.released_indices):
            if control.read_status(self.transfer, index)[1] is not None:
                self.released_indices.remove(index)
                return index
        return next(self._new_indices)

    def _group_info(self, copy: Callable[[int], int]) -> control.GroupInfo:
        # What is said to a resource tracker has changed, even between patch releases.
        is_alike = self._options.other_version in (None, sys.version_info[:3])
        tracker = shared_blocks.tracker_fd() if is_alike else None
        if parent := self._options.workdirs_in:
            self._roots.append(f"{parent}/remoteobj-{os.urandom(8).hex()}")
        return control.GroupInfo(
            has_enough_cores=self._options.has_enough_cores,
            transfer=copy(self.transfer.fd),
            memory=copy(self.memory.fd),
            notices=copy(self.notices.fd),
            doorbell=list(map(copy, self.doorbell.fds() if self.doorbell else ())),
            tracker=None if tracker is None else copy(tracker),
            ledger=copy(self._ledger.fileno()),
            shared=list(self._shared_fds.by_original.values()),
            folders=self._roots[-1] if parent else None,
            outlasted_signals=self._outlasted_signals,
        )

    def _spawn_supervisor(self, ours: socket.socket, theirs: socket.socket) -> int:
        group, folder = self._group_info(int), self._folder
        modules = self._bootstraps.common_modules
        if group.folders:  # The user's own may look at the working folder when they are imported.
            modules = list(filter(imports.is_installed, modules))
        arguments = [os.getpid(), theirs.fileno(), tuple(group), modules]
        return control.spawn(
            control.Program(self._options.interpreter, supervisor.__name__, arguments),
            [theirs.fileno(), *group.fds()],
            blocked=self._outlasted_signals,
            env=self._options.environ,
            cwd=folder if folder and os.path.isdir(folder) else None,
        )

    def _fork_supervisor(self, ours: socket.socket, theirs: socket.socket) -> int:
        global _inherited_factories
        caller, initializer = os.getpid(), self._options.initializer
        script.find_if_spawned()
        classes = [value for value in script.namespace().values() if isinstance(value, type)]
        script.has_workers = True
        fingerprints = introduce([initializer, *self._factories, *classes])
        buffers.flush_output()
        with ExitStack() as copies:  # A fork closes every launcher's own descriptors.

            def copy(fd: int) -> int:
                copies.callback(os.close, fd := os.dup(fd))
                return fd

            orders, group = copy(theirs.fileno()), self._group_info(copy)
            # The caller's handlers must not run in the fork, which unblocks these when it is ready.
            copies.enter_context(job_signals.blocked(job_signals.ALL))
            if pid := os.fork():
                return pid
            try:
                _inherited_factories = [partial(_build, initializer, f) for f in self._factories]
                script.depth, script.received = script.depth + 1, fingerprints
                script.has_workers = False
                sys.path[:] = self._options.interpreter.folders
                ours.close()
                theirs.close()
                supervisor.main_in_fork(self._options.environ, caller, orders, group)
            except BaseException:
                control.show_traceback()
                raise
            finally:
                os._exit(1)

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users > 0:
                return
        try:
            with suppress(OSError, ValueError):  # Then the supervisor removes the blocks.
                shared_blocks.hand_to_tracker(self._ledger.fileno())
            if self._supervisor is not None:
                self._supervisor.close()
            for root in self._roots:  # In case its supervisor was killed.
                Folders(root).remove()
        finally:
            self.release()

    def release(self) -> None:
        if self._supervisor is not None:
            self._supervisor.socket.close()
        self._files.close()


def _build(initializer: Callable[[], object] | None, factory: Factory) -> Any:
    if initializer is not None:
        initializer()
    return factory()


def _build_inherited(index: int, seeds: Seeds) -> Any:
    seeding.seed_streams(seeds)
    return _inherited_factories[index]()


class _Supervisor:
    """The caller's handle on a supervisor process."""

    def __init__(self, run: Callable[[socket.socket, socket.socket], int], seconds: float) -> None:
        self.socket, theirs = control.socket_pair()
        try:
            with theirs:
                self.pid = run(self.socket, theirs)
        except BaseException:
            self.socket.close()
            raise
        self.patience = min(seconds, 1e6)
        self.socket.settimeout(self.patience)

    def order(self, what: int, ticket: int, index: int = 0, fds: Sequence[int] = ()) -> bool:
        """Return whether the supervisor was there to take the order."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        message, give_up = [control.ORDER.pack(what, ticket, index)], monotonic() + self.patience
        while True:
            try:
                self.socket.sendmsg(message, rights, _NO_SIGPIPE)
                return True
            except (ConnectionError, TimeoutError):
                return False
            except OSError as error:
                # So macOS says that it has no room for the descriptors yet.
                if error.errno != errno.EMSGSIZE or monotonic() > give_up:
                    raise
            sleep(0.001)

    def has_ended(self, seconds: float = 0.0) -> bool:
        if self.socket.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)  # It never writes, so this means the end.
        return bool(poller.poll(seconds * 1000))

    def close(self) -> None:
        if self.socket.fileno() < 0:
            return
        try:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
            self.has_ended(_SUPERVISOR_EXIT_SECONDS)
        finally:  # Also after Ctrl-C, or it would be left a zombie.
            if not self.has_ended(_SUPERVISOR_EXIT_SECONDS):
                os.kill(self.pid, signal.SIGKILL)
            with self.socket, suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
                os.waitpid(self.pid, 0)


class _ProcessTransport(Channel, Transport):
    def __init__(
        self, launcher: ProcessLauncher, owner: _Supervisor, order: int, ticket: int, index: int
    ) -> None:
        self.supervisor, self.ticket, self.index = owner, ticket, index
        self._released_indices, self._was_killed = launcher.released_indices, False
        self._transfer = launcher.transfer
        self._notices = NoticeReader(launcher.notices, index, ticket)
        self._pauses = control.Pauses(self._transfer)
        self._cancels = control.cancel_writer(self._transfer, index)
        control.clear_entry(self._transfer, index)
        with ExitStack() as theirs, ExitStack() as ours:
            their_reader, writer = pipe()
            theirs.push(their_reader)
            ours.push(writer)
            reader, their_writer = pipe()
            theirs.push(their_writer)
            ours.push(reader)
            fds = [their_reader.fileno(), their_writer.fileno()]
            if owner.order(order, ticket, index, fds) and not on_linux():
                # macOS can lose a descriptor that its sender closes while it is on its way.
                self._wait_for_status(owner.patience)
            to_worker, to_caller = control.regions(self._transfer, index)
            super().__init__(reader, writer, to_caller, to_worker)
            ours.pop_all()

    def _wait_for_status(self, seconds: float) -> None:
        give_up = monotonic() + seconds
        while control.read_status(self._transfer, self.index) == (0, None):
            if self.supervisor.has_ended(0.001) or monotonic() > give_up:
                return

    def release(self) -> None:
        super().release()
        released, self._released_indices = self._released_indices, []  # Only once.
        released.append(self.index)

    def has_ended(self) -> bool:
        return control.read_status(self._transfer, self.index)[1] is not None

    def interrupt(self) -> None:
        self._signal(control.INTERRUPT)

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        with self._cancels.requesting(call_id):
            if decide():
                pid, exitcode = control.read_status(self._transfer, self.index)
                if pid and exitcode is None:
                    with suppress(ProcessLookupError):
                        os.kill(pid, control.CANCEL_SIGNAL)

    def cancel_writer(self) -> CancelWriter:
        return self._cancels

    def last_begun(self) -> int:
        return self._cancels.last_begun()

    def interrupt_processes(self, spared: Collection[int]) -> None:
        pid, exitcode = control.read_status(self._transfer, self.index)
        if not pid or exitcode is not None:
            return
        if not on_linux():  # They cannot be listed. The worker itself ignores the signal.
            return interrupt([-pid])
        started = started_by(pid, self.supervisor.pid, spared)
        interrupt(started)
        for each in started:
            self.supervisor.order(control.KILL_SOON, self.ticket, each)

    def take_notices(self) -> Iterable[bytes]:
        return self._notices.take()

    def paused_seconds(self, since: float) -> float:
        return self._pauses.seconds_since(since)

    def abort(self) -> None:
        self._signal(control.ABORT)

    def kill(self) -> None:
        self._was_killed = True
        self._signal(control.KILL)

    def _signal(self, what: int) -> None:
        # The supervisor knows if the pid is still this worker's. Without it, a lock tells.
        if self.supervisor.socket.fileno() < 0 or not self.supervisor.order(what, self.ticket):
            pid, _ = control.read_status(self._transfer, self.index)
            if pid and control.is_living_worker(self._transfer, pid):
                supervisor.signal_worker(pid, what)

    def exit_info(self) -> ExitInfo:
        if not self._was_killed:  # A supervisor loses pipes it has no room for before it reports.
            self._wait_for_status(_SUPERVISOR_REPORT_SECONDS)
        pid, code = control.read_status(self._transfer, self.index)
        if not pid:
            reason = os.strerror(code) if code else "see its error output"
            return ExitInfo("failed to start", reason=reason, error_number=code)
        if code is None:
            return ExitInfo("ended")
        if code >= 0:
            return ExitInfo(f"exited with code {code}", code)
        if -code == control.SIGNALS[control.ABORT]:
            code = -signal.SIGKILL  # To the user, it was killed all the same.
        name = {int(number): number.name for number in signal.Signals}.get(-code, f"signal {-code}")
        reason = "the system may have run out of memory" if -code == signal.SIGKILL else ""
        stack = control.take_stack(self._transfer, self.index)
        return ExitInfo(f"was killed by {name}", code, reason, stack)
