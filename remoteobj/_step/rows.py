"""`Rows`, the only form of results from a worker's loop to the user's `Step`.

Each env's result is one `Row` of 64 bytes, with its observation in a slot of the `ObsBuffer`.
Whatever fits neither is carried beside the rows, frozen. `loop_c.c` knows this layout too.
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
from remoteobj._wire.serialize import atoms_only

# The bits of a row's flags. An ordinary step has none.
DONE, TERMINATED, TRUNCATED, REPLAYED, WAS_RESET, RAISED, CRASHED = 1, 2, 4, 8, 16, 32, 64
COUNTED = 128  # This very row added one to `episodes`.

REWARD_TYPES = (float, int, bool, *SCALAR_TYPES.values())
BOOL, FLOAT = np.dtype(np.bool_), np.dtype(np.float64)


class Row(NamedTuple):
    """One env's result, and its counts up to and including that result."""

    flags: int = 0
    slot: int = NO_SLOT
    reward_type: int = 0  # An index of REWARD_TYPES.
    reward_is_total: bool = False  # See `Dialect`.
    env: int = 0
    reward: float = 0.0
    total: float = 0.0  # The return of the episode that is under way or has just ended.
    length: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0  # Spent inside the env's own `step`.

    def pack(self) -> bytes:
        return ROW.pack(*self)


ROW = struct.Struct("=BBB?Iddqqqd8x")  # A cache line, so that no two workers write to the same.
ROW_DTYPE = np.dtype(
    {"names": Row._fields, "formats": [*"BBB?Iddqqqd"], "itemsize": ROW.size}, align=True
)
FLAGS_AT, SLOT_AT, TYPE_AT, IS_TOTAL_AT = range(4)  # Among a row's bytes.
REWARD_AT, TOTAL_AT, LENGTH_AT, STEPS_AT, _, SECONDS_AT = range(1, 7)  # Among its words.
FLAGS_COLUMN, SLOT_COLUMN, TYPE_COLUMN = (slice(start, None, ROW.size) for start in range(3))
_REWARDS = slice(REWARD_AT, None, ROW.size // 8)
_HAS = {1 << bit: bytes(flags >> bit & 1 for flags in range(256)) for bit in range(8)}


class Extras(TypedDict, total=False):
    """The parts of a result that most steps lack."""

    reward: Frozen  # One that a float cannot stand for.
    final_obs: Frozen  # With which an episode ended, if it was reset in the same step.
    final_info: Frozen
    terminated: Frozen  # By agent.
    truncated: Frozen
    error: Frozen  # The `Failure` of a step that ended the episode by raising.
    crash: Frozen  # The error with which its worker was lost.


@atoms_only
class Rows(NamedTuple):
    """A result for each of some envs. Never changed once made. The dicts are by env, with gaps."""

    ids: list[int]
    data: bytes  # A packed `Row` for each of `ids`.
    obs: dict[int, Frozen]  # The whole observation, or a list of the parts that are not in a slot.
    infos: dict[int, Frozen]
    extras: dict[int, Extras]

    def index_of(self, env: int) -> int:
        index = env - self.ids[0]  # Ids are mostly consecutive.
        return (
            index if 0 <= index < len(self.ids) and self.ids[index] == env else self.ids.index(env)
        )

    def row(self, env: int) -> Row:
        return Row(*ROW.unpack_from(self.data, self.index_of(env) * ROW.size))

    def only(self, env: int, index: int | None = None) -> Rows:
        start = ROW.size * (self.index_of(env) if index is None else index)
        return Rows(
            [env],
            self.data[start : start + ROW.size],
            {env: self.obs[env]} if env in self.obs else {},
            {env: self.infos[env]} if env in self.infos else {},
            {env: self.extras[env]} if env in self.extras else {},
        )

    def by_env(self) -> dict[int, Rows]:
        return {env: self.only(env, index) for index, env in enumerate(self.ids)}

    def with_row(self, row: Row) -> Rows:
        """This one result with another row, which may be another env's."""
        carried: list[dict[int, Frozen]] = [self.obs, self.infos, self.extras]
        obs, infos, extras = (dict(zip([row.env], each.values())) for each in carried)
        return Rows([row.env], row.pack(), obs, infos, extras)

    def own_rewards(self) -> list[Any]:
        """The rewards in the types that the envs gave them."""
        rewards: list[Any] = memoryview(self.data).cast("d")[_REWARDS].tolist()
        if any(types := self.data[TYPE_COLUMN]):
            rewards = [REWARD_TYPES[types[index]](each) for index, each in enumerate(rewards)]
        for env, extras in self.extras.items():
            if "reward" in extras:
                rewards[self.index_of(env)] = thaw(extras["reward"])
        return rewards


rows_from = partial(tuple.__new__, Rows)  # `Rows(*fields)`, at a third of the cost.


def blank_rows(ids: list[int]) -> Rows:
    """What envs have to show before their first reset."""
    table = np.zeros(len(ids), ROW_DTYPE)
    table["slot"], table["env"] = NO_SLOT, ids
    return Rows(ids, table.tobytes(), {}, {}, {})


def join(parts: Iterable[Rows]) -> Rows:
    """The rows of all `parts`, one after another."""
    ids, _, obs, infos, extras = Rows([], b"", {}, {}, {})
    data = []
    for part in parts:
        ids += part.ids
        data.append(part.data)
        obs |= part.obs
        infos |= part.infos
        extras |= part.extras
    return rows_from((ids, b"".join(data), obs, infos, extras))


def was_stepped(flags: int) -> bool:
    """Whether the env's own `step` produced a row with these flags."""
    return not flags & (REPLAYED | RAISED | CRASHED) and flags != WAS_RESET


def flag_bytes(flag: int, data: bytes) -> bytes:
    """For each packed row 1 if it has `flag`, or else 0."""
    return data[FLAGS_COLUMN].translate(_HAS[flag])


def having(flag: int, data: bytes) -> NDArray[np.bool_]:
    """A new array that says which of the packed rows have `flag`."""
    return np.frombuffer(bytearray(flag_bytes(flag, data)), BOOL)


def rewards_in(data: bytes) -> Any:
    """A view of the packed rows' rewards."""
    return np.frombuffer(data, FLOAT)[_REWARDS]
