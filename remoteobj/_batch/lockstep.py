"""Stepping in *lockstep*: the whole batch at once, through the table, with no call and no message.

This is the fast way to step, and `_step/table.py` describes the memory that it uses. It only
handles a step in which nothing unusual happens, in a batch in which nothing else is going on.

    SUSPENDED ── every worker is idle ──> READY ── begin ──> STEPPING ── end ──> READY
        ^                                   │                   │
        └──────────── any command ──────────┘                   │
        └──────────── any command, or the step falls back ──────┘

    SUSPENDED   Workers may have calls to answer. `begin` first checks whether that is over.
    READY       Nothing has been sent since that check, so `begin` can skip it.
    STEPPING    The table has a step that has not ended.

Whatever is unusual is left to ordinary calls, for which the step *falls back* to messages: each
worker is sent `collect`, and answers as if the step had come by message. No env is stepped twice.
This one mechanism serves errors, log records, deaths, time limits, long steps, Ctrl-C, asyncio, and
commands from other threads or signal handlers.

The *local shard* is the envs that run in the caller: all of a `SyncBatch`, or the first few with
`use_caller=True`. `begin` steps those directly, after it has woken the workers.
"""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Any, cast

from remoteobj._batch.in_flight import InFlight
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

# A step that takes longer than this falls back, because only calls notice deaths and time limits.
_PATIENCE_SECONDS = 0.05
_PATIENCE_PER_LIMIT = 0.1  # It also falls back after this fraction of a time limit.

_NO_DESCRIPTOR = -1  # For `spin`, which then watches only the table.
_EMPTY: dict[int, Any] = {}  # In place of a writer's empty dict, which its next step may fill.
_NO_LOCAL_OUTCOME = RowWriter(False)  # The outcome of the local shard, if there is none.


class _State(Enum):
    SUSPENDED = auto()
    READY = auto()
    STEPPING = auto()


SUSPENDED, READY, STEPPING = _State  # Hot path: looking a member up is slow.


class Lockstep:
    """The lockstep of one batch. A step is `begin`, `wait` and `end`.

    A batch that has workers but no table, as on Ray and Windows, is always SUSPENDED. A batch that
    has only a local shard needs no table.

    The state changes only under the group's lock. `mutex.is_busy` is set meanwhile, so that a
    signal handler, which can take that lock again, is refused instead of finding it half changed.
    """

    def __init__(
        self,
        group: WorkerGroup,
        shards: Sequence[ShardProxy],
        latest: Latest,
        slots: Slots,
        in_flight: InFlight,
    ) -> None:
        self.table: Table | None = None
        self._group = group
        self._mutex = group.mutex
        self._shards = shards
        self._latest = latest
        self._slots = slots
        self._in_flight = in_flight
        self._patience = min(_PATIENCE_SECONDS, _PATIENCE_PER_LIMIT * group.timeout)

        self._state = SUSPENDED
        # The step that was begun last. A dummy at first, so that `begin` need not test for `None`.
        self._step = PendingStep(cast(Any, None))
        self._step.is_wanted = False

        self._local_shard = None if shards[0].worker.is_remote else shards[0]
        self._remote_shards = shards[1:] if self._local_shard else shards
        self._local_envs = slice(len(self._local_shard.ids) if self._local_shard else 0)
        self._local_lock = shards[0].worker.mutex.lock  # With no local shard, this is the group's.
        self._local_host = self._find_local_host()

        # `_get_ready` sets these.
        self._slot = NO_SLOT  # The slot for the observations of the present or next step,
        self._next_slot = NO_SLOT  # and for those of the step after that.
        self._row_memory: list[memoryview] = []  # Joined, these are the rows of all the envs.
        # A change of the log settings, or a dropped reference, must travel with a command.
        self._log_settings: object = None
        self._dropped_references: list[Any] = []

        for shard in shards:
            shard.worker.before_command = weakly(self.suspend)

    def create_table(self, soft_timeout: float) -> None:
        """Give the workers a table, if they can have one."""
        self._patience = min(self._patience, _PATIENCE_PER_LIMIT * soft_timeout)
        group = self._group
        if not group.launcher or not group.launcher.doorbell or not group.memory:
            return
        with suppress(OSError):  # With no room to map it, messages carry everything.
            table = Table(group.memory, len(self._latest.ids), len(self._remote_shards))
            self._share_table(table, group.launcher.doorbell)

    def _share_table(self, table: Table, doorbell: Doorbell) -> None:
        has_core_for_each = len(self._remote_shards) < usable_cores()  # The caller needs one too.
        spin_seconds = LONG_SPIN if has_core_for_each else SHORT_SPIN
        calls = [
            shard.share(TableAccess(table, doorbell, spin_seconds, index))
            for index, shard in enumerate(self._remote_shards)
        ]
        drive(until_done(calls))
        if any(call.error for call in calls):
            return
        self._doorbell = doorbell
        self._spinner = Spinner(spin_seconds)
        self._no_payloads = table.payload_sizes.tobytes()  # All the sizes are still 0.
        self.table = table

    def release(self) -> None:
        """Drop all that refers to shared memory, once the batch is closed."""
        self.table = None
        self._row_memory = []
        self._step.local_outcome = None  # It has a view of the slot that the local shard wrote.
        for shard in self._shards:
            shard.table_access = None
            shard.deciding_calls = {}  # A "setup" call has the table and the buffer as arguments.

    # A step.
    #
    # Hot path: `begin`, `wait` and `end` are most of what the caller does for a cheap env's step.
    # They are long because each further function call would show in its time.

    def begin(self, step: PendingStep, actions: Any) -> bool:
        """Start `step` in the workers, and take it in the local shard.

        Return `False`, with no env stepped, if the step must go by message instead.
        """
        mutex = self._mutex
        table = self.table
        with self._local_lock:
            with mutex.lock:
                if mutex.is_busy:
                    raise reentry_error()
                if self._local_host and self._local_host.depth:
                    raise nested_step_error()
                must_check = (
                    self._state is not READY
                    or self._step.is_wanted  # Another thread is still reading the last step.
                    or self._log_settings is not log_settings()
                    or (self._dropped_references and any(self._dropped_references))
                )
                if must_check and not self._get_ready(step):
                    return False

                # Start the workers.
                slot = self._slot
                try:
                    mutex.is_busy = True
                    if table:
                        if not table.write_actions(actions, slot):
                            return False
                        step.sequence = (table.sequence[0] + 1) % SEQUENCE_MODULUS
                    # Ctrl-C: no call may come between these lines, and they come before `publish`,
                    # so that the next command knows of any step that the workers may have begun.
                    self._state = STEPPING
                    self._step = step
                    self._slots.last_whole_step = step
                    if table:
                        publish(table.sequence, 0, step.sequence)
                        self._doorbell.wake_workers()
                finally:
                    mutex.is_busy = False

            # Step the local shard. The group's lock is free, so other threads can use the workers.
            host = self._local_host
            if host:
                try:
                    host.depth = 1  # As during a command, so that a nested step is refused.
                    try:
                        if type(actions) is list:
                            actions = _thaw_in(host, actions[self._local_envs])
                        elif actions.ndim > 1:  # An env may keep its action, which is a row.
                            actions = actions[self._local_envs].copy()
                        step.local_outcome = host.obj.take_step(actions, slot)
                    except Exception as error:
                        step.local_outcome = Failure(error)
                    # If the step has fallen back meanwhile, this shard's call is still unanswered.
                    if step.calls is not None:
                        self._fall_back(step)
                finally:
                    host.depth = 0
        return True

    def wait(self, give_up: float) -> None:
        """Wait a short while for the workers, and at most until the time `give_up`.

        It spins first, and then sleeps. `end` finds out whether the workers have finished.
        """
        table = self.table
        sequence = self._step.sequence
        if table is None or self._spinner.run(spin, table.acks, sequence, _NO_DESCRIPTOR):
            return
        now = monotonic()
        deadline = min(give_up, now + self._patience)
        while now < deadline and self._state is STEPPING:
            self._doorbell.sleep_in_caller(deadline - now)
            if spin(table.acks, sequence, _NO_DESCRIPTOR, 0.0):
                return
            now = monotonic()

    def end(self, step: PendingStep) -> Rows | None:
        """Return the step's rows, if all the envs have finished and nothing unusual has happened.

        Otherwise return `None`. The step has then fallen back, and its `calls` will bring the rows.
        """
        mutex = self._mutex
        table = self.table
        local = step.local_outcome or _NO_LOCAL_OUTCOME
        with mutex.lock:
            try:
                mutex.is_busy = True
                if (
                    step.calls is None  # It has not fallen back already.
                    and type(local) is RowWriter  # It is not a `Failure`.
                    and not local.needs_report
                    and (not table or spin(table.acks, step.sequence, _NO_DESCRIPTOR, 0.0))
                ):
                    data = b"".join(self._row_memory)
                    obs = local.obs or _EMPTY
                    infos = local.infos or _EMPTY
                    extras = local.extras or _EMPTY
                    local_rows = rows_from((self._latest.ids, data, obs, infos, extras))
                    rows: Rows | None = local_rows
                    if table and table.payload_sizes.tobytes() != self._no_payloads:
                        rows = _with_payloads(local_rows, table)
                    if rows:
                        self._latest.record(rows)
                        # Ctrl-C: no call may come between these lines, or the next step would write
                        # the slot that has the latest results.
                        self._state = READY
                        self._slot, self._next_slot = self._next_slot, self._slot
                        return rows
            finally:
                mutex.is_busy = False
            self._fall_back(step)
        return None

    # A step that `send` begins and `recv` ends.

    def leave_for_recv(self, step: PendingStep) -> list[ShardCall] | None:
        """Leave a step running after `begin`. If it has fallen back already, return its calls."""
        with self._mutex.lock:
            step.awaits_recv = step.calls is None
            step.is_wanted = False
            return step.calls

    def claim_sent(self) -> PendingStep | None:
        """Give one receiver the step that `send` has left running, to `wait` for and `end`."""
        with self._mutex.lock:
            step = self._step
            if self._state is not STEPPING or not step.awaits_recv or step.is_wanted:
                return None
            step.is_wanted = True
            return step

    def fall_back_if_sent(self) -> None:
        """Make a step that `send` has left running fall back, so that `InFlight` has it."""
        if self._state is STEPPING and self._step.awaits_recv:
            self.suspend()

    # Leaving lockstep, and coming back to it.

    def is_ready(self) -> bool:
        return self._state is READY

    def suspend(self) -> None:
        """Leave lockstep. This comes before any command, which must not overtake a running step."""
        # This test needs no lock: lockstep becomes READY only under the lock of every worker, and
        # whoever sends a command has the lock of that command's worker.
        if self._state is not SUSPENDED:
            with self._mutex.lock:
                if self._state is STEPPING:
                    self._fall_back(self._step)
                self._state = SUSPENDED

    def catch_up(self) -> Operation[None]:
        """Fetch the results of a running step that nobody waits for, if they come soon."""
        with self._mutex.lock:
            step = self._step
            if self._state is not STEPPING or step.is_wanted or self._mutex.is_busy:
                return
            self._fall_back(step)
        yield from until_done(step.calls or [], monotonic() + self._patience)

    def _fall_back(self, step: PendingStep) -> None:
        """Give `step` a `collect` call for each shard, from which it gets its rows.

        Ctrl-C: this is repeated if it is interrupted, so it skips whatever is done already. It is
        also repeated if the local shard was still stepping.
        """
        mutex = self._mutex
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
                    call.is_given_up = not (step.is_wanted or step.awaits_recv)
                    if call.shard is self._local_shard:
                        if not call.done:
                            _answer_local_call(call, step)
                    elif call.connection is None:
                        # This is not `Worker.submit`, which would call `suspend` again.
                        call.worker.connection.send(call)
                if step.awaits_recv:
                    self._in_flight.add(self._latest.ids, step.calls)
                    step.awaits_recv = False
                if step is self._step:
                    self._state = SUSPENDED
            finally:
                mutex.is_busy = False

    def _get_ready(self, step: PendingStep) -> bool:
        """Become READY for `step`, if nothing else is going on. Return whether that has worked."""
        self.suspend()
        if self._group.closed or self._step.is_wanted or self._in_flight.by_call:
            return False
        if self._remote_shards and not self.table:
            return False
        settings = log_settings()
        for shard in self._shards:
            if not _can_step_in_lockstep(shard, settings):
                return False
            shard.deciding_calls.clear()  # The worker is idle, so they are all answered.

        slot = self._slots.claim(step)
        if slot == NO_SLOT and self._slots.exist():
            return False
        # After this step all the latest results are in `slot`, so any other slot is free for the
        # next step. From then on, steps alternate between the two.
        self._slot = slot
        self._next_slot = NO_SLOT if slot == NO_SLOT else slot ^ 1

        self._local_host = self._find_local_host()  # A recycling gives the shard a new host.
        self._row_memory = []
        if self._local_host:
            self._row_memory.append(self._local_host.obj.rows)
        if self.table:
            self._row_memory.append(self.table.rows[self._local_envs.stop * ROW.size :])

        self._log_settings = settings
        workers = [shard.worker for shard in self._shards]
        self._dropped_references = [worker.dropped for worker in workers if worker.referenced]
        self._state = READY  # Ctrl-C: this comes last, so an interrupted check is made again.
        return True

    def _find_local_host(self) -> Host | None:
        if self._local_shard is None:
            return None
        return cast(LocalConnection, self._local_shard.worker.connection).host


def _can_step_in_lockstep(shard: ShardProxy, current_log_settings: object) -> bool:
    """Whether the shard's worker is idle, and its next step needs no message."""
    worker = shard.worker
    connection: Any = worker.connection
    if connection.state is not State.RUNNING or connection.pending or worker.queue:
        return False
    if shard.needs_reset:  # A step by message raises the error for that.
        return False
    if worker.restarts_in_a_row:  # Only an answer can show the first good step after a restart.
        return False
    if worker.dropped:
        return False
    return not worker.is_remote or connection.log_settings is current_log_settings


def _thaw_in(host: Host, actions: list[Any]) -> Any:
    """Thaw actions as a command on `host` would, so that references become their objects."""
    outer_host = running.host
    try:
        running.host = host
        return thaw(actions)
    finally:
        running.host = outer_host


def _answer_local_call(call: ShardCall, step: PendingStep) -> None:
    """Finish the local shard's `collect`, unless that shard is still stepping."""
    connection = cast(LocalConnection, call.worker.connection)
    outcome = step.local_outcome
    if type(outcome) is RowWriter:
        shard: EnvShard = connection.host.obj
        connection.deliver(call, shard.answer_step(outcome))
    elif outcome:
        connection.deliver(call, outcome)
    elif not step.is_wanted:  # Ctrl-C has ended `begin`, so no outcome will come.
        quiet(call).fail(CallCancelled("the step was interrupted"), CANCELLED)


def _with_payloads(rows: Rows, table: Table) -> Rows | None:
    """Add the workers' payloads to `rows`. Return `None` if a worker has asked for a message."""
    ids, data, obs, infos, extras = rows
    obs = obs.copy()
    infos = infos.copy()
    extras = extras.copy()
    for worker_index, size in enumerate(table.payload_sizes.tolist()):
        if size == NEEDS_MESSAGE:
            return None
        if size:
            more_obs, more_infos, more_extras = table.read_payload(worker_index, size)
            obs |= more_obs
            infos |= more_infos
            extras |= more_extras
    return rows_from((ids, data, obs, infos, extras))
