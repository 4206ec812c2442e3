"""The process that starts workers, reports their end, and outlives the caller to end them."""

from __future__ import annotations

import atexit
import errno
import fcntl
import gc
import logging
import os
import select
import signal
import socket
import sys
import termios
import traceback
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import FileIO
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from remoteobj._backends.interpreter import this_interpreter
from remoteobj._backends.posix import child, control, job_signals, shared_blocks, user_forks
from remoteobj._copying.folders import Folders
from remoteobj._inherit import imports
from remoteobj._system import buffers, orphans
from remoteobj._system.command_processes import Stragglers
from remoteobj._system.descriptors import fill_standard_fds
from remoteobj._system.platform import on_linux
from remoteobj._wire.shm import SharedFile
from remoteobj._workers.backend import exit_hooks

_ORPHAN_SECONDS = 1.5  # How long the workers of a dead caller get to close their objects.
_FILES_AT_ONCE = 8  # Removing a large folder must not hold up orders.


def main(caller: int, orders: int, info: Any, modules: list[str], *unshared: Any) -> None:
    """Returns only in a worker, whose interpreter then exits in the usual way."""
    imports.unshared += (imports.Unshared(*each) for each in unshared)
    group = control.GroupInfo(*info)
    supervisor = Supervisor(caller, orders, group)
    can_fork = on_linux()  # macOS's system libraries do not survive a fork.
    if modules and control.can_inspect_processes():
        from remoteobj._backends.posix.preload import import_for_all

        user_forks.watch()
        interpreter, environ = this_interpreter(), dict(os.environ)
        if failure := import_for_all(modules, supervisor.is_unwanted):
            # The fault is mostly with the user's own modules, and the time with the others.
            retries = [] if unshared else failure.packages
            count = failure.users_modules if retries else failure.all_modules
            arguments = [caller, orders, info, retries, *unshared, (failure.reason, count)]
            weakref.finalize._exitfunc()  # type: ignore[attr-defined]  # Temporary folders go.
            command, fd = control.Program(interpreter, __name__, arguments).command()
            for each in fd, orders, *group.fds():
                os.set_inheritable(each, True)
            buffers.flush_output()
            with job_signals.blocked(group.outlasted_signals):
                os.execve(command[0], command, environ)
    child.main(*supervisor.run(can_fork))


def main_in_fork(
    environ: dict[str, str], caller: int, orders: int, group: control.GroupInfo
) -> NoReturn:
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
    for logger in logging.root, *logging.root.manager.loggerDict.values():
        vars(logger).update(handlers=[], filters=[])  # Records reach them in the caller.
    arguments = Supervisor(caller, orders, group).run(can_fork=True)
    _shed_exit_hooks()
    child.main(*arguments)
    os._exit(0)  # The rest of the stack is the caller's.


def _shed_exit_hooks() -> None:
    """Drop the caller's, and keep those that modules register only once, on import."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    if util := sys.modules.get("multiprocessing.util"):
        vars(sys.modules["multiprocessing.process"])["_children"] = set()
        util._finalizer_registry.clear()
        util._run_after_forkers()
        atexit.register(util._exit_function)
    for hook in exit_hooks:
        atexit.register(hook)


def signal_worker(pid: int, order: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, control.SIGNALS[order])
        if order == control.KILL:
            os.killpg(pid, signal.SIGKILL)


def _leave_terminal() -> None:
    """Or a worker would be stopped as a background job when it uses the caller's terminal.

    A new session would do the same. But Linux may then schedule the workers as a group apart from
    the caller, and neither could yield its core to the other.
    """
    for number in signal.SIGTTIN, signal.SIGTTOU:  # In case the terminal cannot be opened.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


class _Worker(NamedTuple):
    ticket: int
    place: int
    requests: FileIO
    replies: FileIO


class _Forked(BaseException):
    """Takes a new worker out of the supervisor's loop. It holds the arguments of `child.main`."""


class Supervisor:
    def __init__(self, caller: int, orders: int, group: control.GroupInfo) -> None:
        fill_standard_fds()
        _leave_terminal()
        for fd in orders, *group.fds():
            os.set_inheritable(fd, False)
        self._caller, self._group, self._transfer = caller, group, SharedFile(group.transfer)
        self._orders = socket.socket(fileno=orders)
        self._orders.setblocking(True)
        self._children: dict[int, _Worker] = {}
        self._expected: dict[int, _Worker] = {}  # By ticket, the copies that are yet to be forked.
        self._adoptions, self._adoptions_writer = control.socket_pair(socket.SOCK_DGRAM)
        # Kept open until the worker is replaced, so that the caller never gets a SIGPIPE.
        self._request_pipes: dict[int, FileIO] = {}
        self._wakeup, self._waker = control.socket_pair()
        self._clock = control.read_clock(self._transfer)._replace(ticked=0.0)
        self._folders = Folders(group.folders) if group.folders else None
        self._sweeping: Iterator[bool] | None = None  # While there is trash.
        self._is_stopping = False
        self._stragglers = Stragglers()
        self._can_copy = control.can_inspect_processes()
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        job_signals.outlast(group.outlasted_signals)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for number in signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, lambda *_: None)

    def is_unwanted(self) -> bool:
        hangup = select.poll()
        hangup.register(self._orders, select.POLLRDHUP)
        return os.getppid() != self._caller or bool(hangup.poll(0))

    def run(self, can_fork: bool) -> tuple[Any, ...]:
        """Returns only in a new worker, with the arguments of `child.main`."""
        try:
            gc.freeze()  # Or each worker's collector would copy every page that it shares.
            orphans.adopt()
            if self._folders:
                self._folders.create()
            self._waker.setblocking(False)
            signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            self._handle_stop_signals(lambda *_: setattr(self, "_is_stopping", True))
            # The parent's id tells of its death even if a fork of it holds the socket open.
            while os.getppid() == self._caller and not self._is_stopping:
                ready = self._sleep(self._orders, self._adoptions)
                if self._orders.fileno() in ready:  # First, for a copy's order came before it did.
                    if not self._obey(can_fork):
                        break
                elif ready:
                    self._adopt()
        except _Forked as forked:
            return forked.args
        except BaseException:
            traceback.print_exc()
        try:
            self._end_everything()
        finally:
            os._exit(0)

    def _handle_stop_signals(self, handler: Any) -> None:
        for number in job_signals.ALL:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # As SIGHUP is under nohup.
            if not is_ignored and number not in self._group.outlasted_signals:
                signal.signal(number, handler)

    def _sleep(self, *watched: socket.socket) -> Collection[int]:
        """Wait for a tick, a child's end or one of `watched`; return those that are ready."""
        poller = select.poll()
        for source in self._wakeup, *watched:
            poller.register(source, select.POLLIN)
        if self._sweeping and not any([*islice(self._sweeping, _FILES_AT_ONCE)]):
            self._sweeping = None
        ready = dict(poller.poll(0 if self._sweeping else control.TICK_SECONDS * 1000))
        self._clock = self._clock.tick()
        control.write_clock(self._transfer, self._clock)
        if ready.pop(self._wakeup.fileno(), None):
            self._wakeup.recv(4096)
        self._stragglers.kill_overdue()
        self._reap()
        if not ready:
            self._drop_abandoned()
        return ready

    def _drop_abandoned(self) -> None:
        """A caller that was interrupted has closed its pipes to a copy that will never come."""
        for worker in list(self._expected.values()):
            hangup = select.poll()
            hangup.register(worker.requests, select.POLLHUP)
            if hangup.poll(0):
                self._report_no_start(self._expected.pop(worker.ticket), errno.ECANCELED)
                self._request_pipes.pop(worker.place).close()

    def _obey(self, can_fork: bool) -> bool:
        """Carry out one order; return False if there will be no more."""
        data, fds, _, _ = socket.recv_fds(self._orders, control.ORDER.size, 2)
        if not data:
            return False
        what, ticket, index = control.ORDER.unpack(data)
        if what == control.KILL_SOON:
            self._stragglers.add([index])
        elif what not in (control.START, control.EXPECT):
            for pid, worker in self._children.items():
                if worker.ticket == ticket:
                    signal_worker(pid, what)
            if what == control.KILL and ticket in self._expected:
                self._report_no_start(self._expected.pop(ticket), errno.ECANCELED)
        elif len(fds) == 2:
            worker = _Worker(ticket, index, FileIO(fds[0], "r"), FileIO(fds[1], "w"))
            if index in self._request_pipes:
                self._request_pipes[index].close()
            self._request_pipes[index] = worker.requests
            if what == control.EXPECT:
                self._expected[ticket] = worker
            else:
                self._start(worker, can_fork)
        else:  # The kernel drops the descriptors that we have no room for.
            control.write_status(self._transfer, index, 0, errno.EMFILE)
            for fd in fds:
                os.close(fd)
        return True

    def _start(self, worker: _Worker, can_fork: bool) -> None:
        pipes = [worker.requests.fileno(), worker.replies.fileno()]
        buffers.flush_output()
        try:
            if not can_fork:
                arguments = [(worker.place, worker.ticket, *pipes), tuple(self._group), None]
                program = control.Program(this_interpreter(), child.__name__, arguments)
                blocked = self._group.outlasted_signals
                pid = control.spawn(program, pipes + self._group.fds(), blocked)
            elif not (pid := os.fork()):
                self._become_worker(worker)
        except OSError as error:
            self._report_no_start(worker, error.errno)
            return
        self._children[pid] = worker
        control.write_status(self._transfer, worker.place, pid)

    def _adopt(self) -> None:
        """Give a worker's new copy its pipes. Only a living one takes them, so its pid is good."""
        data, fds, _, _ = socket.recv_fds(self._adoptions, control.ADOPTION.size, 1)
        ticket, pid = control.ADOPTION.unpack(data)
        for fd in fds:
            with socket.socket(fileno=fd) as copy, suppress(OSError, KeyError):
                worker = self._expected[ticket]
                socket.send_fds(copy, [b"!"], [worker.requests.fileno(), worker.replies.fileno()])
                self._children[pid] = self._expected.pop(ticket)
                control.write_status(self._transfer, worker.place, pid)

    def _report_no_start(self, worker: _Worker, error_number: int | None) -> None:
        control.write_status(self._transfer, worker.place, 0, error_number)
        worker.replies.close()

    def _become_worker(self, worker: _Worker) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._handle_stop_signals(signal.SIG_DFL)
            for end in self._orders, self._wakeup, self._waker, self._adoptions:
                end.close()
            for sibling in [*self._children.values(), *self._expected.values()]:
                sibling.replies.close()
            # Descriptors that no file of the supervisor's owns.
            pipes = os.dup(worker.requests.fileno()), os.dup(worker.replies.fileno())
            for pipe in worker.replies, *self._request_pipes.values():
                pipe.close()
            adoptions = self._adoptions_writer.detach() if self._can_copy else None
            self._adoptions_writer.close()
        except BaseException:
            try:
                control.show_traceback()
            finally:
                os._exit(1)
        address = worker.place, worker.ticket, *pipes
        raise _Forked(address, self._group, adoptions)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if worker := self._children.pop(pid, None):
                    self._report(pid, worker, os.waitstatus_to_exitcode(status))
                else:  # It may be a copy that did not get as far as its adoption.
                    self._discard_folder(pid)

    def _discard_folder(self, pid: int) -> None:
        if self._folders and self._folders.discard(pid):
            self._sweeping = self._folders.sweeping()

    def _report(self, pid: int, worker: _Worker, exitcode: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        orphans.end(of_worker=pid, spare=self._children)
        self._discard_folder(pid)
        control.write_status(self._transfer, worker.place, pid, exitcode)
        worker.replies.close()  # Only now does the caller see the end, so the status is there.

    def _end_everything(self) -> None:
        self._adoptions.close()
        for order in control.INTERRUPT, control.KILL:
            for pid in self._children:
                signal_worker(pid, order)
            deadline = monotonic() + _ORPHAN_SECONDS
            while self._children and monotonic() < deadline:
                self._sleep()
        orphans.end(of_worker=None, spare=self._children)
        shared_blocks.remove(self._group.ledger)
        if self._folders:
            self._folders.remove()
