"""The caller's link to one local worker.

Commands and replies go over two pipes, by the `Channel` that this transport extends. Signals go
through the supervisor. The worker's status, its stack and the cancels are in the transfer file.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from time import monotonic

from remoteobj._backends.posix import control
from remoteobj._backends.posix.control import Action
from remoteobj._backends.posix.pauses import Pauses
from remoteobj._backends.posix.supervisor import signal_worker
from remoteobj._backends.posix.supervisor_handle import SupervisorHandle
from remoteobj._backends.posix.transfer_file import TransferFile
from remoteobj._host.cancels import CancelWriter
from remoteobj._logs.notice_file import NoticeFile, NoticeReader
from remoteobj._system.command_processes import started_by
from remoteobj._system.descriptors import pipe
from remoteobj._system.platform import on_linux
from remoteobj._system.poll import Poller
from remoteobj._system.processes import interrupt
from remoteobj._wire.channel import Channel
from remoteobj._workers.backend import ExitInfo, Transport

_REPORT_SECONDS = 2.0  # How long the supervisor may take to say why a worker did not start.
_RETRY_SECONDS = 0.001


class ProcessTransport(Channel, Transport):
    """Making this object makes the pipes, and sends the worker's ends to the supervisor.

    Args:
        supervisor: The supervisor that will be the worker's parent.
        action: START for a new worker, or EXPECT_COPY for one that another worker will fork.
        serial: The worker's serial number.
        index: The worker's index.
        transfer: The group's transfer file.
        notices: The group's file for log records and warnings.
        released_indices: The launcher's list, to which `release` adds `index`.
        poller: How the core is to wait for the pipes.
    """

    def __init__(
        self,
        supervisor: SupervisorHandle,
        action: Action,
        *,
        serial: int,
        index: int,
        transfer: TransferFile,
        notices: NoticeFile,
        released_indices: list[int],
        poller: Poller,
    ) -> None:
        self.supervisor = supervisor
        self.serial = serial
        self.index = index
        self.poller = poller
        self._transfer = transfer
        self._released_indices = released_indices
        self._was_killed = False
        self._notices = NoticeReader(notices, index, serial)
        self._pauses = Pauses(transfer)
        self._cancels = transfer.cancel_writer(index)
        transfer.clear_row(index)
        # The worker's ends are always closed here. Ours are closed only if something fails.
        with ExitStack() as workers_ends, ExitStack() as our_ends:
            request_reader, request_writer = pipe()
            workers_ends.push(request_reader)
            our_ends.push(request_writer)
            reply_reader, reply_writer = pipe()
            workers_ends.push(reply_writer)
            our_ends.push(reply_reader)
            fds = [request_reader.fileno(), reply_writer.fileno()]
            was_sent = supervisor.send(action, serial, index, fds)
            if was_sent and not on_linux():
                # macOS can lose a descriptor that its sender closes while it is on its way.
                self._wait_for_status(supervisor.timeout)
            incoming = transfer.region_to_caller(index)
            outgoing = transfer.region_to_worker(index)
            super().__init__(reply_reader, request_writer, incoming, outgoing)
            our_ends.pop_all()

    def _wait_for_status(self, seconds: float) -> None:
        """Wait until the supervisor has started the worker, has failed to, or has ended."""
        give_up = monotonic() + seconds
        while not self._transfer.read_status(self.index).is_reported():
            if self.supervisor.has_ended(_RETRY_SECONDS) or monotonic() > give_up:
                return

    def release(self) -> None:
        super().release()
        # Ctrl-C: let go of the launcher's list first, so that a second call cannot add the index
        # again. Two workers would then share it.
        released_indices = self._released_indices
        self._released_indices = []
        released_indices.append(self.index)

    def has_ended(self) -> bool:
        return self._transfer.read_status(self.index).has_ended()

    def interrupt(self) -> None:
        self._signal(Action.INTERRUPT)

    def abort(self) -> None:
        self._signal(Action.ABORT)

    def kill(self) -> None:
        self._was_killed = True
        self._signal(Action.KILL)

    def _signal(self, action: Action) -> None:
        """Signal the worker, but never another program that has been given its pid since.

        The supervisor knows whether the pid is still the worker's. If the supervisor is gone, the
        worker's lock in the transfer file tells.
        """
        if not self.supervisor.is_closed() and self.supervisor.send(action, self.serial):
            return
        pid = self._transfer.read_status(self.index).pid
        if pid and self._transfer.is_living_worker(pid):
            signal_worker(pid, action)

    def cancel(self, call_id: int, decide: Callable[[], bool]) -> None:
        with self._cancels.requesting(call_id):
            if not decide():
                return
            status = self._transfer.read_status(self.index)
            if status.is_running():
                with suppress(ProcessLookupError):
                    os.kill(status.pid, control.CANCEL_SIGNAL)

    def cancel_writer(self) -> CancelWriter:
        return self._cancels

    def last_begun(self) -> int:
        return self._cancels.last_begun()

    def interrupt_processes(self, spared: Collection[int]) -> None:
        status = self._transfer.read_status(self.index)
        if not status.is_running():
            return
        if not on_linux():
            # The processes cannot be listed, so signal the worker's whole process group, by its
            # negative id. The worker itself ignores the signal.
            interrupt([-status.pid])
            return
        pids = started_by(status.pid, self.supervisor.pid, spared)
        interrupt(pids)
        for pid in pids:
            self.supervisor.send(Action.KILL_SOON, self.serial, pid)

    def take_notices(self) -> Iterable[bytes]:
        return self._notices.take()

    def paused_seconds(self, since: float) -> float:
        return self._pauses.seconds_since(since)

    def exit_info(self) -> ExitInfo:
        if not self._was_killed:
            # If the supervisor had no room for the pipes, they were closed before it could say so.
            self._wait_for_status(_REPORT_SECONDS)
        pid, code = self._transfer.read_status(self.index)
        if not pid:
            reason = os.strerror(code) if code else "see its error output"
            return ExitInfo("failed to start", reason=reason, error_number=code)
        if code is None:
            return ExitInfo("ended")
        if code >= 0:
            return ExitInfo(f"exited with code {code}", code)
        return self._killed_by(-code)

    def _killed_by(self, number: int) -> ExitInfo:
        if number == control.SIGNALS[Action.ABORT]:
            number = int(signal.SIGKILL)  # To the user, the worker was killed all the same.
        try:
            name = signal.Signals(number).name
        except ValueError:
            name = f"signal {number}"
        reason = "the system may have run out of memory" if number == signal.SIGKILL else ""
        stack = self._transfer.take_stack(self.index)
        return ExitInfo(f"was killed by {name}", -number, reason, stack)
