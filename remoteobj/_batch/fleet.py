"""Sends a batch's commands to its workers and gathers the replies.

Everything that waits is an `Operation`, so the blocking and the async methods share it.
"""

import math
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from remoteobj._batch.actions import per_env
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.episode import Rules
from remoteobj._batch.group import EnvGroup, FrozenCommand
from remoteobj._batch.jobs import Job, raise_errors
from remoteobj._batch.plan import Plan
from remoteobj._batch.records import Records
from remoteobj._batch.recovery import Recovery, share_board
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.rows import Row
from remoteobj._errors import SerializationError
from remoteobj._proxy.backend import Backend, Factory
from remoteobj._proxy.crew import Crew
from remoteobj._proxy.host import Command, describe
from remoteobj._proxy.link import Link, Role
from remoteobj._proxy.waiting import Operation, drive, until_done
from remoteobj._wire.failure import add_note
from remoteobj._wire.frozen import freeze

_STRAGGLER_SECONDS = 0.5  # How long a lost worker's error waits for the other workers' replies.


class Fleet:
    def __init__(
        self,
        factories: Sequence[Factory],
        groups: Sequence[range],
        rules: Rules,
        records: Records,
        backend: Backend | None = None,
        timeout: float = math.inf,
        max_restarts: int = 0,
    ) -> None:
        advice = "" if max_restarts else 'Pass on_crash="restart" to carry on with a new worker.'
        self.crew = Crew(
            [partial(EnvGroup, factories[g.start : g.stop], g, rules) for g in groups],
            [Role(name_envs(group), tuple(group), advice) for group in groups],
            backend,
            timeout,
        )
        self.records = records
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
        self.whole = self.plan(tuple(range(len(factories))))
        self._recovery = Recovery(self.crew, records, max_restarts) if max_restarts else None
        self.in_flight: dict[int, Job] = {}  # Sent by `send` and not yet received, oldest first.
        self.receiving = threading.RLock()
        self._warned_of_seeds = False
        self.crew.on_close = records.close_board
        try:
            jobs = [self._submit("build", "", "describe", *share) for share in self.whole.shares]
            drive(self._gather(jobs))
            records.check_one_api()
            records.note_spaces([value for job in jobs for value in job.value.values()])
        except BaseException:
            self.crew.close()
            raise

    def plan(self, ids: tuple[int, ...]) -> Plan:
        return Plan(ids, self.worker_of)

    def seed(self, plan: Plan, seeds: list[int | None]) -> Operation[None]:
        self.crew.check_open()
        self._remember_seeds(plan, seeds)
        shares = zip(plan.shares, plan.split(seeds), strict=True)
        yield from self._gather([self._submit("call", "seed", "seed", *s, x) for s, x in shares])
        self._warn_of_seeds()

    def reset(
        self, plan: Plan, seeds: list[int | None], options: list[Any], keep_options: bool
    ) -> Operation[Reset]:
        self.crew.check_open()
        options = [self._freeze(each, "reset()") for each in options]
        for env in plan.ids:
            self.in_flight.pop(env, None)
        yield from self._let_earlier_jobs_finish(plan)
        self._remember_seeds(plan, seeds)
        if self._recovery:
            kept = options if keep_options else [None] * len(options)
            self._recovery.kept_options.update(zip(plan.ids, kept, strict=True))
        slot = self.records.free_slot(plan.ids)
        starts = plan.split(list(zip(seeds, options, strict=True)))
        jobs = [
            self._submit("call", "reset", "reset", *share, each, keep_options, slot)
            for share, each in zip(plan.shares, starts, strict=True)
        ]
        yield from self._gather(jobs)
        self._warn_of_seeds()
        rows = plan.rows(jobs)
        self._open_board(rows)
        return self.records.make_reset(rows)

    def step(self, plan: Plan, actions: Any) -> Operation[Step]:
        jobs = yield from self.start_step(plan, actions)
        yield jobs, len(jobs), math.inf
        for job in jobs:
            if job.error is not None:
                yield from self._gather(jobs, is_step=True)
                break
        return self.make_step(plan.rows(jobs))

    def start_step(self, plan: Plan, actions: Any) -> Operation[list[Job]]:
        records, links, recovery = self.records, self.crew.links, self._recovery
        self.crew.check_open()
        shares = []
        for share in plan.split(per_env(actions, len(plan.ids), records.action_space)):
            shares.append(self._freeze(share, "step()"))
        if self.in_flight and (busy := [env for env in plan.ids if env in self.in_flight]):
            raise RuntimeError(
                f"a step is already in flight for {name_envs(busy)}: recv() it, or reset()"
            )
        for worker, _ in plan.shares:
            if links[worker].pending:
                yield from self._let_earlier_jobs_finish(plan)
                break
        if records.needs_reset:
            records.check_ready(plan.ids)
        slot, jobs = records.free_slot(plan.ids), []
        for worker, ids in plan.shares:  # `_submit`, without its calls.
            jobs.append(job := Job("call", "step", worker, ids, records, recovery))
            link = recovery.working_link(worker) if recovery else links[worker]
            link.submit(job, ("call", "step", (ids, shares[len(jobs) - 1], slot), {}))
        return jobs

    def make_step(self, rows: Sequence[Row]) -> Step:
        if not self.records.has_seen_obs:
            self._open_board(rows)
        return self.records.make_step(rows)

    def run(
        self, plan: Plan, commands: Sequence[FrozenCommand], remember: bool
    ) -> Operation[list[Any]]:
        shares = zip(plan.shares, plan.split(commands), strict=True)
        self.crew.check_open()
        jobs = [self.submit_commands(*share, each, remember) for share, each in shares]
        yield from self._gather(jobs)
        values = {env: value for job in jobs for env, value in job.value.items()}
        return [values[env] for env in plan.ids]

    def submit_commands(
        self,
        worker: int,
        ids: Sequence[int],
        commands: Sequence[FrozenCommand],
        remember: bool,
        single: bool = False,
    ) -> Job:
        verb, path, _ = commands[0]
        job = Job(verb, path, worker, ids, self.records, self._recovery)
        job.single = single
        # Repeating a reset, step or seed would replay the past instead of restoring settings.
        name = path.rpartition(".")[2] if verb == "call" else None
        if (remember or verb == "set" or name == "load") and name not in ("reset", "step", "seed"):
            job.to_remember = commands
        self._link(worker).submit(job, ("call", "run", (ids, commands), {}))
        return job

    def freeze_command(self, command: Command) -> FrozenCommand:
        verb, path, args, kwargs = command
        return verb, path, self._freeze((args, kwargs), describe(verb, path))

    def last(self, plan: Plan) -> Step:
        for worker, _ in plan.shares:
            self.crew.links[worker].pump()
        return self.records.make_step([self.records.detached(env) for env in plan.ids])

    def _let_earlier_jobs_finish(self, plan: Plan) -> Operation[None]:
        """Their replies decide which slot is free, and whether a reset is due."""
        members = set(plan.ids)
        while earlier := [
            job
            for worker, _ in plan.shares
            for job in self.crew.links[worker].pending.copy()
            if type(job) is Job and not job.done and not members.isdisjoint(job.ids)
        ]:
            yield from until_done(earlier)
            self.crew.check_open()

    def _submit(
        self, verb: str, path: str, method: str, worker: int, ids: Sequence[int], *args: Any
    ) -> Job:
        job = Job(verb, path, worker, ids, self.records, self._recovery)
        self._link(worker).submit(job, ("call", method, (ids, *args), {}))
        return job

    def _link(self, worker: int) -> Link:
        return self._recovery.working_link(worker) if self._recovery else self.crew.links[worker]

    def _gather(self, jobs: list[Job], is_step: bool = False) -> Operation[None]:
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
        while self._recovery and job.done and job.lost and not self.crew.closed:
            if self._link(job.worker) is job.link:
                assert job.error is not None
                add_note(job.error, f"Gave up after max_restarts={self._recovery.max_restarts}.")
            elif stepping:
                job.link.unread_errors.pop(job, None)
                # A rebuilt env answers its next step with the crash, and ignores the action.
                slot, actions = self.records.free_slot(stepping), [None] * len(stepping)
                job = self._submit("call", "step", "step", job.worker, stepping, actions, slot)
                continue
            break
        return job

    def _open_board(self, rows: Sequence[Row]) -> None:
        if rows and self.records.open_board(rows[0], self.crew.memory):
            share_board(self.crew, self.records, self.crew.links)

    def _freeze(self, value: Any, what: str) -> Any:
        try:
            return freeze(value, self.records.local)
        except SerializationError as error:
            error.args = (f"{error} (in the arguments of {what})",)
            raise

    def _remember_seeds(self, plan: Plan, seeds: list[int | None]) -> None:
        if self._recovery:
            pairs = zip(plan.ids, seeds, strict=True)
            self._recovery.seeds.update({env: seed for env, seed in pairs if seed is not None})

    def _warn_of_seeds(self) -> None:
        if self.records.unseedable and not self._warned_of_seeds:
            self._warned_of_seeds = True
            warnings.warn(
                f"{name_envs(sorted(self.records.unseedable))} cannot take a seed, by "
                "reset(seed=...) or seed(...), and will ignore it; seed it in its factory",
                stacklevel=5,
            )
