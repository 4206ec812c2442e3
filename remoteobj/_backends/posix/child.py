"""A worker process: answers commands until it is closed or the caller is gone."""

from __future__ import annotations

import atexit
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
from remoteobj._backends.posix.pauses import Pauses
from remoteobj._backends.posix.transfer_file import TransferFile, stack_offset
from remoteobj._copying.folders import Folders
from remoteobj._copying.forking import Copied, Copier, CopySupport
from remoteobj._host.code_runner import Interrupted
from remoteobj._host.host import Host
from remoteobj._host.protocol import CLOSING_PACKET, SIDE_ID
from remoteobj._logs.capture import LogCapture
from remoteobj._logs.notice_file import NoticeWriter
from remoteobj._system import buffers, orphans
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.platform import on_linux
from remoteobj._system.poll import LONG_SPIN, SHORT_SPIN, FdPoller
from remoteobj._system.processes import after_fork
from remoteobj._wire.channel import Channel
from remoteobj._wire.shm import SharedFile


def main(address: Any, group: Any, adoptions: int | None) -> None:
    """Returns when all that is left to do is the interpreter's own exit."""
    _Child(control.Address(*address), control.GroupInfo(*group), adoptions).run()


class _Child:
    """Without a socket for `adoptions`, it cannot be copied."""

    def __init__(self, address: control.Address, group: control.GroupInfo, adoptions: int | None):
        for fd in group.fds():
            os.set_inheritable(fd, False)
        self._group, self._supervisor = group, os.getppid()
        self._folders = folders = Folders(group.folders) if group.folders else None
        if folders:
            folders.enter()
        self._transfer = TransferFile(group.transfer)
        SharedFile.inherited = SharedFile(group.memory)
        Doorbell.inherited = Doorbell(group.doorbell) if group.doorbell else None
        self._host = host = Host(LogCapture(self._send_notice))
        self._copier: Copier | None = None
        if adoptions is not None:
            self._copier = Copier(host, _copy_support(adoptions, group), folders)
        host.copier = self._copier
        self._stack_fd, self._has_lost_caller = 2, False
        self._connect(address, is_snapshot=False)
        after_fork(self._leave_to_parent)
        _set_up(group)

    def _connect(self, address: control.Address, is_snapshot: bool) -> None:
        """Take up the identity of one worker: at the start, and again in each copy."""
        index, serial, requests, replies = address
        self._notices = NoticeWriter(SharedFile(self._group.notices), index, serial)
        self._pid, self._is_snapshot = os.getpid(), is_snapshot
        for fd in requests, replies:
            os.set_inheritable(fd, False)
        regions = self._transfer.region_to_worker(index), self._transfer.region_to_caller(index)
        self._channel = Channel(FileIO(requests), FileIO(replies, "w"), *regions)
        self._channel.copies_backlog = False  # A reply is written before the object runs again.
        self._host.follow(self._transfer.cancel_reader(index))
        self._host.paused_seconds = Pauses(self._transfer).seconds_since
        if self._copier:
            self._copier.own_fds = {requests, replies}
        self._report_stacks(index)
        self._transfer.claim_pid()
        orphans.mark_descendants()

    def _report_stacks(self, index: int) -> None:
        """They go where the caller will look for them, or else to the error output."""
        faulthandler.disable()
        faulthandler.unregister(abort := control.SIGNALS[control.Action.ABORT])
        if self._stack_fd != 2:
            os.close(self._stack_fd)
        self._stack_fd = 2
        with suppress(OSError):
            if on_linux():  # Opened again, to have a position of our own.
                self._stack_fd = os.open(f"/proc/self/fd/{self._group.transfer}", os.O_WRONLY)
                os.lseek(self._stack_fd, stack_offset(index), os.SEEK_SET)
        faulthandler.enable(self._stack_fd)
        faulthandler.register(abort, self._stack_fd, chain=True)

    def _leave_to_parent(self) -> None:
        """A fork must never answer for the worker, and its crash is not the worker's."""
        self._channel.release()
        self._host.stop_listening()
        if self._stack_fd != 2:
            faulthandler.disable()

    def run(self) -> None:
        host, was_stuck = self._host, False
        try:
            try:
                signal.signal(
                    control.SIGNALS[control.Action.INTERRUPT],
                    lambda _, at: host.on_close_signal(at),
                )
                signal.signal(control.CANCEL_SIGNAL, lambda _, at: host.on_cancel_signal(at))
                while True:
                    try:
                        self._serve()
                    except Copied as copied:
                        self._connect(copied.address, copied.is_snapshot)
            finally:
                self._has_lost_caller, host.finished = not host.finished, True
        except EOFError:
            pass
        except Interrupted:
            was_stuck = True
            with suppress(ValueError):  # In a fork, whose channel is closed.
                self._channel.send(SIDE_ID, CLOSING_PACKET)
        except BaseException:
            if os.getpid() == self._pid:
                traceback.print_exc()
                self._clean_up(was_stuck=True)
            os._exit(1)
        if os.getpid() != self._pid:
            os._exit(0)
        self._clean_up(was_stuck)
        # The interpreter would wait for the threads again, or finalise what other copies still use.
        if (was_stuck and threading.active_count() > 1) or not host.is_last_copy():
            os._exit(0)
        if self._copier and self._copier.has_lost_threads():  # A library may try to join them.
            self._copier.flush()
            os._exit(0)
        self._channel.release()

    def _serve(self) -> None:
        spin = LONG_SPIN if self._group.has_enough_cores else SHORT_SPIN
        poller = FdPoller(0 if self._is_snapshot else spin)
        serving.serve(self._channel, self._host, poller)

    def _send_notice(self, notice: bytes, is_ending: bool) -> bool:
        return self._notices.send(notice, is_ending)

    def _clean_up(self, was_stuck: bool) -> None:
        """What an interpreter does at exit, in its order. Exit hooks are left to the last copy."""
        copier = self._copier if self._copier and not self._copier.is_last() else None
        # A hook may have started threads that only the object's `close` would stop.
        may_hang = was_stuck or (copier and copier.has_hooks())
        threads = partial(_finish_threads, serving.STUCK_THREADS_SECONDS if may_hang else 0)
        steps: list[Callable[[], object]] = [self._host.close, threads]
        # Without a caller, nobody may be left to end a wait that lasts too long.
        must_hurry = bool(may_hang or self._has_lost_caller)
        steps.append(partial(serving.limit_wait_for_children, must_hurry))
        if copier:
            steps += serving.wait_for_children, copier.flush
        else:
            if self._copier:
                steps.append(self._copier.forget_hooks)
            steps += atexit._run_exitfuncs, buffers.flush_files
        serving.run_all(steps)
        is_orphan = os.getppid() != self._supervisor
        # A supervisor that was killed with the caller may not quite be gone yet.
        if self._folders and os.getpid() == self._pid and (is_orphan or self._has_lost_caller):
            serving.run_all([self._folders.leave])
        if is_orphan:  # Then nobody else will end what we started.
            os.killpg(os.getpid(), signal.SIGKILL)


def _copy_support(adoptions: int, group: control.GroupInfo) -> CopySupport:
    """Describe this backend to the `Copier`."""
    return CopySupport(
        join_supervisor=partial(_join_supervisor, socket.socket(fileno=adoptions)),
        fds=[adoptions, *group.fds()],
        memory_fds=[group.transfer, group.memory],
        interrupt_signal=control.SIGNALS[control.Action.INTERRUPT],
    )


def _join_supervisor(adoptions: socket.socket, serial: int, index: int) -> control.Address:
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
    return control.Address(index, serial, requests, replies)


def _set_up(group: control.GroupInfo) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, programs do not inherit this.
    serving.flush_each_line()
    serving.open_debugger_at_breakpoints()
    job_signals.outlast(group.outlasted_signals)
    user_forks.watch()
    shared_blocks.track(group.tracker, group.block_list)


def _finish_threads(limit: int) -> None:
    """With a `limit` in seconds if they may never end, as when a command was waiting for them."""

    def give_up(*_: object) -> None:
        raise Interrupted

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit)
    with suppress(Interrupted):
        threading._shutdown()  # type: ignore[attr-defined]
        signal.alarm(0)
