"""Each env's latest result, which also has its counts, and the returns of its recent episodes."""

from typing import Any

import numpy as np

from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import COUNTED, ROW_DTYPE, SLOT_COLUMN, Rows, blank_rows, join

_RECENT_EPISODES = 100


class Latest:
    """Every change can be repeated, in case it is interrupted."""

    def __init__(self, envs: int) -> None:
        self.ids = list(range(envs))
        self.slots = bytearray([NO_SLOT]) * envs
        self._whole = blank_rows(self.ids)
        self._newer: dict[int, Rows] = {}  # For envs that have moved on without the others.
        self._returns = np.zeros((envs, _RECENT_EPISODES))
        self._unsearched: list[bytes] = []  # Rows that may hold a return which is not there yet.
        self._room = max(4, min(256, 2**14 // envs))

    def note(self, rows: Rows, shard_ids: list[int] | None = None) -> None:
        ids, slots = rows.ids, rows.data[SLOT_COLUMN]
        if ids is self.ids or ids == self.ids:
            self._whole, self._newer, self.slots[:] = rows, {}, slots
        elif ids == shard_ids:
            self._newer.update(dict.fromkeys(ids, rows))
            self.slots[ids[0] : ids[-1] + 1] = slots
        else:  # By row, so that an env which stays behind keeps no other's result alive.
            self._newer.update(rows.by_env())
            for env, slot in zip(ids, slots, strict=True):
                self.slots[env] = slot
        self._unsearched.append(rows.data)
        if len(self._unsearched) > self._room:
            self._find_returns()

    def holding(self, env: int) -> Rows:
        """The rows among which is the env's latest."""
        return self._newer.get(env, self._whole)

    def table(self, ids: list[int]) -> Any:
        """The latest `Row` of each of `ids`, as a structured array."""
        rows = self._whole
        if self._newer or ids != self.ids:
            rows = join(self.holding(env).only(env) for env in ids)
        return np.frombuffer(rows.data, ROW_DTYPE)

    def mean_returns(self, table: Any) -> Any:
        self._find_returns()
        counts = np.minimum(table["episodes"], _RECENT_EPISODES)
        totals = self._returns[table["env"]].sum(axis=1)
        return np.divide(totals, counts, out=np.full(len(table), np.nan), where=counts > 0)

    def _find_returns(self) -> None:
        searched, self._unsearched = self._unsearched, []
        try:
            table = np.frombuffer(b"".join(searched), ROW_DTYPE)
            ends = table[table["flags"] >= COUNTED]
            self._returns[ends["env"], (ends["episodes"] - 1) % _RECENT_EPISODES] = ends["total"]
        except BaseException:
            self._unsearched[:0] = searched
            raise
