"""Which worker gets which part of a command."""

from collections.abc import Iterable, Sequence
from typing import Any


class Selection:
    """Some envs in a given order, split by worker."""

    def __init__(self, ids: tuple[int, ...], worker_of: Sequence[int]) -> None:
        self.ids, self.members = ids, frozenset(ids)
        places: dict[int, list[int]] = {}
        for place, env in enumerate(ids):
            places.setdefault(worker_of[env], []).append(place)
        self.shares = [(w, tuple(ids[place] for place in each)) for w, each in places.items()]
        self.in_order = ids == tuple(env for _, share in self.shares for env in share)
        self._places = list(places.values())
        self._slices = [slice(each[0], each[-1] + 1) for each in self._places]

    def overlaps(self, ids: Iterable[int]) -> bool:
        return not self.members.isdisjoint(ids)

    def split(self, items: Any) -> Iterable[Any]:
        """From a list or array with an item for each env, those of each worker."""
        if self.in_order:
            return map(items.__getitem__, self._slices)
        return [[items[place] for place in each] for each in self._places]
