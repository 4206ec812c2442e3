"""First-ready stepping: steps are sent now, and received as they finish.

Finished steps are handed out in the order in which they were sent. So a slow env's result goes to
the front once it is ready, and fast envs cannot starve it.
"""

import math
from time import monotonic
from typing import Any

from remoteobj._batch.jobs import Job
from remoteobj._batch.results import Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._batch.stepping import make_step, start_step
from remoteobj._data.sheets import row_of, sheet_of
from remoteobj._proxy.wait import Operation, settle_ready
from remoteobj._proxy.worker import Call


def send(scheduler: Scheduler, selection: Selection, actions: Any) -> Operation[None]:
    jobs = yield from start_step(scheduler, selection, actions, None)
    job_of = {env: job for job in jobs for env in job.ids}
    with scheduler.receiving:
        scheduler.in_flight.update([(env, job_of[env]) for env in selection.ids])
        for receiver in list(scheduler.receivers):
            receiver.abort()


def recv(
    scheduler: Scheduler, selection: Selection, count: int | None, deadline: float
) -> Operation[Step]:
    members = selection.members
    scheduler.group.check_open()
    settle_ready([job for env, job in list(scheduler.in_flight.items()) if env in members])
    while True:
        scheduler.group.check_open()
        with scheduler.receiving:
            jobs = _jobs_in_flight(scheduler, members)
            wanted = count or len(jobs)
            if not jobs or wanted > len(jobs):
                raise RuntimeError(
                    f"recv({count or ''}) would wait for ever with {len(jobs)} step(s) in "
                    "flight; send() comes first"
                )
            ready = {env: job for env, job in jobs.items() if job.done}
            _raise_first_error(scheduler, ready)
            if len(ready) >= wanted:
                return _take(scheduler, dict(list(ready.items())[:wanted]))
            if monotonic() >= deadline:
                raise TimeoutError(f"only {len(ready)} of {wanted} envs were ready in time")
            waiting = list({job: None for env, job in jobs.items() if env not in ready})
            # A step that another task sends meanwhile may be the first to finish.
            next_send = Call("call", "send")
            next_send.worker, scheduler.receivers[next_send] = waiting[0].worker, None
        try:
            largest = max(len(job.ids) for job in waiting)
            yield [*waiting, next_send], math.ceil((wanted - len(ready)) / largest), deadline
        finally:
            scheduler.receivers.pop(next_send, None)


def _jobs_in_flight(scheduler: Scheduler, members: frozenset[int]) -> dict[int, Job]:
    """The job of each env, once any that was lost with its worker has been replaced."""
    in_flight = scheduler.in_flight
    for env, job in list(in_flight.items()):
        if job.lost and env in members and in_flight.get(env) is job:
            # Some of the job's envs may have been reset since, and owe no step any more.
            ids = tuple(other for other in job.ids if in_flight.get(other) is job)
            in_flight.update(dict.fromkeys(ids, scheduler.recover(job, ids)))
    return {env: job for env, job in list(in_flight.items()) if env in members}


def _raise_first_error(scheduler: Scheduler, ready: dict[int, Job]) -> None:
    """An error consumes only the envs that it is about."""
    for env, job in ready.items():
        if job.error is not None and (env in job.errors or not job.errors):
            for failed in [env] if job.errors else job.ids:
                if scheduler.in_flight.get(failed) is job:
                    del scheduler.in_flight[failed]
            job.mark_read()
            raise job.errors.get(env, job.error)


def _take(scheduler: Scheduler, ready: dict[int, Job]) -> Step:
    try:
        return make_step(
            scheduler, sheet_of([row_of(job.sheet, env) for env, job in ready.items()])
        )
    finally:  # Also rows that cannot be read, or they would block the others for ever.
        for env in ready:
            scheduler.in_flight.pop(env, None)
