"""`Rows`, the one form that results have from a worker's loop to the user's `Step`.

Each env's result is a `Row` of 64 packed bytes, so that a whole batch's results cross between
processes as one copy of memory. The observation is in a slot of the `ObsBuffer`, which the row
names. Whatever fits neither, such as an info, is *carried* beside the rows as a frozen value.

To add a column:

1. Add a field to the end of `Row`, and its type to `_COLUMN_TYPES`. The packing follows from these
   two. Eight bytes are free; beyond those, raise `ROW_BYTES` by 64, here and in `loop_c.c`.
2. Add the same field to `Row` in `loop_c.c`, and take its bytes from `unused`. Delete `unused` if
   none are left.
3. Give it an index like `STEPS_AT` below, and write it in `loop_py.py`: in `add_row`, and in the
   short cut in `step_rows`. Write it in the function `count` in `loop_c.c` too, and rebuild with
   `pip install --editable .`. An old build would still load, and leave the column at 0.
   `tests/step/test_loop.py` checks that the two agree on every column.
4. Read it in the caller as `rows.row(env).name`, or as `np.frombuffer(rows.data, ROW_DTYPE)[name]`.
5. To show it to users, add it to `Stats`, to the end of its `__repr__` and to `gather_stats`, all
   in `_batch/stats.py`. Then run `make reference`.

A restart keeps an env's whole row. A restore takes the snapshot's row, except for the lifetime
counts: if the new column is such a count, copy it from `present` in `ShardProxy._prepare_copy`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from remoteobj._step.frozen import SCALAR_TYPES, Frozen, thaw
from remoteobj._step.obs_buffer import NO_SLOT

# The bits of a row's flags. An ordinary step has none.
DONE = 1  # The episode is over.
TERMINATED = 2
TRUNCATED = 4
REPLAYED = 8  # The row repeats the last one of a finished episode. The env was not called.
WAS_RESET = 16  # The observation is the first of a new episode.
RAISED = 32  # The episode was cut short because the env's `step` raised.
CRASHED = 64  # The env's worker was lost, which cut its episode short unless that had ended.
COUNTED = 128  # This very row added one to `episodes`.

# The types of reward that a row's float can stand for.
REWARD_TYPES = (float, int, bool, *SCALAR_TYPES.values())
BOOL = np.dtype(np.bool_)
FLOAT = np.dtype(np.float64)

ROW_BYTES = 64  # A cache line, so that no two workers write to the same one.


class Row(NamedTuple):
    """One env's result, and its counts up to and including that result."""

    flags: int = 0
    slot: int = NO_SLOT  # Where the observation is. With `NO_SLOT`, it is carried.
    reward_type: int = 0  # An index of `REWARD_TYPES`.
    reward_is_total: bool = False  # See `Dialect`.
    env: int = 0
    reward: float = 0.0
    total: float = 0.0  # The return of the episode that is under way or has just ended.
    length: int = 0  # The steps of that episode.
    # The rest count over the env's lifetime.
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0  # Spent inside the env's own `step`.

    def pack(self) -> bytes:
        return ROW.pack(*self)


# Each column's C type, by the code that both `struct` and NumPy have for it.
_COLUMN_TYPES = {
    "flags": "B",
    "slot": "B",
    "reward_type": "B",
    "reward_is_total": "?",
    "env": "I",
    "reward": "d",
    "total": "d",
    "length": "q",
    "steps": "q",
    "episodes": "q",
    "seconds": "d",
}
_CODES = [_COLUMN_TYPES[name] for name in Row._fields]
_USED_FORMAT = "".join(_CODES)

# A row as `struct` and as NumPy see it. Both align the columns as a C compiler does.
ROW = struct.Struct(f"{_USED_FORMAT}{ROW_BYTES - struct.calcsize(_USED_FORMAT)}x")
ROW_DTYPE = np.dtype({"names": Row._fields, "formats": _CODES, "itemsize": ROW_BYTES}, align=True)


def _index_of(column: str) -> int:
    """Where a column is in a view of a row whose items have the size of that column."""
    dtype, offset = ROW_DTYPE.fields[column][:2]  # type: ignore[index]
    return int(offset // dtype.itemsize)


# Indices in a view of one row as bytes.
FLAGS_AT = _index_of("flags")
SLOT_AT = _index_of("slot")
TYPE_AT = _index_of("reward_type")
IS_TOTAL_AT = _index_of("reward_is_total")
# Indices in a view of one row as floats.
REWARD_AT = _index_of("reward")
TOTAL_AT = _index_of("total")
SECONDS_AT = _index_of("seconds")
# Indices in a view of one row as 64-bit integers.
LENGTH_AT = _index_of("length")
STEPS_AT = _index_of("steps")
EPISODES_AT = _index_of("episodes")

# Slices that take one column from many packed rows, which is much faster than asking NumPy.
FLAGS_COLUMN = slice(FLAGS_AT, None, ROW_BYTES)
SLOT_COLUMN = slice(SLOT_AT, None, ROW_BYTES)
TYPE_COLUMN = slice(TYPE_AT, None, ROW_BYTES)
_REWARD_COLUMN = slice(REWARD_AT, None, ROW_BYTES // FLOAT.itemsize)  # Of a view as floats.

# For each flag, a table for `bytes.translate` that turns a row's flags into 1 or 0.
_HAS_FLAG = {1 << bit: bytes((flags >> bit) & 1 for flags in range(256)) for bit in range(8)}


class Extras(TypedDict, total=False):
    """The values of a result that most steps lack."""

    reward: Frozen  # A reward that a float cannot stand for.
    final_obs: Frozen  # The last observation of an episode that was reset in the same step.
    final_info: Frozen
    terminated: Frozen  # By agent.
    truncated: Frozen
    error: Frozen  # The `Failure` of a step that ended the episode by raising.
    crash: Frozen  # The error with which the env's worker was lost.


class Rows(NamedTuple):
    """A result for each of some envs. It is never changed once it is made.

    The dicts have the carried values by env, and lack the envs that have none.
    """

    ids: list[int]
    data: bytes  # A packed `Row` for each of `ids`.
    # With `NO_SLOT`, the whole observation. Otherwise a list of its values that the slot lacks.
    obs: dict[int, Frozen]
    infos: dict[int, Frozen]
    extras: dict[int, Extras]

    def index_of(self, env: int) -> int:
        index = env - self.ids[0]  # Ids are mostly consecutive.
        if 0 <= index < len(self.ids) and self.ids[index] == env:
            return index
        return self.ids.index(env)

    def row(self, env: int) -> Row:
        return Row(*ROW.unpack_from(self.data, self.index_of(env) * ROW_BYTES))

    def only(self, env: int, index: int | None = None) -> Rows:
        """The result of one env. Pass its `index` in `ids` if that is known."""
        if index is None:
            index = self.index_of(env)
        start = index * ROW_BYTES
        return Rows(
            [env],
            self.data[start : start + ROW_BYTES],
            {env: self.obs[env]} if env in self.obs else {},
            {env: self.infos[env]} if env in self.infos else {},
            {env: self.extras[env]} if env in self.extras else {},
        )

    def by_env(self) -> dict[int, Rows]:
        return {env: self.only(env, index) for index, env in enumerate(self.ids)}

    def with_row(self, row: Row) -> Rows:
        """For the result of one env: its carried values with `row`, which may be another env's."""
        (old,) = self.ids
        new = row.env
        return Rows(
            [new],
            row.pack(),
            {new: self.obs[old]} if old in self.obs else {},
            {new: self.infos[old]} if old in self.infos else {},
            {new: self.extras[old]} if old in self.extras else {},
        )

    def own_rewards(self) -> list[Any]:
        """The rewards in the types that the envs gave them."""
        rewards: list[Any] = memoryview(self.data).cast("d")[_REWARD_COLUMN].tolist()
        types = self.data[TYPE_COLUMN]
        if any(types):
            rewards = [REWARD_TYPES[kind](reward) for kind, reward in zip(types, rewards)]
        for env, extras in self.extras.items():
            if "reward" in extras:
                rewards[self.index_of(env)] = thaw(extras["reward"])
        return rewards


# Hot path: `rows_from(fields)` is `Rows(*fields)`, at a third of the cost.
rows_from = partial(tuple.__new__, Rows)


def blank_rows(ids: list[int]) -> Rows:
    """What envs have to show before their first reset."""
    table = np.zeros(len(ids), ROW_DTYPE)
    table["slot"] = NO_SLOT
    table["env"] = ids
    return Rows(ids, table.tobytes(), {}, {}, {})


def join(many: Iterable[Rows]) -> Rows:
    """All these rows, one after another."""
    ids: list[int] = []
    data: list[bytes] = []
    obs: dict[int, Frozen] = {}
    infos: dict[int, Frozen] = {}
    extras: dict[int, Extras] = {}
    for rows in many:
        ids += rows.ids
        data.append(rows.data)
        obs |= rows.obs
        infos |= rows.infos
        extras |= rows.extras
    return rows_from((ids, b"".join(data), obs, infos, extras))


def was_stepped(flags: int) -> bool:
    """Whether the env's own `step` produced a row with these flags."""
    return not flags & (REPLAYED | RAISED | CRASHED) and flags != WAS_RESET


def flag_bytes(flag: int, data: bytes) -> bytes:
    """For each packed row, 1 if it has `flag` and 0 if not."""
    return data[FLAGS_COLUMN].translate(_HAS_FLAG[flag])


def flag_array(flag: int, data: bytes) -> NDArray[np.bool_]:
    """A new array that says which of the packed rows have `flag`."""
    return np.frombuffer(bytearray(flag_bytes(flag, data)), BOOL)


def rewards_in(data: bytes) -> Any:
    """A view of the packed rows' rewards."""
    return np.frombuffer(data, FLOAT)[_REWARD_COLUMN]
