"""The caller's half of a *shard*, which is the envs of one worker. `EnvShard` is the other half.

A `ShardProxy` has three duties, which are the three sections of the class:

1. It sends calls to the `EnvShard`. `_step/messages.py` lists them and their answers.
2. It takes in each answer, and so knows each env's latest result, settings and seed.
3. When the worker's process is replaced, it gives that knowledge to the new process.

Its state changes as answers arrive, and not when somebody collects them. So the state stays true
after Ctrl-C, a cancelled task, or a future that was never collected.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from remoteobj._batch.journal import Journal
from remoteobj._batch.reader import Reader, readable
from remoteobj._envs.shard import EnvShard
from remoteobj._errors import SerializationError, WorkerDied
from remoteobj._host.paths import names_a_layer
from remoteobj._host.verbs import Verb, describe
from remoteobj._proxy.loans import Loan, grant
from remoteobj._step.frozen import Frozen, freeze, thaw
from remoteobj._step.messages import (
    KIND_AT,
    AnswerKind,
    Api,
    Effect,
    EnvCommand,
    EnvState,
    Phase,
    Progress,
    Report,
    SeedState,
)
from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import (
    COUNTED,
    DONE,
    FLAGS_COLUMN,
    WAS_RESET,
    Rows,
    rows_from,
    was_stepped,
)
from remoteobj._step.table import TableAccess
from remoteobj._wire.exceptions import Failure, add_note
from remoteobj._wire.serialize import dumps_atoms
from remoteobj._workers.call import LOST, quiet
from remoteobj._workers.group import WorkerGroup, weakly
from remoteobj._workers.options import USUAL, Options
from remoteobj._workers.remote import suggest_references
from remoteobj._workers.worker import Call, Reason, Replacement, Worker

# With `max_restarts=None`, envs that cannot be built would otherwise hang a step for ever.
_MOST_RESTARTS_FOR_A_STEP = 5


class ShardCall(Call):
    """A call of the `EnvShard`'s `method` with `args`, which concerns the envs `ids`.

    Messages call it by its `name`, such as "step()", which is the command that the user gave.
    """

    can_keep_result = False  # The result is the shard's answer, and not a value of the user's.
    rows: Rows  # The new results that its answer has brought.
    # The error of each env that failed. The call's own `error` is the first of them. This default
    # is shared, so the dict is replaced and never changed.
    errors: dict[int, Exception] = {}  # noqa: RUF012
    commands: Sequence[EnvCommand] = ()  # For a generic command, that of each env.
    leaves_episode = False  # Whether it is a generic command that is named `load` or `reset`.
    is_single = False  # Whether the value is one env's, and not a dict by env.
    restarts = 0  # For a "resume", how many new workers it has taken so far to answer the step.

    def __init__(
        self, shard: "ShardProxy", ids: list[int], name: str, method: str, *args: Any
    ) -> None:
        # Hot path: this sets the fields of `Call` itself, to save a function call.
        self.worker = shard.worker
        self.verb = "call"
        self.path = method
        self.arguments = args, {}
        self.on_reply = shard.take_answer
        self.shard = shard
        self.ids = ids
        self.name = name

    def __str__(self) -> str:
        return self.name


class SavedEnv(NamedTuple):
    """The caller's half of a snapshot of one env."""

    latest: Rows  # With nothing in a slot.
    journal: Journal


class ShardProxy:
    """What the caller knows of the envs `ids`, which are those of `worker`.

    `seed_root` is for deriving the seed of a rebuilt env that nobody has seeded.
    """

    def __init__(
        self, group: WorkerGroup, worker: Worker, ids: range, reader: Reader, seed_root: int
    ) -> None:
        self.worker = worker
        self.ids = list(ids)
        self.needs_reset = set(ids)  # The envs that cannot be stepped, as of the last answer.
        # By env, the last call whose answer may change `needs_reset`. A step waits for that call.
        self.deciding_calls: dict[int, Call] = {}
        self.unseedable: set[int] = set()  # The envs that have ignored a seed of the user's.
        self.journals = {env: Journal() for env in ids}
        self.table_access: TableAccess | None = None
        # Each is told of every setting that succeeds, in order with the env's steps.
        self.setting_listeners = weakref.WeakSet[Callable[[int, EnvCommand], None]]()
        self._group = group
        self._reader = reader
        self._latest = reader.latest
        self._seed_root = seed_root
        # The worker replaces a lost process by itself, and then calls this.
        worker.prepare = weakly(self._prepare_after_crash)

    # 1. Sending calls.

    def submit(self, method: str, ids: list[int], *args: Any, name: str = "") -> ShardCall:
        """Call `EnvShard.method(ids, *args)`. Messages call it `name`, by default `method`."""
        call = ShardCall(self, ids, f"{name or method}()", method, ids, *args)
        if method == "reset":
            self._record_leaving(ids)
        self.worker.submit(call)
        if method == "reset":
            self._record_deciding(ids, call)
        return call

    def run(
        self,
        ids: list[int],
        commands: list[EnvCommand],
        loans: dict[int, Loan],
        options: Options | None = None,
    ) -> ShardCall:
        """Send a generic command for each of `ids`. They differ only in their arguments.

        Only one env's handle passes `options`, and the call's value is then that env's alone.
        """
        verb = commands[0].verb
        path = commands[0].path
        bare_commands = [tuple(command) for command in commands]  # So they can be marshalled.
        call = ShardCall(self, ids, describe(verb, path), "run", ids, bare_commands)
        _marshal_if_possible(call, path)
        call.commands = commands
        call.is_single = bool(options)
        call.use(options or USUAL)
        call.soft_timeout = math.inf  # Each env's command has that limit for itself.
        grant(call, loans)

        # The answer will say what the command has really done. Until then, its name is a good
        # enough guess at what must not be cancelled, and at what a step must wait for.
        parent, _, name = path.rpartition(".")
        likely_effect = name if names_a_layer(parent) else ""
        call.can_cancel = likely_effect not in ("reset", "step")
        call.leaves_episode = likely_effect in ("load", "reset")
        if call.leaves_episode:
            self._record_leaving(ids)
        self.worker.submit(call)
        if call.leaves_episode or not self.needs_reset.isdisjoint(ids):
            self._record_deciding(ids, call)
        return call

    def query(
        self, ids: list[int], verb: Verb, path: str, arguments: Frozen, loans: dict[int, Loan]
    ) -> ShardCall:
        """Send one generic command for all of `ids`, which cannot begin or end an episode."""
        call = ShardCall(self, ids, describe(verb, path), "query", ids, verb, path, arguments)
        _marshal_if_possible(call, path)
        grant(call, loans)
        self.worker.submit(call)
        if arguments and verb == "call":
            self.worker.unrepeated_calls.add(path)
        return call

    def share(self, table_access: TableAccess | None = None) -> Call:
        """Tell the worker of the current buffer for observations, and of the table if it is given.

        A failure does no harm: the worker then keeps its observations in its messages.
        """
        if table_access:
            self.table_access = table_access
        args = self._reader.buffers.current, table_access
        call = quiet(Call(self.worker, "call", "share", (args, {})))
        return self.worker.submit(call)

    def _record_leaving(self, ids: list[int]) -> None:
        """Call this before a `load` or `reset` is sent, since any thread may take in its answer."""
        for env in ids:
            self.journals[env].first_current_step = math.inf

    def _record_deciding(self, ids: list[int], call: Call) -> None:
        if not call.done:
            self.deciding_calls.update(dict.fromkeys(ids, call))

    # 2. Taking in answers.

    def take_answer(self, call: ShardCall, answer: tuple[Any, ...]) -> Any:
        """Update the state from the answer to `call`. Return the call's value, or a `Failure`.

        Ctrl-C: this runs again if it is interrupted, so each change must be repeatable.
        """
        # Hot path: an answer arrives as a bare tuple, and the two short kinds are only unpacked.
        kind: AnswerKind = answer[KIND_AT]
        if kind == "stepped":
            rows, _ = answer
            self._record_rows(call, rows_from(rows))
            return None
        if kind == "values":
            values, _ = answer
            self.worker.restarts_in_a_row = 0
            return self._outcome(call, values, {})
        return self._take_report(call, Report(*answer))

    def _take_report(self, call: ShardCall, report: Report) -> Any:
        if report.broken_env is not None:
            return self._restart_for(call, report.broken_env, report.errors[report.broken_env])
        self._record_states(call.ids, report)
        if report.progress:
            self._recycle_for(call, report.progress)
            return None

        self._record_rows(call, rows_from(report.rows))
        self._record_new_episodes(call)
        for env, command in zip(call.ids, call.commands, strict=False):  # There may be no commands.
            if env not in report.errors:
                self._record_command(call, env, command, report.effects.get(env))
        if self.worker.restarts_in_a_row and not report.errors and _proves_worker_good(call):
            self.worker.restarts_in_a_row = 0
        return self._outcome(call, report.values, report.errors)

    def _record_rows(self, call: ShardCall, rows: Rows) -> None:
        call.rows = rows
        if rows.ids:
            self._latest.record(rows, self.ids)
        # Only an env's own `step` ends a run of restarts. A row for a crash or a reset does not.
        if self.worker.restarts_in_a_row and _has_real_step(rows):
            self.worker.restarts_in_a_row = 0

    def _record_new_episodes(self, call: ShardCall) -> None:
        """Record from which step on an ending belongs to the env's present episode."""
        if call.leaves_episode:
            for env in call.ids:
                steps = self._latest.holding(env).row(env).steps
                self.journals[env].first_current_step = steps + 1
        for env, flags in zip(call.rows.ids, call.rows.data[FLAGS_COLUMN], strict=True):
            if flags & WAS_RESET:
                self.journals[env].first_current_step = 0

    def _record_states(self, ids: list[int], report: Report) -> None:
        """Take in what `report` says of the envs `ids` themselves, whatever its command was."""
        self.needs_reset.update(report.needs_reset)
        self.needs_reset -= set(ids).difference(report.needs_reset)
        self._reader.record_apis({Api(*api): env for api, env in report.apis.items()})
        for finding in report.findings:
            self._reader.warnings.found_by_shard(finding, self.ids)

        seeds = {env: SeedState(*seed) for env, seed in report.seeds.items()}
        for env, seed in seeds.items():
            self.journals[env].record_seed(seed)
        for env in report.unseedable:
            if env in seeds and seeds[env].value == self.journals[env].derived_seed:
                self._reader.warnings.rebuilt_without_seed(env)  # The seed was not the user's.
            else:
                self.unseedable.add(env)

    def _record_command(
        self, call: ShardCall, env: int, command: EnvCommand, effect: Effect | None
    ) -> None:
        """Remember a generic command that has succeeded in `env`, in case the env is rebuilt."""
        can_be_repeated = not call.loans  # A loan ends with its call.
        if can_be_repeated:
            self.journals[env].record_command(command, effect)
            if command.topic and effect is None:
                for listener in list(self.setting_listeners):
                    listener(env, command)
        # Any other call with arguments may be a setting, so the warning about a restart names it.
        is_followed = can_be_repeated and bool(effect or command.topic)
        if command.verb == "call" and command.arguments and not is_followed:
            self.worker.unrepeated_calls.add(command.path)

    def _outcome(
        self, call: ShardCall, frozen: dict[int, Frozen], failures: dict[int, Failure]
    ) -> Any:
        """Thaw each env's value. Return the call's value, or a `Failure` if any env has failed."""
        errors = {env: failure.error for env, failure in failures.items()} if failures else {}
        if self._reader.is_local:  # The values are the envs' own objects, and were never frozen.
            values = frozen
        else:
            values = {}
            for env, frozen_value in frozen.items():
                try:
                    values[env] = thaw(frozen_value)
                except SerializationError as unreadable:
                    errors[env] = unreadable

        call.errors = errors
        # The call will not be sent again, and must not keep large arguments alive.
        call.commands = ()
        call.arguments = None
        if errors:
            for env, error in errors.items():
                _explain_error(error, call, env, is_from_worker=env in failures)
            return Failure(next(iter(errors.values())))
        if call.is_single:
            return values[call.ids[0]]
        return values

    # 3. Replacing the worker's process.
    #
    # Each way queues a `Replacement` in the worker, with one of the `_prepare_...` methods. The
    # worker calls that method just as the new process takes over, after the last answer of the
    # former process. It fills in the new process's first call, `setup`.

    def recover(self, call: ShardCall, stepping_ids: list[int]) -> ShardCall:
        """Restart the worker with which `call` was LOST, if the batch's options allow that.

        If `call` was a step of the envs `stepping_ids`, return a call that gets rows for them from
        the new worker. Otherwise, or if there is no new worker, return a call that is still LOST.
        """
        worker = self.worker
        # This repeats if the new worker cannot even be started, so that its call is LOST at once.
        while call.state is LOST and call.error and call.connection and worker.max_restarts:
            if worker.max_restarts == math.inf and call.restarts >= _MOST_RESTARTS_FOR_A_STEP:
                add_note(call.error, f"Gave up on this step after {call.restarts} new workers.")
                break
            worker.restart_if_lost()
            if worker.connection is call.connection:  # It was not restarted.
                if not self._group.closed:
                    add_note(call.error, f"Gave up after max_restarts={worker.max_restarts}.")
                break
            if not stepping_ids:
                break
            call.mark_read()
            restarts = call.restarts + 1
            call = self.submit("resume", stepping_ids, name="step")
            call.restarts = restarts
        return call

    def save(self) -> SavedEnv:
        """The caller's half of a snapshot. The shard must have only one env."""
        [env] = self.ids
        latest = readable(self._reader.latest_of(env))
        return SavedEnv(latest, self.journals[env].copy())

    def restore(self, copy: Worker, saved: SavedEnv) -> Replacement:
        """Go on with the process of `copy`, a new fork of the snapshot that has `saved`."""
        prepare = partial(self._prepare_copy, saved)
        replacement = self.worker.replace(Reason.RESTORE, prepare, copy)
        self._record_deciding(self.ids, replacement.setup)
        return replacement

    def recycle(self) -> None:
        """For the user's `recycle()`: build the envs again in a new process."""
        replacement = self.worker.replace(Reason.RECYCLE, self._prepare_after_recycle)
        self._record_deciding(self.ids, replacement.setup)

    def _recycle_for(self, call: ShardCall, progress: dict[int, Progress]) -> None:
        """For `recycle_after`: the shard has left `call` undone, for a new process to do."""
        _make_repeatable(call)
        self.worker.replace_first(Reason.RECYCLE, partial(self._prepare_rebuilt, progress, None))

    def _restart_for(self, call: ShardCall, env: int, failure: Failure) -> Failure | None:
        """Treat a worker whose `env` keeps failing as crashed, and give `call` to the next worker.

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
        worker.replace_first(Reason.CRASH, self._prepare_after_crash)
        worker.log_restart(connection.first_loss, worker.restarts_in_a_row + 1)
        return None

    def _prepare_after_crash(self, setup: Call) -> None:
        crash = freeze(self.worker.connection.explain_loss())
        progress = {env: self._assumed_progress(env, self._phase_at_crash(env)) for env in self.ids}
        self._prepare_rebuilt(progress, crash, setup)

    def _prepare_after_recycle(self, setup: Call) -> None:
        progress = {env: self._assumed_progress(env, Phase.NEEDS_RESET) for env in self.ids}
        self._prepare_rebuilt(progress, None, setup)

    def _phase_at_crash(self, env: int) -> Phase:
        """The phase in which the env was lost, as far as its answers have shown."""
        if env in self.needs_reset:
            return Phase.NEEDS_RESET
        row = self._latest.holding(env).row(env)
        if row.steps < self.journals[env].first_current_step:
            return Phase.RUNNING
        if row.flags & DONE and not row.flags & WAS_RESET:
            return Phase.ENDED
        return Phase.RUNNING

    def _assumed_progress(self, env: int, phase: Phase) -> Progress:
        """The progress of an env that has reported none."""
        return Progress(phase, ending=None, kept_options=self.journals[env].kept_options, seconds=0)

    def _prepare_rebuilt(self, progress: dict[int, Progress], crash: Frozen, setup: Call) -> None:
        """For envs that their factories build again. `crash` is the error that lost the former."""
        states = []
        for env, journal in self.journals.items():
            state = EnvState(
                latest=readable(self._reader.latest_of(env)),
                commands=journal.settings.commands(),
                seed=journal.seed_for_rebuild(env, self._seed_root),
                progress=progress[env],
                tells_truncation=self._reader.api.tells_truncation,
                crash=crash,
            )
            states.append(state)
        self._fill_setup(setup, states)

    def _prepare_copy(self, saved: SavedEnv, setup: Call) -> None:
        """For a restore. The episode goes back to the snapshot's, but the env's totals stay."""
        [env] = self.ids
        [source_env] = saved.latest.ids
        present = self._latest.holding(env).row(env)
        saved_row = saved.latest.row(source_env)
        row = saved_row._replace(
            env=env,
            flags=saved_row.flags & ~COUNTED,  # An episode that had just ended counts only once.
            steps=present.steps,
            episodes=present.episodes,
            seconds=present.seconds,
        )
        latest = saved.latest.with_row(row)
        self._latest.record(latest)
        journal = saved.journal.copy()
        # The saved row now has the present count of steps, so this mark must move by as much.
        journal.first_current_step += present.steps - saved_row.steps
        self.journals = {env: journal}
        # The copy has its own game, settings, random state and progress.
        state = EnvState(latest, commands=[], seed=None, progress=None, tells_truncation=False)
        self._fill_setup(setup, [state])

    def _fill_setup(self, setup: Call, states: list[EnvState]) -> None:
        """Make `setup` a call of `EnvShard.take_over`, with the envs' states and shared memory."""
        access = self.table_access
        if access:  # From now on, the former process ignores the table.
            access = access._replace(generation=access.generation + 1)
            self.table_access = access
            access.table.generations[access.worker_index] = access.generation
        # The argument of "setup" is a function to run on the new object, with its own arguments.
        take_over = EnvShard.take_over, states, self._reader.buffers.current, access
        setup.arguments = (take_over,), {}
        # Each setting that is repeated gets as much time as it had at first.
        most_commands = max(len(state.commands) for state in states)
        setup.time_limit = self._group.timeout * max(1, most_commands)
        setup.on_reply = self._take_setup_answer

    def _take_setup_answer(self, _setup: Call, answer: tuple[Any, ...]) -> None:
        self._record_states(self.ids, Report(*answer))


def _marshal_if_possible(call: ShardCall, path: str) -> None:
    """Frozen arguments can be marshalled, which is several times as fast as pickling them."""
    if type(path) is str:  # A `numpy.str_` would arrive as bytes.
        call.encode = dumps_atoms


def _explain_error(error: Exception, call: ShardCall, env: int, is_from_worker: bool) -> None:
    """Add to an env's error which env and which command it is from."""
    if type(error) is SerializationError and str(call) not in str(error):
        error.args = (f"{error} (for {call})",)
        if call.is_single and is_from_worker:
            suggest_references(error, call)
    add_note(error, f"Raised by env {env} during {call}.")


def _make_repeatable(call: ShardCall) -> None:
    """Let `call` be sent to a new worker, which has no step of the table's to `collect`."""
    if call.path == "collect":
        actions = [None] * len(call.ids)  # None of the envs is running, so none needs its action.
        # Ctrl-C: no call may come between these lines, or a step would have `collect`'s arguments.
        call.path = "step"
        call.arguments = (call.ids, actions, NO_SLOT), {}


def _has_real_step(rows: Rows) -> bool:
    return any(was_stepped(flags & ~COUNTED) for flags in rows.data[FLAGS_COLUMN])


def _proves_worker_good(call: ShardCall) -> bool:
    """Whether the call's success ends a run of restarts. For a step, its rows say so instead."""
    if call.commands:
        # With `live`, a look-up comes before each call. It proves nothing if the call then crashes.
        return call.commands[0].verb not in ("read", "operate")
    return call.path in ("reset", "seed")
