"""The caller's half of one worker's envs.

Its state changes as replies arrive, so it stays true whether or not anybody is still waiting: after
Ctrl-C, a cancelled task, or a future that was never collected.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from remoteobj._batch.arguments import name_envs
from remoteobj._batch.journal import Journal
from remoteobj._batch.reader import Reader, readable
from remoteobj._envs.shard import EnvShard
from remoteobj._errors import SerializationError, WorkerDied
from remoteobj._host.paths import names_a_layer
from remoteobj._host.verbs import Verb, describe
from remoteobj._proxy.loans import Loan, grant
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.messages import (
    Api,
    Effect,
    EnvCommand,
    EnvState,
    Phase,
    Progress,
    Report,
    SeedState,
    Values,
)
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import COUNTED, FLAGS_COLUMN, Rows, rows_from, was_stepped
from remoteobj._step.table import TableAccess
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import dumps_atoms
from remoteobj._workers.call import LOST, quiet
from remoteobj._workers.group import WorkerGroup, weakly
from remoteobj._workers.options import USUAL, Options
from remoteobj._workers.remote import suggest_references
from remoteobj._workers.worker import Call, Reason, Replacement, Worker

_MOST_RESTARTS_FOR_A_STEP = 5  # Or, with no limit, envs that cannot be built would hang it.
_FINDINGS = {
    "overdue": "the worker of {envs} is long overdue for recycle_after, which needs all its envs "
    "to begin an episode at once. Leave out workers= to give each env its own, or call reset() or "
    "recycle() now and then.",
    "takes_no_seed": "{envs} was built again in a new worker, and takes no seed. If its factory "
    "seeds it, it now repeats its first episodes: let its reset() take seed=.",
}


class ShardCall(Call):
    """A call of a method of the `EnvShard`. Its `error` is the first of `errors`, if any."""

    rows: Rows
    errors: dict[int, Exception] = {}  # noqa: RUF012  # By env. Replaced, never changed.
    commands: Sequence[EnvCommand] = ()  # For a generic call, one for each env.
    is_single = False  # The value is one env's, not a dict by env.
    restarts = 0  # Those that it has taken to answer the step which this call finishes.

    def __init__(
        self, shard: "ShardProxy", ids: list[int], name: str, method: str, *args: Any
    ) -> None:
        self.worker, self.verb, self.path, self.arguments = shard.worker, "call", method, (args, {})
        self.shard, self.ids, self.name, self.on_reply = shard, ids, name, shard.apply

    def __str__(self) -> str:
        return self.name


class SavedEnv(NamedTuple):
    """The caller's half of a snapshot."""

    latest: Rows
    journal: Journal


class ShardProxy:
    def __init__(
        self, group: WorkerGroup, worker: Worker, ids: range, reader: Reader, seed_root: int
    ) -> None:
        self.worker, self.ids = worker, list(ids)
        self.needs_reset = set(ids)
        self.unseedable: set[int] = set()
        self.deciding: dict[int, Call] = {}  # Calls whose answer may change `needs_reset`.
        self.journals = {env: Journal() for env in ids}
        self.table_access: TableAccess | None = None
        # Each is told of every setting that succeeds, in order with the env's steps.
        self.setting_listeners = weakref.WeakSet[Callable[[int, EnvCommand], None]]()
        self._group, self._reader, self._latest = group, reader, reader.latest
        self._seed_root = seed_root
        worker.prepare = partial(weakly(self._prepare_new), Phase.RUNNING)

    def submit(self, method: str, ids: list[int], *args: Any, name: str = "") -> ShardCall:
        call = ShardCall(self, ids, f"{name or method}()", method, ids, *args)
        self.worker.submit(call)
        if method == "reset":
            self._note_deciding(ids, call)
        return call

    def run(
        self,
        ids: list[int],
        commands: list[EnvCommand],
        loans: dict[int, Loan],
        options: Options | None = None,
    ) -> ShardCall:
        """With `options`, it is the command of one env's proxy."""
        verb, path = commands[0].verb, commands[0].path
        bare_commands = [tuple(command) for command in commands]
        call = ShardCall(self, ids, describe(verb, path), "run", ids, bare_commands)
        _marshal_if_possible(call, path)
        call.commands = commands
        call.is_single = bool(options)
        call.use(options or USUAL)
        call.soft_timeout = math.inf  # The commands have it, each for itself.
        grant(call, loans)
        # Only a guess, at what to wait for and not to cancel: the worker tells what the call did.
        parent, _, effect = path.rpartition(".")
        effect = effect if names_a_layer(parent) else ""
        call.can_cancel = effect not in ("reset", "step")
        self.worker.submit(call)
        if effect in ("load", "reset") or not self.needs_reset.isdisjoint(ids):
            self._note_deciding(ids, call)
        return call

    def query(
        self, ids: list[int], verb: Verb, path: str, arguments: Frozen, loans: dict[int, Loan]
    ) -> ShardCall:
        """See `EnvShard.query`."""
        call = ShardCall(self, ids, describe(verb, path), "query", ids, verb, path, arguments)
        _marshal_if_possible(call, path)
        grant(call, loans)
        self.worker.submit(call)
        if arguments and verb == "call":
            self.worker.unrepeated_calls.add(path)
        return call

    def _note_deciding(self, ids: list[int], call: Call) -> None:
        if not call.done:
            self.deciding.update(dict.fromkeys(ids, call))

    def share(self, table_access: TableAccess | None = None) -> Call:
        """A worker that never hears of the buffer keeps its observations in its messages."""
        self.table_access = table_access or self.table_access
        shared = self._reader.buffer, table_access
        return self.worker.submit(quiet(Call(self.worker, "call", "share", (shared, {}))))

    def apply(self, call: ShardCall, answer: Any) -> Any:
        """Take in a reply. Each change can be repeated, in case it is interrupted."""
        if len(answer) == len(Rows._fields):
            self._note_rows(call, rows_from(answer))
            return None
        if len(answer) == len(Values._fields):
            self.worker.restarts_in_a_row = 0
            return self._values(call, answer[0], {})
        answer = Report(*answer)
        if answer.broken_env is not None:
            return self._restart_for(call, answer.broken_env, answer.errors[answer.broken_env])
        self._note_states(call.ids, answer)
        if answer.progress:
            return self._recycle_for(call, answer.progress)
        self._note_rows(call, rows_from(answer.rows))
        for env, command in zip(call.ids, call.commands, strict=False):
            if env not in answer.errors:
                self._note_command(call, env, command, answer.effects.get(env))
        if self.worker.restarts_in_a_row and not answer.errors and _is_real_work(call):
            self.worker.restarts_in_a_row = 0
        return self._values(call, answer.values, answer.errors)

    def _note_command(
        self, call: ShardCall, env: int, command: EnvCommand, effect: Effect | None
    ) -> None:
        if not call.loans:  # A loan ends with its call, so that call cannot be repeated.
            self.journals[env].note_command(command, effect)
            if command.topic and effect is None:
                for listener in list(self.setting_listeners):
                    listener(env, command)
        is_repeated = not call.loans and bool(effect or command.topic)
        if command.verb == "call" and command.arguments and not is_repeated:
            self.worker.unrepeated_calls.add(command.path)

    def _note_rows(self, call: ShardCall, rows: Rows) -> None:
        call.rows = rows
        if rows.ids:
            self._latest.note(rows, self.ids)
        if self.worker.restarts_in_a_row and any(
            was_stepped(flags & ~COUNTED) for flags in rows.data[FLAGS_COLUMN]
        ):
            self.worker.restarts_in_a_row = 0

    def _note_states(self, ids: list[int], report: Report) -> None:
        self.needs_reset.update(report.needs_reset)
        self.needs_reset -= set(ids).difference(report.needs_reset)
        self._reader.note_apis({Api(*api): env for api, env in report.apis.items()})
        for env, seed in report.seeds.items():
            self.journals[env].note_seed(SeedState(*seed))
        for finding in report.findings:
            self._warn(finding, self.ids)
        for env in report.unseedable:
            if env in report.seeds and report.seeds[env][0] == self.journals[env].derived_seed:
                self._warn("takes_no_seed", [env])
            else:
                self.unseedable.add(env)

    def _warn(self, finding: str, ids: list[int]) -> None:
        self._reader.warn_once(finding, _FINDINGS[finding].format(envs=name_envs(ids)))

    def _values(
        self, call: ShardCall, frozen: dict[int, Frozen], failures: dict[int, Failure]
    ) -> Any:
        errors = {env: failure.error for env, failure in failures.items()} if failures else {}
        values = frozen if self._reader.is_local else {}
        for env in () if self._reader.is_local else frozen:
            try:
                values[env] = thaw(frozen[env])
            except SerializationError as unreadable:
                errors[env] = unreadable
        call.errors, call.commands, call.arguments = errors, (), None
        for env, error in errors.items():
            if type(error) is SerializationError and str(call) not in str(error):
                error.args = (f"{error} (for {call})",)
                if call.is_single and env in failures:
                    suggest_references(error, call)
            add_note(error, f"Raised by env {env} during {call}.")
        if errors:
            return Failure(next(iter(errors.values())))
        return values[call.ids[0]] if call.is_single else values

    def recover(self, call: ShardCall, stepping: list[int]) -> ShardCall:
        """For a LOST call: a call that finishes the step of `stepping`, or else that very one."""
        worker = self.worker
        while call.state is LOST and call.error and call.connection and worker.max_restarts:
            if worker.max_restarts == math.inf and call.restarts >= _MOST_RESTARTS_FOR_A_STEP:
                add_note(call.error, f"Gave up on this step after {call.restarts} new workers.")
                break
            worker.restart_if_lost()
            if worker.connection is call.connection and not self._group.closed:
                add_note(call.error, f"Gave up after max_restarts={worker.max_restarts}.")
            if worker.connection is call.connection or not stepping:
                break
            call.mark_read()
            lost, call = call, self.submit("resume", stepping, name="step")
            call.restarts = lost.restarts + 1
        return call

    def save(self) -> SavedEnv:
        """For a shard of one env, as its worker reports the fork."""
        (env,) = self.ids
        latest = readable(self._reader.latest_of(env))
        return SavedEnv(latest, self.journals[env].copy())

    def restore(self, source: Worker, saved: SavedEnv) -> Replacement:
        return self._replace(Reason.RESTORE, partial(self._prepare_copy, saved), source)

    def recycle(self) -> Replacement:
        return self._replace(Reason.RECYCLE, partial(self._prepare_new, Phase.NEEDS_RESET))

    def _replace(self, reason: Reason, *arguments: Any) -> Replacement:
        replacement = self.worker.replace(reason, *arguments)
        self._note_deciding(self.ids, replacement.setup)
        return replacement

    def _recycle_for(self, call: ShardCall, progress: dict[int, Progress]) -> None:
        _make_repeatable(call)
        prepare = partial(self._prepare_new, Phase.RUNNING, handed_on=progress)
        self.worker.replace_first(Reason.RECYCLE, prepare)

    def _restart_for(self, call: ShardCall, env: int, failure: Failure) -> Failure | None:
        """Treat a worker with a broken env as crashed, and give `call` to the next worker.

        The worker is still alive, so its envs are closed properly.
        """
        worker = self.worker
        connection = worker.connection
        message = (
            f"env {env} kept failing, so its worker was given up. "
            f"The last error, during {call}, was {failure.error!r}"
        )
        connection.first_loss = WorkerDied(message, ids=self.ids)
        if not worker.may_restart():
            connection.is_loss_known = True
            connection.kill()
            error = WorkerDied(message, ids=self.ids)
            error.__cause__ = failure.error
            add_note(error, f"Gave up after max_restarts={worker.max_restarts}.")
            return Failure(error)
        _make_repeatable(call)
        worker.replace_first(Reason.CRASH, partial(self._prepare_new, Phase.RUNNING))
        worker.log_restart(connection.first_loss, worker.restarts_in_a_row + 1)
        return None

    def _prepare_new(
        self, phase: Phase, setup: Call, handed_on: dict[int, Progress] | None = None
    ) -> None:
        """For envs that are built again. Those that were in `phase` have handed on nothing."""
        former, states = self.worker.connection, []
        is_crash = phase is Phase.RUNNING and not handed_on
        crash = freeze(former.explain_loss()) if is_crash else None
        for env, journal in self.journals.items():
            own = Phase.NEEDS_RESET if env in self.needs_reset else phase
            progress = handed_on[env] if handed_on else Progress(own, None, journal.kept_options, 0)
            latest = readable(self._reader.latest_of(env))
            seed = journal.seed_for_rebuild(env, self._seed_root)
            tells_truncation = self._reader.api.tells_truncation
            commands = journal.settings.commands()
            states.append(EnvState(latest, commands, seed, progress, tells_truncation, crash))
        self._prepare(setup, states)

    def _prepare_copy(self, saved: SavedEnv, setup: Call) -> None:
        """The episode goes back to the snapshot's, and the other counts stay."""
        (env,) = self.ids
        now, then = self._latest.holding(env).row(env), saved.latest.row(*saved.latest.ids)
        row = then._replace(env=env, steps=now.steps, episodes=now.episodes, seconds=now.seconds)
        self._latest.note(latest := saved.latest.with_row(row._replace(flags=row.flags & ~COUNTED)))
        self.journals = {env: saved.journal.copy()}
        self._prepare(setup, [EnvState(latest, [], None, None, False)])

    def _prepare(self, setup: Call, states: list[EnvState]) -> None:
        access = self.table_access
        if access:  # From now on, the former process ignores the table.
            access = access._replace(generation=access.generation + 1)
            self.table_access = access
            access.table.generations[access.worker_index] = access.generation
        setup.arguments = ((EnvShard.take_over, states, self._reader.buffer, access),), {}
        setup.time_limit = self._group.timeout * max(1, *(len(state.commands) for state in states))
        setup.on_reply = lambda _, report: self._note_states(self.ids, Report(*report))


def _marshal_if_possible(call: ShardCall, path: str) -> None:
    """Frozen arguments can be marshalled, which is several times as fast as pickling them."""
    if type(path) is str:  # A `numpy.str_` would arrive as bytes.
        call.encode = dumps_atoms


def _make_repeatable(call: ShardCall) -> None:
    """A step that came by the table must go to a new worker by message."""
    if call.path == "collect":  # No env there is running, so none needs its action.
        # One statement, so that Ctrl-C cannot leave a step with the arguments of a `collect`.
        call.path, call.arguments = "step", ((call.ids, [None] * len(call.ids), NO_SLOT), {})


def _is_real_work(call: ShardCall) -> bool:
    """Whether its success ends a run of restarts. For a step, the rows say so instead."""
    if call.commands:  # A look-up through `live` comes before each call, which may always crash.
        return call.commands[0].verb not in ("read", "operate")
    return call.path in ("reset", "seed")
