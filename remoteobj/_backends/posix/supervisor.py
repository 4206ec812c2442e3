"""The supervisor's loop, which starts workers, signals them, and reports how they ended.

The supervisor is the parent of every worker in its group. So it knows their exit codes, and knows
that a pid is still a worker's when it sends a signal. It lives until the caller closes the control
socket or dies. Then it ends the workers, and removes what they have left.

A forked worker begins inside this loop. It leaves the loop by raising `_Forked`, so that it runs
the user's object outside the supervisor's error handling, and can exit as a program does.
"""

from __future__ import annotations

import errno
import fcntl
import gc
import os
import select
import signal
import socket
import termios
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import FileIO
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from remoteobj._backends.interpreter import this_interpreter
from remoteobj._backends.posix import child, control, job_signals, pauses, shared_blocks, spawning
from remoteobj._backends.posix.control import Action, Address, GroupInfo
from remoteobj._backends.posix.transfer_file import Status, TransferFile
from remoteobj._copying.folders import Folders
from remoteobj._system import buffers, orphans
from remoteobj._system.command_processes import Stragglers
from remoteobj._system.descriptors import fill_standard_fds

_ORPHAN_SECONDS = 1.5  # How long the workers of a dead caller get to close their objects.
_FILES_AT_ONCE = 8  # Removing a large folder must not delay control messages.
_PIPES_PER_WORKER = 2
_WAKEUP_BYTES = 4096  # How many wake-ups are cleared from the socket at once.


class NewWorker(NamedTuple):
    """The arguments of `child.main`."""

    address: Address
    group: GroupInfo
    adoptions: int | None


class _Forked(BaseException):
    """Takes a new worker out of the supervisor's loop."""

    def __init__(self, worker: NewWorker) -> None:
        self.worker = worker


class _Worker(NamedTuple):
    """The supervisor's record of a worker, with copies of the worker's ends of the pipes."""

    worker_index: int
    serial: int
    requests: FileIO
    replies: FileIO

    def pipe_fds(self) -> list[int]:
        return [self.requests.fileno(), self.replies.fileno()]


class Supervisor:
    """Making this object sets up the process's terminal and signals. `run` is then the loop."""

    def __init__(self, caller_pid: int, control_fd: int, group: GroupInfo) -> None:
        fill_standard_fds()
        _leave_terminal()
        for fd in control_fd, *group.fds():
            os.set_inheritable(fd, False)
        self._caller_pid = caller_pid
        self._group = group
        self._transfer = TransferFile(group.transfer)
        self._control = socket.socket(fileno=control_fd)
        self._control.setblocking(True)
        self._children: dict[int, _Worker] = {}  # The living workers, by pid.
        self._expected: dict[int, _Worker] = {}  # The copies that are yet to come, by serial.
        # Each worker inherits the writer, by which a new copy of it asks to be adopted.
        self._adoptions, self._adoptions_writer = control.socket_pair(socket.SOCK_DGRAM)
        # By index. Each stays open until its index is reused, so the caller never gets a SIGPIPE.
        self._request_pipes: dict[int, FileIO] = {}
        # Python writes a byte here for each signal, such as SIGCHLD, which ends our sleep.
        self._wakeup_reader, self._wakeup_writer = control.socket_pair()
        # The time since an earlier supervisor's last tick is no pause.
        self._clock = pauses.read_clock(self._transfer)._replace(ticked_at=0.0)
        self._folders = Folders(group.folders) if group.folders else None
        self._sweeping: Iterator[bool] | None = None  # Set while a folder is being removed.
        self._is_stopping = False
        self._stragglers = Stragglers()
        self._can_copy = spawning.can_inspect_processes()
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        job_signals.outlast(group.outlasted_signals)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for number in signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, lambda *_: None)

    def is_unwanted(self) -> bool:
        """Whether the caller has died, or has closed the control socket. Linux only."""
        hangup = select.poll()
        hangup.register(self._control, select.POLLRDHUP)
        return os.getppid() != self._caller_pid or bool(hangup.poll(0))

    def run(self, can_fork: bool) -> NewWorker:
        """Supervise, and then exit. This returns only in a worker that has just been forked.

        Unless it `can_fork`, the supervisor starts each worker as a new interpreter.
        """
        try:
            gc.freeze()  # Otherwise each worker's collector would copy every page that it shares.
            orphans.adopt()
            if self._folders:
                self._folders.create()
            self._wakeup_writer.setblocking(False)
            signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
            self._handle_stop_signals(self._on_stop_signal)
            self._serve(can_fork)
        except _Forked as forked:
            return forked.worker
        except BaseException:
            traceback.print_exc()
        try:
            self._end_everything()
        finally:
            os._exit(0)

    def _serve(self, can_fork: bool) -> None:
        # The parent's pid shows that the caller has died, even if its fork keeps the socket open.
        while os.getppid() == self._caller_pid and not self._is_stopping:
            ready = self._sleep(self._control, self._adoptions)
            # Control messages go first, because a copy must be expected before it can be adopted.
            if self._control.fileno() in ready:
                if not self._handle_message(can_fork):
                    return
            elif ready:
                self._adopt_copy()

    def _handle_stop_signals(self, handler: Any) -> None:
        """Set the handler of each signal from a scheduler that is meant to end this process."""
        for number in job_signals.ALL:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # As SIGHUP is under nohup.
            if not is_ignored and number not in self._group.outlasted_signals:
                signal.signal(number, handler)

    def _on_stop_signal(self, *_: object) -> None:
        self._is_stopping = True

    def _sleep(self, *watched: socket.socket) -> Collection[int]:
        """Wait for a tick, a child's end or one of `watched`, and then do the regular chores.

        Return the descriptors of the `watched` sockets that are ready.
        """
        poller = select.poll()
        for source in self._wakeup_reader, *watched:
            poller.register(source, select.POLLIN)
        self._remove_some_files()
        milliseconds = 0 if self._sweeping else pauses.TICK_SECONDS * 1000
        ready = {fd for fd, _ in poller.poll(milliseconds)}
        self._clock = self._clock.tick()
        pauses.write_clock(self._transfer, self._clock)
        if self._wakeup_reader.fileno() in ready:
            ready.remove(self._wakeup_reader.fileno())
            self._wakeup_reader.recv(_WAKEUP_BYTES)
        self._stragglers.kill_overdue()
        self._reap()
        if not ready:
            self._drop_abandoned_copies()
        return ready

    def _remove_some_files(self) -> None:
        if self._sweeping:
            removed = list(islice(self._sweeping, _FILES_AT_ONCE))
            if not removed:
                self._sweeping = None

    def _drop_abandoned_copies(self) -> None:
        """Stop expecting each copy whose pipes the caller has closed, as it does after Ctrl-C."""
        for worker in list(self._expected.values()):
            hangup = select.poll()
            hangup.register(worker.requests, select.POLLHUP)
            if hangup.poll(0):
                del self._expected[worker.serial]
                self._report_no_start(worker, errno.ECANCELED)
                self._request_pipes.pop(worker.worker_index).close()

    def _handle_message(self, can_fork: bool) -> bool:
        """Carry out one control message. Return False if there will be no more."""
        data, fds, _, _ = socket.recv_fds(self._control, control.MESSAGE.size, _PIPES_PER_WORKER)
        if not data:
            return False
        number, serial, argument = control.MESSAGE.unpack(data)
        action = Action(number)
        if action is Action.KILL_SOON:
            self._stragglers.add([argument])
        elif action in control.SIGNALS:
            self._signal(serial, action)
        else:
            worker = self._take_pipes(argument, serial, fds)
            if worker and action is Action.EXPECT_COPY:
                self._expected[serial] = worker
            elif worker:
                self._start(worker, can_fork)
        return True

    def _signal(self, serial: int, action: Action) -> None:
        for pid, worker in self._children.items():
            if worker.serial == serial:
                signal_worker(pid, action)
        if action is Action.KILL and serial in self._expected:
            worker = self._expected.pop(serial)
            self._report_no_start(worker, errno.ECANCELED)

    def _take_pipes(self, index: int, serial: int, fds: list[int]) -> _Worker | None:
        """Make the record of a new worker, or report that its pipes did not arrive."""
        if len(fds) != _PIPES_PER_WORKER:  # The kernel drops descriptors that we have no room for.
            self._transfer.write_status(index, Status(code=errno.EMFILE))
            for fd in fds:
                os.close(fd)
            return None
        worker = _Worker(index, serial, requests=FileIO(fds[0], "r"), replies=FileIO(fds[1], "w"))
        if index in self._request_pipes:
            self._request_pipes[index].close()
        self._request_pipes[index] = worker.requests
        return worker

    def _start(self, worker: _Worker, can_fork: bool) -> None:
        buffers.flush_output()
        try:
            pid = self._fork(worker) if can_fork else self._spawn(worker)
        except OSError as error:
            self._report_no_start(worker, error.errno)
            return
        self._record_start(pid, worker)

    def _spawn(self, worker: _Worker) -> int:
        """Start a worker as a new interpreter, whose arguments must be plain values."""
        address = Address(worker.worker_index, worker.serial, *worker.pipe_fds())
        arguments = [tuple(address), tuple(self._group), None]
        program = spawning.Program(this_interpreter(), child.__name__, arguments)
        fds = worker.pipe_fds() + self._group.fds()
        return spawning.spawn(program, fds, blocked=self._group.outlasted_signals)

    def _fork(self, worker: _Worker) -> int:
        pid = os.fork()
        if pid == 0:
            self._become_worker(worker)
        return pid

    def _become_worker(self, worker: _Worker) -> NoReturn:
        """In a new fork: undo the supervisor's signal handling, and close its descriptors."""
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._handle_stop_signals(signal.SIG_DFL)
            for end in self._control, self._wakeup_reader, self._wakeup_writer, self._adoptions:
                end.close()
            for sibling in [*self._children.values(), *self._expected.values()]:
                sibling.replies.close()
            # The worker needs descriptors that none of the supervisor's file objects owns.
            requests = os.dup(worker.requests.fileno())
            replies = os.dup(worker.replies.fileno())
            for pipe in worker.replies, *self._request_pipes.values():
                pipe.close()
            adoptions = self._adoptions_writer.detach() if self._can_copy else None
            self._adoptions_writer.close()
        except BaseException:
            try:
                spawning.show_traceback()
            finally:
                os._exit(1)
        address = Address(worker.worker_index, worker.serial, requests, replies)
        raise _Forked(NewWorker(address, self._group, adoptions))

    def _adopt_copy(self) -> None:
        """Give a worker's new copy its pipes, over the socket that came with its request.

        That fails if the copy has died. So a pid is recorded only while it is surely the copy's.
        """
        data, fds, _, _ = socket.recv_fds(self._adoptions, control.ADOPTION.size, 1)
        serial, pid = control.ADOPTION.unpack(data)
        for fd in fds:
            with socket.socket(fileno=fd) as to_copy, suppress(OSError, KeyError):
                worker = self._expected[serial]
                socket.send_fds(to_copy, [b"!"], worker.pipe_fds())
                del self._expected[serial]
                self._record_start(pid, worker)

    def _record_start(self, pid: int, worker: _Worker) -> None:
        self._children[pid] = worker
        self._transfer.write_status(worker.worker_index, Status(pid))

    def _report_no_start(self, worker: _Worker, error_number: int | None) -> None:
        self._transfer.write_status(worker.worker_index, Status(code=error_number))
        worker.replies.close()

    def _reap(self) -> None:
        """Deal with each child that has ended."""
        with suppress(ChildProcessError):  # There are no children.
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                worker = self._children.pop(pid, None)
                if worker:
                    self._report_end(pid, worker, os.waitstatus_to_exitcode(wait_status))
                else:  # This may be a copy that did not get as far as its adoption.
                    self._discard_folder(pid)

    def _report_end(self, pid: int, worker: _Worker, exitcode: int) -> None:
        """End what a dead worker had started, and then let the caller see its death."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        orphans.end(of_worker=pid, spare=self._children)
        self._discard_folder(pid)
        self._transfer.write_status(worker.worker_index, Status(pid, exitcode))
        # The caller sees the end of the pipe only now, and so it always finds the status.
        worker.replies.close()

    def _discard_folder(self, pid: int) -> None:
        if self._folders and self._folders.discard(pid):
            self._sweeping = self._folders.sweeping()

    def _end_everything(self) -> None:
        """Ask the workers to close, kill those that remain, and remove what they have left."""
        self._adoptions.close()
        for action in Action.INTERRUPT, Action.KILL:
            for pid in self._children:
                signal_worker(pid, action)
            deadline = monotonic() + _ORPHAN_SECONDS
            while self._children and monotonic() < deadline:
                self._sleep()
        orphans.end(of_worker=None, spare=self._children)
        shared_blocks.remove(self._group.block_list)
        if self._folders:
            self._folders.remove()


def signal_worker(pid: int, action: Action) -> None:
    """Send the signal for `action`. The sender must know that `pid` is still a worker's."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, control.SIGNALS[action])
        if action is Action.KILL:
            os.killpg(pid, signal.SIGKILL)


def _leave_terminal() -> None:
    """Give up the caller's terminal, for this process and for the workers that it will start.

    They are in background process groups, so the terminal would stop any of them that used it. A
    new session would prevent that too. But Linux may then schedule the workers as a group apart
    from the caller, and neither could yield its core to the other.
    """
    for number in signal.SIGTTIN, signal.SIGTTOU:  # In case the terminal cannot be opened.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
