"""The caller's half of one worker's envs.

Its state changes as replies arrive, so it stays true whether or not anybody is still waiting: after
Ctrl-C, a cancelled task, or a future that was never collected.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from remoteobj._batch.journal import Journal
from remoteobj._batch.ledger import Episode, Ledger
from remoteobj._batch.reader import ResultsReader, readable
from remoteobj._errors import SerializationError
from remoteobj._host.paths import names_a_layer
from remoteobj._host.verbs import Verb
from remoteobj._step.frozen import thaw
from remoteobj._step.messages import (
    DONE,
    WAS_RESET,
    EnvCommand,
    EnvState,
    Results,
    ShardReport,
    blank_results,
    join,
    reset_in_same_step,
    results_from,
    was_stepped,
)
from remoteobj._step.obs_buffer import NO_SLOT, ObsBuffer
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._workers.group import WorkerGroup, retire
from remoteobj._workers.remote_worker import reentry_error, suggest_references
from remoteobj._workers.restarts import Restarts
from remoteobj._workers.wait import drive
from remoteobj._workers.worker import Call, Worker


class ShardCall(Call):
    """A call that concerns some envs of a shard. Its `error` is the first of `errors`, if any."""

    results: Results
    errors: dict[int, Exception] = {}  # noqa: RUF012  # By env. Replaced, never changed.
    commands: Sequence[EnvCommand] = ()  # For a generic call, one for each env.
    is_setting = False  # They are to be repeated after a restart.
    is_single = False  # The value is one env's, not a dict by env.
    is_counted = False
    defers_reset = is_unfinished = False  # For these four, see `recycling.py`.
    second: "ShardCall | None" = None
    earlier: Results | None = None

    def __init__(self, shard: "ShardProxy", ids: list[int], verb: Verb, path: str) -> None:
        self.worker, self.verb, self.path = shard.worker, verb, path
        self.shard, self.ids, self.on_value = shard, ids, shard.apply


class Flight(NamedTuple):
    """A step that was started by `send` and has not been received."""

    order: int
    env: int
    call: ShardCall


class SavedEnv(NamedTuple):
    """The caller's half of a snapshot."""

    row: Results
    needs_reset: bool
    journal: Journal
    episode: Episode
    episodes_begun: int
    origin: int


class ShardProxy:
    def __init__(
        self,
        group: WorkerGroup,
        index: int,
        ids: range,
        reader: ResultsReader,
        max_restarts: int,
        recycle_after: int | None,
    ) -> None:
        self.index, self.ids, self.worker = index, list(ids), group.workers[index]
        # Each env's latest row is in `newer`, if it has moved on without the others.
        self.latest = blank_results(ids)
        self.newer: dict[int, Results] = {}
        self.needs_reset = set(ids)
        self.unseedable: set[int] = set()
        self.deciding: dict[int, Call] = {}  # Calls whose answer may be that an env needs a reset.
        self.in_flight: OrderedDict[int, Flight] = OrderedDict()
        self.journals = {env: Journal(env) for env in ids}
        self.ledger = Ledger(len(ids))
        self.is_due = False  # For recycling.
        self.deferring: ShardCall | None = None  # The last step that `defers_reset`.
        self._recycle_after, self._episodes_begun = recycle_after, 0
        self.restarts = Restarts(group, index, max_restarts)
        self._group, self._reader = group, reader
        self._is_replacing = False

    def submit(self, method: str, ids: list[int], *args: Any, label: str = "") -> ShardCall:
        """Call a method of the `EnvShard`."""
        self.replace_if_lost()
        call = ShardCall(self, ids, "call", label or method)
        call.worker.submit(call, "call", method, (ids, *args), {})
        return self._note_deciding(call) if method == "reset" else call

    def run(
        self, ids: list[int], commands: list[EnvCommand], is_setting: bool, is_single: bool = False
    ) -> ShardCall:
        self.replace_if_lost()
        call = ShardCall(self, ids, commands[0].verb, commands[0].path)
        call.commands, call.is_setting, call.is_single = commands, is_setting, is_single
        # Only a guess, at what to wait for and not to cancel: the worker tells what the call did.
        effect = likely_effect(call.path)
        call.can_cancel = effect not in ("reset", "step")
        call.worker.submit(call, "call", "run", (ids, commands), {})
        return self._note_deciding(call) if effect in ("load", "reset") else call

    def _note_deciding(self, call: ShardCall) -> ShardCall:
        with call.worker.lock:
            self.deciding.update(dict.fromkeys(() if call.done else call.ids, call))
        return call

    def share_buffer(self, buffer: ObsBuffer, worker: Worker | None = None) -> None:
        """A worker that never hears of the buffer keeps its observations in its messages."""
        _tell(worker or self.worker, "use_buffer", buffer)

    def apply(self, call: ShardCall, answer: Any) -> Any:
        """Take in a reply. Each change is one store or `update`, which no interrupt can tear."""
        if type(answer) is tuple:
            answer = results_from(answer)
        is_report = type(answer) is ShardReport
        call.results = results = answer.results if is_report else answer
        if call.worker is not self.worker:  # A snapshot has been restored since.
            return self._values(call, answer) if is_report else None
        if not call.is_counted:
            call.is_counted, ledger = True, self.ledger
            if not call.earlier:
                ledger.entries += ((results.ids, results.flags, results.rewards, results.timings),)
            if len(ledger.entries) >= ledger.room:
                self.sum_up()
            if self._recycle_after:
                self._note_episodes(sum(bool(flags & WAS_RESET) for flags in results.flags))
        if self._recycle_after:
            call.results = results = self._follow_recycling(call, answer)
        if results.ids == self.ids:
            self.latest, self.newer = results, {}
        else:  # By row, so that an env which stays behind keeps no other's result alive.
            self.newer.update(results.by_env())
        if self.restarts.in_a_row and any(map(was_stepped, results.flags)):
            self.restarts.in_a_row = 0
        return self._apply_report(call, answer) if is_report else None

    def _apply_report(self, call: ShardCall, report: ShardReport) -> Any:
        self.needs_reset.update(report.needs_reset)
        self.needs_reset -= set(call.ids).difference(report.needs_reset)
        for env in call.ids if self.deciding else ():
            if self.deciding.get(env) is call:
                del self.deciding[env]
        self.unseedable.update(report.unseedable)
        self._reader.note_apis(report.apis)
        if report.uses_globals:
            self._reader.warn_of_globals(self.ids)
        for env, command in zip(call.ids, call.commands, strict=False):
            if env not in report.errors:
                self.journals[env].note_command(command, report.effects.get(env), call.is_setting)
        for env, seed in report.seeds.items():
            self.journals[env].note_seed(seed)
        return self._values(call, report)

    def _values(self, call: ShardCall, report: ShardReport) -> Any:
        errors = {env: failure.error for env, failure in report.errors.items()}
        values = dict(report.values)
        for env in () if self._reader.is_local else report.values:
            try:
                values[env] = thaw(values[env])
            except SerializationError as unreadable:
                errors[env] = unreadable
        call.errors, call.commands = errors, ()
        for env, error in errors.items():
            if type(error) is SerializationError and str(call) not in str(error):
                error.args = (f"{error} (for {call})",)
                if call.is_single and env in report.errors:
                    suggest_references(error, call)
            add_note(error, f"Raised by env {env} during {call}.")
        if errors:
            return Failure(next(iter(errors.values())))
        return values[call.ids[0]] if call.is_single else values

    def sum_up(self) -> None:
        self.ledger.sum_up(self._reader.api.reward_is_total)

    def latest_of(self, env: int) -> Results:
        """The results that hold the env's latest row."""
        return self.newer.get(env, self.latest)

    def latest_row(self, env: int) -> Results:
        """The env's latest row, with no part in the buffer."""
        while True:
            source = self.latest_of(env)
            row = self._reader.copy_out(source.row(env))
            if row and self.latest_of(env) is source:  # Or another thread has reused the slot.
                return row

    def keep_latest(self) -> None:
        """Copy the latest rows out of the buffer, which is about to go."""
        rows = {env: self.latest_row(env) for env in self.ids}
        self.latest, self.newer = blank_results(self.ids), rows

    def save(self) -> SavedEnv:
        """For a shard of one env, as its worker reports the fork."""
        (env,) = self.ids
        self.sum_up()
        return SavedEnv(
            readable(self.latest_row(env)),
            env in self.needs_reset,
            copy.copy(self.journals[env]),
            self.ledger.counts_of(env).episode,
            self._episodes_begun,
            self._group.origins[self.index],
        )

    def take_over(self, worker: Worker, saved: SavedEnv) -> None:
        """Go on with one of the group's spares, and make the former worker a spare."""
        (env,), group, former = self.ids, self._group, self.worker
        journals = {env: copy.copy(saved.journal)}
        with former.lock:
            self.sum_up()
            # No call comes between these lines, and so no interrupt.
            group.spares ^= {former, worker}
            group.workers[self.index] = self.worker = worker
            group.origins[self.index], self.deferring = saved.origin, None
            self.latest, self.newer, self.deciding, self.journals = saved.row, {}, {}, journals
            self.needs_reset = {env} if saved.needs_reset else self.needs_reset - {env}
        self.ledger.set_episode(env, saved.episode)
        self._note_episodes(saved.episodes_begun - self._episodes_begun)
        self.restarts.in_a_row = 0

    def _note_episodes(self, begun: int) -> None:
        self._episodes_begun += begun
        self.is_due = self._episodes_begun >= (self._recycle_after or math.inf)

    def have_all_ended(self) -> bool:
        return all(
            self.latest_of(env).row(env).flags[0] & (DONE | WAS_RESET) == DONE for env in self.ids
        )

    def reset_ended(self, call: ShardCall) -> ShardCall:
        self.replace_if_lost()
        rows = [self._reader.copy_out(call.results.row(env)) for env in call.ids]
        second = ShardCall(self, call.ids, "call", "step")
        second.earlier = earlier = join(filter(None, rows))
        ended = [env for env, flags in zip(earlier.ids, earlier.flags, strict=True) if flags & DONE]
        arguments = ended, [None] * len(ended), NO_SLOT, False
        second.worker.submit(second, "call", "step", arguments, {})
        return second

    def _follow_recycling(self, call: ShardCall, answer: Results | ShardReport) -> Results:
        if call.defers_reset and not getattr(answer, "errors", None):
            call.is_unfinished = any(flags & DONE for flags in call.results.flags)
        if call.earlier is None:
            return call.results
        firsts, rows = call.results.by_env(), call.earlier.by_env().items()
        return join(reset_in_same_step(row, firsts[e]) if e in firsts else row for e, row in rows)

    def replace_if_lost(self) -> None:
        """Start another worker, if this one is being recycled, or is lost and may be replaced."""
        if not (self.worker.closing or (self.worker.exit and self.restarts.limit)):
            return
        with self._group.lock:
            if self._is_replacing:
                raise reentry_error()
            try:
                self._is_replacing = True
                self._replace()
            finally:
                self._is_replacing = False

    def _replace(self) -> None:
        group = self._group
        is_recycled = self.worker.closing is not None and not group.closed
        if not is_recycled:
            self.restarts.replace_if_lost()
        elif group.workers[self.index] is self.worker:
            drive(retire([self.worker]))  # First, for the envs may hold a port or a lock.
            group.start(self.index)
        # Apart from the start, so that it is made up for if an interrupt comes in between.
        if (worker := group.workers[self.index]) is not self.worker:
            if group.origins[self.index] != self.index:
                _tell(worker, "take_place", blank_results(self.ids), None)
            states = [self._state_of(env, is_recycled) for env in self.ids]
            seconds = group.timeout * max(1, *(len(state.commands) for state in states))
            _tell(worker, "rebuild", self.ids, states, time_limit=seconds)
            if self._reader.buffer:
                self.share_buffer(self._reader.buffer, worker)
            self.worker, self.deciding, self._episodes_begun, self.is_due = worker, {}, 0, False

    def _state_of(self, env: int, is_recycled: bool) -> EnvState:
        journal = self.journals[env]
        return EnvState(
            list(journal.commands.values()),
            journal.seed_for_rebuild(),
            journal.kept_options,
            None if env in self.needs_reset else readable(self.latest_row(env)),
            self._reader.api.tells_truncation,
            has_ended=is_recycled,
        )


def likely_effect(path: str) -> str | None:
    parent, _, name = path.rpartition(".")
    return name if names_a_layer(parent) else None


def _tell(worker: Worker, method: str, *args: Any, time_limit: float | None = None) -> None:
    """Call a method of the `EnvShard` whose answer nobody needs."""
    call = Call(worker, "call", method)
    call.logs_if_unread, call.time_limit = False, time_limit
    worker.submit(call, "call", method, args, {})
