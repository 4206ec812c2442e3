"""A sheet holds the rows of several envs by column, so an uneventful step costs little more than
its reward to send, keep and turn into a result. Like a row, it is a plain tuple and never changes.

It has ids, a slot of the board, a reward and a byte of marks for each id, infos by env, and odd
rows by env. A row is odd if the columns cannot tell all of it: its observation is not wholly in
that slot, or it has a FINAL, flags by agent, or a reward that is no Python number.
"""

from collections.abc import Sequence
from typing import Any

from remoteobj._data.messages import (
    ENV,
    IS_TERMINATED,
    IS_TRUNCATED,
    NO_SLOT,
    SLOT,
    Row,
    ShardReport,
)

Sheet = tuple[Any, ...]
IDS, SHEET_SLOT, REWARDS, ALL_MARKS, INFOS, ODD = range(6)
Answer = tuple[Sheet, ShardReport | None]
PLAIN_TYPES = {float, int}  # Of rewards that need no thawing.

_FLAGS = IS_TERMINATED | IS_TRUNCATED


def fill_sheet(ids: tuple[int, ...], slot: int, rows: Sequence[Row | float]) -> Sheet:
    """Among `rows`, a bare reward stands for an uneventful step."""
    rewards, all_marks, infos, odd = [*rows], bytearray(len(ids)), {}, {}
    for place, row in enumerate(rows):
        if type(row) is tuple:
            env, own_slot, obs, reward, terminated, truncated, info, marks, final = row
            if terminated is True:
                marks |= IS_TERMINATED
            if truncated is True:
                marks |= IS_TRUNCATED
            rewards[place], all_marks[place] = reward, marks
            if info:
                infos[env] = info
            is_in_slot = own_slot == slot and slot != NO_SLOT and obs is None
            is_simple = type(reward) in PLAIN_TYPES and type(terminated) is type(truncated) is bool
            if not is_in_slot or not is_simple or final is not None:
                odd[env] = row
    return ids, slot, rewards, bytes(all_marks), infos, odd


def sheet_of(rows: Sequence[Row]) -> Sheet:
    slot = max((row[SLOT] for row in rows), default=NO_SLOT)
    return fill_sheet(tuple(row[ENV] for row in rows), slot, rows)


def row_of(sheet: Sheet, env: int) -> Row:
    ids, slot, rewards, all_marks, infos, odd = sheet
    row: Row | None = odd.get(env)
    if row is not None:
        return row
    place = env - ids[0]  # Ids are mostly consecutive.
    if not (0 <= place < len(ids) and ids[place] == env):
        place = ids.index(env)
    marks = all_marks[place]
    flags = bool(marks & IS_TERMINATED), bool(marks & IS_TRUNCATED)
    return env, slot, None, rewards[place], *flags, infos.get(env, {}), marks & ~_FLAGS, None


def join(sheets: Sequence[Sheet], wanted: tuple[int, ...]) -> Sheet:
    """One sheet for the envs `wanted`, in that order."""
    ids, slot, rewards, marks, infos, odd = sheets[0] if sheets else EMPTY
    if len(sheets) > 1:
        rewards, infos, odd = [*rewards], {**infos}, {**odd}
        for more_ids, other_slot, more_rewards, more_marks, more_infos, more_odd in sheets[1:]:
            if other_slot == slot:
                ids += more_ids
                rewards += more_rewards
                marks += more_marks
                infos |= more_infos
                odd |= more_odd
    if ids == wanted:
        return ids, slot, rewards, marks, infos, odd
    # Another order is wanted, or a sheet was left out because it has another slot.
    source = {env: sheet for sheet in sheets for env in sheet[IDS]}
    return sheet_of([row_of(source[env], env) for env in wanted])


EMPTY = sheet_of([])
