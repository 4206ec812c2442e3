"""`ProcessBackend`: the caller's side of local workers."""

import itertools
import os
import select
import signal
import socket
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

from remoteobj._backends.base import Backend, ExitInfo, Factory, Launcher, out_of_descriptors
from remoteobj._backends.bootstrap import make_bootstraps
from remoteobj._backends.posix import control, supervisor
from remoteobj._wire.channel import Channel
from remoteobj._wire.serialize import introduce
from remoteobj._wire.shm import SharedFile
from remoteobj._wire.system import pipe, require_posix, usable_cores

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# A worker that sees these takes itself for a rank of the caller's MPI job, and hangs.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_SUPERVISOR_EXIT_SECONDS = 1.5
_WORKER_BYTES = 2 * 2**20  # Less than even an idle worker takes.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

_inherited_factories: Sequence[Factory] = ()


class ProcessBackend(Backend):
    """Runs workers as processes on this machine. This is the default backend.

    `start="fresh"` forks them from a clean interpreter. `"fork"` forks them from the caller, so
    factories need not be picklable; that is unsafe once the caller has started threads.
    `environ` adds environment variables, and `initializer()` runs in each worker before its
    factory. A worker that is not built within `start_timeout` seconds is killed.
    """

    def __init__(
        self,
        *,
        start: Literal["fresh", "fork"] = "fresh",
        environ: Mapping[str, str] | None = None,
        initializer: Callable[[], object] | None = None,
        start_timeout: float | None = 300.0,
    ) -> None:
        super().__init__(initializer, start_timeout)
        if start not in ("fresh", "fork"):
            raise ValueError(f'start must be "fresh" or "fork", not {start!r}')
        self._start = start
        self._environ = dict(environ or {})
        if not all(isinstance(text, str) for item in self._environ.items() for text in item):
            raise TypeError(f"environ must map strings to strings, not {environ!r}")

    def _check_room(self, workers: int) -> None:
        require_posix()
        if 2 * workers > os.sysconf("SC_OPEN_MAX"):
            raise out_of_descriptors(workers)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = {"its memory": memory // _WORKER_BYTES, "ulimit -u": os.sysconf("SC_CHILD_MAX")}
        for name, limit in limits.items():
            if 0 < limit < workers:
                raise OSError(
                    f"this system cannot run {workers} workers: {name} allows at most {limit}. "
                    'Pass a smaller workers=, such as "auto"'
                )

    def _launch(self, factories: Sequence[Factory], caller_works: bool) -> Launcher:
        require_posix()
        return _ProcessLauncher(self, factories, len(factories) + caller_works)

    def _worker_environ(self, workers: int) -> dict[str, str]:
        environ = {k: v for k, v in os.environ.items() if not k.startswith(_MPI_PREFIXES)}
        environ |= self._environ
        # The other libraries fall back on OMP_NUM_THREADS, so a user's value must stand alone.
        if "OMP_NUM_THREADS" not in environ:
            for name in _THREAD_VARIABLES:
                environ.setdefault(name, str(max(1, usable_cores() // workers)))
        return environ


class _ProcessLauncher:
    def __init__(self, backend: ProcessBackend, factories: Sequence[Factory], busy: int) -> None:
        """`busy` is the number of processes that share the cores."""
        self._backend, self._factories, self._busy = backend, factories, busy
        self._environ = backend._worker_environ(busy)
        self._folder = os.getcwd()
        self._tickets = itertools.count()
        self._supervisor: _Supervisor | None = None
        self._preload: list[str] = []
        self.bootstraps: Sequence[Factory]
        if backend._start == "fork":
            script = vars(sys.modules["__main__"]).values()
            introduce([*factories, *(value for value in script if isinstance(value, type))])
            self.bootstraps = [partial(_build_inherited, index) for index in range(len(factories))]
        else:
            self.bootstraps, modules = make_bootstraps(factories, backend._initializer)
            if len(factories) > 1 and backend._initializer is None:
                self._preload = sorted(modules)
        self.memory = SharedFile()
        try:
            self.transfer = SharedFile()
        except BaseException:
            self.memory.close()
            raise

    def start(self, index: int) -> "_ProcessTransport":
        if self._supervisor is not None and self._supervisor.has_ended():
            self._supervisor.close()
            self._supervisor = None
        if self._supervisor is None:
            self._supervisor = _Supervisor(self._run_supervisor, self._backend._start_timeout)
        transport = _ProcessTransport(self._supervisor, self.transfer, next(self._tickets), index)
        # With more workers than cores, a spinning caller only holds up those that wait for a turn.
        transport.rewards_spinning = self._busy <= usable_cores()
        return transport

    def _run_supervisor(self, ours: socket.socket, theirs: socket.socket) -> int:
        fds = [theirs.fileno(), self.transfer.fd, self.memory.fd]
        if self._backend._start == "fresh":
            arguments = [os.getpid(), *fds, self._preload]
            options = {"env": self._environ, "cwd": self._folder, "process_group": 0}
            return control.spawn(supervisor.__name__, arguments, fds, **options)
        control.flush_output()
        caller = os.getpid()
        copies = [os.dup(fd) for fd in fds]  # A fork closes every launcher's own descriptors.
        try:
            if pid := os.fork():
                return pid
            try:
                global _inherited_factories
                initializer = self._backend._initializer
                _inherited_factories = [partial(_build, initializer, f) for f in self._factories]
                ours.close()
                theirs.close()
                supervisor.main_in_fork(self._environ, caller, *copies)
            finally:
                os._exit(1)
        finally:
            for fd in copies:
                os.close(fd)

    def slow_start_advice(self) -> str:
        return "If it needs longer, pass backend=ProcessBackend(start_timeout=...)."

    def close(self) -> None:
        try:
            if self._supervisor is not None:
                self._supervisor.close()
        finally:
            self.release()

    def release(self) -> None:
        if self._supervisor is not None:
            self._supervisor.socket.close()
        self.memory.close()
        self.transfer.close()


def _build(initializer: Callable[[], object] | None, factory: Factory) -> Any:
    if initializer is not None:
        initializer()
    return factory()


def _build_inherited(index: int) -> Any:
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
        self.socket.settimeout(min(seconds, 1e6))

    def order(self, what: int, ticket: int, index: int = 0, fds: Sequence[int] = ()) -> bool:
        """Return whether the supervisor was there to take the order."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        try:
            self.socket.sendmsg([control.ORDER.pack(what, ticket, index)], rights, _NO_SIGPIPE)
        except (ConnectionError, TimeoutError):
            return False
        return True

    def has_ended(self, seconds: float = 0.0) -> bool:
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


class _ProcessTransport(Channel):
    rewards_spinning = False

    def __init__(self, owner: _Supervisor, transfer: SharedFile, ticket: int, index: int) -> None:
        self._supervisor, self._transfer, self._ticket = owner, transfer, ticket
        with ExitStack() as theirs, ExitStack() as ours:
            their_reader, writer = pipe()
            theirs.push(their_reader)
            ours.push(writer)
            reader, their_writer = pipe()
            theirs.push(their_writer)
            ours.push(reader)
            owner.order(
                control.START, ticket, index, [their_reader.fileno(), their_writer.fileno()]
            )
            to_worker, to_caller = control.regions(transfer, index)
            super().__init__(reader, writer, to_caller, to_worker)
            ours.pop_all()

    def has_ended(self) -> bool:
        return control.read_status(self._transfer, self._ticket)[1] is not None

    def interrupt(self) -> None:
        self._signal(control.INTERRUPT)

    def kill(self) -> None:
        self._signal(control.KILL)

    def _signal(self, what: int) -> None:
        # The supervisor knows if the pid is still this worker's. Without it, a lock tells.
        if self._supervisor.socket.fileno() < 0 or not self._supervisor.order(what, self._ticket):
            pid, _ = control.read_status(self._transfer, self._ticket)
            if pid and control.is_living_worker(self._transfer, pid):
                supervisor.signal_worker(pid, what)

    def exit_info(self) -> ExitInfo:
        pid, code = control.read_status(self._transfer, self._ticket)
        if not pid:
            reason = os.strerror(code) if code else "see its error output"
            return ExitInfo("failed to start", reason=reason)
        if code is None:
            return ExitInfo("ended")
        if code >= 0:
            return ExitInfo(f"exited with code {code}", code)
        name = {int(number): number.name for number in signal.Signals}.get(-code, f"signal {-code}")
        reason = "the system may have run out of memory" if -code == signal.SIGKILL else ""
        return ExitInfo(f"was killed by {name}", code, reason)
