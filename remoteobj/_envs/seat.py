"""A worker's place at the step table: see `_step/table.py`."""

from collections.abc import Callable, Sequence
from typing import Any

from remoteobj._host.host import Host
from remoteobj._step.loop import publish, spin
from remoteobj._step.rows import ROW, Rows
from remoteobj._step.table import ASK, TURNS, Invitation
from remoteobj._wire.exceptions import Failure


class Seat:
    """The host's `Listener`. It steps only while the table names it as the owner."""

    def __init__(
        self,
        host: Host,
        invitation: Invitation,
        ids: Sequence[int],
        step: Callable[[Sequence[Any], int], Any],
    ) -> None:
        table, bell, number, owner = invitation
        self._host, self._table, self._bell = host, table, bell
        self._number, self._owner, self._step = number, owner, step
        self._envs = slice(ids[0], ids[-1] + 1)
        self._rows = table.rows[ids[0] * ROW.size : (ids[-1] + 1) * ROW.size]
        self._spinner = bell.new_spinner()
        self._watched: Any = None
        self._answer: Any = None  # That of the last turn.
        self._turn = (table.turn[0] + 1) % TURNS  # The one to wait for.
        table.marks[number] = table.turn[0]

    def fileno(self, commands: int) -> int:
        self._watched = self._watched or self._bell.watch_in_worker(commands)
        return int(self._watched.fileno())

    def listen(self, commands: int, seconds: float | None) -> bool:
        turn, wanted = self._table.turn, self._turn
        if seconds is not None or not self._spinner.run(spin, turn, wanted, commands):
            if self._watched is None:
                self.fileno(commands)
            while True:  # The bell may also be that of a turn which was found by spinning.
                events = self._watched.poll(seconds, 2)
                if spin(turn, wanted, -1, 0.0):
                    break
                if seconds is not None or commands in dict(events):
                    return commands in dict(events)
        self._take_turn()
        return False

    def collect(self, turn: int) -> Any:
        """The answer for `turn`, or `None` if Ctrl-C kept the caller from publishing that."""
        if spin(self._table.turn, self._turn, -1, 0.0):
            self._take_turn()
        answer, self._answer = self._answer, None
        return answer if self._table.turn[0] == turn else None

    def _take_turn(self) -> None:
        table, number, turn, host = self._table, self._number, self._turn, self._host
        self._turn = (turn + 1) % TURNS
        if table.owners[number] != self._owner:  # A copy has taken over, and this is closing.
            return
        try:
            self._answer = answer = self._step(*table.read_order(self._envs))
        except host.interruption:
            raise
        except BaseException as error:
            self._answer = answer = Failure(error)
        if host.listener is not self:  # This is a fork that the env has made.
            raise EOFError
        size = ASK
        if type(answer) is Rows and not host.logs.has_notices:  # type: ignore[union-attr]
            self._rows[:] = answer.data
            has_mail = answer.infos or answer.obs or answer.extras
            size = table.write_mail(number, answer[2:]) if has_mail else 0
        if table.mail_sizes[number] != size:  # Or it would take the cache line from the others.
            table.mail_sizes[number] = size
        if publish(table.marks, number, turn):
            self._bell.wake_caller()

    def descriptors(self) -> list[int]:
        return [self._watched.fileno()] if self._watched else []

    def close(self) -> None:
        if self._watched:
            self._watched.close()
