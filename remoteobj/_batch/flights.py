"""The steps that `send` has started, and `recv` has yet to hand out."""

import itertools
from collections.abc import Iterable
from typing import Any

from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall

# Some envs of one call, oldest first. Each has a number that says when its step was sent.
Orders = dict[int, int]


class Flights:
    """An env is in flight while `by_call` has it, so no interrupt can leave it half received."""

    def __init__(self, whole: Selection) -> None:
        self.by_call: dict[ShardCall, Orders] = {}
        self._whole = whole
        self._call_of: dict[int, ShardCall] = {}  # By env. An interrupt may leave a stale entry.
        self.call_of = self._call_of.__getitem__  # Hot path: `recv` calls it for each env.
        self._numbers = itertools.count()

    def add(self, ids: list[int], calls: list[ShardCall]) -> None:
        """`calls` step the envs `ids`. This can be repeated, in case it is interrupted."""
        orders = dict(zip(ids, self._numbers, strict=False))
        for call in calls:
            self._put(call, orders if len(calls) == 1 else {env: orders[env] for env in call.ids})

    def replace(self, lost: ShardCall, new: ShardCall) -> None:
        self._put(new, self.by_call.pop(lost))

    def _put(self, call: ShardCall, orders: Orders) -> None:
        self._call_of.update(dict.fromkeys(orders, call))
        self.by_call[call] = orders

    def remove(self, call: ShardCall, envs: Iterable[int]) -> None:
        orders = self.by_call[call]
        for env in envs:
            if orders.pop(env, None) is not None:
                del self._call_of[env]
        if not orders:
            del self.by_call[call]

    def among(self, selection: Selection) -> dict[ShardCall, Orders]:
        if selection is self._whole:
            return self.by_call.copy()
        found: dict[ShardCall, list[int]] = {}
        for env in self.busy(selection.ids):
            found.setdefault(self._call_of[env], []).append(env)
        return {call: self._orders_of(call, envs) for call, envs in found.items()}

    def _orders_of(self, call: ShardCall, envs: list[int]) -> Orders:
        orders = self.by_call[call]
        return {env: orders[env] for env in sorted(envs, key=orders.__getitem__)}

    def busy(self, ids: list[int]) -> list[int]:
        """Those of `ids` that are in flight."""
        if self._call_of.keys().isdisjoint(ids):
            return []
        calls: Any = map(self._call_of.get, ids)
        return [
            env for env, call in zip(ids, calls, strict=True) if env in self.by_call.get(call, ())
        ]


def oldest(flights: Iterable[Orders], count: int | None = None) -> list[int]:
    """The `count` envs whose steps were sent first, or else all, in that order."""
    orders: Orders = {}
    for each in flights:
        orders.update(itertools.islice(each.items(), count))
    return sorted(orders, key=orders.__getitem__)[:count]
