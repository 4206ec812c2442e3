"""The main program of a worker, which answers commands until it is closed or the caller is gone.

This module connects a `Host` to the worker's pipes, shared files and signals, and runs the loop in
`serving.py`. A new copy of the worker comes back here by raising `Copied`, and carries on under
another identity. At the end, the worker does what Python does at exit, step by step, so that it can
limit the waits and leave out what its other copies still need.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from typing import Any

from remoteobj._backends import serving
from remoteobj._backends.posix import control, job_signals, shared_blocks, user_forks
from remoteobj._backends.posix.control import Action, Address, GroupInfo
from remoteobj._backends.posix.pauses import Pauses
from remoteobj._backends.posix.spawning import STDERR_FD
from remoteobj._backends.posix.transfer_file import TransferFile, stack_offset
from remoteobj._copying.folders import Folders
from remoteobj._copying.forking import Copied, Copier, CopySupport
from remoteobj._host.code_runner import Interrupted
from remoteobj._host.host import Host
from remoteobj._host.protocol import CLOSING_PACKET, SIDE_ID
from remoteobj._logs.capture import LogCapture
from remoteobj._logs.notice_file import NoticeWriter
from remoteobj._system import buffers, exiting, orphans
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.platform import on_linux
from remoteobj._system.poll import LONG_SPIN, SHORT_SPIN, FdPoller
from remoteobj._system.processes import after_fork
from remoteobj._wire.channel import Channel
from remoteobj._wire.shm import SharedFile


def main(address: Any, group: Any, adoptions: int | None) -> None:
    """Run a worker. This returns when all that is left to do is the interpreter's own exit.

    Args:
        address: An `Address`, which may have come as a plain tuple.
        group: A `GroupInfo`, likewise.
        adoptions: The socket by which a copy of this worker joins the supervisor, or `None` if the
            worker cannot be copied.
    """
    _Child(Address(*address), GroupInfo(*group), adoptions).run()


class _Child:
    """The state of this worker process. Making this object sets the process up."""

    def __init__(self, address: Address, group: GroupInfo, adoptions: int | None) -> None:
        for fd in group.fds():
            os.set_inheritable(fd, False)
        self._group = group
        self._supervisor_pid = os.getppid()
        self._folders = Folders(group.folders) if group.folders else None
        if self._folders:
            self._folders.enter()
        self._transfer = TransferFile(group.transfer)
        # When the caller sends its own shared memory or doorbell, they are unpickled as these.
        SharedFile.inherited = SharedFile(group.memory)
        Doorbell.inherited = Doorbell(group.doorbell) if group.doorbell else None
        self._host = Host(LogCapture(self._send_notice))
        self._copier: Copier | None = None
        if adoptions is not None:
            self._copier = Copier(self._host, _copy_support(adoptions, group), self._folders)
        self._host.copier = self._copier
        self._stack_fd = STDERR_FD  # Where `faulthandler` writes.
        self._has_lost_caller = False  # Whether serving ended without a "close" command.
        self._connect(address, is_snapshot=False)
        after_fork(self._disconnect_fork)
        _set_up(group)

    def _connect(self, address: Address, is_snapshot: bool) -> None:
        """Take up the identity of one worker: at the start, and again in each copy."""
        index, serial, requests, replies = address
        self._notices = NoticeWriter(SharedFile(self._group.notices), index, serial)
        self._pid = os.getpid()  # Any other process that runs this code is a fork of the user's.
        self._is_snapshot = is_snapshot
        for fd in requests, replies:
            os.set_inheritable(fd, False)
        incoming = self._transfer.region_to_worker(index)
        outgoing = self._transfer.region_to_caller(index)
        self._channel = Channel(FileIO(requests), FileIO(replies, "w"), incoming, outgoing)
        self._channel.copies_backlog = False  # A reply is written before the object runs again.
        self._host.follow(self._transfer.cancel_reader(index))
        self._host.paused_seconds = Pauses(self._transfer).seconds_since
        if self._copier:
            self._copier.pipe_fds = {requests, replies}
        self._report_stacks(index)
        # After the steps above, because closing a descriptor for the file would drop this lock.
        self._transfer.claim_pid()
        orphans.mark_descendants()

    def _report_stacks(self, index: int) -> None:
        """Have the Python stack written at a crash or an abort.

        It goes to the transfer file, where the caller looks for it, or else to the error output.
        """
        abort_signal = control.SIGNALS[Action.ABORT]
        # A copy first undoes what its source had set up.
        faulthandler.disable()
        faulthandler.unregister(abort_signal)
        if self._stack_fd != STDERR_FD:
            os.close(self._stack_fd)
        self._stack_fd = STDERR_FD
        if on_linux():
            # The file is opened anew, because all processes share the old descriptor's position.
            with suppress(OSError):
                self._stack_fd = os.open(f"/proc/self/fd/{self._group.transfer}", os.O_WRONLY)
                os.lseek(self._stack_fd, stack_offset(index), os.SEEK_SET)
        faulthandler.enable(self._stack_fd)
        # With `chain`, the signal's default action follows, and ends the process.
        faulthandler.register(abort_signal, self._stack_fd, chain=True)

    def _disconnect_fork(self) -> None:
        """A fork must never answer for the worker, and its crash is not the worker's."""
        self._channel.release()
        self._host.stop_listening()
        if self._stack_fd != STDERR_FD:
            faulthandler.disable()

    def _send_notice(self, notice: bytes, is_ending: bool) -> bool:
        """The host is given this method, because each copy replaces the writer itself."""
        return self._notices.send(notice, is_ending)

    def run(self) -> None:
        """Serve, and clean up. Return only if the interpreter can safely exit in its usual way."""
        was_stuck = False  # Whether a command had to be interrupted.
        try:
            self._serve()
        except EOFError:  # The usual end.
            pass
        except Interrupted:
            was_stuck = True
            with suppress(ValueError):  # In a fork, the channel is closed.
                self._channel.send(SIDE_ID, CLOSING_PACKET)
        except BaseException:
            if not self._is_users_fork():
                traceback.print_exc()
                self._clean_up(was_stuck=True)
            os._exit(1)
        if self._is_users_fork():
            os._exit(0)
        self._clean_up(was_stuck)
        if was_stuck and threading.active_count() > 1:
            os._exit(0)  # The interpreter would wait for the threads again.
        if not self._host.is_last_copy():
            os._exit(0)  # The interpreter would finalize what other copies still use.
        if self._copier and self._copier.has_lost_threads():
            self._copier.finish()
            os._exit(0)  # A library might try to join threads that this copy does not have.
        self._channel.release()

    def _is_users_fork(self) -> bool:
        return os.getpid() != self._pid

    def _serve(self) -> None:
        """Answer commands. This ends only by an exception, which is usually EOFError."""
        host = self._host
        try:
            close_signal = control.SIGNALS[Action.INTERRUPT]
            signal.signal(close_signal, lambda _, frame: host.on_close_signal(frame))
            signal.signal(control.CANCEL_SIGNAL, lambda _, frame: host.on_cancel_signal(frame))
            while True:
                try:
                    serving.serve(self._channel, host, FdPoller(self._spin_seconds()))
                except Copied as copied:
                    self._connect(copied.address, copied.is_snapshot)
        finally:
            # Ctrl-C: no call may come before `finished` is set, for until then the signal to close
            # raises `Interrupted`, as Ctrl-C would.
            self._has_lost_caller = not host.finished
            host.finished = True

    def _spin_seconds(self) -> float:
        """For how long to busy-wait for each command before sleeping."""
        if self._is_snapshot:  # It gets few commands, and must not take a core from running envs.
            return 0
        return LONG_SPIN if self._group.has_enough_cores else SHORT_SPIN

    def _clean_up(self, was_stuck: bool) -> None:
        """Close the object, and do what an interpreter does at exit."""
        serving.run_all(self._exit_steps(was_stuck))
        is_orphan = os.getppid() != self._supervisor_pid
        # A supervisor that was killed together with the caller may not quite be gone yet.
        may_lack_supervisor = is_orphan or self._has_lost_caller
        if self._folders and may_lack_supervisor and not self._is_users_fork():
            serving.run_all([self._folders.leave])
        if is_orphan:  # Nobody else will end the processes that the object has started.
            os.killpg(os.getpid(), signal.SIGKILL)

    def _exit_steps(self, was_stuck: bool) -> list[Callable[[], object]]:
        """The steps in the interpreter's own order. Only an object's last copy runs exit hooks."""
        copier = self._copier
        steps: list[Callable[[], object]] = [self._host.close]
        if copier and not copier.is_last():
            # A copy hook may have started threads that only the object's `close` would stop.
            steps += self._waiting_steps(may_hang=was_stuck or copier.has_hooks())
            steps += [serving.wait_for_children, copier.finish]
            return steps
        steps += self._waiting_steps(may_hang=was_stuck)
        if copier:
            steps.append(copier.forget_hooks)
        steps += [exiting.run_exit_hooks, buffers.flush_files]
        return steps

    def _waiting_steps(self, may_hang: bool) -> list[Callable[[], object]]:
        """The steps that wait for the object's threads, and that limit the wait for children."""
        thread_seconds = serving.STUCK_THREADS_SECONDS if may_hang else 0
        # Without a caller, nobody may be left to end a wait that lasts too long.
        must_hurry = may_hang or self._has_lost_caller
        return [
            partial(_finish_threads, thread_seconds),
            partial(serving.limit_wait_for_children, must_hurry),
        ]


def _copy_support(adoptions: int, group: GroupInfo) -> CopySupport:
    """Describe this backend to the `Copier`."""
    return CopySupport(
        join_supervisor=partial(_join_supervisor, socket.socket(fileno=adoptions)),
        fds=[adoptions, *group.fds()],
        memory_fds=[group.transfer, group.memory],
        interrupt_signal=control.SIGNALS[Action.INTERRUPT],
    )


def _join_supervisor(adoptions: socket.socket, serial: int, index: int) -> Address:
    """In a new copy: tell the supervisor our pid, and get the pipes that it keeps for `serial`."""
    # All workers share the socket for adoptions, so the answer needs a socket of its own.
    ours, theirs = control.socket_pair()
    with ours:
        with theirs:
            request = control.ADOPTION.pack(serial, os.getpid())
            socket.send_fds(adoptions, [request], [theirs.fileno()])
        _, pipes, _, _ = socket.recv_fds(ours, bufsize=1, maxfds=2)
    if len(pipes) != 2:
        raise OSError("its supervisor is gone, or there are too many open files")
    requests, replies = pipes
    return Address(index, serial, requests, replies)


def _set_up(group: GroupInfo) -> None:
    """Make the settings of the process that do not depend on the worker's identity."""
    # This ignores SIGINT. With SIG_IGN, the programs that the object runs would ignore it too.
    signal.signal(signal.SIGINT, lambda *_: None)
    serving.flush_each_line()
    serving.open_debugger_at_breakpoints()
    job_signals.outlast(group.outlasted_signals)
    user_forks.watch()
    shared_blocks.track(group.tracker, group.block_list)


def _finish_threads(seconds: int) -> None:
    """Wait for the threads that are not daemons, for at most `seconds` unless that is 0.

    A limit is for threads that may never end, as when a stuck command was waiting for them.
    """

    def give_up(*_: object) -> None:
        raise Interrupted

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    with suppress(Interrupted):
        exiting.join_threads()
        signal.alarm(0)
