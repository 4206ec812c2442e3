"""A worker's place at the step table: see `_step/table.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from remoteobj._envs.writer import RowWriter
from remoteobj._host.host import Host
from remoteobj._step.loop import publish, spin
from remoteobj._step.rows import ROW
from remoteobj._step.table import ASK, TURNS, Invitation
from remoteobj._system.poll import Spinner


class Seat:
    """The host's `Listener`. It steps only while the table names it as the owner."""

    def __init__(
        self,
        host: Host,
        invitation: Invitation,
        ids: Sequence[int],
        rows: memoryview,
        step: Callable[[Any, int], RowWriter],
    ) -> None:
        table, doorbell, spin_seconds, number, owner = invitation
        self._host, self._table, self._doorbell = host, table, doorbell
        self._number, self._owner, self._step = number, owner, step
        self._envs = slice(ids[0], ids[-1] + 1)
        self._own_rows, self._rows = rows, table.rows[ids[0] * ROW.size : (ids[-1] + 1) * ROW.size]
        self._spinner = Spinner(spin_seconds)
        self._watched: Any = None
        self._requests = host.caller.requests if host.caller else ()  # A debugger may read some.
        self._outcome: RowWriter | BaseException | None = None  # That of the last turn.
        self._turn = (table.turn[0] + 1) % TURNS  # The one to wait for.
        table.marks[number] = table.turn[0]

    def fileno(self, commands: int) -> int:
        self._watched = self._watched or self._doorbell.watch_in_worker(commands)
        return int(self._watched.fileno())

    def listen(self, commands: int, seconds: float | None) -> bool:
        self.fileno(commands)
        turn, poll, spinner = self._table.turn, self._watched.poll, self._spinner
        while True:
            if seconds or not spinner.run(spin, turn, self._turn, commands):
                events = poll(seconds, 2)
                # The doorbell may also be that of a turn which was found by spinning.
                while not spin(turn, self._turn, -1, 0.0):
                    if seconds or commands in dict(events):
                        return commands in dict(events)
                    events = poll(None, 2)
            self._host.enter(self._take_turn)
            if seconds or self._host.loop or self._requests:
                return False

    def collect(self, turn: int) -> RowWriter | None:
        """The outcome of `turn`, or `None` if Ctrl-C kept the caller from publishing that."""
        if spin(self._table.turn, self._turn, -1, 0.0):
            self._take_turn()
        outcome, self._outcome = self._outcome if self._table.turn[0] == turn else None, None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _take_turn(self) -> None:
        table, number, turn, host = self._table, self._number, self._turn, self._host
        self._turn, size = (turn + 1) % TURNS, ASK
        if table.owners[number] != self._owner:  # A copy has taken over, and this is closing.
            return
        try:
            actions, slot = table.read_order(self._envs)
            self._outcome = out = self._step(actions, slot)
        except host.interruption:
            raise
        except BaseException as error:
            self._outcome = error
        else:
            if host.listener is not self:  # This is a fork that the env has made.
                raise EOFError
            if not (out.needs_report or host.logs.has_notices):  # type: ignore[union-attr]
                self._rows[:], size = self._own_rows, 0
                if out.infos or out.obs or out.extras:
                    size = table.write_mail(number, (out.obs, out.infos, out.extras))
        if table.mail_sizes[number] != size:  # Or it would take the cache line from the others.
            table.mail_sizes[number] = size
        if publish(table.marks, number, turn):
            self._doorbell.wake_caller()

    def descriptors(self) -> list[int]:
        return [self._watched.fileno()] if self._watched else []

    def close(self) -> None:
        if self._watched:
            self._watched.close()
