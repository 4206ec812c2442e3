"""Sends a batch's commands to its workers and gathers the replies.

Everything that waits is an `Operation`, so the blocking and the async methods share it. Those
that move episodes on are in `stepping` and `first_ready`.
"""

import math
import threading
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from remoteobj._backends.base import Backend, Factory
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.jobs import Job, raise_errors
from remoteobj._batch.reader import Records
from remoteobj._batch.results import Step
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import Recovery
from remoteobj._data.sheets import sheet_of
from remoteobj._envs.runner import EnvConfig
from remoteobj._envs.shard import EnvShard, FrozenCommand
from remoteobj._errors import SerializationError
from remoteobj._host.host import Command, describe
from remoteobj._proxy.group import WorkerGroup
from remoteobj._proxy.wait import Operation, drive, until_done
from remoteobj._proxy.worker import Call, Role, Worker
from remoteobj._wire.copies import freeze
from remoteobj._wire.exceptions import add_note

_STRAGGLER_SECONDS = 0.5  # How long a lost worker's error waits for the other workers' replies.


class Scheduler:
    def __init__(
        self,
        factories: Sequence[Factory],
        groups: Sequence[range],
        rules: EnvConfig,
        records: Records,
        backend: Backend | None = None,
        timeout: float = math.inf,
        max_restarts: int = 0,
    ) -> None:
        advice = "" if max_restarts else 'Pass on_crash="restart" to carry on with a new worker.'
        self.group = WorkerGroup(
            [partial(EnvShard, factories[g.start : g.stop], g, rules) for g in groups],
            [Role(name_envs(ids), tuple(ids), advice) for ids in groups],
            backend,
            timeout,
        )
        self.records = records
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
        self.whole = self.selection(tuple(range(len(factories))))
        self.recovery = Recovery(self.group, records, max_restarts) if max_restarts else None
        self.in_flight: dict[int, Job] = {}  # Sent by `send` and not yet received, oldest first.
        self.receiving = threading.RLock()
        self.receivers: dict[Call, None] = {}  # Each is aborted by the next `send`.
        self.under_way: dict[
            object, Selection
        ] = {}  # Steps and resets whose rows are still needed.
        self.warned_of_seeds = False
        self.group.on_close = records.close_board
        try:
            jobs = [self.submit("build", "", "describe", *share) for share in self.whole.shares]
            drive(self.gather(jobs))
            records.check_one_api()
            records.note_spaces([value for job in jobs for value in job.value.values()])
        except BaseException:
            self.group.close()
            raise

    def selection(self, ids: tuple[int, ...]) -> Selection:
        return Selection(ids, self.worker_of)

    def run(
        self, selection: Selection, commands: Sequence[FrozenCommand], remember: bool
    ) -> Operation[list[Any]]:
        shares = zip(selection.shares, selection.split(commands), strict=True)
        self.group.check_open()
        jobs = [self.submit_commands(*share, each, remember) for share, each in shares]
        yield from self.gather(jobs)
        values = {env: value for job in jobs for env, value in job.value.items()}
        return [values[env] for env in selection.ids]

    def submit_commands(
        self,
        worker: int,
        ids: Sequence[int],
        commands: Sequence[FrozenCommand],
        remember: bool,
        single: bool = False,
    ) -> Job:
        verb, path, _ = commands[0]
        job = Job(verb, path, worker, ids, self.records, self.recovery)
        job.single = single
        # Repeating a reset, step or seed would replay the past instead of restoring settings.
        name = path.rpartition(".")[2] if verb == "call" else None
        if (remember or verb == "set" or name == "load") and name not in ("reset", "step", "seed"):
            job.to_remember = commands
        self.link(worker).submit(job, ("call", "run", (ids, commands), {}))
        return job

    def freeze_command(self, command: Command) -> FrozenCommand:
        verb, path, args, kwargs = command
        return verb, path, self.freeze((args, kwargs), describe(verb, path))

    def last(self, selection: Selection) -> Step:
        if self.group.is_parents:  # The board goes on changing, and our rows do not.
            self.group.check_open()
        for worker, _ in selection.shares:
            self.group.workers[worker].catch_up()
        return self.records.make_step(
            sheet_of([self.records.detached(env) for env in selection.ids])
        )

    def submit(
        self, verb: str, path: str, method: str, worker: int, ids: Sequence[int], *args: Any
    ) -> Job:
        job = Job(verb, path, worker, ids, self.records, self.recovery)
        self.link(worker).submit(job, ("call", method, (ids, *args), {}))
        return job

    def link(self, worker: int) -> Worker:
        return self.recovery.working_link(worker) if self.recovery else self.group.workers[worker]

    def gather(self, jobs: list[Job], is_step: bool = False) -> Operation[None]:
        """Wait for all `jobs` and raise their errors; for a step, recover in place."""
        while True:
            for index, job in enumerate(jobs):
                if job.done and job.lost:
                    jobs[index] = self.recover(job, job.ids if is_step else ())
            waiting = [job for job in jobs if not job.done]
            if any(job.done and job.lost for job in jobs):
                yield from until_done(waiting, monotonic() + _STRAGGLER_SECONDS)
            elif waiting:
                yield waiting, len(waiting), math.inf
                continue
            return raise_errors(jobs)

    def recover(self, job: Job, stepping: Sequence[int]) -> Job:
        """Replace the job's worker if allowed. Return a job that tells `stepping` of the crash."""
        while self.recovery and job.done and job.lost and not self.group.closed:
            if self.link(job.shard) is job.worker:
                assert job.error is not None
                add_note(job.error, f"Gave up after max_restarts={self.recovery.max_restarts}.")
            elif stepping:
                job.mark_read()
                job = self.submit("call", "step", "report_crash", job.shard, stepping)
                continue
            break
        return job

    def freeze(self, value: Any, what: str) -> Any:
        try:
            return freeze(value, self.records.local)
        except SerializationError as error:
            error.args = (f"{error} (in the arguments of {what})",)
            raise
