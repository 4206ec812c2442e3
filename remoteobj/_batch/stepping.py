"""Seeding, resetting and stepping, as seen from the caller."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from remoteobj._batch.actions import per_env
from remoteobj._batch.arguments import name_envs
from remoteobj._batch.jobs import Job
from remoteobj._batch.results import Reset, Step
from remoteobj._batch.scheduler import Fleet
from remoteobj._batch.selection import Plan
from remoteobj._batch.shard_proxy import share_board
from remoteobj._data.messages import NO_SLOT
from remoteobj._data.sheets import IDS, Sheet, join, row_of
from remoteobj._proxy.wait import Operation, until_done
from remoteobj._wire.copies import freeze_small_array, is_small_array
from remoteobj._wire.serialize import Plain


def seed(fleet: Fleet, plan: Plan, seeds: list[int | None]) -> Operation[None]:
    fleet.crew.check_open()
    if fleet.recovery:
        fleet.recovery.remember_seeds(plan.ids, seeds)
    shares = zip(plan.shares, plan.split(seeds), strict=True)
    yield from fleet.gather([fleet.submit("call", "seed", "seed", *s, each) for s, each in shares])
    _warn_of_seeds(fleet)


def reset(
    fleet: Fleet, plan: Plan, seeds: Sequence[int | None], options: list[Any], keep: bool
) -> Operation[Reset]:
    fleet.crew.check_open()
    options = [fleet.freeze(each, "reset()") for each in options]
    for env in plan.ids:
        fleet.in_flight.pop(env, None)
    if fleet.recovery:
        fleet.recovery.remember_seeds(plan.ids, seeds)
        kept = options if keep else [None] * len(options)
        fleet.recovery.kept_options.update(zip(plan.ids, kept, strict=True))
    starts, token = plan.split(list(zip(seeds, options, strict=True))), object()
    try:
        fleet.under_way[token] = plan
        slot = _free_slot(fleet, plan, token, _unfinished_jobs(fleet, plan))
        jobs = [
            fleet.submit("call", "reset", "reset", *share, each, keep, slot)
            for share, each in zip(plan.shares, starts, strict=True)
        ]
        yield from fleet.gather(jobs)
        _warn_of_seeds(fleet)
        _open_board(fleet, sheet := join([job.sheet for job in jobs], plan.ids))
        return fleet.records.make_reset(sheet)
    finally:
        fleet.under_way.pop(token, None)


def step(fleet: Fleet, plan: Plan, actions: Any) -> Operation[Step]:
    token = object()
    try:
        fleet.under_way[token] = plan
        jobs = yield from start_step(fleet, plan, actions, token)
        yield jobs, len(jobs), math.inf
        for job in jobs:
            if job.error is not None:
                yield from fleet.gather(jobs, is_step=True)
                break
        return make_step(fleet, join([job.sheet for job in jobs], plan.ids))
    finally:
        fleet.under_way.pop(token, None)


def start_step(fleet: Fleet, plan: Plan, actions: Any, token: object) -> Operation[list[Job]]:
    records, links, recovery = fleet.records, fleet.crew.links, fleet.recovery
    fleet.crew.check_open()
    actions = per_env(actions, len(plan.ids), records.action_space)
    if is_plain := plan.in_order and is_small_array(actions):
        frozen = [*map(freeze_small_array, plan.split(actions))]
    else:
        frozen = [fleet.freeze(share, "step()") for share in plan.split(actions)]
    if earlier := _unfinished_jobs(fleet, plan):  # Some may decide whether a reset is due.
        yield from until_done([job for job in earlier if job.path.endswith(("load", "reset"))])
        fleet.crew.check_open()
    if fleet.in_flight and (busy := [env for env in plan.ids if env in fleet.in_flight]):
        raise RuntimeError(
            f"a step is already in flight for {name_envs(busy)}: recv() it, or reset()"
        )
    if records.needs_reset:
        records.check_ready(plan.ids)
    slot = _free_slot(fleet, plan, token, earlier)
    jobs = []
    for index, (worker, ids) in enumerate(plan.shares):  # As `Fleet.submit`, but maybe `Plain`.
        jobs.append(job := Job("call", "step", worker, ids, records, recovery))
        link = recovery.working_link(worker) if recovery else links[worker]
        command: Any = "call", "step", (ids, frozen[index], slot), {}
        link.submit(job, Plain(command) if is_plain else command)
    return jobs


def make_step(fleet: Fleet, sheet: Sheet) -> Step:
    if not fleet.records.has_seen_obs:
        _open_board(fleet, sheet)
    return fleet.records.make_step(sheet)


def _unfinished_jobs(fleet: Fleet, plan: Plan) -> list[Job]:
    """Those that involve the plan's envs."""
    jobs = []
    for worker, _ in plan.shares:
        if pending := fleet.crew.links[worker].pending:
            jobs += [j for j in pending.copy() if type(j) is Job and plan.overlaps(j.ids)]
    return jobs


def _free_slot(fleet: Fleet, plan: Plan, token: object, earlier: list[Job]) -> int:
    """Where these envs may write: nowhere, while another command's rows may be on the board."""
    if earlier or fleet.records.board is None:
        return NO_SLOT
    for other_token, other in fleet.under_way.copy().items():
        if other_token is not token and plan.overlaps(other.ids):
            return NO_SLOT
    return fleet.records.latest.free_slot(plan.shares)


def _open_board(fleet: Fleet, sheet: Sheet) -> None:
    if sheet[IDS] and fleet.records.open_board(row_of(sheet, sheet[IDS][0]), fleet.crew.memory):
        share_board(fleet.crew, fleet.records, fleet.crew.links)


def _warn_of_seeds(fleet: Fleet) -> None:
    if fleet.records.unseedable and not fleet.warned_of_seeds:
        fleet.warned_of_seeds = True
        warnings.warn(
            f"{name_envs(sorted(fleet.records.unseedable))} cannot take a seed, by "
            "reset(seed=...) or seed(...), and will ignore it; seed it in its factory",
            stacklevel=5,
        )
