"""The steps that are *in flight*: `send` has started them, and `recv` has yet to return them.

A step stays in flight after its worker has finished it, until it is received or discarded. One call
may step several envs, which can be received separately, so the record is kept by env.
"""

import itertools
from collections.abc import Iterable

from remoteobj._batch.selection import Selection
from remoteobj._batch.shard_proxy import ShardCall

# Some envs of one call, oldest first. Each has a number that says when its step was sent.
SendNumbers = dict[int, int]


class InFlight:
    """The steps in flight of one batch.

    Ctrl-C: only `by_call` decides whether an env is in flight, so no interrupt can leave an env
    half received. `_call_by_env` is an index into it, in which an interrupt may leave stale items.
    """

    def __init__(self, whole: Selection) -> None:
        self.by_call: dict[ShardCall, SendNumbers] = {}
        self._whole = whole
        self._call_by_env: dict[int, ShardCall] = {}
        # Hot path: `recv` calls this for each env, and a built-in method is faster than ours.
        self.call_of = self._call_by_env.__getitem__
        self._counter = itertools.count()

    def add(self, ids: list[int], calls: list[ShardCall]) -> None:
        """Record that `calls` step the envs `ids`. If this is interrupted, it can be repeated."""
        numbers = dict(zip(ids, self._counter, strict=False))
        if len(calls) == 1:
            self._put(calls[0], numbers)
            return
        for call in calls:
            self._put(call, {env: numbers[env] for env in call.ids})

    def replace(self, lost: ShardCall, new: ShardCall) -> None:
        """Let `new` stand for a call that was lost with its worker. Its envs keep their numbers."""
        self._put(new, self.by_call.pop(lost))

    def _put(self, call: ShardCall, numbers: SendNumbers) -> None:
        # Ctrl-C: the index comes first, so that it has every env that is in flight.
        self._call_by_env.update(dict.fromkeys(numbers, call))
        self.by_call[call] = numbers

    def remove(self, call: ShardCall, envs: Iterable[int]) -> None:
        numbers = self.by_call[call]
        for env in envs:
            if env in numbers:
                del numbers[env]
                del self._call_by_env[env]
        if not numbers:
            del self.by_call[call]

    def among(self, selection: Selection) -> dict[ShardCall, SendNumbers]:
        """The steps in flight of the envs in `selection`."""
        if selection is self._whole:
            return self.by_call.copy()
        envs_by_call: dict[ShardCall, list[int]] = {}
        for env in self.busy(selection.ids):
            envs_by_call.setdefault(self._call_by_env[env], []).append(env)
        return {call: self._numbers_of(call, envs) for call, envs in envs_by_call.items()}

    def _numbers_of(self, call: ShardCall, envs: list[int]) -> SendNumbers:
        numbers = self.by_call[call]
        return {env: numbers[env] for env in sorted(envs, key=numbers.__getitem__)}

    def busy(self, ids: list[int]) -> list[int]:
        """The envs among `ids` that are in flight."""
        if self._call_by_env.keys().isdisjoint(ids):
            return []
        busy = []
        for env in ids:
            call = self._call_by_env.get(env)
            if call is not None and env in self.by_call.get(call, ()):
                busy.append(env)
        return busy


def oldest(steps: Iterable[SendNumbers], count: int | None = None) -> list[int]:
    """The `count` envs whose steps were sent first, by default all, in the order of sending."""
    candidates: SendNumbers = {}
    for numbers in steps:
        candidates.update(itertools.islice(numbers.items(), count))
    return sorted(candidates, key=candidates.__getitem__)[:count]
