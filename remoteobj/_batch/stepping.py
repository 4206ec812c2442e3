"""Seeding, resetting and stepping, as seen from the caller."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from remoteobj._batch.actions import per_env
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.jobs import Job
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.scheduler import Scheduler
from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import share_board
from remoteobj._data.messages import NO_SLOT
from remoteobj._data.sheets import IDS, Sheet, join, row_of
from remoteobj._proxy.wait import Operation, until_done
from remoteobj._wire.copies import freeze_small_array, is_small_array
from remoteobj._wire.serialize import Plain


def seed(scheduler: Scheduler, selection: Selection, seeds: list[int | None]) -> Operation[None]:
    scheduler.group.check_open()
    if scheduler.recovery:
        scheduler.recovery.remember_seeds(selection.ids, seeds)
    shares = zip(selection.shares, selection.split(seeds), strict=True)
    yield from scheduler.gather(
        [scheduler.submit("call", "seed", "seed", *s, each) for s, each in shares]
    )
    _warn_of_seeds(scheduler)


def reset(
    scheduler: Scheduler,
    selection: Selection,
    seeds: Sequence[int | None],
    options: list[Any],
    keep: bool,
) -> Operation[Reset]:
    scheduler.group.check_open()
    options = [scheduler.freeze(each, "reset()") for each in options]
    for env in selection.ids:
        scheduler.in_flight.pop(env, None)
    if scheduler.recovery:
        scheduler.recovery.remember_seeds(selection.ids, seeds)
        kept = options if keep else [None] * len(options)
        scheduler.recovery.kept_options.update(zip(selection.ids, kept, strict=True))
    starts, token = selection.split(list(zip(seeds, options, strict=True))), object()
    try:
        scheduler.under_way[token] = selection
        slot = _free_slot(scheduler, selection, token, _unfinished_jobs(scheduler, selection))
        jobs = [
            scheduler.submit("call", "reset", "reset", *share, each, keep, slot)
            for share, each in zip(selection.shares, starts, strict=True)
        ]
        yield from scheduler.gather(jobs)
        _warn_of_seeds(scheduler)
        _open_board(scheduler, sheet := join([job.sheet for job in jobs], selection.ids))
        return scheduler.records.make_reset(sheet)
    finally:
        scheduler.under_way.pop(token, None)


def step(scheduler: Scheduler, selection: Selection, actions: Any) -> Operation[Step]:
    token = object()
    try:
        scheduler.under_way[token] = selection
        jobs = yield from start_step(scheduler, selection, actions, token)
        yield jobs, len(jobs), math.inf
        for job in jobs:
            if job.error is not None:
                yield from scheduler.gather(jobs, is_step=True)
                break
        return make_step(scheduler, join([job.sheet for job in jobs], selection.ids))
    finally:
        scheduler.under_way.pop(token, None)


def start_step(
    scheduler: Scheduler, selection: Selection, actions: Any, token: object
) -> Operation[list[Job]]:
    records, links, recovery = scheduler.records, scheduler.group.workers, scheduler.recovery
    scheduler.group.check_open()
    actions = per_env(actions, len(selection.ids), records.action_space)
    if is_plain := selection.in_order and is_small_array(actions):
        frozen = [*map(freeze_small_array, selection.split(actions))]
    else:
        frozen = [scheduler.freeze(share, "step()") for share in selection.split(actions)]
    if earlier := _unfinished_jobs(scheduler, selection):  # Some may decide whether a reset is due.
        yield from until_done([job for job in earlier if job.path.endswith(("load", "reset"))])
        scheduler.group.check_open()
    if scheduler.in_flight and (
        busy := [env for env in selection.ids if env in scheduler.in_flight]
    ):
        raise RuntimeError(
            f"a step is already in flight for {name_envs(busy)}: recv() it, or reset()"
        )
    if records.needs_reset:
        records.check_ready(selection.ids)
    slot = _free_slot(scheduler, selection, token, earlier)
    jobs = []
    for index, (worker, ids) in enumerate(
        selection.shares
    ):  # As `Scheduler.submit`, but maybe `Plain`.
        jobs.append(job := Job("call", "step", worker, ids, records, recovery))
        link = recovery.working_link(worker) if recovery else links[worker]
        command: Any = "call", "step", (ids, frozen[index], slot), {}
        link.submit(job, Plain(command) if is_plain else command)
    return jobs


def make_step(scheduler: Scheduler, sheet: Sheet) -> Step:
    if not scheduler.records.has_seen_obs:
        _open_board(scheduler, sheet)
    return scheduler.records.make_step(sheet)


def _unfinished_jobs(scheduler: Scheduler, selection: Selection) -> list[Job]:
    """Those that involve the selection's envs."""
    jobs = []
    for worker, _ in selection.shares:
        if pending := scheduler.group.workers[worker].pending:
            jobs += [j for j in pending.copy() if type(j) is Job and selection.overlaps(j.ids)]
    return jobs


def _free_slot(
    scheduler: Scheduler, selection: Selection, token: object, earlier: list[Job]
) -> int:
    """Where these envs may write: nowhere, while another command's rows may be on the board."""
    if earlier or scheduler.records.board is None:
        return NO_SLOT
    for other_token, other in scheduler.under_way.copy().items():
        if other_token is not token and selection.overlaps(other.ids):
            return NO_SLOT
    return scheduler.records.latest.free_slot(selection.shares)


def _open_board(scheduler: Scheduler, sheet: Sheet) -> None:
    if sheet[IDS] and scheduler.records.open_board(
        row_of(sheet, sheet[IDS][0]), scheduler.group.memory
    ):
        share_board(scheduler.group, scheduler.records, scheduler.group.workers)


def _warn_of_seeds(scheduler: Scheduler) -> None:
    if scheduler.records.unseedable and not scheduler.warned_of_seeds:
        scheduler.warned_of_seeds = True
        warnings.warn(
            f"{name_envs(sorted(scheduler.records.unseedable))} cannot take a seed, by "
            "reset(seed=...) or seed(...), and will ignore it; seed it in its factory",
            stacklevel=5,
        )
