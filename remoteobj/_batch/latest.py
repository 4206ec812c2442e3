"""Each env's latest result, and the returns of its recent episodes.

The latest result is what `batch.last` shows, and what a rebuilt env carries on from. Its row also
has the env's counts, which `batch.stats()` shows. Every step records its rows here, so recording
does almost nothing, and the work is left to whoever reads.

Ctrl-C: every change can be repeated, in case it is interrupted.
"""

from typing import Any

import numpy as np

from remoteobj._step.obs_buffer import NO_SLOT
from remoteobj._step.rows import COUNTED, ROW_DTYPE, SLOT_COLUMN, Rows, blank_rows, join

_RECENT_EPISODES = 100

# Rows are searched for finished episodes many steps at a time: about this many rows at once,
_ROWS_PER_SEARCH = 2**14
# but within these bounds on the number of steps.
_LEAST_STEPS_PER_SEARCH = 4
_MOST_STEPS_PER_SEARCH = 256


class Latest:
    """The latest results of one batch."""

    def __init__(self, envs: int) -> None:
        self.ids = list(range(envs))
        self.slots = bytearray([NO_SLOT]) * envs  # Where each env's latest observation is.
        self._whole = blank_rows(self.ids)  # The last rows that covered the whole batch.
        self._newer: dict[int, Rows] = {}  # For envs that have had a result since then.
        self._returns = np.zeros((envs, _RECENT_EPISODES))  # A ring buffer for each env.
        self._unsearched: list[bytes] = []  # Packed rows whose returns are not in `_returns` yet.
        steps = min(_MOST_STEPS_PER_SEARCH, _ROWS_PER_SEARCH // envs)
        self._steps_per_search = max(_LEAST_STEPS_PER_SEARCH, steps)

    def record(self, rows: Rows, shard_ids: list[int] | None = None) -> None:
        """Make `rows` the latest of their envs. `shard_ids` are the envs of their shard, if any."""
        # Hot path: each step comes here.
        ids = rows.ids
        slots = rows.data[SLOT_COLUMN]
        if ids is self.ids or ids == self.ids:
            # Ctrl-C: no call may come between these lines, or `slots` would protect a wrong slot.
            self._whole = rows
            self._newer = {}
            self.slots[:] = slots
        elif ids == shard_ids:
            self._newer.update(dict.fromkeys(ids, rows))
            self.slots[ids[0] : ids[-1] + 1] = slots
        else:
            # These are split by env, so that an env which stays behind keeps no other's result
            # alive.
            self._newer.update(rows.by_env())
            for env, slot in zip(ids, slots, strict=True):
                self.slots[env] = slot
        self._unsearched.append(rows.data)
        if len(self._unsearched) > self._steps_per_search:
            self._search_for_returns()

    def holding(self, env: int) -> Rows:
        """The rows that contain the env's latest result. They may have other envs' too."""
        return self._newer.get(env, self._whole)

    def table(self, ids: list[int]) -> Any:
        """The latest `Row` of each of `ids`, as a structured array."""
        rows = self._whole
        if self._newer or ids != self.ids:
            rows = join(self.holding(env).only(env) for env in ids)
        return np.frombuffer(rows.data, ROW_DTYPE)

    def mean_returns(self, table: Any) -> Any:
        """For each row of `table`, the mean return of its env's recent episodes, or NaN if none."""
        self._search_for_returns()
        counts = np.minimum(table["episodes"], _RECENT_EPISODES)
        totals = self._returns[table["env"]].sum(axis=1)
        means = np.full(len(table), np.nan)
        return np.divide(totals, counts, out=means, where=counts > 0)

    def _search_for_returns(self) -> None:
        """Copy the return of each episode that has ended into its env's ring buffer."""
        # Ctrl-C: no call may come before the `try`, which puts the rows back if it is interrupted.
        packed_rows = self._unsearched
        self._unsearched = []
        try:
            table = np.frombuffer(b"".join(packed_rows), ROW_DTYPE)
            endings = table[table["flags"] >= COUNTED]  # COUNTED is the highest bit.
            places = (endings["episodes"] - 1) % _RECENT_EPISODES
            self._returns[endings["env"], places] = endings["total"]
        except BaseException:
            self._unsearched[:0] = packed_rows
            raise
