"""Stepping the whole batch through the table, with no call and no message: see `_step/table.py`.

    UNSETTLED ── no call is unanswered ──> SETTLED ── begin ──> OPEN ── end ──> SETTLED
        ^──────────── any command ────────────┴─ and a hand-over ─┘

Whatever is unusual is left to the ordinary calls, by a hand-over: each worker is sent `collect`,
which it answers as if the step had come by message. That serves errors, deaths, time limits, long
steps, Ctrl-C, asyncio, and commands from other threads or signal handlers.
"""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Any, cast

from remoteobj._batch.flights import Flights
from remoteobj._batch.latest import Latest
from remoteobj._batch.pending import PendingStep, Slots
from remoteobj._batch.shard_proxy import ShardCall, ShardProxy
from remoteobj._envs.shard import EnvShard, nested_step_error
from remoteobj._envs.writer import RowWriter
from remoteobj._errors import CallCancelled
from remoteobj._host.host import Host
from remoteobj._host.running import running
from remoteobj._logs.replay import log_settings
from remoteobj._step.frozen import thaw
from remoteobj._step.loop import publish, spin
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import ROW, Rows, rows_from
from remoteobj._step.table import NEEDS_MESSAGE, SEQUENCE_MODULUS, Table, TableAccess
from remoteobj._system.cores import usable_cores
from remoteobj._system.doorbell import Doorbell
from remoteobj._system.poll import LONG_SPIN, SHORT_SPIN, Spinner
from remoteobj._wire.exceptions import Failure
from remoteobj._workers.call import CANCELLED, quiet
from remoteobj._workers.connection import LocalConnection, State
from remoteobj._workers.group import WorkerGroup, weakly
from remoteobj._workers.wait import Operation, drive, until_done
from remoteobj._workers.worker import reentry_error

# A step that takes longer is handed over, for only calls notice deaths and time limits.
_PATIENCE_SECONDS = 0.05
_NONE: dict[int, Any] = {}  # In place of a writer's empty dict, which its next step may fill.
_NOTHING = RowWriter(False)  # The outcome of the caller's share, if it has none.


class _State(Enum):
    UNSETTLED = auto()
    SETTLED = auto()
    OPEN = auto()


UNSETTLED, SETTLED, OPEN = _State


class Lockstep:
    """With workers but no table, as on Ray and Windows, it never settles."""

    def __init__(
        self,
        group: WorkerGroup,
        shards: Sequence[ShardProxy],
        latest: Latest,
        slots: Slots,
        flights: Flights,
    ) -> None:
        self._group, self._mutex, self._shards = group, group.mutex, shards
        self._latest, self._slots, self._flights = latest, slots, flights
        self._state, self._step = UNSETTLED, PendingStep(cast(Any, None))
        self._step.is_wanted = False
        self._slot = self._next_slot = NO_SLOT
        self._row_parts: list[memoryview] = []
        self._own = None if shards[0].worker.is_remote else shards[0]  # The caller's share.
        self._own_lock = shards[0].worker.mutex.lock
        self._own_envs = slice(len(self._own.ids) if self._own else 0)
        self._own_host = self._find_own_host()
        self._remote_shards = shards[1:] if self._own else shards
        self._patience = min(_PATIENCE_SECONDS, group.timeout / 10)
        self.table: Table | None = None
        for shard in shards:
            shard.worker.before_command = weakly(self.unsettle)

    def create_table(self, soft_timeout: float) -> None:
        """Give the workers a table, if they can have one."""
        group = self._group
        self._patience = min(self._patience, soft_timeout / 10)
        if group.launcher and (doorbell := group.launcher.doorbell) and group.memory:
            with suppress(OSError):  # With no room to map it, messages carry everything.
                self._share_table(
                    Table(group.memory, len(self._latest.ids), len(self._remote_shards)), doorbell
                )

    def _share_table(self, table: Table, doorbell: Doorbell) -> None:
        seconds = LONG_SPIN if len(self._remote_shards) < usable_cores() else SHORT_SPIN
        calls = [
            shard.share(TableAccess(table, doorbell, seconds, index))
            for index, shard in enumerate(self._remote_shards)
        ]
        drive(until_done(calls))
        if not any(call.error for call in calls):
            self.table, self._doorbell, self._spinner = table, doorbell, Spinner(seconds)
            self._no_payloads = table.payload_sizes.tobytes()

    def begin(self, step: PendingStep, actions: Any) -> bool:
        """Start a step if the table can take it, and run the caller's share."""
        mutex, table = self._mutex, self.table
        with self._own_lock:
            with mutex.lock:
                if mutex.is_busy:
                    raise reentry_error()
                if self._own_host and self._own_host.depth:
                    raise nested_step_error()
                if (
                    self._state is not SETTLED
                    or self._step.is_wanted
                    or self._log_settings is not log_settings()
                    or (self._dropped and any(self._dropped))
                ) and not self._settle(step):
                    return False
                try:
                    mutex.is_busy, slot = True, self._slot
                    if table:
                        if not table.write_actions(actions, slot):
                            return False
                        step.sequence = (table.sequence[0] + 1) % SEQUENCE_MODULUS
                    self._state, self._step, self._slots.of_whole = OPEN, step, step
                    if table:
                        publish(table.sequence, 0, step.sequence)
                        self._doorbell.wake_workers()
                finally:
                    mutex.is_busy = False
            if host := self._own_host:
                try:
                    host.depth = 1
                    try:
                        if type(actions) is list:
                            actions = _thaw_in(host, actions[self._own_envs])
                        elif actions.ndim > 1:  # An env may keep its row.
                            actions = actions[self._own_envs].copy()
                        step.own_outcome = host.obj.take_step(actions, slot)
                    except Exception as error:
                        step.own_outcome = Failure(error)
                    if step.calls is not None:  # Handed over meanwhile, without this part.
                        self._hand_over(step)
                finally:
                    host.depth = 0
        return True

    def _find_own_host(self) -> Host | None:
        return cast(LocalConnection, self._own.worker.connection).host if self._own else None

    def wait(self, give_up: float) -> None:
        """A short wait for the workers."""
        table, sequence = self.table, self._step.sequence
        if table is None or self._spinner.run(spin, table.acks, sequence, -1):
            return
        deadline = min(give_up, (now := monotonic()) + self._patience)
        while now < deadline and self._state is OPEN:
            self._doorbell.sleep_in_caller(deadline - now)
            if spin(table.acks, sequence, -1, 0.0):
                return
            now = monotonic()

    def end(self, step: PendingStep) -> Rows | None:
        """The step's rows; or else hand it over, so that it has `calls`."""
        mutex, table, own = self._mutex, self.table, step.own_outcome or _NOTHING
        with mutex.lock:
            try:
                mutex.is_busy = True
                if (
                    step.calls is None
                    and type(own) is RowWriter
                    and not own.needs_report
                    and (not table or spin(table.acks, step.sequence, -1, 0.0))
                ):
                    ids, data = self._latest.ids, b"".join(self._row_parts)
                    rows: Rows | None = rows_from(
                        (ids, data, own.obs or _NONE, own.infos or _NONE, own.extras or _NONE)
                    )
                    if table and table.payload_sizes.tobytes() != self._no_payloads:
                        rows = _with_payloads(cast(Rows, rows), table)
                    if rows:
                        self._latest.note(rows)
                        self._state, self._slot, self._next_slot = (
                            SETTLED,
                            self._next_slot,
                            self._slot,
                        )
                        return rows
            finally:
                mutex.is_busy = False
            self._hand_over(step)
        return None

    def leave_sent(self, step: PendingStep) -> list[ShardCall] | None:
        """Leave a step open for `recv`. Return its calls instead if it has been handed over."""
        with self._mutex.lock:
            step.is_sent = step.calls is None
            step.is_wanted = False
            return step.calls

    def claim_sent(self) -> PendingStep | None:
        """The step that `send` has left open, for one receiver to `wait` for and `end`."""
        with self._mutex.lock:
            step = self._step
            if self._state is not OPEN or not step.is_sent or step.is_wanted:
                return None
            step.is_wanted = True
            return step

    def hand_over_sent(self) -> None:
        """Must come before a look at the flights, which lack a step that is still at the table."""
        if self._state is OPEN and self._step.is_sent:
            self.unsettle()

    def is_settled(self) -> bool:
        return self._state is SETTLED

    def unsettle(self) -> None:
        """Must come before any command to a worker, which may not overtake an open step."""
        if self._state is not UNSETTLED:  # It settles only under every worker's lock.
            with self._mutex.lock:
                if self._state is OPEN:
                    self._hand_over(self._step)
                self._state = UNSETTLED

    def catch_up(self) -> Operation[None]:
        """Fetch the results of an open step that nobody waits for, if they are ready."""
        with self._mutex.lock:
            step = self._step
            if self._state is not OPEN or step.is_wanted or self._mutex.is_busy:
                return
            self._hand_over(step)
        yield from until_done(step.calls or [], monotonic() + self._patience)

    def release(self) -> None:
        """Drop all that refers to shared memory, once the batch is closed."""
        self.table, self._row_parts = None, []
        self._step.own_outcome = None  # It has a view of the slot that the caller's share wrote.
        for shard in self._shards:
            shard.table_access = None
            shard.deciding = {}  # A "setup" call has the table and the buffer as its arguments.

    def _settle(self, step: PendingStep) -> bool:
        self.unsettle()
        if self._group.closed or self._step.is_wanted or (self._remote_shards and not self.table):
            return False
        if self._flights.by_call:
            return False
        settings = log_settings()
        for shard in self._shards:
            worker = shard.worker
            connection: Any = worker.connection
            if connection.state is not State.RUNNING or connection.pending or worker.queue:
                return False
            # The first good step after a restart is looked for in replies.
            if shard.needs_reset or worker.dropped or worker.restarts_in_a_row:
                return False
            if worker.is_remote and connection.log_settings is not settings:
                return False
            shard.deciding.clear()
        # Once all latest results are in one slot, steps can alternate between it and any other.
        if (slot := self._slots.claim(step)) == NO_SLOT and self._slots.are_there():
            return False
        self._slot, self._next_slot = slot, slot if slot == NO_SLOT else slot ^ 1
        self._row_parts = [self.table.rows[self._own_envs.stop * ROW.size :]] if self.table else []
        self._own_host = host = self._find_own_host()  # A recycling gives it another.
        if host:
            self._row_parts.insert(0, host.obj.rows)
        # These two must travel with the next command.
        self._log_settings = settings
        self._dropped = [shard.worker.dropped for shard in self._shards if shard.worker.referenced]
        self._state = SETTLED
        return True

    def _hand_over(self, step: PendingStep) -> None:
        """If this is interrupted, or the caller's share is still stepping, it is repeated."""
        mutex, own = self._mutex, self._own
        with mutex.lock:
            if mutex.is_busy:
                raise reentry_error()
            try:
                mutex.is_busy = True
                if step.calls is None:
                    step.calls = [
                        ShardCall(shard, shard.ids, "step()", "collect", step.sequence)
                        for shard in self._shards
                    ]
                for call in step.calls:
                    call.is_given_up = not (step.is_wanted or step.is_sent)
                    if call.shard is not own and call.connection is None:
                        call.worker.connection.send(call)
                    elif call.shard is own and not call.done:
                        _answer_own(call, step)
                if step.is_sent:
                    self._flights.add(self._latest.ids, step.calls)
                    step.is_sent = False
                if step is self._step:
                    self._state = UNSETTLED
            finally:
                mutex.is_busy = False


def _thaw_in(host: Host, actions: list[Any]) -> Any:
    """As in a command, where references stand for their objects."""
    outer = running.host
    try:
        running.host = host
        return thaw(actions)
    finally:
        running.host = outer


def _answer_own(call: ShardCall, step: PendingStep) -> None:
    connection = cast(LocalConnection, call.worker.connection)
    if type(outcome := step.own_outcome) is RowWriter:
        connection.deliver(call, cast(EnvShard, connection.host.obj).answer_step(outcome))
    elif outcome:
        connection.deliver(call, outcome)
    elif not step.is_wanted:
        quiet(call).fail(CallCancelled("the step was interrupted"), CANCELLED)


def _with_payloads(rows: Rows, table: Table) -> Rows | None:
    """`None` if a worker has asked for a message."""
    ids, data, obs, infos, extras = rows
    obs, infos, extras = obs.copy(), infos.copy(), extras.copy()
    for index, size in enumerate(table.payload_sizes.tolist()):
        if size == NEEDS_MESSAGE:
            return None
        if size:
            more_obs, more_infos, more_extras = table.read_payload(index, size)
            obs |= more_obs
            infos |= more_infos
            extras |= more_extras
    return rows_from((ids, data, obs, infos, extras))
