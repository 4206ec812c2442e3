"""Reading and combining a batch's `Rows`, from which `Step`s are made.

A batch with "same_step" joins an ending and the next episode's first result in its worker. Here the
caller does that, because only the caller knows which game comes next.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from remoteobj._step.frozen import freeze, thaw
from remoteobj._step.rows import (
    COUNTED,
    CRASHED,
    DONE,
    FLAGS_AT,
    FLAGS_COLUMN,
    REPLAYED,
    ROW,
    TERMINATED,
    TRUNCATED,
    WAS_RESET,
    Extras,
    Row,
    was_stepped,
)
from remoteobj._step.rows import Rows as Rows
from remoteobj._step.rows import join as join


class Ending(NamedTuple):
    """The last result of an episode, in the env's own values."""

    observation: Any
    reward: Any
    terminated: Any  # These two are bools, or for PettingZoo dicts of bools by agent.
    truncated: Any
    crashed: bool
    replayed: bool
    info: dict[Any, Any]


def are_ordinary(rows: Rows) -> bool:
    """Whether each env has taken a step, and its episode goes on."""
    return not any(rows.data[FLAGS_COLUMN])


def is_done(rows: Rows, env: int) -> bool:
    return bool(rows.data[rows.index_of(env) * ROW.size + FLAGS_AT] & DONE)


def length(rows: Rows, env: int) -> int:
    return rows.row(env).length


def total_reward(rows: Rows, env: int) -> float:
    return rows.row(env).total


def observation(rows: Rows, env: int) -> Any:
    return thaw(rows.obs.get(env))


def info(rows: Rows, env: int) -> dict[Any, Any]:
    return thaw(rows.infos.get(env, {}))  # type: ignore[no-any-return]


def is_one_step_on(before: Rows, after: Rows, env: int) -> bool:
    """Whether `after` can be the result of a single step from `before`."""
    row = after.row(env)
    if row.flags & (WAS_RESET | REPLAYED):
        return False
    earlier = before.row(env)
    steps = int(was_stepped(row.flags))  # After a crash or an error, the counts stay as they were.
    return row.length == earlier.length + steps and row.steps == earlier.steps + steps


def are_same_result(one: Rows, other: Rows, env: int) -> bool:
    """An env's counts change with every step and reset."""
    first = one.row(env)
    second = other.row(env)
    return first.steps == second.steps and first.length == second.length


def ending_in(rows: Rows, env: int) -> Ending | None:
    """The ending that the env's row shows, if any."""
    row = rows.row(env)
    if not row.flags & DONE:
        return None
    extras = rows.extras.get(env, {})
    return Ending(
        observation=thaw(extras.get("final_obs", rows.obs.get(env))),
        reward=thaw(extras.get("reward", row.reward)),
        terminated=thaw(extras.get("terminated", bool(row.flags & TERMINATED))),
        truncated=thaw(extras.get("truncated", bool(row.flags & TRUNCATED))),
        crashed=bool(row.flags & CRASHED),
        replayed=bool(row.flags & REPLAYED),
        info=thaw(extras.get("final_info", rows.infos.get(env, {}))),
    )


def of_ending(ending: Ending, env: int) -> Rows:
    """The inverse of `ending_in`."""
    flags = DONE | CRASHED * ending.crashed | REPLAYED * ending.replayed
    extras: Any = {}
    for name, flag in ("terminated", TERMINATED), ("truncated", TRUNCATED):
        value = getattr(ending, name)
        if isinstance(value, Mapping):
            extras[name] = freeze(value, local=True)
        elif value:
            flags |= flag
    row = Row(flags=flags, env=env)
    if isinstance(ending.reward, float):
        row = row._replace(reward=ending.reward)
    else:
        extras["reward"] = freeze(ending.reward, local=True)
    obs = {env: freeze(ending.observation, local=True)}
    infos = {env: freeze(ending.info, local=True)}
    return Rows([env], row.pack(), obs, infos, {env: extras})


def gather(ids: list[int], sources: dict[int, Rows]) -> Rows:
    """The row of each of `ids`, from the rows that `sources` has for that env."""
    whole = next((rows for rows in sources.values() if rows.ids == ids), None)
    if whole is None:
        return join(sources[env].only(env) for env in ids)

    # Usually most rows are from one step, and it is much faster to replace only the others.
    data = bytearray(whole.data)
    parts: list[dict[int, Any]] = [whole.obs.copy(), whole.infos.copy(), whole.extras.copy()]
    for index, env in enumerate(ids):
        if sources[env] is not whole:
            own = sources[env].only(env)
            data[index * ROW.size : (index + 1) * ROW.size] = own.data
            for part, own_part in zip(parts, (own.obs, own.infos, own.extras), strict=True):
                part.pop(env, None)
                part.update(own_part)
    return Rows(ids, bytes(data), *parts)


def followed_by(last: Rows, first: Rows) -> Rows:
    """One env's row, with the reward and flags of an ending and the next first observation."""
    (env,) = last.ids
    ending = last.row(env)
    row = first.row(env)._replace(
        flags=ending.flags | WAS_RESET, reward=ending.reward, reward_type=ending.reward_type
    )
    extras = last.extras.get(env, Extras()).copy()
    extras["final_obs"] = last.obs.get(env)
    extras["final_info"] = last.infos.get(env, {})
    return Rows([env], row.pack(), first.obs, first.infos, {env: extras})


def replayed(last: Rows, with_reward: bool) -> Rows:
    """One env's ending again."""
    (env,) = last.ids
    row = last.row(env)
    if not row.flags & REPLAYED:  # Its observation may be a view, which keeps the others' alive.
        last = last._replace(obs={env: freeze(observation(last, env), local=True)})
    row = row._replace(flags=row.flags & ~COUNTED | REPLAYED)
    if with_reward:
        return last._replace(data=row.pack())
    extras = last.extras.get(env, Extras()).copy()
    extras.pop("reward", None)
    return last._replace(data=row._replace(reward=0.0).pack(), extras={env: extras})


def crashed_after(last: Rows) -> Rows:
    """The ending of one env's episode that has no result after `last`."""
    (env,) = last.ids
    row = last.row(env)._replace(flags=DONE | TRUNCATED | CRASHED, reward=0.0)
    return last._replace(data=row.pack(), extras={})
