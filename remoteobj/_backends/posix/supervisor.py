"""The process that starts workers, reports their end, and outlives the caller to end them."""

import errno
import gc
import importlib
import os
import select
import signal
import socket
import threading
import traceback
from contextlib import suppress
from io import FileIO
from time import monotonic
from typing import NamedTuple, NoReturn

from remoteobj._backends.posix import child, control, orphans
from remoteobj._wire.shm import SharedFile
from remoteobj._wire.system import on_linux

_TICK_SECONDS = 0.25
_ORPHAN_SECONDS = 1.5  # How long the workers of a dead caller get to close their objects.


def main(caller: int, orders: int, transfer: int, memory: int, preload: list[str]) -> NoReturn:
    supervisor = Supervisor(caller, orders, transfer, memory)
    can_fork = on_linux()  # macOS's system libraries do not survive a fork.
    if can_fork and preload:
        supervisor.import_modules(preload)
        can_fork = _is_single_threaded()
    supervisor.run(can_fork)


def main_in_fork(environ: dict[str, str], caller: int, *fds: int) -> NoReturn:
    """Shed what belongs to the caller, of which this process is a fork, then supervise."""
    gc.freeze()  # The caller's garbage is not ours to finalise.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.clear()
    os.environ.update(environ)
    Supervisor(caller, *fds).run(can_fork=True)


def signal_worker(pid: int, order: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL if order == control.KILL else child.INTERRUPT_SIGNAL)
        if order == control.KILL:
            os.killpg(pid, signal.SIGKILL)


def _leave_terminal() -> None:
    """Or a worker would be stopped as a background job when it uses the caller's terminal.

    A new session would do the same. But Linux may then schedule the workers as a group apart from
    the caller, and neither could yield its core to the other.
    """
    import fcntl
    import termios

    for number in signal.SIGTTIN, signal.SIGTTOU:  # In case the terminal cannot be opened.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def _is_single_threaded() -> bool:
    """Whether the imports have left no thread whose locks a fork would inherit."""
    if threading.active_count() > 1:
        return False
    if len(os.listdir("/proc/self/task")) > 1:
        # Some pools, such as OpenBLAS's, stop themselves for a fork. See which are left.
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) == 1


class _Worker(NamedTuple):
    ticket: int
    requests: FileIO
    replies: FileIO


class Supervisor:
    def __init__(self, caller: int, orders: int, transfer: int, memory: int) -> None:
        _leave_terminal()
        for fd in orders, transfer, memory:
            os.set_inheritable(fd, False)
        self._caller = caller
        self._orders = socket.socket(fileno=orders)
        self._orders.setblocking(True)
        self._transfer, self._memory = SharedFile(transfer), memory
        self._children: dict[int, _Worker] = {}
        # Kept open until the worker is replaced, so that the caller never gets a SIGPIPE.
        self._request_pipes: dict[int, FileIO] = {}
        self._wakeup, self._waker = control.socket_pair()
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for number in signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, lambda *_: None)

    def import_modules(self, names: list[str]) -> None:
        """Import once what every worker would. Those that fail are the workers' to report."""
        hangup = select.poll()
        hangup.register(self._orders, select.POLLRDHUP)

        def exit_if_unwanted(*_: object) -> None:
            if os.getppid() != self._caller or hangup.poll(0):
                os.killpg(0, signal.SIGKILL)

        signal.signal(signal.SIGALRM, exit_if_unwanted)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        for name in names:
            with suppress(BaseException):
                importlib.import_module(name)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def run(self, can_fork: bool) -> NoReturn:
        try:
            gc.freeze()  # Or each worker's collector would copy every page that it shares.
            orphans.adopt()
            self._waker.setblocking(False)
            signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            # The parent's id tells of its death even if a fork of it holds the socket open.
            while os.getppid() == self._caller:
                if self._sleep(self._orders) and not self._obey(can_fork):
                    break
        except BaseException:
            traceback.print_exc()
        finally:
            self._end_everything()
            os._exit(0)

    def _sleep(self, *watched: socket.socket) -> bool:
        """Wait for a tick, a child's end or one of `watched`; return whether it was that."""
        poller = select.poll()
        for source in self._wakeup, *watched:
            poller.register(source, select.POLLIN)
        ready = dict(poller.poll(_TICK_SECONDS * 1000))
        if ready.pop(self._wakeup.fileno(), None):
            self._wakeup.recv(4096)
        self._reap()
        return bool(ready)

    def _obey(self, can_fork: bool) -> bool:
        """Carry out one order; return False if there will be no more."""
        data, fds, _, _ = socket.recv_fds(self._orders, control.ORDER.size, 2)
        if not data:
            return False
        what, ticket, index = control.ORDER.unpack(data)
        if what != control.START:
            for pid, worker in self._children.items():
                if worker.ticket == ticket:
                    signal_worker(pid, what)
        elif len(fds) == 2:
            self._start(_Worker(ticket, FileIO(fds[0], "r"), FileIO(fds[1], "w")), index, can_fork)
        else:  # The kernel drops the descriptors that we have no room for.
            control.write_status(self._transfer, ticket, 0, errno.EMFILE)
            for fd in fds:
                os.close(fd)
        return True

    def _start(self, worker: _Worker, index: int, can_fork: bool) -> None:
        if index in self._request_pipes:
            self._request_pipes[index].close()
        self._request_pipes[index] = worker.requests
        fds = [worker.requests.fileno(), worker.replies.fileno(), self._transfer.fd, self._memory]
        control.flush_output()
        try:
            if not can_fork:
                pid = control.spawn(child.__name__, [index, *fds], fds, process_group=0)
            elif not (pid := os.fork()):
                self._become_worker(index, fds)
        except OSError as error:
            control.write_status(self._transfer, worker.ticket, 0, error.errno)
            worker.replies.close()
            return
        self._children[pid] = worker
        control.write_status(self._transfer, worker.ticket, pid)

    def _become_worker(self, index: int, fds: list[int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for end in self._orders, self._wakeup, self._waker:
                end.close()
            for sibling in self._children.values():
                sibling.replies.close()
            for other, pipe in self._request_pipes.items():
                if other != index:
                    pipe.close()
            child.main(index, *fds)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if worker := self._children.pop(pid, None):
                    self._report(pid, worker, os.waitstatus_to_exitcode(status))

    def _report(self, pid: int, worker: _Worker, exitcode: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        orphans.end(of_worker=pid, spare=self._children)
        control.write_status(self._transfer, worker.ticket, pid, exitcode)
        worker.replies.close()  # Only now does the caller see the end, so the status is there.

    def _end_everything(self) -> None:
        for order in control.INTERRUPT, control.KILL:
            for pid in self._children:
                signal_worker(pid, order)
            deadline = monotonic() + _ORPHAN_SECONDS
            while self._children and monotonic() < deadline:
                self._sleep()
        orphans.end(of_worker=None, spare=self._children)
