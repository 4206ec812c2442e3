"""Which shard gets which part of a command."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from remoteobj._batch.shard_proxy import ShardProxy


class Share(NamedTuple):
    """The envs of a selection that are in one shard."""

    shard: ShardProxy
    ids: list[int]
    places: slice | list[int]  # Where they stand in the selection.


class Selection:
    """Some envs in a given order, split by shard."""

    def __init__(self, ids: Sequence[int], shard_of: Sequence[ShardProxy]) -> None:
        self.ids, self.members = list(ids), frozenset(ids)
        places_by_shard: dict[ShardProxy, list[int]] = {}
        for place, env in enumerate(ids):
            places_by_shard.setdefault(shard_of[env], []).append(place)
        # In the order of sending: backwards, because a wait begins with the first share, and the
        # last sent tends to end last. The caller's own runs at once, so it must follow all others.
        self.shards = list(reversed(places_by_shard))
        self.shards.sort(key=lambda shard: not shard.worker.is_remote)
        self.places = [_as_slice(places_by_shard[shard]) for shard in self.shards]
        self.shares = [
            Share(shard, [ids[place] for place in places_by_shard[shard]], places)
            for shard, places in zip(self.shards, self.places, strict=True)
        ]

    def split(self, items: Any) -> list[Any]:
        """From a list or array with an item for each env, those of each share."""
        return [
            [items[place] for place in places]
            if type(places) is list and type(items) is list
            else items[places]
            for places in self.places
        ]


def _as_slice(places: list[int]) -> slice | list[int]:
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] == len(places) - 1 else places
