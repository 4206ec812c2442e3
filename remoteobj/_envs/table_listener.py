"""The worker's side of the step table, which `_step/table.py` describes.

An idle worker waits for two things at once: a command on its pipe, and a new sequence number in the
table. It runs a step from the table here, and leaves commands to the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import Host
from remoteobj._step.loop import publish, spin
from remoteobj._step.rows import ROW_BYTES
from remoteobj._step.table import NEEDS_MESSAGE, SEQUENCE_MODULUS, TableAccess
from remoteobj._system.poll import Spinner

_WATCHED_DESCRIPTORS = 2  # The pipe for commands, and the caller's wake-up.


class TableListener:
    """The host's `Listener`, which runs the steps that come by the table.

    `ids` are the shard's envs, which are consecutive. `step` steps them all, given their actions
    and the slot, and leaves their packed rows in `rows`.
    """

    def __init__(
        self,
        host: Host,
        access: TableAccess,
        ids: Sequence[int],
        rows: memoryview,
        step: Callable[[Any, int], RowWriter],
    ) -> None:
        table = access.table
        self._host = host
        self._table = table
        self._doorbell = access.doorbell
        self._index = access.worker_index
        self._generation = access.generation
        self._spinner = Spinner(access.spin_seconds)
        self._step = step
        self._envs = slice(ids[0], ids[-1] + 1)
        self._shard_rows = rows
        self._table_rows = table.rows[self._envs.start * ROW_BYTES : self._envs.stop * ROW_BYTES]
        self._poller: Any = None
        # Commands that were read from the pipe during a step, as happens under a debugger.
        self._queued_commands = host.caller.commands if host.caller else ()
        self._outcome: RowWriter | BaseException | None = None  # Of the last step, for `collect`.
        self._next_sequence = (table.sequence[0] + 1) % SEQUENCE_MODULUS
        table.acks[self._index] = table.sequence[0]

    def fileno(self, commands: int) -> int:
        if self._poller is None:
            self._poller = self._doorbell.watch_in_worker(commands)
        return int(self._poller.fileno())

    def listen(self, commands: int, seconds: float | None) -> bool:
        """Run steps until the descriptor `commands` is readable, and return whether it is.

        If the host has other work, return after one step, or after `seconds`.
        """
        self.fileno(commands)
        sequence = self._table.sequence
        poll = self._poller.poll
        # Hot path: a busy worker stays in this loop from one step to the next.
        while True:
            if seconds or not self._spinner.run(spin, sequence, self._next_sequence, commands):
                events = poll(seconds, _WATCHED_DESCRIPTORS)
                # A wake-up may be left over from a step that was found by spinning.
                while not spin(sequence, self._next_sequence, -1, 0.0):
                    has_command = commands in dict(events)
                    if seconds or has_command:
                        return has_command
                    events = poll(None, _WATCHED_DESCRIPTORS)
            self._host.enter(self._run_step)
            if seconds or self._host.loop or self._queued_commands:
                return False

    def collect(self, sequence: int) -> RowWriter | None:
        """Return the outcome of step number `sequence`, and run that step first if need be.

        The outcome is `None` if Ctrl-C kept the caller from publishing the step.
        """
        if spin(self._table.sequence, self._next_sequence, -1, 0.0):
            self._run_step()
        outcome = self._outcome
        self._outcome = None
        if self._table.sequence[0] != sequence:
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def descriptors(self) -> list[int]:
        return [self._poller.fileno()] if self._poller else []

    def close(self) -> None:
        if self._poller:
            self._poller.close()

    def _run_step(self) -> None:
        """Run the step that the caller has published, write its results, and acknowledge it."""
        table = self._table
        index = self._index
        host = self._host
        sequence = self._next_sequence
        self._next_sequence = (sequence + 1) % SEQUENCE_MODULUS
        if table.generations[index] != self._generation:  # This process has been replaced.
            return
        payload_size = NEEDS_MESSAGE
        try:
            actions, slot = table.read_actions(self._envs)
            out = self._step(actions, slot)
            self._outcome = out
        except host.interruption:
            raise
        except BaseException as error:
            self._outcome = error
        else:
            if host.listener is not self:  # This process is a fork that the env has made.
                raise EOFError
            if not (out.needs_report or host.logs.has_notices):  # type: ignore[union-attr]
                self._table_rows[:] = self._shard_rows
                payload_size = 0
                if out.infos or out.obs or out.extras:
                    payload_size = table.write_payload(index, (out.obs, out.infos, out.extras))
        # A needless write would take the cache line away from the other workers.
        if table.payload_sizes[index] != payload_size:
            table.payload_sizes[index] = payload_size
        if publish(table.acks, index, sequence):
            self._doorbell.wake_caller()
