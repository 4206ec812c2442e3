"""Which shard gets which part of a command."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from remoteobj._batch.shard_proxy import ShardProxy


class Share(NamedTuple):
    """The envs of a selection that are in one shard."""

    shard: ShardProxy
    ids: list[int]
    rows: slice | list[int]  # Where they stand in the selection.


class Selection:
    """Some envs in a given order, split by shard."""

    def __init__(self, ids: Sequence[int], shard_of: Sequence[ShardProxy]) -> None:
        self.ids, self.members = list(ids), frozenset(ids)
        rows_by_shard: dict[ShardProxy, list[int]] = {}
        for row, env in enumerate(ids):
            rows_by_shard.setdefault(shard_of[env], []).append(row)
        # Commands go out from the last shard to the first, which may be the caller's own.
        self.shards = sorted(rows_by_shard, key=lambda shard: -shard.index)
        self.rows = [_as_slice(rows_by_shard[shard]) for shard in self.shards]
        self.shares = [
            Share(shard, [ids[row] for row in rows_by_shard[shard]], rows)
            for shard, rows in zip(self.shards, self.rows, strict=True)
        ]

    def split(self, items: Any) -> list[Any]:
        """From a list with an item for each env, those of each share."""
        return [
            items[rows] if isinstance(rows, slice) else [items[row] for row in rows]
            for rows in self.rows
        ]


def _as_slice(rows: list[int]) -> slice | list[int]:
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
